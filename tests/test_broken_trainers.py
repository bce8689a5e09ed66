"""Proves that every check can fail, by running the laws on the faults in tests/broken."""

import pytest

from tests import test_own_loops
from tests.broken import all_faults
from tests.forks import ONLY_ON_REQUEST, examine
from trainconform.conformance import all_laws

# These are right trainers under another declaration. For every other fault, none may be advised.
WOULD_HOLD = {
    "sigmas always rebuilt": "--set sigmas.source=timesteps",
    "asserts where it could drop": "--set packing.dynamic.unreachable=refuse",
    "last rank takes the rest": "--set split.remainder=uneven",
    "drops the first pairs": "--set split.layout=any",
    "ranks are ordered by name": "--set split.layout=any",
    "strided": "--set split.layout=strided",
    "negative side first": "--set guidance.joint_order=neg-pos",
    "groups taken as adjacent": "--set advantages.groups=by-position",
    "population std": "--set advantages.std=population",
    "eps under the root": "--set advantages.eps=1e-08 --set advantages.eps_form=under-root",
    "falls back where it says that it refuses": "--set sigmas.absent=fallback",
    "refuses absent sigmas, and ignores stored ones": "--set sigmas.source=timesteps",
    "says t/1000, and reads the stored sigmas": "--set sigmas.source=stored",
    "uneven shards lose the remainder": "--set split.remainder=drop",
    "guides where it says that it never does": "--set guidance.guides_above=1",
}


def test_every_law_has_a_broken_trainer():
    of_loops = {law for _, _, law in test_own_loops.MISTAKES.values()}
    assert {
        law for fault in all_faults().values() for law in fault.laws
    } | of_loops == all_laws().keys() - ONLY_ON_REQUEST


@pytest.mark.parametrize("fault", all_faults().values(), ids=lambda fault: fault.name)
def test_the_quickest_effort_rejects(fault, tmp_path):
    checks = examine(fault.adapter(tmp_path), *fault.laws, effort="quick")
    for check in checks.values():
        assert check.outcome == ("failed" if check.level == "must" else "warned"), (check.id, check.message)
        assert check.failure.case
        # A slip in the edit itself would prove nothing.
        assert "NameError" not in check.failure.got
    assert {check.failure.would_hold for check in checks.values()} - {""} == {WOULD_HOLD.get(fault.name)} - {None}
