"""Finds the lines whose effect no law sees even if they run, such as logging, so that --since does not count them.

Otherwise a wrong change to the learning rate's schedule would be listed as covered by laws that stop at the gradient.
Such lines are recognised by the names that they use, which is only a heuristic.
"""

import ast
import re
from collections.abc import Iterator
from enum import Enum

_SCHEDULE = r"lr_sched|param_sched|warmup"
_UPDATE = r"clip_?grad|grad_?clip|grad_?norm|optimizer_step"
_REPORTING = re.compile(r"(\w+_)?metrics?(_\w+)?|logger|logging|print|wandb")
_SimpleStatement = ast.Expr | ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return


class JudgedUpTo(Enum):
    """How far the laws have followed a training step. Each value is a pattern for the names of what lies beyond."""

    GRADIENT = f"{_SCHEDULE}|{_UPDATE}"
    """No launch's gradient held. The other laws use the suite's optimizer, and do not clip the gradient's norm."""
    UPDATE = _SCHEDULE
    """A whole launch was judged, with its own optimizer and its own clip."""
    RATE = "(?!)"
    """A whole launch was compared with another commit's, learning rates included. This pattern matches nothing."""


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _names(node: ast.AST) -> Iterator[str]:
    for part in ast.walk(node):
        yield from filter(None, (getattr(part, field, None) for field in ("id", "attr", "arg")))


def _only_reports(statement: ast.stmt) -> bool:
    """Returns whether a statement only logs, as `metrics["kl"] = kl` does and `loss, metrics = step()` does not."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        targets = [statement.value.func]
    elif isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AugAssign | ast.AnnAssign):
        targets = [statement.target]
    else:
        return False
    return all(
        not isinstance(target, ast.Tuple) and any(map(_REPORTING.fullmatch, _names(target))) for target in targets
    )


def _feeding(tree: ast.Module, unseen: set[int]) -> set[int]:
    """Returns the lines that assign a local which only unseen lines read, such as a norm limit before its clip."""
    feeding: set[int] = set()
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)):
        reads = [node for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
        read_only_by_unseen = {read.id for read in reads} - {read.id for read in reads if read.lineno not in unseen}
        for node in ast.walk(function):
            if isinstance(node, ast.Assign) and all(
                getattr(name, "id", "") in read_only_by_unseen for name in node.targets
            ):
                feeding.update(_lines(node))
    return feeding


def unseen_lines(tree: ast.Module, judged_up_to: JudgedUpTo) -> set[int]:
    is_unjudged = re.compile(judged_up_to.value, re.IGNORECASE).search
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if is_unjudged(node.name) or _REPORTING.fullmatch(node.name):
                lines.update(_lines(node))
        elif isinstance(node, ast.If | ast.While):
            if any(map(is_unjudged, _names(node.test))):
                lines.update(_lines(node.test))
        elif isinstance(node, _SimpleStatement) and (_only_reports(node) or any(map(is_unjudged, _names(node)))):
            lines.update(_lines(node))
    return lines | _feeding(tree, lines)
