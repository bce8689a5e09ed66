"""The policy term: PPO, GSPO or CISPO, weighted for the sampler."""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import ScoredTokens, term
from trainconform.reference.objectives.clipping import clipped_loss


def _ratio(tokens: ScoredTokens) -> torch.Tensor:
    if tokens.options.surrogate == "sequence":
        return tokens.log_ratio.sum().exp().expand_as(tokens.log_prob)
    if tokens.options.surrogate != "gspo":
        return tokens.ratio
    of_sequence = tokens.log_ratio.mean().exp()
    if tokens.conventions.gspo == "sequence":
        return of_sequence.expand_as(tokens.log_prob)
    probability = tokens.log_prob.exp()
    return of_sequence.detach() * probability / probability.detach()


@term("policy")
def loss(tokens: ScoredTokens) -> torch.Tensor:
    ratio, options = _ratio(tokens), tokens.options
    if options.surrogate != "cispo":
        return tokens.correction * clipped_loss(ratio, tokens.advantage, options)
    low, high = options.clip_bounds
    held = ratio.detach().clamp(low if tokens.conventions.cispo_clips == "both-sides" else None, high)
    return -tokens.correction * held * tokens.advantage * tokens.log_prob
