"""Combines the predictions for the positive and the negative prompt, as classifier-free guidance does."""

import torch


def combine(
    positive: torch.Tensor, negative: torch.Tensor, guidance_scale: float, true_cfg_scale: float | None
) -> torch.Tensor:
    """Above a true-CFG scale of 1, the result is rescaled to the norm of the positive prediction, as in QwenImage."""
    if true_cfg_scale is None:
        return torch.lerp(negative, positive, guidance_scale)
    guided = torch.lerp(negative, positive, true_cfg_scale)
    if true_cfg_scale <= 1:
        return guided
    length: torch.Tensor = positive.norm(dim=-1, keepdim=True)
    return torch.nn.functional.normalize(guided, dim=-1) * length
