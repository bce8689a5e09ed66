"""Finds the lines that may run beside a law, and whose effect it does not see. They are known by their names."""

import ast
import re
from collections.abc import Iterator
from enum import Enum

_SCHEDULE = r"lr_sched|param_sched|warmup"
_UPDATE = r"clip_?grad|grad_?clip|grad_?norm|optimizer_step"
_REPORTING = re.compile(r"(\w+_)?metrics?(_\w+)?|logger|logging|print|wandb")


class Seen(Enum):
    """How far the laws have followed a step. Each value matches the names of what they have not seen."""

    GRADIENT = f"{_SCHEDULE}|{_UPDATE}"
    """Outside a whole launch the optimizer is the suite's, and the gradient's norm is not clipped."""
    UPDATE = _SCHEDULE
    """A whole launch was judged, with its own optimizer and its own clip."""
    RATE = "(?!)"
    """A whole launch was compared with another commit's, in the rate of every step too."""


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _names(node: ast.AST) -> Iterator[str]:
    for part in ast.walk(node):
        yield from filter(None, (getattr(part, field, None) for field in ("id", "attr", "arg")))


def _only_reports(statement: ast.stmt) -> bool:
    """As `metrics["kl"] = kl` does. In `loss, metrics = step()` more happens."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        targets = [statement.value.func]
    elif isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AugAssign | ast.AnnAssign):
        targets = [statement.target]
    else:
        return False
    return all(not isinstance(one, ast.Tuple) and any(map(_REPORTING.fullmatch, _names(one))) for one in targets)


def _feeding(tree: ast.Module, unseen: set[int]) -> set[int]:
    """The assignments of local names that only unseen lines read, such as that of a limit just before the clip."""
    feeding: set[int] = set()
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)):
        reads = [node for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
        only_there = {read.id for read in reads} - {read.id for read in reads if read.lineno not in unseen}
        for node in ast.walk(function):
            if isinstance(node, ast.Assign) and all(getattr(name, "id", "") in only_there for name in node.targets):
                feeding.update(_lines(node))
    return feeding


def unseen_lines(tree: ast.Module, seen: Seen) -> set[int]:
    unseen = re.compile(seen.value, re.IGNORECASE)
    found: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if unseen.search(node.name) or _REPORTING.fullmatch(node.name):
                found.update(_lines(node))
        elif isinstance(node, ast.If | ast.While):
            found.update(_lines(node.test) if any(map(unseen.search, _names(node.test))) else ())
        elif isinstance(node, ast.Expr | ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return):
            found.update(_lines(node) if _only_reports(node) or any(map(unseen.search, _names(node))) else ())
    return found | _feeding(tree, found)
