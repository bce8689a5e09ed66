"""Traces each row of a diffusion job's forwards back to the sample that it was made from.

A row is one item in a forward's batch. Its latent is either one from a sample's trajectory, or a finished sample under
fresh noise. A row that is neither is called strange. Tracing needs no formula of the loss, so it lets the laws judge
objectives other than GRPO.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainconform.contract.data import Rollout, Text
from trainconform.contract.launches import Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Forward, Source, Step
from trainconform.fixtures.checkpoints.diffusion.input_images import prompt_of_image
from trainconform.fixtures.checkpoints.diffusion.labels import prompt_in
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.checkpoints.families.base import Diffusion

STRANGE_ROWS = {
    "some trained rows": "they are neither latents of a rollout nor its samples under noise that torch drew"
}
"""What a law reports as not judged, where there are strange rows."""


class TrainedRow(NamedTuple):
    """One row of a forward that was trained on, with the sample that it came from."""

    forward: Forward
    place: int
    """The row's index in the forward."""
    source: Source
    """How the latent was made from the sample."""
    sample: Rollout
    latent: torch.Tensor
    time: float
    """The time that the model was given."""
    has_a_prompt: bool
    """Whether its text is a prompt. Otherwise the row is the negative side of guidance."""

    @property
    def output(self) -> torch.Tensor:
        return self.forward.output[self.place].double()

    @property
    def gradient(self) -> torch.Tensor:
        """The gradient of the trainer's loss at this row's output."""
        assert self.forward.gradient is not None
        return self.forward.gradient[self.place].double()

    @property
    def text(self) -> Text | None:
        """The text that the sampler used for this side of guidance."""
        return self.sample.positive if self.has_a_prompt else self.sample.negative

    def __str__(self) -> str:
        return f"sample {self.source.sample} at the time {self.time:.4g}, on rank {self.forward.rank}"


def trained_rows(run: RunSeen, rollout: Round, forwards: Sequence[Forward]) -> Iterator[TrainedRow]:
    """Yields each row of these forwards that can be traced to a sample."""
    family = diffusion(run.recipe.family)
    for forward in forwards:
        latents = family.latents_in(forward.inputs)
        times = family.times_in(forward.inputs)
        embeds = family.texts_in(forward.inputs).embeds
        for place, source in enumerate(forward.sources):
            if source is not None:
                sample = rollout.seen.samples[source.sample]
                # A forward may have one time for all its rows.
                time = times[place % len(times)]
                has_a_prompt = prompt_in(embeds[place]) is not None
                yield TrainedRow(forward, place, source, sample, latents[place], time, has_a_prompt)


def wrong_input_image(family: Diffusion, forward: Forward, place: int, sample: Rollout) -> str:
    """Describes the fault, if a row lacks the input image that its sample was drawn from."""
    if sample.positive.image is not None:
        for prompt in (prompt_of_image(batch[place]) for batch in family.encoded_images_in(forward.inputs)):
            if prompt != sample.prompt:
                given = f"the input image of {prompt!r}" if prompt else "no input image"
                return f"it has {given}, and was drawn from that of {sample.prompt!r}"
    return ""


def has_strange_rows(steps: Sequence[Step]) -> bool:
    """Whether any trained row cannot be traced to a sample of the rollout."""
    return any(source is None for step in steps for forward in step.forwards for source in forward.sources)
