"""The laws of the `schedule` contract, in which a rank cuts its shard into optimizer steps and micro-batches.

A shard is one rank's share of the train pairs. A slip in these indices trains some pairs twice and others never, or
gives the ranks different numbers of micro-batches, which hangs the job. This has nothing to do with the noise schedule,
for which see `test_sigmas.py`.
"""

from trainconform.contract.cases.pairs import ScheduleCase, ShardedScheduleCase
from trainconform.contract.policies import Schedule
from trainconform.fixtures.probes.layouts import layout
from trainconform.fixtures.probes.schedule import PLANS, SHARDED_PLANS, Plan
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.trial import Trial, Violation, relevant
from trainconform.reference import schedule as oracle
from trainconform.reference.objection import Objection

Scheduling = Trial[ScheduleCase, Plan]


def _objection(trial: Scheduling) -> Objection | None:
    return oracle.forbidden(trial.case.pairs_per_step, trial.case.micro_batch_size, trial.policy(Schedule))


def _plan(trial: Scheduling) -> Plan:
    """Returns the trainer's plan. A case that the trainer must refuse is irrelevant."""
    relevant(not _objection(trial))
    return trial.answer


def _violation(trial: Scheduling, kind: str, summary: str, expected: object, got: object) -> Violation:
    pairs = range(trial.case.pairs_per_step * trial.case.steps)
    picture = layout("Pairs by step and micro-batch", trial.answer, among=pairs, row_label="step")
    return Violation(summary, kind=kind, expected=expected, got=got, figures=[picture])


@law("schedule.covers", PLANS)
def test_every_pair_is_in_one_micro_batch(trial: Scheduling) -> None:
    """Every pair is in exactly one micro-batch: no gap, no overlap.

    A pair in no micro-batch is never trained, and one in two counts twice.

    Usually the short tail is floored away, or its end is not cut at the step's.
    """
    got = sorted(pair for step in _plan(trial) for batch in step for pair in batch)
    total = trial.case.pairs_per_step * trial.case.steps
    if got != list(range(total)):
        raise _violation(
            trial, "shares", "the micro-batches leave a gap or overlap", f"each of {total} pairs once", got
        )


@law("schedule.offsets", PLANS)
def test_each_step_covers_its_own_pairs(trial: Scheduling) -> None:
    """With n pairs a step, step s covers [s·n, (s+1)·n), in absolute indices.

    Otherwise the first step's pairs are trained again and again, and the others never.

    Usually the indices are relative to the step.
    """
    got = [sorted({pair for batch in step for pair in batch}) for step in _plan(trial)]
    expected = [list(oracle.step_pairs(trial.case.pairs_per_step, step)) for step in range(trial.case.steps)]
    if got != expected:
        raise _violation(trial, "offsets", "a step covers other pairs than its own", expected, got)


@law("schedule.sizes", PLANS)
def test_micro_batches_have_the_asked_size(trial: Scheduling) -> None:
    """Every micro-batch has the asked size, but for a shorter last one in each step; `refuse` allows none.

    A larger micro-batch runs out of memory, and a ragged one is misweighted by a loop that assumes none.

    Usually the tail is merged into its neighbour, or the step is cut into even parts.
    """
    if objection := _objection(trial):
        return trial.must_refuse(objection)
    got = [[len(batch) for batch in step] for step in trial.answer]
    expected = [oracle.sizes(trial.case.pairs_per_step, trial.case.micro_batch_size)] * trial.case.steps
    if got != expected:
        raise _violation(trial, "sizes", "a micro-batch has a wrong size", f"sizes {expected}", got)
    return None


@law("schedule.equal-counts", SHARDED_PLANS)
def test_split_and_schedule_give_equal_counts(trial: Trial[ShardedScheduleCase, list[Plan]]) -> None:
    """The trainer's own split and schedule give every rank the same micro-batch count in every step.

    A rank that runs fewer leaves its peers waiting in a collective, and the job hangs.

    Usually the split hands out the remainder, and the schedule follows each shard's length.
    """
    counts = [[len(step) for step in plan] for plan in trial.answer]
    if any(rank_counts != counts[0] for rank_counts in counts):
        rows = [[batch for step in plan for batch in step] for plan in trial.answer]
        raise Violation(
            "ranks run different numbers of micro-batches",
            kind="counts",
            evidence=counts,
            expected="the same counts on every rank",
            got=f"counts by rank and step {counts}",
            figures=[layout("Each rank's micro-batches", rows, fault=lambda pair, batch: None)],
        )
