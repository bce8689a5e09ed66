"""Makes the mutants of a source file: copies with one operator, constant or name changed, or one statement removed."""

import ast
import copy
import re
from typing import NamedTuple

_OPPOSITES = [
    (ast.Add, ast.Sub),
    (ast.Mult, ast.Div),
    (ast.FloorDiv, ast.Mod),
    (ast.Lt, ast.LtE),
    (ast.Gt, ast.GtE),
    (ast.Eq, ast.NotEq),
    (ast.Is, ast.IsNot),
    (ast.And, ast.Or),
]
_OTHER_OPERATOR = dict(_OPPOSITES) | {second: first for first, second in _OPPOSITES}
_TWINS = [
    *[("min", "max"), ("minimum", "maximum"), ("sum", "mean"), ("any", "all"), ("pos", "neg")],
    *[("positive", "negative"), ("positives", "negatives"), ("lo", "hi"), ("start", "stop"), ("old", "new")],
    *[("timesteps", "sigmas"), ("reward", "advantage"), ("rank", "ranks")],
]
_OTHER_WORD = dict(_TWINS) | {second: first for first, second in _TWINS}


class Mutant(NamedTuple):
    function: str
    line: int
    change: str
    source: str


def _confusable_names(name, known):
    """Returns the `known` names that could be written for `name` by mistake, such as `max_len` for `min_len`."""
    words = name.split("_")
    swapped = (
        "_".join([*words[:index], _OTHER_WORD.get(word, word), *words[index + 1 :]]) for index, word in enumerate(words)
    )
    return sorted({*swapped, f"next_{name}", name.removeprefix("next_"), f"raw_{name}"} & known - {name})


def _copy_with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _replacements(node, known):
    match node:
        case ast.BinOp(op=op) | ast.AugAssign(op=op) | ast.BoolOp(op=op) if type(op) in _OTHER_OPERATOR:
            yield _copy_with(node, op=_OTHER_OPERATOR[type(op)]())
        case ast.Compare(ops=ops):
            for index, op in enumerate(ops):
                if type(op) in _OTHER_OPERATOR:
                    yield _copy_with(node, ops=[*ops[:index], _OTHER_OPERATOR[type(op)](), *ops[index + 1 :]])
        case ast.UnaryOp(op=ast.USub() | ast.Not()):
            yield node.operand
        case ast.Constant(value=bool()):
            yield ast.Constant(not node.value)
        case ast.Constant(value=int() | float()):
            yield ast.Constant(node.value + 1)
        case ast.Raise() | ast.Assert() | ast.Expr(value=ast.Call()) | ast.Delete():
            yield ast.Pass()
        case ast.Name(ctx=ast.Load()):
            yield from (_copy_with(node, id=name) for name in _confusable_names(node.id, known))
        case ast.Attribute(ctx=ast.Load()):
            yield from (_copy_with(node, attr=name) for name in _confusable_names(node.attr, known))


def _slots(node, unreached):
    """Yields (holder, key, node) for each node that computes something, where `holder[key]` is that node.

    Annotations and the texts of messages are left out.
    """
    for field, value in ast.iter_fields(node):
        if field in ("annotation", "returns", "exc", "msg", "decorator_list"):
            continue
        slots = [(value, index) for index in range(len(value))] if isinstance(value, list) else [(vars(node), field)]
        for holder, key in slots:
            child = holder[key]
            if not isinstance(child, ast.AST):
                continue
            head = ast.unparse(child).partition("\n")[0] if isinstance(child, ast.stmt) else ""
            if not (unreached and re.search(unreached, head)):
                yield holder, key, child
                if not head.startswith("logger."):
                    yield from _slots(child, unreached)


def mutants(source, functions=".*", unreached="", span=".*"):
    """Yields the mutants of the functions whose names match, within the stretch of source that `span` matches.

    Statements whose first line matches `unreached` are not changed.
    """
    first, last = (source.count("\n", 0, offset) + 1 for offset in re.search(span, source, re.DOTALL).span())
    tree = ast.parse(source)
    known = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree)}
    known |= {"min", "max", "minimum", "maximum", "mean", "any", "all"}
    members = (member for node in tree.body for member in (node.body if isinstance(node, ast.ClassDef) else [node]))
    for function in members:
        if isinstance(function, ast.FunctionDef) and re.fullmatch(functions, function.name):
            for holder, key, node in list(_slots(function, unreached)):
                if not first <= getattr(node, "lineno", 0) <= last:
                    continue
                for replacement in _replacements(node, known):
                    holder[key] = replacement
                    change = f"{ast.unparse(node)[:60]} → {ast.unparse(replacement)[:60]}"
                    yield Mutant(function.name, node.lineno, change, ast.unparse(tree))
                    holder[key] = node
