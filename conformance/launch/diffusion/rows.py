"""The trained rows of a job with any objective, each with the sample that it was made from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainconform.contract.data import Rollout, Text
from trainconform.contract.launches import Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Forward, Source, Step, digest
from trainconform.fixtures.checkpoints.diffusion.input_images import prompt_of_image
from trainconform.fixtures.checkpoints.diffusion.labels import prompt_in
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.checkpoints.families.base import Diffusion
from trainconform.reference.gradient import Scorer


class Row(NamedTuple):
    forward: Forward
    place: int
    source: Source
    sample: Rollout
    latent: torch.Tensor
    time: float
    """As the model was given it."""
    has_a_prompt: bool
    """If not, it is the negative side of guidance."""

    @property
    def output(self) -> torch.Tensor:
        return self.forward.output[self.place].double()

    @property
    def gradient(self) -> torch.Tensor:
        assert self.forward.gradient is not None
        return self.forward.gradient[self.place].double()

    @property
    def text(self) -> Text | None:
        """The one with which its sample was drawn."""
        return self.sample.positive if self.has_a_prompt else self.sample.negative

    def __str__(self) -> str:
        return f"sample {self.source.sample} at the time {self.time:.4g}, on rank {self.forward.rank}"


def rows_of(run: RunSeen, rollout: Round, forwards: Sequence[Forward]) -> Iterator[Row]:
    """Those that were made from no sample of the rollout are left out."""
    family = diffusion(run.recipe.family)
    for forward in forwards:
        latents, times = family.latents_in(forward.inputs), family.times_in(forward.inputs)
        embeds = family.texts_in(forward.inputs).embeds
        for place, source in enumerate(forward.sources):
            if source is not None:
                sample, has_a_prompt = rollout.seen.samples[source.sample], prompt_in(embeds[place]) is not None
                yield Row(forward, place, source, sample, latents[place], times[place % len(times)], has_a_prompt)


def other_image(family: Diffusion, forward: Forward, place: int, sample: Rollout) -> str:
    """Says so, if a row lacks the input image that its sample was drawn from."""
    if sample.positive.image is not None:
        for prompt in (prompt_of_image(batch[place]) for batch in family.encoded_images_in(forward.inputs)):
            if prompt != sample.prompt:
                given = f"the input image of {prompt!r}" if prompt else "no input image"
                return f"it has {given}, and was drawn from that of {sample.prompt!r}"
    return ""


def count_of_strange_rows(step: Step) -> int:
    return sum(source is None for forward in step.forwards for source in forward.sources)


def negative_outputs(run: RunSeen, step: Step) -> dict[bytes, torch.Tensor]:
    """What the model gave without a prompt, by the digest of the latent. A gradient may have been cut off there."""
    family, found = diffusion(run.recipe.family), dict[bytes, torch.Tensor]()
    # Those without a gradient include the forwards of other weights, so the trained ones have the last word.
    for forward in (*step.other_forwards, *step.forwards):
        rows = zip(
            family.latents_in(forward.inputs), family.texts_in(forward.inputs).embeds, forward.output, strict=True
        )
        found |= {digest([latent]): output.double() for latent, embeds, output in rows if prompt_in(embeds) is None}
    return found


def oracles_outputs(scorer: Scorer, rows: Sequence[Row], texts: Sequence[Text]) -> torch.Tensor:
    """What the model gives for each row's latent and time, under that text and with no other row to disturb it."""
    alike: dict[tuple[str, int], list[int]] = defaultdict(list)
    for number, (row, text) in enumerate(zip(rows, texts, strict=True)):
        alike[row.forward.network, text.length].append(number)
    model, outputs = scorer.model.with_wide_time(), dict[int, torch.Tensor]()
    for (network, _), numbers in alike.items():
        latents, times = torch.stack([rows[at].latent for at in numbers]), [rows[at].time for at in numbers]
        velocities = scorer.family.velocity(
            model, latents, times, [texts[at] for at in numbers], network, scorer.dynamics
        )
        outputs |= zip(numbers, velocities, strict=True)
    return torch.stack([outputs[number] for number in range(len(rows))])
