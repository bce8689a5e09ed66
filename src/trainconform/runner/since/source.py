"""Says of each line of a Python file whether it ran, never ran, or is nothing that a law could run.

The line numbers that a run recorded are not enough for that. Imports, constants and `def` lines run when a module is
loaded, and not under a law. A changed definition is therefore reported only if nothing that ran uses it.
"""

import ast
import io
import tokenize
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from importlib.util import decode_source
from types import CodeType

from trainconform.runner.since.unseen import JudgedUpTo, unseen_lines

Status = bool | None
"""Whether a line ran. It is None for comments, imports, and definitions that are in use."""

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Block = ast.stmt | ast.ExceptHandler
_NOT_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


def _span(node: _Block) -> range:
    """Returns the numbers of a statement's lines, its decorators included."""
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return range(first, (node.end_lineno or node.lineno) + 1)


def _inner(node: ast.AST) -> Iterator[_Block]:
    """Yields the statements and exception handlers directly inside a node."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Block):
            yield child
        elif isinstance(child, ast.match_case):
            yield from _inner(child)


def _names_in(node: ast.AST) -> Iterator[tuple[str, int]]:
    """Yields each variable or attribute that is read below a node, with its line."""
    for part in ast.walk(node):
        if isinstance(part, ast.Name | ast.Attribute) and isinstance(part.ctx, ast.Load):
            yield part.id if isinstance(part, ast.Name) else part.attr, part.lineno


def _defined_by(node: _Block) -> list[str]:
    """Returns the names that a class definition or an assignment binds."""
    if isinstance(node, ast.ClassDef):
        return [node.name]
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return []
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]


def _does_nothing(node: _Block) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Global | ast.Nonlocal)


def _lines_with_instructions(code: CodeType) -> set[int]:
    nested = (_lines_with_instructions(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {line for *_, line in code.co_lines() if line}.union(*nested)


class Source:
    """A parsed Python file, with the numbers of its lines that ran."""

    def __init__(
        self, data: bytes, ran: Collection[int] = (), *, judged_up_to: JudgedUpTo = JudgedUpTo.GRADIENT
    ) -> None:
        """Raises SyntaxError or ValueError if the data is not valid Python."""
        self._text = decode_source(data)
        self.lines = self._text.removesuffix("\n").split("\n") if self._text else []
        self.tree = ast.parse(self._text)
        self.unseen = unseen_lines(self.tree, judged_up_to)
        """The lines whose effect no law sees. They count as never having run."""
        self._ran = set(ran) - self.unseen

    @cached_property
    def code(self) -> str:
        """A text that is equal for two files if they differ only in comments and formatting."""
        return ast.dump(self.tree)

    @cached_property
    def code_lines(self) -> set[int]:
        """The numbers of all lines except comments, blank lines and docstrings."""
        tokens = (
            token for token in tokenize.generate_tokens(io.StringIO(self._text).readline) if token.type not in _NOT_CODE
        )
        without_effect = (
            _span(node) for node in ast.walk(self.tree) if isinstance(node, _Block) and _does_nothing(node)
        )
        return {line for token in tokens for line in range(token.start[0], token.end[0] + 1)}.difference(
            *without_effect
        )

    @cached_property
    def in_functions(self) -> set[int]:
        functions = (node for node in ast.walk(self.tree) if isinstance(node, _Function))
        return {line for node in functions for statement in node.body for line in _span(statement)}

    def names_read(self) -> set[str]:
        """Returns the names that are read by lines that ran, and by the signatures of functions that ran."""
        read = {name for name, line in _names_in(self.tree) if line in self._ran}
        for node in ast.walk(self.tree):
            if isinstance(node, _Function) and self._any_ran(node.body):
                read.update(name for part in (node.args, *node.decorator_list) for name, _ in _names_in(part))
        return read

    def _any_ran(self, nodes: Iterable[_Block]) -> bool:
        return any(not self._ran.isdisjoint(_span(node)) for node in nodes)

    def statuses(self, in_use: Collection[str]) -> dict[int, Status]:
        """Returns the status of each line of code. `in_use` holds the names that were read under a law, in any file."""
        used = set(in_use)
        # Going backwards makes a constant count as used if a later, used constant is computed from it.
        for node in reversed(self.tree.body):
            if not isinstance(node, ast.ClassDef) and used.intersection(_defined_by(node)):
                used.update(name for name, _ in _names_in(node))
        instructions = _lines_with_instructions(compile(self.tree, "<changed>", "exec", dont_inherit=True))
        skipped = instructions - self._ran
        statuses: dict[int, Status] = {}

        def mark(node: _Block) -> None:
            status = self._status(node, used)
            for line in _span(node):
                # One line of a statement may be skipped, as a branch of a conditional expression is.
                statuses[line] = False if status and line in skipped else status
            for inner in _inner(node):
                mark(inner)

        for node in self.tree.body:
            mark(node)
        return {line: status for line, status in statuses.items() if line in self.code_lines}

    def _status(self, node: _Block, used: set[str]) -> Status:
        if isinstance(node, _Function):
            return None if self._any_ran(node.body) else False
        if node.lineno in self.in_functions:
            return self._any_ran([node])
        if isinstance(node, ast.Import | ast.ImportFrom | ast.Pass) or _does_nothing(node):
            return None
        if any(name in used or name.startswith("__") for name in _defined_by(node)):
            return None
        if self._any_ran([node]):
            return None if isinstance(node, ast.ClassDef) else True
        inner = [self._status(child, used) for child in _inner(node)]
        return None if inner and False not in inner else False
