"""Implements the `guidance` contract, which is the formula of classifier-free guidance (CFG).

The model predicts a velocity once for the prompt (`positive`) and once for the negative prompt (`negative`). Training
must combine the two as the sampler did, or it would score another policy than the one that drew the samples.
"""

import torch


def combine(
    positive: torch.Tensor, negative: torch.Tensor, guidance_scale: float, true_cfg_scale: float | None
) -> torch.Tensor:
    """Returns the guided velocity. A `true_cfg_scale`, which is QwenImage's option, overrides `guidance_scale`.

    If that option is above 1, the result is rescaled to the norm of the positive prediction, as QwenImage does.
    """
    if true_cfg_scale is None:
        return torch.lerp(negative, positive, guidance_scale)
    guided = torch.lerp(negative, positive, true_cfg_scale)
    if true_cfg_scale <= 1:
        return guided
    length: torch.Tensor = positive.norm(dim=-1, keepdim=True)
    return torch.nn.functional.normalize(guided, dim=-1) * length
