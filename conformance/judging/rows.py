"""Judges single rows of a diffusion micro-batch: each must hold its own text, and give what it gives alone.

A row is one entry of the batch that the model is given. The `conditioning` and `guidance` laws use these checks to find
padding or another sample's text leaking into a row, which changes its prediction without any error.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from trainconform.conformance.judging import tolerance
from trainconform.contract.data import Rollout, Text
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Forward, Observation, digest, pairs_of
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.checkpoints.families.base import Given
from trainconform.fixtures.sweeps.trial import Violation, flag
from trainconform.reference import conditioning
from trainconform.reference.model import Model
from trainconform.reports.figures import Masks


def samples_in(seen: Observation[Rollout], forward: Forward) -> list[Rollout]:
    """Returns the sample of each row. A row that belongs to no pair of the rollout is a violation."""
    if None in forward.rows:
        summary = "the model was given a latent that belongs to no pair"
        expected, got = "the latents of the rollouts", f"pairs {list(forward.rows)}"
        raise Violation(summary, kind="strange-latent", expected=expected, got=got, evidence=forward.rows)
    pairs = pairs_of(seen.samples)
    return [pairs[row][0] for row in forward.rows if row is not None]


def masks(given: Given, texts: Sequence[Text]) -> Masks:
    """Returns the right attention mask beside the model's. A model that is given none attends to everything."""
    rows, width = given.embeds.shape[:2]
    return Masks(
        expected=conditioning.mask([text.length for text in texts], width),
        got=[[True] * width] * rows if given.mask is None else torch.atleast_2d(given.mask).flatten(1).bool().tolist(),
    )


def _signs(values: torch.Tensor | None) -> list[float] | None:
    """Returns a pin's evidence. The signs identify an embedding, and unlike its last digits are the same on any CPU."""
    return None if values is None else values.flatten().sign().tolist()


def check_rows(given: Given, texts: Sequence[Text]) -> None:
    """Flags each row whose embeddings or mask are not exactly those of its text. Padding may hold any values."""
    picture = masks(given, texts)
    if len(given.embeds) != len(texts):
        summary = "the batch has a wrong number of rows"
        raise Violation(summary, kind="row-count", expected=len(texts), got=len(given.embeds))
    for row, text in enumerate(texts):
        if not tolerance.identical(given.embeds[row, : text.length], text.embeds[: text.length]):
            summary = f"row {row} does not hold its own text"
            expected = f"its {text.length} tokens first, unchanged"
            evidence = row, _signs(given.embeds[row, : text.length])
            flag(Violation(summary, kind="text", expected=expected, got="other values", evidence=evidence))
        pooled = None if given.pooled is None or row >= len(given.pooled) else given.pooled[row]
        if not tolerance.identical(pooled, text.pooled):
            summary = f"row {row} does not hold its own pooled embedding"
            got = "none" if pooled is None else "other values"
            evidence = row, _signs(pooled)
            flag(Violation(summary, kind="pooled", expected="that of its text", got=got, evidence=evidence))
    if picture.got != picture.expected:
        expected, got = (
            " ".join("".join("1" if token else "0" for token in row) for row in mask)
            for mask in (picture.expected, picture.got)
        )
        summary = "the mask is not true on exactly each row's tokens"
        flag(Violation(summary, kind="mask", expected=expected, got=got, evidence=picture.got, figures=[picture]))


@dataclass(frozen=True)
class _ModelInput:
    """What the model is given for one row, as a cache key."""

    latent: torch.Tensor = field(compare=False)
    text: Text = field(compare=False)
    time: float
    content: object


@lru_cache(maxsize=2048)
def _velocity_alone(family: str, model: Model, row: _ModelInput) -> torch.Tensor:
    with torch.no_grad():
        return diffusion(family).oracle.velocity(model, row.latent[None], [row.time], [row.text])[0]


def compare_alone(
    seen: Observation[Rollout], forward: Forward, row: int, against: torch.Tensor | None = None
) -> tolerance.Comparison:
    """Compares one row's output with the oracle's for that latent, time and text alone, or else with `against`.

    If `against` is given, the oracle's output only sets the tolerance.
    """
    family = diffusion(seen.recipe.family)
    text = samples_in(seen, forward)[row].positive
    latent = family.latents_in(forward.inputs)[row]
    time = family.times_in(forward.inputs)[row]
    alone = _ModelInput(latent, text, time, (digest([latent]), oracle.content_of(text)))
    exact, rounded = (
        _velocity_alone(seen.recipe.family, oracle.model(seen.recipe, seen.weights, dtype, seen.device), alone)
        for dtype in (torch.float64, torch.float32)
    )
    return tolerance.compare(forward.output[row], exact, rounded, against=against)
