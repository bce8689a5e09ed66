"""Test cases for a language model's whole objective, from the rewards of one generation batch to the gradient.

They serve the contract `objective`. A case switches on some options of the loss, such as a KL estimator or dual
clipping, because a trainer may get each right alone and wrong in combination.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from trainconform.contract.cases.fields import Few, Seed, plural, well_formed
from trainconform.contract.cases.tokens import MOST_SEQUENCES
from trainconform.contract.token_recipe import FEATURES, OPTIONS, TokenRecipe

_CLIP_RANGE = 0.1
# No case combines an option with one of those listed for it, since the suite could not tell the right answer.
_NOT_TOGETHER = {
    # Trainers disagree on whether a rejected token still passes on its reward.
    "token-rejection": {"reinforce++", "reinforce++-baseline", "gae", "kl-reward"},
    # No convention says whether a return runs on from one row of a rollout into its next row.
    "several-rows": {"reinforce++", "gae", "kl-reward"},
    # The suite finds where the second batch begins by counting steps, and further rows may change that count.
    "second-batch": {"several-rows"},
}


def go_together(options: Collection[str]) -> bool:
    """Returns whether one case may have all these options. It may have at most one option of each feature."""
    has_one_per_feature = all(len(feature.keys() & options) <= 1 for feature in FEATURES.values())
    return has_one_per_feature and all(_NOT_TOGETHER.get(option, set()).isdisjoint(options) for option in options)


@dataclass(frozen=True)
class ObjectiveCase:
    """The sizes and options of training on one batch.

    The weights move after each optimizer step, so every step but the first is off policy.
    """

    prompts_per_step: Few = 1
    group_size: Annotated[int, Interval(ge=2, le=MOST_SEQUENCES)] = 2
    steps: Few = 1
    """The number of optimizer steps in one pass over the batch."""
    ranks: Few = 1
    """The number of data-parallel ranks. Context parallelism multiplies it."""
    micro_batch_size: Few = 1
    options: tuple[str, ...] = ()
    """The features that are switched on, as keys of `token_recipe.OPTIONS`."""
    ratios: Literal["usual", "extreme", "overflowing"] = "usual"
    """How far the probability ratios lie from 1."""
    seed: Seed = 0

    def __post_init__(self) -> None:
        further_rows = self.steps * self.ranks * self.micro_batch_size if "several-rows" in self.options else 0
        well_formed(self.sequences + further_rows <= MOST_SEQUENCES, f"at most {MOST_SEQUENCES} sequences")
        well_formed(self.step_size % (self.ranks * self.micro_batch_size) == 0, "micro-batches must divide a step")
        well_formed(set(self.options) <= OPTIONS.keys() and go_together(self.options), "options that go together")

    @property
    def step_size(self) -> int:
        """The number of sequences in one optimizer step, over all ranks."""
        return self.prompts_per_step * self.group_size

    @property
    def sequences(self) -> int:
        return self.step_size * self.steps

    @property
    def recipe(self) -> TokenRecipe:
        settings = {name: value for option in self.options for name, value in OPTIONS[option].items()}
        return TokenRecipe(
            prompts=self.prompts_per_step * self.steps,
            group_size=self.group_size,
            steps=self.steps,
            ranks=self.ranks * settings.get("context_parallel", 1),
            micro_batch_size=self.micro_batch_size,
            clip_range=_CLIP_RANGE,
            **settings,
        )

    def __str__(self) -> str:
        special = [*self.options, *([] if self.ratios == "usual" else [f"{self.ratios} ratios"])]
        return (
            f"{plural(self.prompts_per_step * self.steps, 'prompt')} × {self.group_size} completions, "
            f"{plural(self.steps, 'optimizer step')}, micro-batch size {self.micro_batch_size}, "
            + plural(self.ranks, "rank")
            + (f", with {', '.join(special)}" if special else "")
        )
