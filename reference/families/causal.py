"""Calls a causal language model, whose logits at one position score the next token.

The oracle's log-probs and values for language models come from here. Each sequence is run alone, so they cannot share a
trainer's mistakes in padding or packing. A critic is called in the same way, and its one logit is its value.
"""

from __future__ import annotations

from collections.abc import Sequence

from trainconform.contract.lazy import torch
from trainconform.contract.observation import MAIN_NETWORK
from trainconform.reference.model import Model


def logits(model: Model, prompt: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
    """Returns the row of logits before each of `tokens`. The sequence is run alone, without padding."""
    rows: torch.Tensor = model.call(MAIN_NETWORK, {"input_ids": torch.tensor([[*prompt, *tokens]])}).logits[0]
    return rows[len(prompt) - 1 : -1]


def distribution(model: Model, prompt: Sequence[int], tokens: Sequence[int], temperature: float) -> torch.Tensor:
    """Returns the log-probs of the whole vocabulary before each of `tokens`."""
    scaled = logits(model, prompt, tokens) / temperature
    return scaled - scaled.logsumexp(1, keepdim=True)


def chosen(distribution: torch.Tensor, tokens: Sequence[int]) -> torch.Tensor:
    """Picks each token's own log-prob out of its row."""
    return distribution[range(len(tokens)), list(tokens)]


def log_probs(model: Model, prompt: Sequence[int], tokens: Sequence[int], temperature: float = 1.0) -> torch.Tensor:
    return chosen(distribution(model, prompt, tokens, temperature), tokens)
