"""Says which train pairs a batch of diffusion rollouts yields. A pair is one denoising step of one sample.

The `flatten` laws compare a trainer's pairs with these, since a lost step is never trained and a repeated one counts
twice. This file also says which batches a trainer has to refuse.
"""

from collections.abc import Sequence

from trainconform.contract.policies import Flatten
from trainconform.reference.objection import Objection

Selections = Sequence[Sequence[int] | None]
"""For each sample, the steps that are trained on. None stands for all steps."""


def pairs(selections: Selections, timesteps: int) -> list[tuple[int, int]]:
    """Returns each pair as (sample, step), with all pairs of one sample before those of the next."""
    return [
        (sample, step)
        for sample, selection in enumerate(selections)
        for step in (range(timesteps) if selection is None else selection)
    ]


def malformed(selections: Selections, timesteps: int) -> Objection | None:
    """Returns why the batch makes no sense, if it does not. A trainer should refuse it rather than crash."""
    if not selections:
        return Objection("no-samples", "a batch of no samples")
    if any(not 0 <= step < timesteps for _, step in pairs(selections, timesteps)):
        return Objection("step-out-of-range", "a step out of range")
    return None


def forbidden(selections: Selections, timesteps: int, policy: Flatten) -> Objection | None:
    """Returns why a trainer must refuse this well-formed batch, if it must."""
    if None in selections and policy.no_selection == "refuse":
        return Objection("no-selection", "a sample without a step selection")
    if not pairs(selections, timesteps):
        return Objection("no-pairs", "a batch that yields no pair")
    return None
