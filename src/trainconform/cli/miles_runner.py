"""Finds the suites and labels that the CI runner of a miles fork (`tests/ci/`) knows, for `trainconform ci miles`.

That runner groups its tests into suites, and runs a test with a label only when a pull request asks for it. The tests
that we generate must use names that it knows, and those differ between forks. The runner's files are parsed and never
run.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from trainconform.contract.errors import UsageError
from trainconform.runner.files import read_text


def _tables(file: Path, name_pattern: str) -> Iterator[ast.Dict]:
    """Yields the dict literals that a file assigns, at its top level, to names that match the pattern."""
    if not file.is_file():
        raise UsageError(f"{file} does not exist: this is no fork with the CI runner of miles")
    try:
        body = ast.parse(read_text(file)).body
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{file} is not valid Python: {error}") from None
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if re.fullmatch(name_pattern, ast.unparse(target)):
                yield node.value


def _strings(nodes: list[ast.expr | None] | list[ast.expr]) -> list[str]:
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def suite_for(fork: Path, stage: str, device: str) -> str:
    """Returns the suite of the stage's name, or else the last CPU suite, or the CUDA suite with the fewest GPUs."""
    file = fork / "tests/ci/run_suite.py"
    suites = [
        suite
        for table in _tables(file, r"(?!NIGHTLY)\w*SUITES")
        for key, value in zip(table.keys, table.values, strict=True)
        if isinstance(key, ast.Attribute) and key.attr == device.upper() and isinstance(value, ast.List | ast.Tuple)
        for suite in _strings(value.elts)
    ]
    if not suites:
        raise UsageError(f"{file} names no {device} suite")
    if stage in suites:
        return stage
    if device == "cpu":
        return suites[-1]
    return min(suites, key=lambda suite: [int(count) for count in re.findall(r"(\d+)-gpu", suite)])


def labels_for(fork: Path, wanted: tuple[str, ...], device: str) -> list[str]:
    """Returns the labels for a stage's test.

    A labelled test runs only on request. So a CPU stage gets no label, and a CUDA stage gets at least one.
    """
    if device == "cpu":
        return []
    file = fork / "tests/ci/labels.py"
    known = [label for table in _tables(file, "KNOWN_LABELS") for label in _strings(table.keys)]
    if not known:
        raise UsageError(f"{file} names no label, and without one the CUDA stage would run on every pull request")
    return [label for label in wanted if label in known] or ["fsdp" if "fsdp" in known else known[0]]
