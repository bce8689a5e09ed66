"""Computes classifier-free guidance (CFG), which combines the outputs for a prompt and its negative prompt.

The law `guidance.formula` compares a trainer's result with this one, and the oracle scores guided steps with it. Some
pipelines have a second option, the true CFG scale, which is used in place of the guidance scale if it is set.
"""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.contract.policies import Guidance


def scale(guidance_scale: float, true_cfg_scale: float | None) -> float:
    """Returns the scale that takes effect. A true CFG scale overrides the other."""
    return guidance_scale if true_cfg_scale is None else true_cfg_scale


def rescales(true_cfg_scale: float | None, policy: Guidance) -> bool:
    """Whether the guided velocity is scaled back to the norm of the positive output."""
    if policy.rescale == "true-cfg":
        return true_cfg_scale is not None and true_cfg_scale > 1
    return policy.rescale == "always"


def combine(
    positive: torch.Tensor,
    negative: torch.Tensor,
    guidance_scale: float,
    true_cfg_scale: float | None,
    policy: Guidance,
) -> torch.Tensor:
    start = positive if policy.counts_from == "positive" else negative
    guided = start + scale(guidance_scale, true_cfg_scale) * (positive - negative)
    if rescales(true_cfg_scale, policy):
        return guided * (positive.square().sum(-1, keepdim=True) / guided.square().sum(-1, keepdim=True)).sqrt()
    return guided
