"""Draws prompts and repeats each to form a group, keeping every group on one rank."""

import random
from collections.abc import Iterator


class GroupSampler:
    """Yields batches without end. Each index carries its epoch, so that a loop can skip what was fetched ahead."""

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
