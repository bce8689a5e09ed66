"""The events that only a language job gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainconform.contract.job import JobOptions
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Line

Tokens = tuple[int, ...]


class Configured(NamedTuple):
    options: JobOptions
    library: str = ""
    """The one that was recognised, if any."""
    identity: str = ""
    """Equal for jobs that are the same once they are shrunk, where the library can tell."""


class Overridden(NamedTuple):
    option: str
    real: str
    used: str
    bears_on_training: bool = True
    real_values: str = ""
    """Where `real` only names a config."""


class Unjudged(NamedTuple):
    option: str
    why: str


class OptionRead(NamedTuple):
    """The trainer has read an option that the oracle does not know."""

    option: str


class StoodIn(NamedTuple):
    """A data set or a checkpoint could not be had, and a built-in one served."""

    what: str
    message: str


class RowsRead(NamedTuple):
    """From a file that the settings name."""

    file: str
    columns: Sequence[str]


class DataRow(NamedTuple):
    columns: Mapping[str, str]
    """Each value as text."""
    prompt_texts: Sequence[str]
    """The texts by which its prompt is recognised."""
    is_a_prompt: bool
    """Whether all of them are known to belong in the prompt."""


class DataGiven(NamedTuple):
    rows: Sequence[DataRow]


class HeldOut(NamedTuple):
    """A request whose prompt has one of these texts is an evaluation."""

    texts: Sequence[str]


class Rendered(NamedTuple):
    """A conversation that the job has given to a chat template, as that renders it for generation."""

    messages: str
    last_message: str
    tokens: Tokens
    tool_call: tuple[str, str] | None
    has_tools: bool
    is_binding: bool
    """Whether it has the options of the job's config, so that the job's own rendering does not replace it."""


class Template(NamedTuple):
    """The `Rendered` conversation from which a request was made."""

    tokens: Tokens
    tokens_in_request: Tokens
    """The request's, with each image as the one placeholder that the template gives."""
    tool_call: tuple[str, str] | None
    """The text of a call of its first tool, before and after a place where words can stand."""
    has_tools: bool


def begins_with(tokens: Tokens, template: Tokens) -> bool:
    """A job may add the first words of the answer, and these may merge with the template's last token."""
    return tokens == template or (len(tokens) >= len(template) and tokens[: len(template) - 1] == template[:-1])


class ImagesProcessed(NamedTuple):
    """What the processor makes of one prompt with its images, when it is given that prompt alone."""

    key: str
    inputs: Mapping[str, torch.Tensor]


class Prompt(NamedTuple):
    """One row of a request."""

    tokens: Tokens
    """Without those that the attention mask hides."""
    is_padded_right: bool
    template: Template | None
    """The planner finds it."""
    images: str
    """The key of its `ImagesProcessed`, or empty."""
    has_its_images: bool
    with_placeholders: Tokens = ()
    """Where it has images: its tokens, with each image as the one placeholder that a template gives."""
    is_expanded_twice: bool = False
    """Whether an engine, which expands each placeholder itself, was given the tokens that a processor had expanded."""


class Decoding(NamedTuple):
    """The settings of a request, after transformers has filled in the defaults."""

    max_new_tokens: int
    min_new_tokens: int
    is_greedy: bool
    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float
    end_tokens: Tokens
    pad_token: int | None
    suppressed: Tokens


class Requested(NamedTuple):
    rank: int
    prompts: Sequence[Prompt]
    decoding: Decoding
    tokenizer: str
    """The folder from which it loads."""
    random_state: str
    """A digest of the generator that draws the tokens."""
    is_evaluation: bool
    line: Line | None


class Planned(NamedTuple):
    """One turn of a sample, which the sampler has planned for a row of a request."""

    request: int
    row: int
    sample: int
    rollout: int
    group: str
    """Equal for equal prompts."""
    repeat: int
    marker: Tokens
    """Tokens that only this sample has, by which it is found in a batch and in a text."""
    traits: frozenset[str]


class Generated(NamedTuple):
    request: int
    completions: Sequence[Tokens]
    """Without the padding after them."""
    hidden: torch.Tensor
    """(rows, new tokens, width): the last hidden state from which each token was drawn."""
    log_probs: Sequence[Sequence[float]] = ()
    """Those that an engine has reported."""
    on_rounded_weights: bool = False
    """Whether an engine in fp32 was sent its weights in a narrower dtype."""
    has_a_stale_prefix: bool = False
    """Whether an engine had a prompt's beginning in its cache, from the weights that it had before."""
    weights: Mapping[str, torch.Tensor] = {}
    """The `fingerprint` of each that an engine held."""


class Rewarded(NamedTuple):
    call: int
    function: str
    sample: int | None
    value: float | None
    arguments: Mapping[str, str]
    """This sample's entry of each argument, as text."""
    strays: Sequence[str]
    """The arguments that hold completions, and not this sample's."""
    line: Line | None
    own_value: float | None = None
    """What the function gave, before `value` took its place."""


class OfTheCritic(NamedTuple):
    """A `Forwarded` of a value model, with a value for each token, or its `Differentiated`, or its `Stepped`."""

    event: Any


class Computed(NamedTuple):
    """The model computes in a narrow dtype."""

    precision: str


class DropoutAsked(NamedTuple):
    """A trained forward would have drawn dropout. The suite leaves it out, so that the other laws can be judged."""

    share: float
    is_of_an_adapter: bool


class Architecture(NamedTuple):
    class_name: str
    config: str
    """As JSON, like each of the `adapters`."""
    adapters: Mapping[str, str]
    """The active ones, by name."""


class PolicyHeld(NamedTuple):
    """The model that is trained, on rank 0, just before a step."""

    network: str
    architecture: Architecture
    changed: Mapping[str, torch.Tensor]
    """Whole tensors: all at the first step, and then those that differ from the step before."""
    trainable: Sequence[str]


class Accumulated(NamedTuple):
    """What the backward passes since a rank's last step add up to."""

    rank: int
    sums: Mapping[str, torch.Tensor]
    """Of this rank's own gradients, `folded`, before any other rank's are added."""
    norm: float
    """Of the gradient that the optimizer is given."""
    loss_scale: float
    rates: Sequence[float]
    """Of each group of parameters, as the job has set them. The step itself is taken at a higher rate."""


Argument = Sequence[Any] | str
"""An argument of a reward function as plain data: a text, or a text or a list of token ids for each sample."""
