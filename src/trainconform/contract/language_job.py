"""The records of what a language job did in one run: what it sampled, and how each optimizer step trained on that.

The laws, which are the suite's checks, read these records, so that none of them has to know the trainer.
`fixtures/jobs/language/history.py` builds them from the run's trace, which is the list of its recorded events.
`replay.py`, in the same folder, then reruns each sample on a copy of the model, and fills in the fields that need one.
Those are the hidden states' errors, the stale weights, the correct log-probs and the tokens' weights.

A token's weight is the factor on the gradient of its log-probability, such as its advantage times its ratio. A rollout
is one round of sampling and training.
"""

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
    """One generation within a sample. A sample has several turns if it calls tools."""

    request: Requested
    row: int
    """The index of this turn's prompt within the request."""
    completion: Tokens
    """The generated tokens, up to and including the first end token."""
    hidden: torch.Tensor
    """The last hidden state from which the sampler drew each token."""
    drawn_at_step: int
    """The number of optimizer steps that had been taken when this turn was drawn."""
    generated: Generated
    """The answer to the whole request, of which this turn is one row."""

    @property
    def prompt(self) -> Prompt:
        return self.request.prompts[self.row]


@dataclass(eq=False)
class Sample:
    """One completion of one prompt, over all its turns, with its rewards."""

    number: int
    rollout: int
    group: str
    """A key that is equal for samples of the same prompt."""
    repeat: int
    """The sample's index within its group."""
    marker: Tokens
    """A few tokens that only this sample has, by which the suite finds it in a batch."""
    drawn_at_step: int
    """The number of optimizer steps that had been taken when the last turn was drawn.

    If the job keeps spare groups for later, a sample counts as drawn at the start of the rollout that trains it.
    """
    turns: list[Turn] = field(default_factory=list)
    traits: set[str] = field(default_factory=set)
    """The edge cases that the suite put into the completion, such as "truncated" or "tool call"."""
    tokens: Tokens = ()
    """All tokens that follow the prompt, including the output of tools."""
    sampled_indices: list[int] = field(default_factory=list)
    """The indices into `tokens` of the tokens that the model sampled, as opposed to those that a tool returned.

    Every tensor about a sample has one row for each of these.
    """
    is_truncated: bool = False
    broken_turn: Turn | None = None
    """The first turn whose prompt does not begin with the sample's earlier tokens, if there is one."""
    rewards: dict[str, float] = field(default_factory=dict)
    """The value that the job got from each reward function, by the function's name.

    The suite chooses these values, and hands them to the job in place of the functions' real results.
    """
    reward: float | None = None
    """The weighted sum of `rewards`."""
    sampling_error: torch.Tensor | None = None
    """How far the sampler's hidden states are from the correct ones, for each token.

    The correct ones come from running the sample alone, on the weights that the trainer had when the turn was drawn.
    """
    stale_weights: Sequence[str] = ()
    """The names of the parameters in which the inference engine differed from the trainer when it drew this sample."""
    old_log_probs: torch.Tensor | None = None
    """The correct log-probs under the model as it was at `drawn_at_step`, as the suite computes them."""
    reference_log_probs: torch.Tensor | None = None
    """The correct log-probs under the reference model, as the suite computes them."""
    values: torch.Tensor | None = None
    """The critic's value for each token, before the critic was trained on the sample."""

    @property
    def reported_log_probs(self) -> list[float]:
        """The log-probs that an inference engine reported. The list is empty if no engine drew the sample."""
        rows = (
            turn.generated.log_probs[turn.row][: len(turn.completion)]
            for turn in self.turns
            if turn.generated.log_probs
        )
        return [value for row in rows for value in row][: len(self.sampled_indices)]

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
    """One occurrence of a sample in the input of a forward."""

    sample: Sample
    forward: Forwarded
    row: int
    """The index of the batch row that holds the sample. A packed row holds several samples."""
    start: int
    """The column of the first token after the prompt."""
    length: int
    """How many of the sampled tokens this forward predicts from the correct preceding tokens.

    That is all of them, unless the job has cut the sample short or changed it.
    """
    changed_at: int | None
    """The first index into `sample.tokens` at which the forward's input has another token, if there is one."""
    step: int
    """The number of optimizer steps before this forward."""
    error: torch.Tensor | None = None
    """How far the forward's hidden states are from those of the sample run alone, for each token."""
    computed_on: frozenset[str] = frozenset()
    """For a forward without a gradient, the models that give its output: "policy", "reference" or "bare model".

    The bare model is the model with its peft adapters switched off. Several names appear if those models agree.
    """

    @property
    def columns(self) -> list[int]:
        """The columns whose hidden states predict the sampled tokens."""
        return [self.start + place - 1 for place in self.sample.sampled_indices[: self.length]]


@dataclass(eq=False)
class Trained:
    """What one backward pass did to one sample."""

    sample: Sample
    micro_batch: tuple[int, int]
    """Identifies the micro-batch by its rank, and by the number of its backward pass on that rank."""
    rows: list[Row]
    """The sample's occurrences in the forwards of this pass."""
    gradient: torch.Tensor
    """The gradient of the loss at the last hidden state, with one row for each sampled token."""
    loss_line: Line | None
    weights: torch.Tensor = field(init=False)
    """How strongly the step's gradient raises each token's log-probability, with the ranks averaged.

    This attribute, `entropy_weights` and `log_probs` do not exist until `Replay.fill_in` has set them.
    """
    entropy_weights: torch.Tensor = field(init=False)
    """How strongly the step's gradient raises the entropy at each token."""
    unexplained: float = 0.0
    """The share of `gradient` that neither `weights` nor `entropy_weights` accounts for."""
    log_probs: torch.Tensor = field(init=False)
    """The correct log-probs under the weights of this step, as the suite computes them."""

    @property
    def has_gradient(self) -> torch.Tensor:
        """Whether each sampled token got any gradient."""
        return self.gradient.ne(0).any(1)


class Stray(NamedTuple):
    """A gradient in the wrong place: at columns that predict no sampled token, as in a prompt or in padding."""

    forward: Forwarded
    row: int
    columns: Sequence[int]
    nearest: Row | None
    """The closest sample in the same batch row, if there is one."""
    loss_line: Line | None


class CriticPass(NamedTuple):
    """What one backward pass of a critic did to one sample."""

    sample: Sample
    step: int
    micro_batch: tuple[int, int]
    values: torch.Tensor
    gradient: torch.Tensor
    """The gradient of the critic's loss at each of `values`."""
    has_strays: bool
    """Whether the pass also has a gradient at columns that predict no sampled token."""
    loss_line: Line | None


class RankStep(NamedTuple):
    """The events that one rank recorded for one optimizer step."""

    accumulated: Accumulated
    before: Stepping
    after: Stepped


@dataclass(eq=False)
class Step:
    """One optimizer step, over all ranks."""

    number: int
    ranks: Sequence[RankStep]
    trained: list[Trained] = field(default_factory=list)
    strays: list[Stray] = field(default_factory=list)
    empty_rows: dict[tuple[int, int], int] = field(default_factory=dict)
    """The number of batch rows with a prompt and no completion, by micro-batch.

    A trainer may cut off a completion that it masks, and still count its row.
    """
    replayed_gradient: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The parameters' gradient, as the suite recomputes it from the tokens' weights on its copy of the model.

    It is empty unless the run is in fp32. Large tensors are made smaller by `folded`.
    """

    @property
    def line(self) -> Line | None:
        """The line of the job's code that takes the step."""
        return self.ranks[0].before.line

    @property
    def loss_line(self) -> Line | None:
        return next((trained.loss_line for trained in self.trained), self.line)

    def is_on_policy(self, trained: Trained) -> bool:
        """Returns whether the sample was drawn on the weights that this step starts from."""
        return trained.sample.drawn_at_step == self.number


@dataclass(eq=False)
class JobRun:
    """One run of a language job, on a tiny model and with small sizes."""

    name: str
    """How reports refer to the run, as in "exact run on two ranks"."""
    trace: Trace
    options: JobOptions
    ended: Ended
    precision: str
    samples: list[Sample]
    """The samples that were drawn for training. An evaluation's samples are left out."""
    steps: list[Step]
    no_grad_rows: list[Row]
    """The samples in forwards without a gradient, such as those for the old and the reference log-probs."""
    words: Mapping[int, str] = field(default_factory=dict)
    """The text of each token that occurs."""
    prompt_texts: Mapping[Tokens, str] = field(default_factory=dict)
    critic_passes: Sequence[CriticPass] = ()
    """The critic's backward passes, in a job that has a critic."""

    @property
    def is_exact(self) -> bool:
        """Whether the run is in fp32, where rounding is small enough for strict checks."""
        return self.precision == "fp32"

    @property
    def library(self) -> str:
        """The name of the training library that the suite recognised, or an empty string."""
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
        """Returns the samples by group.

        If the group size is known, a prompt that is drawn twice in a rollout makes two groups.
        """
        groups: dict[object, list[Sample]] = defaultdict(list)
        for sample in self.samples:
            groups[sample.rollout, sample.group].append(sample)
        size = self.options.group_size or len(self.samples)
        return [samples[start : start + size] for samples in groups.values() for start in range(0, len(samples), size)]

    def all_trained(self) -> Iterator[tuple[Step, Trained]]:
        return ((step, trained) for step in self.steps for trained in step.trained)


@dataclass(frozen=True)
class JobSeen:
    """All the runs that the suite made of one launch, which is a training script with its options."""

    exact: JobRun
    """The run in fp32, on two ranks if the job can have them."""
    native: JobRun
    """The run in the job's own dtypes. It has one rank, or up to two if the job starts its ranks itself."""
    resumed: JobRun | None
    """A run that resumes from one of the checkpoints of `exact`."""
    declared: Declared
    """The trainer's declared choices among correct behaviours, and the user's own formulas."""
    objective: str
    """A sentence on what the job was seen to train."""
    real_ranks: int
    """The number of ranks in the real job, or 0 if the launch does not say."""
    further: Sequence[JobRun] = ()
    """Extra runs, with other combinations of dtype and ranks."""

    @property
    def runs(self) -> list[JobRun]:
        return [self.exact, self.native, *self.further]
