"""The laws of the `ranks` contract, which run a diffusion trainer's loop on several data-parallel ranks.

They look for what one rank cannot show: ranks that wait for each other for ever, and a gradient that depends on the
number of ranks. A referee tracks each rank's collectives, so a deadlock is named without waiting for a timeout.
"""

from collections import Counter
from typing import Any

from trainconform.conformance.judging.expected import closest, require_step_count
from trainconform.conformance.judging.loop_pairs import ExpectedInLoop
from trainconform.contract.cases.loops import RanksCase
from trainconform.contract.policies import Declared, Ranks, Schedule, Split
from trainconform.fixtures.observe.ranks import OnRanks
from trainconform.fixtures.probes.ranks import FSDP, LOCKSTEP
from trainconform.fixtures.ranks.referee import Deadlock, GroupRun, name_ranks
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.trial import Remark, Trial, Violation, flag, relevant
from trainconform.reference import schedule

Running = Trial[RanksCase, OnRanks]


def _deadlock_violation(deadlock: Deadlock, expected: str) -> Violation:
    return Violation(
        f"deadlock at {deadlock.summary}",
        kind="deadlock",
        expected=expected,
        got="a job that hangs",
        line=deadlock.line,
        figures=[deadlock.figure],
    )


def _require_all_ranks_finish(run: GroupRun[Any]) -> None:
    if run.deadlock:
        raise _deadlock_violation(run.deadlock, "every rank in the same collective")
    if raised := run.first_raised:
        ranks = name_ranks([rank for rank, error in enumerate(run.raised) if error])
        summary = f"{ranks} {'refused' if raised.refusal else 'crashed on'} a valid input"
        expected = "every rank trains"
        raise Violation(summary, kind="no-answer", expected=expected, got=raised, evidence=run.raised, line=raised.line)


def _no_guard(declared: Declared) -> str | None:
    return None if declared.policy(Ranks).count_guard else "the trainer declares no count guard"


@law("ranks.same-collectives", LOCKSTEP, FSDP)
def test_all_ranks_issue_the_same_collectives(trial: Running) -> None:
    """All ranks issue the same collectives in the same order, and end each optimizer step together.

    The job hangs on every GPU until NCCL times out, or mixes one step's gradients into another's.

    Usually one rank has a micro-batch more, or skips one on a condition that only it sees.
    """
    relevant(trial.case.shards is None)
    _require_all_ranks_finish(trial.answer.run)


@law(
    "ranks.gradient", FSDP, presupposes=["gradient.oracle", "split.conserves", "split.equal", "ranks.same-collectives"]
)
def test_the_sharded_gradient_is_the_oracles(trial: Running) -> Remark:
    """The FSDP2 gradient, gathered, equals the oracle's over the pairs of that step.

    The update depends on the number of GPUs, or some ranks' pairs weigh more than others'.

    Usually each rank divides by its own pair count while the shards differ, or by the ranks once more.
    """
    case = trial.case
    remainder = trial.policy(Split).remainder
    # How padding is kept out of the gradient differs too much among trainers.
    relevant(case.shards is None and not (case.pairs % case.ranks and remainder == "pad"))
    _require_all_ranks_finish(trial.answer.run)
    seen = trial.answer.seen
    assert seen is not None
    # A pair is listed once for each rank that ran it, however many of that rank's forwards it was in.
    steps = [
        [pair for _, pair in {(forward.rank, row) for forward in step.forwards for row in forward.rows}]
        for step in seen.steps
    ]
    times = Counter(pair for step in steps for pair in step)
    may_drop = case.pairs % case.ranks if remainder == "drop" else 0
    if None in times or not all(steps) or max(times.values(), default=0) > 1 or case.pairs - len(times) > may_drop:
        expected = "each pair on one rank in one step" + (", but for a remainder" if may_drop else "")
        summary = "pairs are repeated or lost across the ranks"
        by_step = [sorted(step, key=str) for step in steps]
        flag(Violation(summary, kind="shares", expected=expected, got=f"by step: {by_step}", evidence=by_step))
    require_step_count(seen)
    return closest(
        ExpectedInLoop(seen, number, sorted(step.members), trial.declared).require(
            "the gathered gradient is not the oracle's"
        )
        for number, step in enumerate(seen.steps)
        if step.members
    )


@law("ranks.count-guard", LOCKSTEP, FSDP, unless=_no_guard)
def test_unequal_counts_make_every_rank_refuse(trial: Running) -> None:
    """Where the trainer compares micro-batch counts, unequal ones make every rank refuse, and equal ones none.

    The guard is the last thing between a bad split and a hung cluster.

    Usually only rank 0 raises, or each rank compares with one neighbour.
    """
    case = trial.case
    shards = case.shards or ()
    policy = trial.policy(Schedule)
    relevant(shards and all(schedule.fits(pairs, case.steps, case.micro_batch_size, policy) for pairs in shards))
    run = trial.answer.run
    if len(set(shards)) == 1:
        return _require_all_ranks_finish(run)
    counts = [len(schedule.sizes(pairs // case.steps, case.micro_batch_size)) for pairs in shards]
    relevant(len(set(counts)) > 1)
    expected = f"a refusal on every rank, as their micro-batch counts are {counts}"
    if run.deadlock:
        raise _deadlock_violation(run.deadlock, expected)
    if not_refusing := [rank for rank, raised in enumerate(run.raised) if not (raised and raised.refusal)]:
        summary = f"{name_ranks(not_refusing)} did not refuse"
        got = run.first_raised or "training"
        # If every rank crashes, the job at least stops.
        raise Violation(
            summary, kind="no-refusal", expected=expected, got=got, evidence=run.raised, only_warns=all(run.raised)
        )
    return None


@law("ranks.refuse-together", LOCKSTEP, FSDP, should=True)
def test_no_rank_refuses_alone(trial: Running) -> None:
    """No rank refuses while another waits in a collective.

    The one clear error is buried under the other ranks' timeouts, half an hour later.

    Usually a local check runs before the ranks have compared notes.
    """
    relevant(not trial.raised)
    run = trial.answer.run
    if run.deadlock and any(raised and raised.refusal for raised in run.raised):
        raise _deadlock_violation(run.deadlock, "every rank refuses, or none")
