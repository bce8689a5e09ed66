"""Test cases for how a language-model trainer weighs the tokens of one generation batch, given their advantages.

They serve the contract `tokens`. The completions differ in length and in their masks, because a wrong average, such as
a mean of the micro-batches' means, gives the right result when all are alike.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval, Len

from trainconform.contract.cases.fields import Few, Real, Seed, plural, runs, well_formed

MOST_SEQUENCES = 32
MOST_TOKENS = 16

_Length = Annotated[int, Interval(ge=1, le=MOST_TOKENS)]


@dataclass(frozen=True)
class SequenceSpec:
    """The shape of one prompt with its completion."""

    length: _Length
    """The number of tokens in the completion."""
    advantage: Real = 1.0
    prompt_length: _Length = 1
    masked: Literal["none", "inside", "all"] = "none"
    """Which tokens are left out of the loss.

    "inside" is every other token, like a tool's output between turns, and "all" is a truncated completion.
    """

    @property
    def mask(self) -> list[bool]:
        """Whether each token of the completion is trained on."""
        return [self.masked == "none" or (self.masked == "inside" and index % 2 == 0) for index in range(self.length)]


@dataclass(frozen=True)
class TokensCase:
    """One batch. Each rank holds a contiguous share of the sequences, and trains on it in `steps` equal parts."""

    sequences: Annotated[tuple[SequenceSpec, ...], Len(2, MOST_SEQUENCES)]
    micro_batch_size: Few
    steps: Few = 1
    ranks: Few = 1
    seed: Seed = 0

    def __post_init__(self) -> None:
        well_formed(len(self.sequences) % (self.steps * self.ranks) == 0, "steps and ranks must divide the sequences")
        empty = sum(spec.masked == "all" for spec in self.sequences)
        well_formed(empty < self.step_size, "no step may be left without a token")

    @property
    def step_size(self) -> int:
        """The number of sequences in one optimizer step, over all ranks."""
        return len(self.sequences) // self.steps

    @property
    def is_masked(self) -> bool:
        return not all(all(spec.mask) for spec in self.sequences)

    def __str__(self) -> str:
        lengths = runs(tuple(spec.length for spec in self.sequences))
        trained = runs(tuple(sum(spec.mask) for spec in self.sequences))
        advantages = tuple(f"{spec.advantage:g}" for spec in self.sequences)
        prompts = tuple(spec.prompt_length for spec in self.sequences)
        return (
            f"{plural(len(self.sequences), 'completion')} of {lengths} tokens"
            + (f", of which {trained} are not masked" if self.is_masked else "")
            + (f", after prompts of {runs(prompts)}" if set(prompts) != {1} else "")
            + (f", A {runs(advantages)}" if set(advantages) != {"1"} else "")
            + f", {plural(self.steps, 'optimizer step')}, micro-batch size {self.micro_batch_size}, "
            + plural(self.ranks, "rank")
        )
