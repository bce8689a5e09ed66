"""The trainer's own training loop."""

from trainconform.contract.cases.diffusion import TrainCase
from trainconform.fixtures.engine.checks import law
from trainconform.fixtures.engine.trial import Remark, Trial, Violation, relevant
from trainconform.fixtures.models.gradients import judge_gradients
from trainconform.fixtures.probes.gradient import EDGES, GUIDED, LOOP, UNEVEN, Gradients

Training = Trial[TrainCase, Gradients]


def _equals_oracle(trial: Training, summary: str) -> Remark:
    return judge_gradients(trial.setup, trial.case, trial.answer.asked, summary)


def _against_oracle(trial: Training) -> Remark:
    return _equals_oracle(trial, "the gradient is not the oracle's")


@law("gradient.oracle", LOOP)
def test_the_gradient_is_the_oracles(trial: Training) -> Remark:
    """A step's gradient is that of the sum of its pairs' losses, divided by their number.

    A wrong factor changes what gradient clipping does, and a wrong direction trains another objective.

    Usually the loss is divided by the wrong count, or twice.
    """
    return trial.once(_against_oracle)


@law("gradient.micro-batch-size", LOOP)
def test_the_gradient_does_not_depend_on_the_micro_batch_size(trial: Training) -> Remark:
    """The gradient is the same for every micro-batch size, with mixed text lengths inside a micro-batch.

    Pairs in a short micro-batch weigh more, and tuning for memory changes what is learned.

    Usually it is a mean of the micro-batches' means.
    """
    relevant(trial.case.micro_batch_size < trial.case.pairs // trial.case.steps)
    summary = "the gradient differs from that of the whole step in one micro-batch"
    return judge_gradients(trial.setup, trial.case, trial.answer.asked, summary, against=trial.answer.whole)


@law("gradient.steps", LOOP)
def test_each_step_sees_only_its_own_pairs(trial: Training) -> Remark:
    """Each optimizer step sees its own pairs, and nothing left from the one before.

    Early pairs are applied again in every later step.

    Usually `zero_grad` has moved out of the loop, or the loss is divided by the whole shard's size.
    """
    relevant(trial.case.steps > 1)
    return trial.once(_against_oracle)


@law("gradient.no-silent-drop", UNEVEN)
def test_pairs_that_fill_no_step_are_not_lost_in_silence(trial: Trial[TrainCase, set[int | None]]) -> None:
    """A shard that does not divide into the optimizer steps is refused, trained whole, or cut with a warning.

    The same last pairs of every batch are generated, rewarded and never trained.

    Usually the step size is floored, and the remainder is never looked at.
    """
    relevant(trial.case.pairs % trial.case.steps)
    if not (trial.declined() or trial.warnings) and (lost := sorted(set(range(trial.case.pairs)) - trial.answer)):
        raise Violation("pairs were dropped in silence", expected="a refusal or a warning", got=f"pairs {lost} unused")


@law("gradient.clipping", LOOP)
def test_ratios_and_advantages_are_clipped(trial: Training) -> Remark:
    """The gradient is right with ratios on both sides of the clip range, both signs of A, and A past its limit.

    Without the trust region one stale or extreme sample can wreck the policy.

    Usually min stands for max, or one side of a clamp is missing.
    """
    case = trial.case
    relevant(
        any(abs(s.ratio - 1) > 0.75 * case.clip_range or abs(s.advantage) > case.advantage_limit for s in case.samples)
    )
    return trial.once(_against_oracle)


@law("gradient.guidance", GUIDED)
def test_the_gradient_is_right_under_guidance(trial: Training) -> Remark:
    """The gradient is right without guidance, with split and joint guidance, with and without the rescale.

    Training optimises another policy than the one that samples.

    Usually the negative side is detached, or the loop switches guidance on at another scale.
    """
    return _equals_oracle(trial, "the gradient under these guidance settings is not the oracle's")


@law("gradient.sample-identity", EDGES)
def test_samples_are_not_told_apart_by_index_alone(trial: Training) -> Remark | None:
    """Two different prompts with the same sample index, or with none, are right or refused.

    One prompt's conditioning is used for another's latents.

    Usually a cheap path takes equal indices to mean one sample.
    """
    relevant(trial.case.indices != "distinct" and len(trial.case.samples) > 1)
    return None if trial.declined() else _equals_oracle(trial, "samples that share an index get a wrong gradient")


@law("gradient.bf16", EDGES)
def test_the_gradient_is_right_in_bf16(trial: Training) -> Remark:
    """The gradient equals the oracle's with a bf16 forward too.

    Real runs are in bf16, where a log-prob of low precision is noise beside the clip range.

    Usually an input is not cast, or the SDE step runs in the forward's dtype.
    """
    relevant(trial.case.bf16)
    return _equals_oracle(trial, "with a bf16 forward the gradient is not the oracle's")
