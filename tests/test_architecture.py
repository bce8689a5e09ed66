"""Imports run one way, and the public surface changes only on purpose."""

import ast
import re
from importlib import import_module

import pytest

from tests.commands import ROOT
from trainconform import suite
from trainconform.conformance import all_laws

CONTRACT = ["contract"]
PUBLIC = ["", "policies", "protocols"]
MAY_IMPORT = {
    "src/trainconform/contract": CONTRACT,
    "reports": ["reports"],
    "reference/trainer": [*CONTRACT, "reference.trainer"],
    "reference": [*CONTRACT, "reference(?!.trainer)"],
    "fixtures/adapters": [*CONTRACT, *PUBLIC, "fixtures.hosting", "fixtures.models.causal", "fixtures.adapters"],
    "fixtures": [*CONTRACT, "", "reports", "reference(?!.trainer)", "fixtures(?!.adapters)"],
    "conformance": [*CONTRACT, "reports", "reference(?!.trainer)", "fixtures(?!.adapters)"],
    "src/trainconform/runner": [*CONTRACT, "reports", "fixtures", "conformance", "runner"],
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                [node.module] if node.module == "trainconform" else (f"{node.module}.{a.name}" for a in node.names)
            )


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    allowed = "|".join(rf"trainconform\.{part}(\..*)?" if part else "trainconform" for part in MAY_IMPORT[folder])
    inner = [ROOT / other for other in MAY_IMPORT if other.startswith(f"{folder}/")]
    files = [file for file in (ROOT / folder).rglob("*.py") if not any(map(file.is_relative_to, inner))]
    assert files
    ours = {(file.name, name) for file in files for name in imports(file) if name.startswith("trainconform")}
    assert not {(file, name) for file, name in ours if not re.fullmatch(allowed, name)}


def test_no_law_case_or_tolerance_knows_a_trainer():
    folders = "conformance", "reference", "fixtures/probes", "fixtures/models", "fixtures/engine"
    for file in (file for folder in folders for file in (ROOT / folder).rglob("*.py")):
        assert not re.search(r"(?i)\b(miles|slime|fastvideo|flow.grpo|verl|trl)\b", file.read_text(encoding="utf-8")), (
            file
        )


def test_every_law_is_one_test_of_the_suite_and_says_its_three_things():
    assert len(suite.__all__) == len(all_laws())
    for law in all_laws().values():
        assert law.statement and law.cost and law.cause.startswith("Usually "), law.id


def test_released_names_stay():
    for line in (ROOT / "tests/stored/public-names.txt").read_text().splitlines():
        module, *names = line.split()
        assert set(names) <= set(all_laws() if module == "laws" else dir(import_module(module)))
