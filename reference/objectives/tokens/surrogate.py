"""The policy term of a language model: PPO, GSPO or CISPO, times the importance weight for the sampler."""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import ScoredTokens, term
from trainconform.reference.objectives.clipping import clipped_loss


def _ratio(tokens: ScoredTokens) -> torch.Tensor:
    """Returns the ratio that each token is clipped by, which is its own or that of its whole sequence."""
    if tokens.options.surrogate == "sequence":
        return tokens.log_ratio.sum().exp().expand_as(tokens.log_prob)
    if tokens.options.surrogate != "gspo":
        return tokens.ratio
    sequence_ratio = tokens.log_ratio.mean().exp()
    if tokens.conventions.gspo == "sequence":
        return sequence_ratio.expand_as(tokens.log_prob)
    # This has the value of the sequence's ratio, and the gradient of each token's own.
    probability = tokens.log_prob.exp()
    return sequence_ratio.detach() * probability / probability.detach()


@term("policy")
def loss(tokens: ScoredTokens) -> torch.Tensor:
    ratio, options = _ratio(tokens), tokens.options
    if options.surrogate != "cispo":
        return tokens.correction * clipped_loss(ratio, tokens.advantage, options)
    low, high = options.clip_bounds
    clipped_ratio = ratio.detach().clamp(low if tokens.conventions.cispo_clips == "both-sides" else None, high)
    return -tokens.correction * clipped_ratio * tokens.advantage * tokens.log_prob
