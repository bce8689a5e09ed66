"""The laws of the `prompts` contract, which judge a K-repeat sampler.

It gives each of W ranks a batch of B prompts, so that each prompt that is drawn comes k times in all. Those k samples
form the group within which GRPO compares rewards, so a group of another size, or one that is split against the declared
policy, skews the advantages.
"""

from collections import Counter

from trainconform.contract.cases.fields import runs
from trainconform.contract.cases.samples import PromptsCase
from trainconform.contract.policies import Declared, Prompts
from trainconform.fixtures.probes.layouts import layout
from trainconform.fixtures.probes.prompts import BAD_REPEATS, BATCHES, LOADER, SHORT_DATA, Batch, Draws, Loaded
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.trial import Irrelevant, Trial, Violation, flag, relevant
from trainconform.reference import prompts as oracle
from trainconform.reports.figures import Layout

Drawing = Trial[PromptsCase, Draws]


def _indices(batches: list[Batch]) -> list[list[int]]:
    return [batch.indices for batch in batches]


def _drawn(trial: Drawing) -> list[list[int]]:
    """Returns each rank's prompts. A case that the sampler must refuse is irrelevant."""
    relevant(not oracle.forbidden(trial.case, trial.policy(Prompts)))
    return _indices(trial.answer.ranks)


def _picture(trial: Drawing, draws: Draws) -> list[Layout]:
    case = trial.case
    ranks = _indices(draws.ranks)
    counts = Counter(prompt for indices in ranks for prompt in indices)

    def fault(prompt: int, indices: list[int]) -> str | None:
        if not 0 <= prompt < case.prompts:
            return "invalid"
        if counts[prompt] > case.repeats:
            return "repeated"
        return (
            "split"
            if trial.policy(Prompts).placement == "one-rank" and indices.count(prompt) < counts[prompt]
            else None
        )

    return [layout("Prompts by rank", [[indices] for indices in ranks], fault=fault)]  # type: ignore[arg-type]


def _violation(trial: Drawing, kind: str, summary: str, expected: object, got: object, evidence: object) -> Violation:
    """Builds a violation. Keep the drawn prompts out of `evidence`, or a new way of shuffling would break pins."""
    figures = _picture(trial, trial.answer)
    return Violation(summary, kind=kind, expected=expected, got=got, evidence=evidence, figures=figures)


def _scattered(declared: Declared) -> str | None:
    return "groups are declared scattered" if declared.policy(Prompts).placement == "scattered" else None


@law("prompts.batch-size", BATCHES)
def test_every_rank_gets_a_full_batch(trial: Drawing) -> None:
    """Every rank gets B valid indices.

    A rank with a short batch runs fewer forwards, and the others wait for it.

    Usually a slice runs past the end of the drawn prompts.
    """
    ranks = _drawn(trial)
    case = trial.case
    sizes = [case.batch_size] * oracle.batches(case, trial.policy(Prompts))
    in_range = all(0 <= prompt < case.prompts for indices in ranks for prompt in indices)
    if not in_range or any(batch.sizes != sizes for batch in trial.answer.ranks):
        expected = f"{case.batch_size} indices below {case.prompts} on each rank"
        evidence = in_range, [batch.sizes for batch in trial.answer.ranks]
        raise _violation(trial, "sizes", "a rank's batch is short, long or out of range", expected, ranks, evidence)


@law("prompts.repeats", BATCHES)
def test_every_prompt_comes_k_times(trial: Drawing) -> None:
    """Over all ranks there are W·B/k different prompts, each exactly k times, but where `wrap` draws one twice.

    Groups of another size skew the advantages, and duplicates across ranks shrink the real batch.

    Usually prompts are drawn with replacement, or each rank shuffles with its own seed.
    """
    counts = tuple(Counter(prompt for indices in _drawn(trial) for prompt in indices).values())
    case = trial.case
    policy = trial.policy(Prompts)
    expected = (case.repeats,) * oracle.distinct_prompts(case, policy)
    twice = counts.count(2 * case.repeats)
    groups = counts.count(case.repeats) + 2 * twice
    if groups != len(expected) or sum(counts) != sum(expected) or twice > oracle.may_come_twice(case, policy):
        summary = "prompts do not come k times each"
        raise _violation(trial, "repeats", summary, f"counts {runs(expected)}", runs(counts), sorted(counts))


@law("prompts.one-rank", BATCHES, unless=_scattered)
def test_a_group_stays_on_one_rank(trial: Drawing) -> None:
    """Under `one-rank`, all k repeats of a prompt are on the same rank.

    A rank normalises rewards over a part of the group, and a part of one gets no advantage at all.

    Usually the repeats are shuffled before they are dealt to the ranks.
    """
    relevant(trial.case.ranks > 1 and trial.case.repeats > 1)
    ranks = _drawn(trial)
    rank_counts = Counter(prompt for indices in ranks for prompt in set(indices))
    apart = [prompt for prompt, count in rank_counts.items() if count > 1]
    is_cut = any(indices.count(prompt) % trial.case.repeats for prompt in apart for indices in ranks)
    if is_cut or len(apart) > oracle.may_come_twice(trial.case, trial.policy(Prompts)):
        summary = "a prompt's group is split across ranks"
        raise _violation(trial, "split-group", summary, "each prompt on one rank", ranks, sorted(rank_counts.values()))


@law("prompts.deterministic", BATCHES)
def test_seed_and_epoch_decide_the_batch(trial: Drawing) -> None:
    """Seed and epoch decide the batch, whatever each rank's global random state, and tags give the epoch.

    Ranks disagree on the draw, and a resumed run sees other data.

    Usually the global generator is used.
    """
    ranks, again = _drawn(trial), _indices(trial.answer.again)
    if ranks != again:
        flag(_violation(trial, "another-batch", "the same seed and epoch gave another batch", ranks, again, ()))
    tags = {tag for batch in trial.answer.ranks for tag in batch.tags}
    if tags - {trial.case.epoch}:
        raise _violation(trial, "tags", "the epoch tags do not give the epoch", trial.case.epoch, sorted(tags), tags)


@law("prompts.varies", BATCHES)
def test_the_batch_changes_with_epoch_and_seed(trial: Drawing) -> None:
    """The batch changes with the epoch and with the seed.

    The run trains on the same few prompts for ever.

    Usually the epoch never reaches the generator's seed.
    """
    prompts = {prompt for indices in _drawn(trial) for prompt in indices}
    for changed, other_draw in [("epoch", trial.answer.next_epoch), ("seed", trial.answer.next_seed)]:
        relevant(other_draw)
        if {prompt for batch in other_draw or [] for prompt in batch.indices} == prompts:
            summary = f"another {changed} gave the same prompts"
            flag(_violation(trial, f"ignores-{changed}", summary, "other prompts", sorted(prompts), ()))


@law("prompts.guards", SHORT_DATA, BAD_REPEATS)
def test_impossible_settings_are_refused(trial: Drawing) -> None:
    """It refuses too few prompts, k below `min_repeats`, and groups that do not fit their `span`. k ≤ 0 only warns.

    A short dataset leaves a rank empty, and the job hangs or trains on nothing.

    Usually a slice past the end silently gives fewer prompts.
    """
    if not (objection := oracle.forbidden(trial.case, trial.policy(Prompts))):
        raise Irrelevant
    trial.must_refuse(objection, nonsense=trial.case.is_nonsense(), figures=lambda draws: _picture(trial, draws))


@law("prompts.prefetch", LOADER, should=True)
def test_a_loader_gives_each_epoch_its_own_batch(trial: Trial[PromptsCase, Loaded]) -> None:
    """In a real `DataLoader` with the declared number of workers, epoch e trains on epoch e's batch.

    The first batch is trained several times, and every later one comes late.

    Usually the loader fetches ahead of `set_epoch`, and a stale batch lacks the tag by which the loop would skip it.
    """
    direct, loaded = map(_indices, trial.answer)
    if loaded != direct:
        picture = layout(
            "Prompts by epoch, as loaded", [[sorted(set(indices))] for indices in loaded], row_label="epoch"
        )
        summary = "the loader gave an epoch another epoch's batch"
        # A pin records which epoch's batch each epoch got.
        matches = [[batch == right for right in direct] for batch in loaded]
        raise Violation(summary, kind="stale-batch", expected=direct, got=loaded, evidence=matches, figures=[picture])
