"""Runs a trainer's recorded forwards again, on weights of the suite's choice."""

from __future__ import annotations

from trainconform.conformance.judging import tolerance
from trainconform.contract.launches import Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Forward, Step, Weights
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.checkpoints.families.base import dtype_of
from trainconform.fixtures.sweeps.trial import Violation
from trainconform.reference.model import Model
from trainconform.reference.update import clipped_by_norm

# Stale outputs lie the whole way back to those of the earlier weights, and honest ones none of it.
_MOST_OF_THE_WAY = 0.75
# Rounding points in no particular direction, so it lies this many standard errors along that way only by a miracle.
_CHANCE = 8


def _replayed(run: RunSeen, model: Model, forward: Forward) -> torch.Tensor:
    family, inputs = diffusion(run.recipe.family), dict(forward.inputs)
    if family.rounds_time:
        inputs["timestep"] = inputs["timestep"].to(dtype_of(run.recipe.precision))
    output = model.with_wide_time().call(forward.network, inputs | {"return_dict": False})[0]
    return family.velocity_in(torch.stack(output) if isinstance(output, list) else output).cpu()


def require_fresh_weights(run: RunSeen, rollout: Round, step: Step, earlier: Weights) -> None:
    """Requires that the forwards of a step are not those of the weights before the last one.

    In a narrow dtype one step moves the outputs by little more than rounding does, but in a direction that is known.
    """
    forwards = list({forward.rank: forward for forward in reversed(step.forwards)}.values())
    if not forwards or earlier.tensors.keys() != step.weights.tensors.keys():
        return
    models = (
        oracle.model(run.recipe, weights, torch.float64, rollout.seen.device) for weights in (step.weights, earlier)
    )
    with torch.no_grad():
        fresh, stale = (torch.cat([_replayed(run, model, one).flatten() for one in forwards]) for model in models)
    error, way_back = torch.cat([one.output.flatten() for one in forwards]).double() - fresh, stale - fresh
    share = float(error @ way_back / way_back.square().sum())
    chance = float((error - share * way_back).square().mean().sqrt() / way_back.norm())
    if share > max(_MOST_OF_THE_WAY, _CHANCE * chance) and (error - way_back).norm() < 0.8 * error.norm():
        raise Violation(
            "its forwards still have the weights from before the last optimizer step",
            kind="stale-weights",
            expected="the outputs of the weights as they are",
            got=f"outputs {share:.0%} of the way back to those of the earlier weights (rounding gives ±{chance:.0%})",
            evidence="stale",
            blame="one autocast block may span several steps, and then keeps the narrow copies that it made first",
            line=forwards[0].line,
        )


def compare_with_the_passes(run: RunSeen, rollout: Round, step: Step) -> tolerance.Comparison:
    """Holds a step's gradient against the sum of its backward passes, from the gradients at the model's outputs."""

    def gradient(dtype: torch.dtype, eps: float) -> torch.Tensor:
        model = oracle.model(run.recipe, step.weights, dtype, rollout.seen.device)
        parts = ((_replayed(run, model, one) * one.gradient).sum() for one in step.forwards if one.gradient is not None)
        return clipped_by_norm(
            model.gradient(torch.stack(list(parts)).sum()) / run.ranks, run.recipe.max_grad_norm, eps
        )

    exact, rounded = gradient(torch.float64, 1e-6), gradient(torch.float32, 0)
    return tolerance.worst([tolerance.compare(got, exact, rounded, least_scale=1e-9) for got in step.gradients])
