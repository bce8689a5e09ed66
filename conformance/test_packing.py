"""The laws of the `packing` contract, in which samples of different lengths go to steps, ranks and micro-batches.

A bad plan hangs the job, runs it out of memory or wastes samples, often only on a rare batch. Many plans are right, so
the laws check properties of the trainer's plan, and `reference/packing.py` says what it owes for each input.

A rollout is one episode, and may have several samples. To align a step is to give it a number of micro-batches that
divides evenly among the ranks, and into the groups of a virtual pipeline if there is one.
"""

import re
from collections.abc import Sequence
from itertools import accumulate

from trainconform.conformance.judging import drops
from trainconform.conformance.judging.applicability import only_where
from trainconform.contract.cases.fields import plural
from trainconform.contract.cases.samples import PackingCase
from trainconform.contract.policies import Packing
from trainconform.fixtures.probes.packing import PLANS
from trainconform.fixtures.probes.plans import Plan, Step, picture
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.trial import Irrelevant, Remark, Trial, Violation, flag, relevant
from trainconform.reference import packing as oracle
from trainconform.reference.objection import Objection

Packed = Trial[PackingCase, Plan]
_HAS_PIPELINE = only_where(Packing, lambda policy: policy.virtual_pipeline, "the trainer has no virtual pipeline")
_ENFORCES_CAP = only_where(Packing, lambda policy: policy.cap != "unenforced", "the cap is declared unenforced")
_REPORTS_STEP_SIZE = only_where(
    Packing, lambda policy: policy.reports_step_size and policy.planner == "central", "the packer reports no step size"
)
_DROPS_TO_ALIGN = only_where(Packing, oracle.may_drop, "the packer never drops to align")
_ALIGNS_CENTRALLY = only_where(
    Packing, lambda policy: policy.batching == "dynamic" and policy.planner == "central", "it aligns no steps centrally"
)


def _steps(trial: Packed) -> Sequence[Step]:
    """Returns the planned steps. A refusal or a crash is irrelevant here, since `packing.reachable` judges those."""
    if trial.raised or not (steps := trial.answer.steps):
        raise Irrelevant
    return steps


def _owed(trial: Packed) -> oracle.Owed:
    return oracle.owed(trial.case, trial.policy(Packing)) if trial.raised else trial.answer.owed


def _flag(trial: Packed, step: Step, kind: str, summary: str, expected: object, got: object) -> None:
    figure = picture(trial.case, _owed(trial), f"Step {step.number}, as packed", step.ranks, step.owed)
    evidence = step.number, step.ranks, step.size
    flag(Violation(summary, kind=kind, expected=expected, got=got, evidence=evidence, figures=[figure]))


@law("packing.equal-counts", *PLANS)
def test_every_rank_runs_as_many_micro_batches(trial: Packed) -> None:
    """Every rank runs the same number of micro-batches in every step.

    A rank that runs fewer leaves its peers waiting in a collective, and the job hangs.

    Usually each rank packs its own samples and the counts are never compared.
    """
    for step in _steps(trial):
        if len(step.counts) != trial.case.ranks or min(step.counts) != max(step.counts):
            expected = f"the same count on each of {trial.case.ranks} ranks"
            _flag(trial, step, "counts", "ranks run different numbers of micro-batches", expected, step.counts)


@law("packing.aligned", *PLANS, unless=_HAS_PIPELINE)
def test_the_count_fits_the_virtual_pipeline(trial: Packed) -> None:
    """Under a virtual pipeline, each rank's micro-batch count is a multiple of the group size.

    An interleaved pipeline schedule asserts or hangs on any other count.

    Usually the count is aligned to the ranks alone.
    """
    relevant(trial.case.virtual_pipeline > 1)
    for step in _steps(trial):
        if any(count % trial.case.group_size for count in step.counts):
            expected = f"multiples of {trial.case.group_size}"
            _flag(trial, step, "unaligned", "a micro-batch count does not fit the pipeline", expected, step.counts)


@law("packing.non-empty", *PLANS)
def test_no_micro_batch_is_empty(trial: Packed) -> None:
    """No micro-batch is empty.

    An empty forward crashes or gives NaN, and a rank that skips it misses its collectives.

    Usually the count is aligned by adding empty bins.
    """
    for step in _steps(trial):
        if not all(step.batches):
            _flag(trial, step, "empty", "a micro-batch is empty", "at least one sample in each", step.ranks)


@law("packing.conserves", *PLANS)
def test_every_kept_sample_is_placed_once(trial: Packed) -> None:
    """Every kept sample is placed once, in its own step.

    A repeated sample counts twice, and one in another step is weighed by the wrong step size.

    Usually an index local to the step is taken for a global one, or bins are padded with copies.
    """
    for step in _steps(trial):
        if step.placed and not step.owed.rollouts:
            expected = f"{plural(step.number, 'step')}, unless the policy is leftover = short-step"
            _flag(trial, step, "extra-step", "there is a step beyond the whole ones", expected, step.ranks)
        if step.placements > len(step.placed) or step.strangers:
            expected = f"at most once each: samples {[sample for rollout in step.owed.rollouts for sample in rollout]}"
            _flag(trial, step, "shares", "a sample is repeated or not of this step", expected, step.ranks)


@law("packing.whole-rollouts", *PLANS)
def test_rollouts_are_kept_whole_and_in_order(trial: Packed) -> None:
    """A rollout is kept or dropped whole, and what a step keeps is a prefix of its rollouts.

    Half a rollout is trained with the weight of a whole one.

    Usually trailing samples are dropped, and not trailing rollouts.
    """
    for step in _steps(trial):
        if not step.is_prefix:
            expected = f"the first few of the rollouts {step.owed.rollouts}"
            got = f"samples {sorted(step.placed)}"
            _flag(trial, step, "no-prefix", "what was kept is no prefix of whole rollouts", expected, got)


@law("packing.cap", *PLANS, unless=_ENFORCES_CAP)
def test_no_micro_batch_is_over_the_cap(trial: Packed) -> None:
    """No micro-batch is over the token cap or the static size, but for an oversize sample that sits alone.

    The run dies out of memory on some unlucky batch, hours in.

    Usually bins are balanced after their number was chosen, and their sums are not checked again.
    """
    steps = _steps(trial)
    size = trial.case.micro_batch_size
    cap = trial.answer.owed.cap
    is_hard = trial.policy(Packing).cap == "hard"
    for step in steps:
        if size is not None:
            sizes = list(map(len, step.batches))
            if max(sizes, default=0) > size:
                _flag(trial, step, "too-large", "a micro-batch is too large", f"at most {size} samples", sizes)
        elif not step.strangers:
            sums = [sum(trial.case.lengths[sample] for sample in batch) for batch in step.batches]
            over_cap = [batch for batch, tokens in zip(step.batches, sums, strict=True) if tokens > cap]
            if any(is_hard or len(batch) > 1 for batch in over_cap):
                _flag(trial, step, "over-cap", "a micro-batch is over the cap", f"at most {cap} tokens", f"sums {sums}")


@law("packing.reachable", *PLANS)
def test_a_schedule_comes_back_where_one_exists(trial: Packed) -> None:
    """A schedule comes back whenever the policy lets one exist, and a refusal where it cannot.

    The job dies in mid-run, on the first batch whose samples are all long.

    Usually the count is rounded up past the number of samples, and nothing is dropped to reach it.
    """
    owed = _owed(trial)
    if trial.raised and not owed.may_refuse:
        verb = "refused" if trial.raised.refusal else "crashed"
        kept = ", ".join(
            f"the first {plural(step.keep, 'rollout')} of step {number}" for number, step in enumerate(owed.steps[:4])
        )
        expected = f"a schedule that keeps {kept}"
        violation = trial.unanswered(f"a schedule exists, but the trainer {verb}", expected, kind="no-answer")
        example = oracle.example(trial.case, owed, owed.steps[0], trial.policy(Packing))
        violation.figures = [picture(trial.case, owed, "A schedule that exists for step 0", example, owed.steps[0])]
        raise violation
    if trial.raised or owed.must_refuse:
        trial.must_refuse(owed.must_refuse or Objection("optional", "an input that it may refuse"))
    elif (got := sum(bool(step.placed) for step in trial.answer.steps)) < owed.least_steps:
        summary = "a whole step came back without samples"
        raise Violation(summary, kind="empty-step", expected=plural(owed.least_steps, "step"), got=got)


@law("packing.minimal-drop", *PLANS)
def test_no_more_is_dropped_than_alignment_needs(trial: Packed) -> Remark | None:
    """The kept prefix is the longest that can be aligned, and nothing is dropped on the static path.

    Every dropped rollout was generated and rewarded for nothing.

    Usually the sample count is floored to a multiple, where splitting bins would have kept all.
    """
    remark = None
    for step in _steps(trial):
        total = len(step.owed.rollouts)
        if step.kept < total:
            least = step.owed.keep if oracle.may_drop(trial.policy(Packing)) else total
            if step.kept < least:
                expected = f"at least {least} of {total} rollouts kept"
                _flag(trial, step, "needless-drop", "more rollouts were dropped than needed", expected, step.kept)
            remark = Remark(total - step.kept, f"lawful, but a step keeps only {step.kept} of {total} rollouts")
    return remark


@law("packing.step-size", *PLANS, unless=_REPORTS_STEP_SIZE)
def test_the_step_size_counts_the_kept_rollouts(trial: Packed) -> None:
    """The step size reported for loss scaling is the number of rollouts kept.

    After a drop the loss is divided by too much, so the gradient shrinks.

    Usually the configured batch size is reported, whatever was dropped.
    """
    for step in _steps(trial):
        if step.size is None:
            raise ValueError("the adapter gives no PlannedStep.size; give it, or declare reports_step_size=False")
        if step.owed.rollouts and step.is_prefix and step.size != step.kept:
            _flag(trial, step, "step-size", "the reported step size is not what was kept", step.kept, step.size)


@law("packing.announces-drop", *PLANS, unless=_DROPS_TO_ALIGN)
def test_a_drop_to_align_is_announced(trial: Packed) -> None:
    """A warning appears when rollouts are dropped to align, and only then.

    Most of a batch can go unnoticed, step after step.

    Usually the drop is logged at debug level, or the warning has no condition.
    """
    short = [step for step in _steps(trial) if step.kept < len(step.owed.rollouts)]
    dropped = sum(len(step.owed.rollouts) - step.kept for step in short)
    announced = drops.announcements(trial.warnings)
    # Whether so many had to go is for `packing.minimal-drop` to say.
    if short and not drops.is_announced(dropped, announced, remainder=dropped):
        summary = "rollouts were dropped in silence"
        expected = "a warning that says what is dropped"
        _flag(trial, short[0], "silent-drop", summary, expected, drops.describe_warnings(trial.warnings))
    # Leftover rollouts and oversize samples are other fair reasons to warn.
    if announced and not (short or trial.answer.owed.leftover or trial.answer.owed.oversize):
        summary = "a warning came though nothing was dropped"
        raise Violation(summary, kind="needless-warning", expected="no warning", got=announced[0].text)


@law("packing.actionable-refusal", *PLANS, should=True, unless=_ALIGNS_CENTRALLY)
def test_an_unreachable_alignment_is_explained(trial: Packed) -> None:
    """An alignment that cannot be reached is a `ValueError` that gives the step, the sample count and `align`.

    Without those numbers an operator cannot tell which setting to change.

    Usually it is a bare assertion.
    """
    if not (raised := trial.raised):
        raise Irrelevant
    owed = _owed(trial)
    stuck = [(number, step) for number, step in enumerate(owed.steps) if not step.keep]
    relevant(stuck and not (owed.oversize and trial.policy(Packing).cap == "hard"))
    in_message = set(map(int, re.findall(r"\d{1,9}", raised.message)))
    # The message may count steps from 0 or from 1, and may give the samples of any prefix of the step's rollouts.
    names_a_step = any(
        {number, number + 1} & in_message and set(accumulate(map(len, step.rollouts))) & in_message
        for number, step in stuck
    )
    if not (raised.refusal and raised.value_error and names_a_step and owed.align in in_message):
        expected = f"a ValueError that gives step {stuck[0][0]}, its sample count, and the alignment {owed.align}"
        raise trial.unanswered("the refusal does not tell what to change", expected, kind="unexplained")
