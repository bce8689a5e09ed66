"""Proof that every check can fail."""

import pytest

from tests.broken import all_faults
from tests.forks import Fork, examine, write_fork
from trainconform.conformance import all_laws


def test_every_law_has_a_broken_trainer():
    assert {law for fault in all_faults().values() for law in fault.laws} == set(all_laws())


@pytest.mark.parametrize("fault", all_faults().values(), ids=lambda fault: fault.name)
def test_the_quickest_effort_rejects(fault, tmp_path):
    checks = examine(Fork(write_fork(tmp_path, *fault.edits)), *fault.laws, effort="quick")
    for check in checks.values():
        assert check.outcome == ("failed" if check.level == "must" else "warned"), (check.id, check.message)
        assert check.failure.case
        # A slip in the edit itself would prove nothing.
        assert "NameError" not in check.failure.got
