"""Turns rewards into group-relative advantages: the distance from the group's mean, in units of the group's std."""

import torch

_EPS = 1e-4


def advantages(rewards: list[float | None], groups: list[int]) -> list[float]:
    """A missing or NaN reward gets no advantage and counts in no mean."""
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
