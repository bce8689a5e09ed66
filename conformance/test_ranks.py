"""The loop on several ranks."""

from collections import Counter
from typing import Any

from trainconform.contract.cases.diffusion import RanksCase
from trainconform.contract.policies import Ranks
from trainconform.fixtures.engine.checks import law
from trainconform.fixtures.engine.probe import Setup
from trainconform.fixtures.engine.trial import Remark, Trial, Violation, relevant
from trainconform.fixtures.models.gradients import judge_gradients
from trainconform.fixtures.probes.ranks import FSDP, LOCKSTEP, Trained, fits, train_case
from trainconform.fixtures.ranks.referee import Deadlock, GroupRun, name_ranks
from trainconform.reference import schedule

Running = Trial[RanksCase, GroupRun[Any]]


def _hangs(deadlock: Deadlock, expected: str) -> Violation:
    summary = f"deadlock at {deadlock.summary}"
    return Violation(summary, expected=expected, got="a job that hangs", line=deadlock.line, figures=[deadlock.figure])


def _ran_through(run: GroupRun[Any]) -> None:
    if run.deadlock:
        raise _hangs(run.deadlock, "every rank in the same collective")
    if raised := run.first_raised:
        ranks = name_ranks([rank for rank, own in enumerate(run.raised) if own])
        summary = f"{ranks} {'refused' if raised.refusal else 'crashed on'} a valid input"
        raise Violation(summary, expected="every rank trains", got=raised, line=raised.line)


def _no_guard(setup: Setup) -> str | None:
    return None if setup.policy(Ranks).count_guard else "the trainer declares no count guard"


@law("ranks.same-collectives", LOCKSTEP, FSDP)
def test_all_ranks_issue_the_same_collectives(trial: Running) -> None:
    """All ranks issue the same collectives in the same order, and end each optimizer step together.

    The job hangs on every GPU until NCCL times out, or mixes one step's gradients into another's.

    Usually one rank has a micro-batch more, or skips one on a condition that only it sees.
    """
    relevant(trial.case.shards is None)
    _ran_through(trial.answer)


@law("ranks.gradient", FSDP)
def test_the_sharded_gradient_is_the_oracles(trial: Trial[RanksCase, GroupRun[Trained]]) -> Remark:
    """The FSDP2 gradient, gathered, equals the oracle's over the pairs of that step.

    The update depends on the number of GPUs, or some ranks' pairs weigh more than others'.

    Usually each rank divides by its own pair count while the shards differ, or by the ranks once more.
    """
    case = trial.case
    relevant(case.shards is None)
    _ran_through(trial.answer)
    ranks = [trained for trained in trial.answer.results if trained]
    steps = [[pair for own in step for pair in own] for step in zip(*(r.pairs for r in ranks), strict=True)]
    seen = Counter(pair for step in steps for pair in step)
    if None in seen or not all(steps) or max(seen.values(), default=0) > 1 or case.pairs - len(seen) >= case.ranks:
        expected = "each pair on one rank in one step, but for a remainder"
        raise Violation("pairs are repeated or lost across the ranks", expected=expected, got=f"by step: {steps}")
    members = [sorted(pair for pair in step if pair is not None) for step in steps]
    summary = "the gathered gradient is not the oracle's"
    remarks = [judge_gradients(trial.setup, train_case(case), r.gradients, summary, members=members) for r in ranks]
    return max(remarks, key=lambda remark: remark.weight)


@law("ranks.count-guard", LOCKSTEP, FSDP, unless=_no_guard)
def test_unequal_counts_make_every_rank_refuse(trial: Running) -> None:
    """Where the trainer compares micro-batch counts, unequal ones make every rank refuse, and equal ones none.

    The guard is the last thing between a bad split and a hung cluster.

    Usually only rank 0 raises, or each rank compares with one neighbour.
    """
    case, shards = trial.case, trial.case.shards or ()
    relevant(shards and all(fits(trial.setup, case, pairs) for pairs in shards))
    run = trial.answer
    if len(set(shards)) == 1:
        return _ran_through(run)
    counts = [len(schedule.sizes(pairs // case.steps, case.micro_batch_size)) for pairs in shards]
    relevant(len(set(counts)) > 1)
    expected = f"a refusal on every rank, as their micro-batch counts are {counts}"
    if run.deadlock:
        raise _hangs(run.deadlock, expected)
    if others := [rank for rank, raised in enumerate(run.raised) if not (raised and raised.refusal)]:
        raise Violation(f"{name_ranks(others)} did not refuse", expected=expected, got=run.first_raised or "training")
    return None


@law("ranks.refuse-together", LOCKSTEP, FSDP, should=True)
def test_no_rank_refuses_alone(trial: Running) -> None:
    """No rank refuses while another waits in a collective.

    The one clear error is buried under the other ranks' timeouts, half an hour later.

    Usually a local check runs before the ranks have compared notes.
    """
    relevant(not trial.raised)
    run = trial.answer
    if run.deadlock and any(raised and raised.refusal for raised in run.raised):
        raise _hangs(run.deadlock, "every rank refuses, or none")
