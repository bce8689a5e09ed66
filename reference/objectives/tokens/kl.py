"""Estimates of the KL divergence from the reference model, from the sampled tokens alone."""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import ScoredTokens, term


@term("KL")
def loss(tokens: ScoredTokens) -> torch.Tensor:
    options = tokens.options
    gap = tokens.log_prob - tokens.reference_log_prob
    estimate = {"k1": gap, "k2": gap**2 / 2, "k3": (-gap).expm1() + gap, "abs": gap.abs()}[options.kl_estimator]
    return options.kl_beta * (estimate * tokens.ratio if options.kl_by_ratio else estimate)
