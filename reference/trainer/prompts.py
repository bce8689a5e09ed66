"""Implements the `prompts` contract, which draws the prompts of a batch and repeats each to form a group.

Every rank makes the same draw from the seed and the epoch, and takes its own share, so the ranks need not communicate.
A group stays on one rank, which can then compute the group's advantages alone.
"""

import random
from collections.abc import Iterator


class GroupSampler:
    """An endless batch sampler, whose items are (epoch, index of a prompt). `prompts` is the size of the data set.

    A `DataLoader` fetches batches ahead of `set_epoch`. The epoch in each item lets a loop skip those stale batches.
    """

    def __init__(self, prompts: int, ranks: int, rank: int, batch_size: int, repeats: int, seed: int) -> None:
        if repeats < 1:
            raise ValueError(f"repeats must be at least 1, not {repeats}")
        if batch_size % repeats:
            raise ValueError(f"{repeats} repeats do not divide a rank's batch of {batch_size}")
        self._groups = batch_size // repeats
        if prompts < ranks * self._groups:
            raise ValueError(f"a batch needs {ranks * self._groups} prompts, and there are {prompts}")
        self._prompts, self._ranks, self._rank = prompts, ranks, rank
        self._repeats, self._seed, self._epoch = repeats, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        while True:
            shared = random.Random(f"{self._seed}/{self._epoch}")
            chosen = shared.sample(range(self._prompts), self._ranks * self._groups)
            rank_prompts = chosen[self._rank :: self._ranks]
            yield [(self._epoch, prompt) for prompt in rank_prompts for _ in range(self._repeats)]
