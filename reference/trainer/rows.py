"""Pads completions into tensors for `objective.py`, and runs a model on them. Token 0 is the padding.

A model's output at one position predicts the next token. So that all else lines up with that output, column t of each
per-token tensor describes the token in column t + 1 of `ids`.
"""

from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainconform.contract.data import Completion


class Rows(SimpleNamespace):
    """Holds named tensors that each have one row per completion.

    It starts with the tokens (`ids`), the `mask` of those to train on, the sampler's log-probs (`sampled`) and each
    row's rollout number (`rollouts`). `objective.py` adds the rest, such as the `old` and the `reference` log-probs.
    """

    def split(self, size: int) -> list["Rows"]:
        starts = range(0, len(self.ids), size)
        return [Rows(**{name: tensor[start : start + size] for name, tensor in vars(self).items()}) for start in starts]


def padded(completions: list[Completion], device: torch.device) -> Rows:
    def table(rows: list[list[int]] | list[list[float]]) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)

    return Rows(
        ids=table([completion.prompt + completion.tokens for completion in completions]),
        mask=table([[0] * len(completion.prompt) + list(map(int, completion.mask)) for completion in completions])[
            :, 1:
        ].bool(),
        sampled=table([[0.0] * len(completion.prompt) + completion.log_probs for completion in completions])[:, 1:],
        rollouts=torch.tensor([completion.rollout for completion in completions], device=device),
    )


def outputs(model: torch.nn.Module, rows: Rows) -> Tensor:
    logits: Tensor = model(rows.ids, rows.ids != 0).logits
    return logits[:, :-1]


def log_probs(model: torch.nn.Module, rows: Rows, temperature: float) -> tuple[Tensor, Tensor]:
    """Returns the log-prob of each token, and the entropy of the distribution from which it was drawn."""
    policy = torch.distributions.Categorical(logits=outputs(model, rows) / temperature)
    return policy.log_prob(rows.ids[:, 1:]), policy.entropy()
