"""The laws of the `guidance` contract, in which a trainer combines the outputs for a positive and a negative text.

This is classifier-free guidance, and the two texts are the prompt and the negative prompt, also called its two sides.
Training must combine them as sampling did, or it optimises another policy than the one that samples. A joint batch runs
both sides in one forward, and split guidance runs them in two.
"""

from __future__ import annotations

from trainconform.conformance.judging import tolerance
from trainconform.conformance.judging.expected import closest
from trainconform.conformance.judging.loop_pairs import expected_steps, require_same_gradients
from trainconform.conformance.judging.rows import check_rows, samples_in
from trainconform.contract.cases.diffusion import CombineCase
from trainconform.contract.cases.loops import TrainCase
from trainconform.contract.lazy import torch
from trainconform.contract.policies import Declared, Guidance
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.probes.guidance import COMBINED, IN_THE_LOOP, Runs, sides
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.trial import Remark, Trial, Violation, flag, part, relevant
from trainconform.reference import guidance as oracle

Looping = Trial[TrainCase, Runs]


def _no_joint_batch(declared: Declared) -> str | None:
    policy = declared.policy(Guidance)
    has_none = policy.joint_order == "none" or policy.guides_above == "never"
    return "the trainer declares no joint batch" if has_none else None


def _is_joint(trial: Looping) -> bool:
    return trial.case.joint and trial.case.scale > 1


@law("guidance.formula", COMBINED)
def test_guidance_follows_the_formula(trial: Trial[CombineCase, torch.Tensor]) -> Remark:
    """out = neg + s·(pos − neg), rescaled to the norm of pos where the policy says so.

    Training scores another velocity than sampling used, and pushes the policy towards it.

    Usually the sides are swapped, the wrong scale wins, or the norm is taken along another axis.
    """
    case = trial.case
    positive, negative = sides(case)
    relevant(not case.cancels)
    settings = case.guidance_scale, case.true_cfg_scale, trial.policy(Guidance)
    exact = oracle.combine(positive.double(), negative.double(), *settings)
    comparison = tolerance.compare(trial.answer, exact, oracle.combine(positive, negative, *settings))
    if not comparison.holds:
        raise comparison.violation("the guided velocity is not the formula's")
    return comparison.remark()


@law("guidance.joint-order", IN_THE_LOOP, unless=_no_joint_batch, presupposes=["conditioning.collate"])
def test_a_joint_batch_holds_one_side_then_the_other(trial: Looping) -> None:
    """A joint batch holds all of one side, then all of the other, each row with its own mask.

    Cutting the output in two then mixes the sides, and guides towards the negative prompt.

    Usually the rows are interleaved, or one side's mask is used for both.
    """
    relevant(_is_joint(trial))
    seen = trial.answer.asked
    order = trial.policy(Guidance).joint_order
    relevant(seen.forwards)

    def name_the_order(violation: Violation) -> None:
        violation.summary = f"the joint batch is not {order}: {violation.summary}"

    for number, forward in enumerate(seen.forwards):
        pairs = list(forward.rows)
        half = [pair for pair in pairs[: len(pairs) // 2] if pair is not None]
        if pairs != half * 2 or len(set(half)) < len(half):
            expected = "each pair once, and then each again in the same order"
            summary = "the model was not given both sides as one batch"
            flag(Violation(summary, kind="not-joint", expected=expected, got=f"pairs {pairs}", evidence=pairs))
            continue
        samples = samples_in(seen, forward)[: len(half)]
        by_side = {
            "pos": [sample.positive for sample in samples],
            "neg": [sample.negative for sample in samples if sample.negative],
        }
        given = diffusion(seen.recipe.family).texts_in(forward.inputs)
        with part(number, amend=name_the_order):
            check_rows(given, [text for side in order.split("-") for text in by_side[side]])


@law(
    "guidance.joint-equals-split",
    IN_THE_LOOP,
    unless=_no_joint_batch,
    presupposes=["conditioning.padding", "guidance.joint-order"],
)
def test_one_joint_forward_equals_two(trial: Looping) -> Remark:
    """One joint forward equals two separate ones, as seen in the gradient that follows from them.

    Otherwise a switch that is meant only for speed changes what is learned.

    Usually the halves of the output are taken in the wrong order, or padding leaks into the shorter side.
    """
    relevant(_is_joint(trial))
    joint, split = trial.answer
    assert split is not None
    return require_same_gradients(joint, split, trial.declared, "joint guidance differs from split guidance")


@law("guidance.missing-negative", IN_THE_LOOP, should=True, presupposes=["gradient.oracle"])
def test_scale_one_needs_no_negative(trial: Looping) -> Remark:
    """Scale 1 without negative conditioning trains.

    At scale 1 a sampler computes no negative side, and the run dies on its first step.

    Usually guidance is switched on above scale 0, and not above 1.
    """
    relevant(not trial.case.negative and trial.case.scale == 1)
    summary = "without a negative prompt the gradient is not the unguided one"
    return closest(expected.require(summary) for expected in expected_steps(trial.answer.asked, trial.declared))


@law("guidance.finite", COMBINED, should=True)
def test_a_vanishing_combination_gives_no_nan(trial: Trial[CombineCase, torch.Tensor]) -> None:
    """A combined vector of norm zero gives no NaN.

    One NaN spreads to every weight in one step.

    Usually the rescale divides by the norm without an epsilon.
    """
    relevant(trial.case.cancels)
    if not trial.answer.isfinite().all():
        summary = "the guided velocity is not finite"
        raise Violation(summary, kind="not-finite", expected="finite values", got="NaN or infinity")
