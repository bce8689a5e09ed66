"""Classifier-free guidance."""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.contract.policies import Guidance


def scale(guidance_scale: float, true_cfg_scale: float | None) -> float:
    return guidance_scale if true_cfg_scale is None else true_cfg_scale


def rescales(true_cfg_scale: float | None, policy: Guidance) -> bool:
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
    out = start + scale(guidance_scale, true_cfg_scale) * (positive - negative)
    if rescales(true_cfg_scale, policy):
        return out * (positive.square().sum(-1, keepdim=True) / out.square().sum(-1, keepdim=True)).sqrt()
    return out
