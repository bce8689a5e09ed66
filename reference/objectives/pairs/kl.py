"""The KL term of diffusion GRPO, which keeps each denoising step near the one that the base model would take.

Both steps are Gaussians of the same variance, so their KL divergence depends only on the distance between the means.
"""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import ScoredPair, term


@term("KL")
def loss(pair: ScoredPair) -> torch.Tensor:
    """Returns β·(μ − μ_base)² / (2·variance), averaged over the elements. The options say which variance."""
    options = pair.options
    gap = (pair.mean - pair.base_mean()) / (pair.velocity_slope if options.kl_of == "velocity" else 1)
    distance = options.kl_beta * gap.square().mean()
    if options.kl_variance == "none":
        return distance
    variance = pair.std.square() / (pair.sigma - pair.next_sigma if options.kl_variance == "rate" else 1)
    return distance / (2 * variance)
