"""Pairs to data-parallel ranks."""

from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.cases.pairs import SplitCase
from trainconform.contract.policies import Split
from trainconform.fixtures.engine.checks import law
from trainconform.fixtures.engine.trial import Trial, Violation, relevant
from trainconform.fixtures.models.tolerance import identical
from trainconform.fixtures.probes.layouts import layout
from trainconform.fixtures.probes.split import SHARDS, Shards, table
from trainconform.reference import split as oracle
from trainconform.reports.figures import Layout

Splitting = Trial[SplitCase, Shards]


def _objection(trial: Splitting) -> str | None:
    return oracle.forbidden(trial.case.pairs, trial.case.ranks, trial.policy(Split))


def _shards(trial: Splitting) -> list[list[int]]:
    relevant(not _objection(trial))
    return [list(shard.pairs) for shard in trial.answer]


def _picture(trial: Splitting) -> list[Layout]:
    return [layout("Pairs by rank", [[list(shard.pairs)] for shard in trial.answer], among=range(trial.case.pairs))]


@law("split.equal", SHARDS)
def test_every_rank_gets_as_many_pairs(trial: Splitting) -> None:
    """Every rank gets the same number of pairs.

    A rank with more runs more collectives and the job hangs, or its pairs silently weigh less.

    Usually the remainder is handed to the first or the last ranks.
    """
    sizes = tuple(map(len, _shards(trial)))
    if len(sizes) != trial.case.ranks or len(set(sizes)) > 1:
        expected = f"{plural(trial.case.pairs // trial.case.ranks, 'pair')} on each of {trial.case.ranks} ranks"
        raise Violation("the shards are not equal", expected=expected, got=runs(sizes), figures=_picture(trial))


@law("split.conserves", SHARDS)
def test_no_pair_is_invented_repeated_or_lost(trial: Splitting) -> None:
    """No pair is invented or repeated, and exactly the last n mod ranks pairs are dropped.

    A repeated pair counts twice in the gradient, and a lost one wastes its rollout.

    Usually the shards are padded by wrapping around, or the slices overlap.
    """
    got = sorted(pair for shard in _shards(trial) for pair in shard)
    kept = trial.case.pairs - trial.case.pairs % trial.case.ranks
    if got != list(range(kept)):
        expected = f"each of the first {kept} pairs once"
        raise Violation("pairs are repeated or lost", expected=expected, got=runs(tuple(got)), figures=_picture(trial))


@law("split.layout", SHARDS)
def test_pairs_go_where_the_layout_says(trial: Splitting) -> None:
    """Under `contiguous` rank r gets the r-th block of pairs, in order; under `strided` every ranks-th pair from r.

    The layout decides which pairs share an optimizer step, so another one is another experiment.

    Usually the layout was changed, and the declared policy was not.
    """
    got, policy = _shards(trial), trial.policy(Split)
    expected = oracle.shards(trial.case.pairs, trial.case.ranks, policy)
    if got != expected:
        raise Violation(f"the layout is not {policy.layout}", expected=expected, got=got, figures=_picture(trial))


@law("split.announces-drop", SHARDS)
def test_a_drop_is_announced(trial: Splitting) -> None:
    """A warning appears when pairs are dropped, and only then.

    A silent drop wastes the same samples' rollouts in every batch, and a constant warning gets ignored.

    Usually the warning was lowered to info, or its condition was lost.
    """
    dropped = trial.case.pairs - len({pair for shard in _shards(trial) for pair in shard})
    if dropped and not trial.warnings:
        raise Violation("pairs were dropped in silence", expected="a warning", got="none", figures=_picture(trial))
    if trial.warnings and not dropped:
        raise Violation("a warning came though nothing was dropped", expected="no warning", got=trial.warnings[0])


@law("split.metadata", SHARDS)
def test_every_shard_carries_the_schedule(trial: Splitting) -> None:
    """Every shard carries the timesteps, and the sigmas when there are any.

    A rank without the sigmas falls back on t/1000, and scores its pairs with another schedule.

    Usually the shard is built from a list of keys that lacks one.
    """
    relevant(_shards(trial))
    for rank, shard in enumerate(trial.answer):
        for name, expected in zip(("timesteps", "sigmas"), table(trial.case), strict=True):
            if not identical(got := getattr(shard, name), expected):
                raise Violation(f"the shard of rank {rank} has wrong {name}", expected=expected, got=got)


@law("split.guards", SHARDS)
def test_impossible_splits_are_refused(trial: Splitting) -> None:
    """Fewer pairs than ranks, and ranks ≤ 0, are refused; n = ranks and one rank are accepted.

    An empty shard trains on nothing, or leaves the other ranks waiting.

    Usually the guard is missing, or has ≤ for <.
    """
    if objection := _objection(trial):
        trial.must_refuse(objection)
    else:
        relevant(trial.case.ranks in (1, trial.case.pairs))
        _shards(trial)
