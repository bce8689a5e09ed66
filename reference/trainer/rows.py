"""Completions as padded tensors. Column t of all but `ids` is about the token in column t + 1 of `ids`."""

from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainconform.contract.data import Completion


class Rows(SimpleNamespace):
    def split(self, size: int) -> list["Rows"]:
        starts = range(0, len(self.ids), size)
        return [Rows(**{name: own[start : start + size] for name, own in vars(self).items()}) for start in starts]


def padded(completions: list[Completion], device: torch.device) -> Rows:
    def table(rows: list[list[int]] | list[list[float]]) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)

    return Rows(
        ids=table([own.prompt + own.tokens for own in completions]),
        mask=table([[0] * len(own.prompt) + list(map(int, own.mask)) for own in completions])[:, 1:].bool(),
        sampled=table([[0.0] * len(own.prompt) + own.log_probs for own in completions])[:, 1:],
        rollouts=torch.tensor([own.rollout for own in completions], device=device),
    )


def outputs(model: torch.nn.Module, rows: Rows) -> Tensor:
    logits: Tensor = model(rows.ids, rows.ids != 0).logits
    return logits[:, :-1]


def log_probs(model: torch.nn.Module, rows: Rows, temperature: float) -> tuple[Tensor, Tensor]:
    """And the entropy at each token."""
    policy = torch.distributions.Categorical(logits=outputs(model, rows) / temperature)
    return policy.log_prob(rows.ids[:, 1:]), policy.entropy()
