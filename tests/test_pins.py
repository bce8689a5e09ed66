"""Tests that a pin, the fingerprint of a known failure, depends on all that the fault does and on no wording.

Whole runs with pins are in test_known_failures.py.
"""

import runpy

import pytest
import torch

from tests.forks import Fork, edited_example, write_fork
from trainconform.conformance import all_laws
from trainconform.contract.cases.loops import TrainCase, usual_samples
from trainconform.contract.recipe import Recipe
from trainconform.contract.scenario import Scenario
from trainconform.fixtures.jobs.diffusion import planning
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.outcome import KnownFailure, conclude
from trainconform.fixtures.sweeps.pins import ViolationSummary
from trainconform.fixtures.sweeps.probe import Options
from trainconform.fixtures.sweeps.trial import Violation
from trainconform.runner.known import apply_known_failures


def judged(adapter, law_id, pinned=None, *, case=None, strict=False, **options):
    """Runs a law and returns its check. The pins of the check `pinned` are declared as its known failure."""
    law = all_laws()[law_id]
    examination = Examination(adapter, Options(may_fork=True, surveyed=[law_id], **options), selected=[law_id])
    sweeps = [examination.sweep(probe, "cpu", case and ("default", case)) for probe in law.probes]
    known = {mode: KnownFailure("soon", pins) for mode, pins in pinned.pins.items()} if pinned else {}
    check, finding = conclude(law, "cpu", sweeps, known, strict=strict)
    if known:
        apply_known_failures(check, finding, known)
    return check


@pytest.fixture
def fork(tmp_path_factory):
    return lambda *edits: Fork(write_fork(tmp_path_factory.mktemp("fork"), *edits))


def weighted(factor):
    return "loop", "(losses.sum() / pairs_per_step)", f"({factor} * losses.sum() / pairs_per_step)"


def test_a_pinned_gradient_hides_no_other_in_its_step_or_a_later_one(fork):
    case = TrainCase(usual_samples(4), steps=2)
    pinned = judged(fork(weighted(2)), "gradient.oracle", case=case)

    def outcome(factor):
        return judged(fork(weighted(factor)), "gradient.oracle", pinned, case=case).outcome

    assert outcome(2.000001) == "known-failure"
    assert [outcome(2.03), outcome("(2 if step is plan[0] else -1)")] == ["failed", "failed"]


def test_a_pinned_launch_hides_no_fault_in_a_later_rollout(tmp_path):
    def toy(name, backward):
        folder = edited_example("toy_launch", tmp_path / name, ("train.py", "(loss / (args", backward))
        return runpy.run_path(str(folder / "adapter.py"))["Toy"](source=folder)

    pinned = judged(toy("pinned", "(loss * (1 + step) / (args"), "launch.gradient")
    refactored = toy("refactored", "loss = loss / 3 + loss / 3 * step\n                (3 * loss / (args")
    assert judged(refactored, "launch.gradient", pinned).outcome == "known-failure"
    later = judged(toy("later", "(loss * (1 + step * (1 + (iteration == 2))) / (args"), "launch.gradient", pinned)
    assert later.outcome == "failed" and "another result" in later.message and "rollout 2" in later.message


def raising(message):
    return (
        "schedule",
        "first = step * pairs_per_step",
        f"first = step * pairs_per_step\n        assert step < 1, {message!r}",
    )


def test_a_pin_holds_neither_our_words_nor_the_trainers(fork, monkeypatch):
    pinned, real = judged(fork(raising("one step only")), "schedule.offsets"), Violation.__init__
    monkeypatch.setattr(Violation, "__init__", lambda self, summary, **rest: real(self, "in other words", **rest))
    check = judged(fork(raising("no 2nd step")), "schedule.offsets", pinned)
    assert (check.outcome, check.message) == ("known-failure", "in other words")


@pytest.mark.parametrize("options", [{"seed": 5}, {"effort": "quick"}], ids=str)
def test_at_another_seed_or_effort_a_pin_excuses_no_more(options, fork):
    def starting_at(step):
        return fork(("schedule", "first = step * pairs_per_step", f"first = {step} * pairs_per_step"))

    pinned = judged(starting_at("min(step, 1)"), "schedule.offsets")
    assert judged(starting_at("min(step, 1)"), "schedule.offsets", pinned, **options).outcome == "known-failure"
    assert judged(starting_at("0"), "schedule.offsets", pinned, **options).outcome == "failed"


def test_a_scenario_that_was_added_is_not_excused_by_an_earlier_pin(fork):
    adapter = fork(("schedule", "first = step * pairs_per_step", "first = 0"))
    added = [Scenario(name="added", ranks=1, prompts=840, steps=4, micro_batch_size=7)]
    pinned = judged(adapter, "schedule.offsets")
    assert judged(adapter, "schedule.offsets", pinned, scenarios=added).outcome == "failed"


def test_under_strict_a_pinned_failure_hides_no_new_warning(fork):
    no_guard = "pairs", "if share == 0:", "if False:"
    pinned = judged(fork(no_guard), "split.guards")
    worse = fork(no_guard, ("pairs", "if ranks < 1:", "if False:"))
    assert judged(worse, "split.guards", pinned).outcome == "known-failure"
    assert judged(worse, "split.guards", pinned, strict=True).outcome != "known-failure"


def test_another_cpus_rounding_seldom_changes_the_norm_limit_of_a_launch():
    limits = [planning.exact(Recipe(max_grad_norm=1), 0.1 * 1.003**step).max_grad_norm for step in range(200)]
    assert len(set(limits)) <= 3


def test_an_error_at_the_tolerance_may_come_and_go_and_a_large_one_drowns_no_other():
    def results(*sizes):
        found, direction = ViolationSummary(), torch.linspace(-1, 2, 1000) / torch.linspace(-1, 2, 1000).norm()
        for case, size in enumerate(sizes):
            found.add(case, [Violation("wrong", evidence=Deviation(size * direction, 1e-5))])
        return found

    assert results(0.01, 1.1e-5).difference_from(str(results(0.01))) is None
    assert results(0.01).difference_from(str(results(0.01, 1.1e-5))) is None
    assert results(1e6, 0.5).difference_from(str(results(1e6, 0.1)))
