"""The laws of the `gradient` contract, which run a diffusion trainer's own training loop on a tiny model.

Each step of the data path can be right alone while the loop joins them wrongly, as by dividing by the wrong count. The
gradient is therefore recorded at each optimizer step, and compared with the oracle's. Several laws make that same
comparison on different cases, so that the id of a failing law points to the feature at fault.

In a trial's answer, `asked` is the run with the case's own settings, and `whole` has each step in one micro-batch.
"""

from trainconform.conformance.judging import drops
from trainconform.conformance.judging.expected import closest
from trainconform.conformance.judging.loop_pairs import expected_steps, require_same_gradients
from trainconform.contract.cases.loops import TrainCase
from trainconform.contract.policies import Gradient
from trainconform.fixtures.probes.gradient import CROSSED, EDGES, GUIDED, LOOP, UNEVEN, Runs
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.trial import Remark, Trial, Violation, relevant

Training = Trial[TrainCase, Runs]


def _each_step_is_the_oracles(trial: Training, summary: str = "the gradient is not the oracle's") -> Remark:
    return closest(expected.require(summary) for expected in expected_steps(trial.answer.asked, trial.declared))


@law("gradient.oracle", LOOP, presupposes=["flatten.alignment", "conditioning.padding", "sde.log-prob"])
def test_the_gradient_is_the_oracles(trial: Training) -> Remark:
    """A step's gradient is that of the sum of its pairs' losses, divided by their number.

    A wrong factor changes what gradient clipping does, and a wrong direction trains another objective.

    Usually the loss is divided by the wrong count, or twice.
    """
    return trial.once(_each_step_is_the_oracles)


@law("gradient.micro-batch-size", LOOP, narrows="gradient.oracle")
def test_the_gradient_does_not_depend_on_the_micro_batch_size(trial: Training) -> Remark:
    """The gradient is the same for every micro-batch size, with mixed text lengths inside a micro-batch.

    Pairs in a short micro-batch weigh more, and tuning for memory changes what is learned.

    Usually it is a mean of the micro-batches' means.
    """
    case = trial.case
    relevant(case.micro_batch_size < case.count(trial.policy(Gradient).unit) // case.steps)
    split, whole = trial.answer.asked, trial.answer.whole
    assert whole is not None
    summary = "the gradient differs from that of the whole step in one micro-batch"
    return require_same_gradients(split, whole, trial.declared, summary)


@law("gradient.steps", LOOP, narrows="gradient.oracle")
def test_each_step_sees_only_its_own_pairs(trial: Training) -> Remark:
    """Each optimizer step sees its own pairs, and nothing left from the one before.

    Early pairs are applied again in every later step.

    Usually `zero_grad` has moved out of the loop, or the loss is divided by the whole shard's size.
    """
    relevant(trial.case.steps > 1)
    return trial.once(_each_step_is_the_oracles)


@law("gradient.no-silent-drop", UNEVEN)
def test_pairs_that_fill_no_step_are_not_lost_in_silence(trial: Training) -> None:
    """A shard that does not divide into the optimizer steps is refused, trained whole, or cut with a warning.

    The same last pairs of every batch are generated, rewarded and never trained.

    Usually the step size is floored, and the remainder is never looked at.
    """
    remainder = trial.case.pairs % trial.case.steps
    relevant(remainder)
    if trial.declined():
        return
    trained = {pair for step in trial.answer.asked.steps for pair in step.members}
    lost = sorted(set(range(trial.case.pairs)) - trained)
    announced = drops.announcements(trial.warnings, usual=trial.answer.usual_warnings)
    if lost and not drops.is_announced(len(lost), announced, remainder=remainder):
        raise Violation(
            "pairs were dropped in silence",
            kind="silent-drop",
            expected="a refusal, or a warning that says what is dropped",
            got=f"pairs {lost} unused, and {drops.describe_warnings(trial.warnings)}",
            evidence=lost,
        )


@law("gradient.clipping", LOOP, narrows="gradient.oracle")
def test_ratios_and_advantages_are_clipped(trial: Training) -> Remark:
    """The gradient is right with ratios on both sides of the clip range, both signs of A, and A past its limit.

    Without the trust region one stale or extreme sample can wreck the policy.

    Usually min stands for max, or one side of a clamp is missing.
    """
    case = trial.case
    nears_the_clip = any(abs(sample.ratio - 1) > 0.75 * case.clip_range for sample in case.samples)
    relevant(nears_the_clip or any(abs(sample.advantage) > case.advantage_limit for sample in case.samples))
    return trial.once(_each_step_is_the_oracles)


@law("gradient.guidance", GUIDED, presupposes=["gradient.oracle", "guidance.formula", "guidance.joint-equals-split"])
def test_the_gradient_is_right_under_guidance(trial: Training) -> Remark:
    """The gradient is right without guidance, with split and joint guidance, with and without the rescale.

    Training optimises another policy than the one that samples.

    Usually the negative side is detached, or the loop switches guidance on at another scale.
    """
    return _each_step_is_the_oracles(trial, "the gradient under these guidance settings is not the oracle's")


@law("gradient.sample-identity", EDGES, presupposes=["gradient.oracle"])
def test_samples_are_not_told_apart_by_index_alone(trial: Training) -> Remark | None:
    """Two different prompts with the same sample index, or with none, are right or refused.

    One prompt's conditioning is used for another's latents.

    Usually a cheap path takes equal indices to mean one sample.
    """
    relevant(trial.case.indices != "distinct" and len(trial.case.samples) > 1)
    if trial.declined():
        return None
    return _each_step_is_the_oracles(trial, "samples that share an index get a wrong gradient")


@law("gradient.bf16", EDGES, presupposes=["gradient.oracle"])
def test_the_gradient_is_right_in_bf16(trial: Training) -> Remark:
    """The gradient equals the oracle's with a bf16 forward too, and on policy at a clip range of 1e-4.

    Real runs are in bf16, where a log-prob of low precision is noise beside the clip range.

    Usually an input is not cast, or the SDE step runs in the forward's dtype.
    """
    relevant(trial.case.bf16)
    if trial.case.tight_clip:
        return _each_step_is_the_oracles(trial, "in bf16, on policy and at a real clip range, the gradient is wrong")
    return _each_step_is_the_oracles(trial, "with a bf16 forward the gradient is not the oracle's")


@law("gradient.features", CROSSED, presupposes=["gradient.oracle", "gradient.guidance", "gradient.bf16"])
def test_the_gradient_is_right_where_features_meet(trial: Training) -> Remark:
    """The gradient is right wherever two features meet, such as guidance and bf16, and on a second rollout.

    A real job has all its features on at once, and trains on many rollouts.

    Usually a path for one feature forgets another, or something is kept from the rollout before.
    """
    return _each_step_is_the_oracles(trial, "with these features together the gradient is not the oracle's")
