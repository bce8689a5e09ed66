"""A causal language model: the logits at one position score the next token. A critic has one logit, its value."""

from __future__ import annotations

from collections.abc import Sequence

from trainconform.contract.lazy import torch
from trainconform.contract.observation import MAIN_NETWORK
from trainconform.reference.model import Model


def logits(model: Model, prompt: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
    """A row before each token of one sequence, which goes through alone and unpadded."""
    rows: torch.Tensor = model.call(MAIN_NETWORK, {"input_ids": torch.tensor([[*prompt, *tokens]])}).logits[0]
    return rows[len(prompt) - 1 : -1]


def distribution(model: Model, prompt: Sequence[int], tokens: Sequence[int], temperature: float) -> torch.Tensor:
    scaled = logits(model, prompt, tokens) / temperature
    return scaled - scaled.logsumexp(1, keepdim=True)


def chosen(distribution: torch.Tensor, tokens: Sequence[int]) -> torch.Tensor:
    return distribution[range(len(tokens)), list(tokens)]


def log_probs(model: Model, prompt: Sequence[int], tokens: Sequence[int], temperature: float = 1.0) -> torch.Tensor:
    return chosen(distribution(model, prompt, tokens, temperature), tokens)
