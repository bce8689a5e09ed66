"""Tests the laws on a model family other than the default."""

import pytest

from tests.broken import all_faults
from tests.forks import Fork, Sd3Fork, examine, with_outcome, write_fork
from trainconform.adapters import Reference

POOLED = '"pooled_projections": torch.stack(pooled)'


def test_a_trainer_that_declares_sd3_alone_holds_every_law_on_it(tmp_path):
    checks = examine(Sd3Fork(write_fork(tmp_path)), "conditioning", "guidance", "gradient", "ranks")
    assert set(checks) - with_outcome(checks, "passed") == {"conditioning.mixed-shapes"}
    assert checks["conditioning.mixed-shapes"].outcome == "not-applicable"


@pytest.mark.parametrize(
    ("laws", "edit"),
    [
        ("gradient.oracle gradient.bf16", ("conditioning", " if text.pooled is None else timesteps", "")),
        (
            "conditioning.collate conditioning.padding conditioning.batch-size guidance.joint-order",
            ("conditioning", POOLED, POOLED.replace("(pooled)", "(pooled[:1] * len(pooled))")),
        ),
        ("conditioning.expand gradient.oracle", ("conditioning", POOLED, POOLED + " * 0")),
    ],
    ids=["timestep scaled", "one pooled embedding for all", "no pooled embedding"],
)
def test_a_fault_of_sd3_fails_on_it_and_not_on_the_default(laws, edit, tmp_path):
    fork, laws = write_fork(tmp_path, edit), laws.split()
    assert with_outcome(examine(Sd3Fork(fork), *laws), "failed") == set(laws)
    assert with_outcome(examine(Fork(fork), *laws), "passed") == set(laws)


@pytest.mark.parametrize("name", ["mean of means", "negative side detached", "halves swapped", "optimistic bound"])
def test_a_fault_of_the_loop_shows_on_sd3_too(name, tmp_path):
    fault = all_faults()[name]
    assert with_outcome(examine(Sd3Fork(write_fork(tmp_path, *fault.edits)), *fault.laws), "failed") == set(fault.laws)


@pytest.mark.parametrize(("name", "words"), [("sd-3", "did you mean 'sd3'"), ("causal", "no family of diffusion")])
def test_a_family_that_does_not_exist_is_an_error(name, words):
    (check,) = examine(Reference(), "gradient.oracle", overrides={"gradient.family": name}).values()
    assert check.outcome == "error" and words in check.message
