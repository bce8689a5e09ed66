"""Implements the `advantages` contract, which turns rewards into GRPO's group-relative advantages.

A group is the samples of one prompt. Each reward is measured from its group's mean, in units of the group's standard
deviation, so that a sample is reinforced for beating its peers and not for having an easy prompt.
"""

import torch

_EPS = 1e-4


def advantages(rewards: list[float | None], groups: list[int]) -> list[float]:
    """Returns an advantage for each reward. Samples with the same label in `groups` form a group.

    A missing or NaN reward gets the advantage 0 and is left out of its group's statistics, so that it spoils no other.
    """
    values = torch.tensor([torch.nan if reward is None else reward for reward in rewards], dtype=torch.float64)
    known = values.isfinite()
    _, group = torch.tensor(groups).unique(return_inverse=True)

    def group_sum(terms: torch.Tensor) -> torch.Tensor:
        """Returns, for each sample, the sum over the samples of its group that have a reward."""
        return torch.bincount(group, weights=torch.where(known, terms, 0.0))[group]

    count = group_sum(torch.ones_like(values))
    centred = values - group_sum(values) / count
    std = torch.sqrt(group_sum(centred**2) / (count - 1).clamp(min=1))
    return torch.where(known, centred / (std + _EPS), 0.0).tolist()
