"""The KL term of a language model, which keeps it near the reference model.

Trainers estimate the divergence from the sampled tokens alone. Their estimators (k1, k2, k3 or the absolute log-ratio)
have different gradients, so the oracle uses the one that the recipe names.
"""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import ScoredTokens, term


@term("KL")
def loss(tokens: ScoredTokens) -> torch.Tensor:
    options = tokens.options
    gap = tokens.log_prob - tokens.reference_log_prob
    estimate = {"k1": gap, "k2": gap**2 / 2, "k3": (-gap).expm1() + gap, "abs": gap.abs()}[options.kl_estimator]
    return options.kl_beta * (estimate * tokens.ratio if options.kl_by_ratio else estimate)
