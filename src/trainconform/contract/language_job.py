"""What was seen of a language job, as plain data: its samples, and the weight of each token in each step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainconform.contract.job import JobOptions
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Line
from trainconform.contract.policies import Declared
from trainconform.contract.trace import Trace
from trainconform.contract.trace.events import Ended, Forwarded, Stepped, Stepping
from trainconform.contract.trace.language import Accumulated, Configured, Generated, Prompt, Requested, Tokens


class Turn(NamedTuple):
    request: Requested
    row: int
    completion: Tokens
    """Up to its first end token."""
    hidden: torch.Tensor
    moment: int
    """How many optimizer steps had been taken when it was drawn."""
    generated: Generated

    @property
    def prompt(self) -> Prompt:
        return self.request.prompts[self.row]


@dataclass(eq=False)
class Sample:
    number: int
    rollout: int
    group: str
    repeat: int
    marker: Tokens
    moment: int
    """That of its last turn."""
    turns: list[Turn] = field(default_factory=list)
    traits: set[str] = field(default_factory=set)
    tokens: Tokens = ()
    """All that follows the prompt, the output of tools included."""
    places: list[int] = field(default_factory=list)
    """Of the tokens that were sampled. Every tensor about a sample has one row for each."""
    is_truncated: bool = False
    broken_turn: Turn | None = None
    """The first that does not extend the tokens before it."""
    rewards: dict[str, float] = field(default_factory=dict)
    reward: float | None = None
    """Their weighted sum."""
    sampling_error: torch.Tensor | None = None
    """How far the sampler's hidden states are from those of the sample alone, on the weights of each turn's moment."""
    stale_weights: Sequence[str] = ()
    """Those that an engine held otherwise than the trainer did, in any dtype, at the moment of one of its turns."""
    old_log_probs: torch.Tensor | None = None
    reference_log_probs: torch.Tensor | None = None
    values: torch.Tensor | None = None
    """A critic's, before it was trained on the sample."""

    @property
    def reported_log_probs(self) -> list[float]:
        """By the engine, where one has drawn it."""
        rows = (
            turn.generated.log_probs[turn.row][: len(turn.completion)]
            for turn in self.turns
            if turn.generated.log_probs
        )
        return [value for row in rows for value in row][: len(self.places)]

    @property
    def prompt(self) -> Prompt:
        return self.turns[0].prompt

    @property
    def request(self) -> Requested:
        return self.turns[0].request

    def __str__(self) -> str:
        return f"sample {self.number} of rollout {self.rollout}"


@dataclass(eq=False)
class Row:
    """One sample, as it lies in one forward."""

    sample: Sample
    forward: Forwarded
    row: int
    start: int
    """The column of the first token after the prompt."""
    length: int
    """For so many of the sample's `places` the forward has the right tokens before them."""
    changed_at: int | None
    """The first of the sample's tokens in whose place the forward has another."""
    step: int
    """How many optimizer steps came before."""
    error: torch.Tensor | None = None
    """How far its hidden states are from those of the sample alone."""
    computed_on: frozenset[str] = frozenset()
    """For a forward without a gradient, the weights that explain it: "policy", "reference" or "bare model"."""

    @property
    def columns(self) -> list[int]:
        """Those whose hidden states predict the sampled tokens."""
        return [self.start + place - 1 for place in self.sample.places[: self.length]]


@dataclass(eq=False)
class Trained:
    """One sample in one backward pass."""

    sample: Sample
    micro_batch: tuple[int, int]
    """The rank, and the number of the backward pass."""
    rows: list[Row]
    gradient: torch.Tensor
    """At the last hidden state."""
    loss_line: Line | None
    weights: torch.Tensor = field(init=False)
    """How strongly the step's gradient raises each token's log-probability, with the ranks averaged."""
    entropy_weights: torch.Tensor = field(init=False)
    unexplained: float = 0.0
    """The share of `gradient` that neither of the two accounts for."""
    log_probs: torch.Tensor = field(init=False)

    @property
    def has_gradient(self) -> torch.Tensor:
        return self.gradient.ne(0).any(1)


class Stray(NamedTuple):
    """A gradient at a place that predicts no sampled token."""

    forward: Forwarded
    row: int
    columns: Sequence[int]
    nearest: Row | None
    loss_line: Line | None


class Appraised(NamedTuple):
    """One sample in one backward pass of a critic."""

    sample: Sample
    step: int
    micro_batch: tuple[int, int]
    values: torch.Tensor
    gradient: torch.Tensor
    has_strays: bool
    """Whether the pass also has a gradient at places that belong to no sampled token."""
    loss_line: Line | None


class RankStep(NamedTuple):
    accumulated: Accumulated
    before: Stepping
    after: Stepped


@dataclass(eq=False)
class Step:
    number: int
    ranks: Sequence[RankStep]
    trained: list[Trained] = field(default_factory=list)
    strays: list[Stray] = field(default_factory=list)
    empty_rows: dict[tuple[int, int], int] = field(default_factory=dict)
    """By micro-batch, the rows without a completion. A trainer may cut off what it masks, and still count it."""
    gradient_of_weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """What the tokens' weights amount to at the model's parameters, `folded`."""

    @property
    def line(self) -> Line | None:
        return self.ranks[0].before.line

    @property
    def loss_line(self) -> Line | None:
        return next((trained.loss_line for trained in self.trained), self.line)

    def is_on_policy(self, trained: Trained) -> bool:
        return trained.sample.moment == self.number


@dataclass(eq=False)
class JobRun:
    name: str
    trace: Trace
    options: JobOptions
    ended: Ended
    precision: str
    samples: list[Sample]
    """Those of an evaluation are left out."""
    steps: list[Step]
    untracked_rows: list[Row]
    """Of the forwards through which no gradient flowed, such as those for the old and the reference log-probs."""
    words: Mapping[int, str] = field(default_factory=dict)
    """The text of each token that occurs."""
    prompt_texts: Mapping[Tokens, str] = field(default_factory=dict)
    appraisals: Sequence[Appraised] = ()

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32"

    @property
    def library(self) -> str:
        """The one that was recognised, if any."""
        return next((event.library for event in self.trace.all(Configured) if event.library), "")

    @property
    def stopped_early(self) -> bool:
        return bool(self.ended.raised or self.ended.stuck)

    @property
    def is_on_policy(self) -> bool:
        return all(step.is_on_policy(trained) for step, trained in self.all_trained())

    def text(self, tokens: Sequence[int]) -> str:
        return "".join(self.words.get(token, f"<{token}>") for token in tokens)

    def groups(self) -> list[list[Sample]]:
        """A prompt that comes twice in a rollout makes two groups, where the options say how large one is."""
        groups: dict[object, list[Sample]] = defaultdict(list)
        for sample in self.samples:
            groups[sample.rollout, sample.group].append(sample)
        size = self.options.group_size or len(self.samples)
        return [alike[start : start + size] for alike in groups.values() for start in range(0, len(alike), size)]

    def all_trained(self) -> Iterator[tuple[Step, Trained]]:
        return ((step, trained) for step in self.steps for trained in step.trained)


@dataclass(frozen=True)
class JobSeen:
    exact: JobRun
    """In fp32, on two ranks where the job can have them."""
    native: JobRun
    """In the job's own dtypes, on one rank."""
    resumed: JobRun | None
    """`exact` again, from one of its checkpoints."""
    declared: Declared
    objective: str
    """A sentence on what the job was seen to train."""
    real_ranks: int
    """0 where the launch does not say."""
    further: Sequence[JobRun] = ()

    @property
    def runs(self) -> list[JobRun]:
        return [self.exact, self.native, *self.further]
