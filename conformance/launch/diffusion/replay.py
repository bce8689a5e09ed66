"""Runs the inputs of a trainer's recorded forwards through the oracle's model, on weights of the suite's choice.

This needs no formula for the loss. `launch.on-policy` uses it to find forwards that ran on stale weights.
`launch.update` uses it to check that a step's gradient is the sum of its backward passes.
"""

from __future__ import annotations

from trainconform.conformance.judging import tolerance
from trainconform.conformance.launch.diffusion.clipped_gradient import ClippedGradient
from trainconform.contract.launches import Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Forward, Step, Weights
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.checkpoints.families.base import dtype_of
from trainconform.fixtures.sweeps.trial import Violation
from trainconform.reference.model import Model

# On the line from the outputs of the current weights to those of the earlier ones, honest outputs lie at 0 and stale
# outputs at 1. Beyond this point they count as stale.
_STALE_BEYOND_SHARE = 0.75
# Rounding has no preferred direction, so it never moves the outputs this many standard errors along that line.
_MOST_STANDARD_ERRORS = 8


def _replayed(run: RunSeen, model: Model, forward: Forward) -> torch.Tensor:
    """Returns the velocities that `model` gives for the inputs of a recorded forward."""
    family = diffusion(run.recipe.family)
    inputs = dict(forward.inputs)
    if family.rounds_time:
        inputs["timestep"] = inputs["timestep"].to(dtype_of(run.recipe.precision))
    output = model.with_wide_time().call(forward.network, inputs | {"return_dict": False})[0]
    return family.velocity_in(torch.stack(output) if isinstance(output, list) else output).cpu()


def require_fresh_weights(run: RunSeen, rollout: Round, step: Step, earlier: Weights) -> None:
    """Requires that the forwards of a step were not made on the `earlier` weights, from before the last step.

    In bf16 or fp16, one step moves the outputs by little more than rounding does, so the size of the error shows
    nothing. Its direction does: the error of stale weights points to the outputs of the earlier weights.
    """
    # The first forward of each rank is enough. The order is reversed because a dict keeps the last value of a key.
    forwards = list({forward.rank: forward for forward in reversed(step.forwards)}.values())
    if not forwards or earlier.tensors.keys() != step.weights.tensors.keys():
        return
    models = (
        oracle.model(run.recipe, weights, torch.float64, rollout.seen.device) for weights in (step.weights, earlier)
    )
    with torch.no_grad():
        fresh_outputs, stale_outputs = (
            torch.cat([_replayed(run, model, forward).flatten() for forward in forwards]) for model in models
        )
    error = torch.cat([forward.output.flatten() for forward in forwards]).double() - fresh_outputs
    way_back = stale_outputs - fresh_outputs
    share = tolerance.best_factor(error, way_back)
    standard_error = float((error - share * way_back).square().mean().sqrt() / way_back.norm())
    points_to_stale = share > max(_STALE_BEYOND_SHARE, _MOST_STANDARD_ERRORS * standard_error)
    is_nearer_to_stale = (error - way_back).norm() < 0.8 * error.norm()
    if points_to_stale and is_nearer_to_stale:
        raise Violation(
            "its forwards still have the weights from before the last optimizer step",
            kind="stale-weights",
            expected="the outputs of the weights as they are",
            got=(
                f"outputs {share:.0%} of the way back to those of the earlier weights "
                f"(rounding gives ±{standard_error:.0%})"
            ),
            evidence="stale",
            blame="one autocast block may span several steps, and then keeps the narrow copies that it made first",
            line=forwards[0].line,
        )


def compare_with_backward_passes(run: RunSeen, rollout: Round, step: Step) -> tolerance.Comparison:
    """Compares a step's gradient with the sum of its backward passes, averaged over the ranks and then clipped.

    Each pass is repeated from the gradient that the trainer's loss sent into the model's output.
    """

    def sum_of_passes(dtype: torch.dtype) -> torch.Tensor:
        model = oracle.model(run.recipe, step.weights, dtype, rollout.seen.device)
        # By the chain rule, each of these gives the weights the gradient that the trainer's loss gave them through that
        # forward.
        losses = [
            (_replayed(run, model, forward) * forward.gradient).sum()
            for forward in step.forwards
            if forward.gradient is not None
        ]
        return model.gradient(torch.stack(losses).sum()) / run.ranks

    exact, rounded = sum_of_passes(torch.float64), sum_of_passes(torch.float32)
    expected = ClippedGradient(exact, rounded, run.recipe.max_grad_norm, least_scale=1e-9)
    return tolerance.worst([expected.compare(got) for got in step.gradients])
