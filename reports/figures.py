"""Defines the data behind the pictures in a report.

Some faults are easier to see than to describe, such as a sample that is in two micro-batches (`Layout`), padding that
the model attends to (`Masks`), or ranks that wait in different collectives (`Collectives`). A law attaches such a
figure to its failure, and the HTML template draws it. Figures are stored as data in `report.json`, so that a merged
report can draw them again.
"""

from typing import Annotated, Literal

from pydantic import Field, FiniteFloat

from trainconform.reports.base import Plain, Record


class Cell(Record):
    label: Plain
    fault: Literal["repeated", "split", "invalid", "over-cap"] | None = None


class Layout(Record):
    """Rows (ranks or steps) by micro-batches, and what was left out."""

    kind: Literal["layout"] = "layout"
    title: Plain
    row_label: Plain = "rank"
    rows: list[list[list[Cell]]]
    """The cells by row, then by micro-batch. A cell is usually one sample or pair."""
    dropped: list[Plain] = Field(default_factory=list)
    cut: bool = False
    """Whether the layout was too large to keep whole."""


class Masks(Record):
    kind: Literal["masks"] = "masks"
    expected: list[list[bool]]
    got: list[list[bool]]


class Weights(Record):
    """The weight of each pair or sequence in the trainer's gradient, where 1 is a full share."""

    kind: Literal["weights"] = "weights"
    unit: Plain = "pair"
    labels: list[int]
    expected: list[FiniteFloat]
    got: list[FiniteFloat]
    residual: FiniteFloat
    """The share of the gradient that no weighting explains."""


class Accuracy(Record):
    """A relative error, beside the oracle's own rounding noise and the tolerance."""

    kind: Literal["accuracy"] = "accuracy"
    error: FiniteFloat | None
    """None where the trainer's value was not finite."""
    noise: FiniteFloat
    tolerance: FiniteFloat


class Timeline(Record):
    ranks: Plain
    calls: list[Plain]
    """The last collectives that completed."""
    last: Plain
    """Where these ranks stood at the mismatch."""


class Collectives(Record):
    kind: Literal["collectives"] = "collectives"
    timelines: list[Timeline]


class PathRow(Record):
    label: Plain
    cells: list[Plain]
    broken: list[int] = Field(default_factory=list)
    """The stages at which a law broke."""


class LaunchPath(Record):
    """Each rollout of a launch, through the stages of the job."""

    kind: Literal["path"] = "path"
    stages: list[Plain]
    rows: list[PathRow]


class Span(Record):
    """A sampled token, or a piece of text that was not sampled and has no `weight`."""

    text: Plain
    weight: FiniteFloat | None = None
    expected: FiniteFloat | None = None
    is_stray: bool = False
    """Whether a gradient falls on it though it was not sampled."""


class PaintedSample(Record):
    label: Plain
    spans: list[Span]


class TokenWeights(Record):
    """How strongly a step raises the log-probability of each token."""

    kind: Literal["tokens"] = "tokens"
    title: Plain
    samples: list[PaintedSample]


Figure = Annotated[
    TokenWeights | Layout | Masks | Weights | Accuracy | Collectives | LaunchPath, Field(discriminator="kind")
]
