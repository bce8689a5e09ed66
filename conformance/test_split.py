"""The laws of the `split` contract, in which a trainer deals its train pairs to the data-parallel ranks.

Each rank's share is called its shard. Unequal shards can hang the job, and overlapping ones train a pair twice. Correct
trainers differ in their layout, which is which pairs go to which rank, and in what they do with a remainder, so the
laws follow the declared policy on both.
"""

from itertools import chain

from trainconform.conformance.judging import drops
from trainconform.conformance.judging.applicability import only_where
from trainconform.conformance.judging.tolerance import identical
from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.cases.pairs import SplitCase
from trainconform.contract.policies import Split
from trainconform.fixtures.probes.layouts import layout
from trainconform.fixtures.probes.split import SHARDS, Shards, table
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.trial import Trial, Violation, flag, relevant
from trainconform.reference import split as oracle
from trainconform.reference.objection import Objection
from trainconform.reports.figures import Layout

Splitting = Trial[SplitCase, Shards]
_HAS_A_LAYOUT = only_where(Split, lambda policy: policy.layout != "any", "any layout is declared")
_MAY_DROP = only_where(Split, lambda policy: policy.remainder in ("drop", "refuse"), "nothing is dropped")
_CARRIES_SCHEDULE = only_where(Split, lambda policy: policy.carries_schedule, "the shards carry no schedule")


def _objection(trial: Splitting) -> Objection | None:
    return oracle.forbidden(trial.case.pairs, trial.case.ranks, trial.policy(Split))


def _shards(trial: Splitting) -> list[list[int]]:
    """Returns each rank's pairs. A case that the trainer must refuse is irrelevant."""
    relevant(not _objection(trial))
    return [list(shard.pairs) for shard in trial.answer]


def _picture(trial: Splitting) -> list[Layout]:
    return [layout("Pairs by rank", [[list(shard.pairs)] for shard in trial.answer], among=range(trial.case.pairs))]


def _violation(trial: Splitting, kind: str, summary: str, expected: object, got: object) -> Violation:
    return Violation(summary, kind=kind, expected=expected, got=got, evidence=_shards(trial), figures=_picture(trial))


@law("split.equal", SHARDS)
def test_every_rank_gets_as_many_pairs(trial: Splitting) -> None:
    """Every rank gets the same number of pairs, or under `uneven` at least one.

    A rank with more runs more collectives and the job hangs, or its pairs silently weigh less.

    Usually the remainder is handed to the first or the last ranks.
    """
    sizes = tuple(map(len, _shards(trial)))
    case = trial.case
    policy = trial.policy(Split)
    is_uneven = policy.remainder == "uneven"
    if len(sizes) != case.ranks or (0 in sizes if is_uneven else len(set(sizes)) > 1):
        each = "some pairs" if is_uneven else plural(max(oracle.shares(case.pairs, case.ranks, policy)), "pair")
        summary = "a rank has no shard" if is_uneven else "the shards are not equal"
        expected = f"{each} on each of {case.ranks} ranks"
        raise _violation(trial, "shard-sizes", summary, expected, runs(sizes))


@law("split.conserves", SHARDS)
def test_no_pair_is_invented_repeated_or_lost(trial: Splitting) -> None:
    """No pair is invented, repeated or lost, but for the n mod ranks that `drop` leaves out or `pad` makes up.

    A repeated pair counts twice in the gradient, and a lost one wastes its rollout.

    Usually the shards are padded by wrapping around, or the slices overlap.
    """
    got = sorted(pair for shard in _shards(trial) for pair in shard)
    case = trial.case
    policy = trial.policy(Split)
    kept = oracle.kept(case.pairs, case.ranks, policy)
    padding = -case.pairs % case.ranks if policy.remainder == "pad" else 0
    among = range(case.pairs if policy.layout == "any" else kept)
    if len(set(got)) != kept or len(got) > kept + padding or not set(got) <= set(among):
        expected = f"each of {kept} pairs once" if policy.layout == "any" else f"each of the first {kept} pairs once"
        if padding:
            expected += f", and {padding} more as padding"
        raise _violation(trial, "shares", "pairs are repeated or lost", expected, runs(tuple(got)))


@law("split.layout", SHARDS, unless=_HAS_A_LAYOUT)
def test_pairs_go_where_the_layout_says(trial: Splitting) -> None:
    """Under `contiguous` rank r gets the r-th block of pairs, in order; under `strided` every ranks-th pair from r.

    The layout decides which pairs share an optimizer step, so another one is another experiment.

    Usually the layout was changed, and the declared policy was not.
    """
    got = _shards(trial)
    case = trial.case
    policy = trial.policy(Split)
    shares = oracle.shares(case.pairs, case.ranks, policy)
    sizes = list(map(len, got)) if policy.remainder == "uneven" else [max(shares)] * case.ranks
    expected = oracle.shards(case.pairs, sizes, policy)
    if list(map(len, got)) != sizes or any(
        place not in (pair, None) for place, pair in zip(chain(*expected), chain(*got), strict=True)
    ):
        raise _violation(trial, "layout", f"the layout is not {policy.layout}", expected, got)


@law("split.announces-drop", SHARDS, unless=_MAY_DROP)
def test_a_drop_is_announced(trial: Splitting) -> None:
    """A warning appears when pairs are dropped, and only then.

    A silent drop wastes the same samples' rollouts in every batch, and a constant warning gets ignored.

    Usually the warning was lowered to info, or its condition was lost.
    """
    case = trial.case
    dropped = case.pairs - len({pair for shard in _shards(trial) for pair in shard})
    announced = drops.announcements(trial.warnings)
    remainder = case.pairs % case.ranks
    if dropped and not drops.is_announced(
        dropped, announced, remainder=remainder, pairs_per_sample=case.pairs_per_sample
    ):
        summary = "pairs were dropped in silence"
        expected = "a warning that says what is dropped"
        raise _violation(trial, "silent-drop", summary, expected, drops.describe_warnings(trial.warnings))
    if announced and not dropped:
        summary = "a warning came though nothing was dropped"
        raise Violation(summary, kind="needless-warning", expected="no warning", got=announced[0].text)


@law("split.metadata", SHARDS, unless=_CARRIES_SCHEDULE)
def test_every_shard_carries_the_schedule(trial: Splitting) -> None:
    """Every shard carries the timesteps, and the sigmas when there are any.

    A rank without the sigmas falls back on t/1000, and scores its pairs with another schedule.

    Usually the shard is built from a list of keys that lacks one.
    """
    relevant(_shards(trial))
    for rank, shard in enumerate(trial.answer):
        for name, expected in zip(("timesteps", "sigmas"), table(trial.case), strict=True):
            if not identical(got := getattr(shard, name), expected):
                summary = f"the shard of rank {rank} has wrong {name}"
                flag(Violation(summary, kind=name, expected=expected, got=got, evidence=(rank, got)))


@law("split.guards", SHARDS)
def test_impossible_splits_are_refused(trial: Splitting) -> None:
    """Fewer pairs than ranks are refused, unless padded; n = ranks and one rank are accepted. Ranks ≤ 0 only warn.

    An empty shard trains on nothing, or leaves the other ranks waiting.

    Usually the guard is missing, or has ≤ for <.
    """
    if objection := _objection(trial):
        trial.must_refuse(objection, nonsense=trial.case.is_nonsense())
    else:
        relevant(trial.case.ranks in (1, trial.case.pairs))
        # Asking for the shards is a violation if the trainer has refused.
        _shards(trial)
