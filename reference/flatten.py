"""Which train pairs a batch of rollouts yields."""

from collections.abc import Sequence

from trainconform.contract.policies import Flatten
from trainconform.reference.objection import Objection

Selections = Sequence[Sequence[int] | None]


def pairs(selections: Selections, timesteps: int) -> list[tuple[int, int]]:
    """(sample, step), sample-major. No selection stands for all steps."""
    return [
        (sample, step)
        for sample, selection in enumerate(selections)
        for step in (range(timesteps) if selection is None else selection)
    ]


def malformed(selections: Selections, timesteps: int) -> Objection | None:
    """What a trainer should refuse clearly."""
    if not selections:
        return Objection("no-samples", "a batch of no samples")
    if any(not 0 <= step < timesteps for _, step in pairs(selections, timesteps)):
        return Objection("step-out-of-range", "a step out of range")
    return None


def forbidden(selections: Selections, timesteps: int, policy: Flatten) -> Objection | None:
    """What a trainer must refuse."""
    if None in selections and policy.no_selection == "refuse":
        return Objection("no-selection", "a sample without a step selection")
    if not pairs(selections, timesteps):
        return Objection("no-pairs", "a batch that yields no pair")
    return None
