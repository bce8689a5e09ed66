"""No law knows a trainer, and the public surface changes only on purpose. `nox -s lint` checks the layers."""

import re
from importlib import import_module

from tests.commands import ROOT
from trainconform import suite
from trainconform.conformance import all_laws


def test_no_law_case_or_tolerance_knows_a_trainer():
    folders = (
        "conformance",
        "reference",
        "fixtures/probes",
        "fixtures/checkpoints",
        "fixtures/observe",
        "fixtures/sweeps",
    )
    folders += "fixtures/jobs", "fixtures/taps", "fixtures/samplers"
    for file in (file for folder in folders for file in (ROOT / folder).rglob("*.py")):
        assert not re.search(r"(?i)\b(miles|slime|fastvideo|flow.grpo|verl|trl)\b", file.read_text(encoding="utf-8")), (
            file
        )


def test_every_law_is_one_test_of_the_suite_and_says_its_three_things():
    assert len(suite.__all__) == len(all_laws())
    for law in all_laws().values():
        assert law.statement and law.cost and law.cause.startswith("Usually "), law.id


def test_a_law_presupposes_only_laws_that_exist():
    for law in all_laws().values():
        assert set(law.presupposes) <= set(all_laws()) - {law.id}
        assert law.narrows is None or set(law.probes) <= set(all_laws()[law.narrows].probes)


def test_released_names_stay():
    for line in (ROOT / "tests/stored/public-names.txt").read_text().splitlines():
        module, *names = line.split()
        assert set(names) <= set(all_laws() if module == "laws" else dir(import_module(module)))
