"""The trace events that only a language job has, and the records that they contain.

They follow each sample from its row of the data, through the chat template and the request to generate, to its reward.
The laws compare that with what was trained. A request is one call for completions, of the model's `generate` or of an
engine.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainconform.contract.job import JobOptions
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Line

Tokens = tuple[int, ...]


class Configured(NamedTuple):
    """The suite has read the job's options."""

    options: JobOptions
    library: str = ""
    """The name of the training library that the suite recognised, or an empty string."""
    identity: str = ""
    """A key that is equal for jobs which are the same once shrunk. It is empty if that cannot be known."""


class Overridden(NamedTuple):
    """The suite replaced the value of an option, to make the job small or to run it on this machine."""

    option: str
    real: str
    """The value in the user's launch."""
    used: str
    """The value in this run."""
    bears_on_training: bool = True
    real_values: str = ""
    """The contents of the real config, if `real` only names the config's class."""


class Unjudged(NamedTuple):
    """The job has an option whose effect the suite does not judge. The report lists it as not covered."""

    option: str
    why: str


class OptionRead(NamedTuple):
    """The trainer has read an option that the oracle does not know, which may explain a gradient that differs."""

    option: str


class StoodIn(NamedTuple):
    """A data set or a checkpoint was unavailable, so the suite used a built-in one."""

    what: str
    """Either "data" or "checkpoint"."""
    message: str


class RowsRead(NamedTuple):
    """The job's data was read from a file that the settings name. If the job lacks a column, the error lists these."""

    file: str
    columns: Sequence[str]


class DataRow(NamedTuple):
    """One row of the job's data set."""

    columns: Mapping[str, str]
    """The row's value in each column, as text."""
    prompt_texts: Sequence[str]
    """The texts by which the suite recognises the row's prompt."""
    is_a_prompt: bool
    """Whether all of `prompt_texts` are known to belong in the prompt."""


class DataGiven(NamedTuple):
    """The job was given these rows to train on."""

    rows: Sequence[DataRow]


class HeldOut(NamedTuple):
    """The job has evaluation data. A request whose prompt contains one of these texts is an evaluation."""

    texts: Sequence[str]


class Rendered(NamedTuple):
    """The job passed a conversation to a chat template."""

    messages: str
    """The whole conversation as one text, which identifies it."""
    last_message: str
    tokens: Tokens
    """The conversation as the template renders it for generation."""
    tool_call: tuple[str, str] | None
    """See `Template.tool_call`."""
    has_tools: bool
    is_binding: bool
    """Whether it was rendered with the options of the job's config. If so, no later rendering replaces it."""


class Template(NamedTuple):
    """The `Rendered` conversation from which a request's prompt was made."""

    tokens: Tokens
    """The tokens that the chat template gives for the conversation."""
    tokens_in_request: Tokens
    """The tokens that the request has, with each image as the one placeholder that the template gives."""
    tool_call: tuple[str, str] | None
    """The text of a call of the first tool, as the two parts around a slot in which any words can stand."""
    has_tools: bool


def begins_with(tokens: Tokens, template: Tokens) -> bool:
    """Returns whether a prompt's tokens begin with the template's, apart from the template's last token.

    A job may append the first words of the answer, and these may merge with that token.
    """
    return tokens == template or (len(tokens) >= len(template) and tokens[: len(template) - 1] == template[:-1])


class ImagesProcessed(NamedTuple):
    """The model's inputs that the processor makes of one prompt with its images, when given that prompt alone."""

    key: str
    inputs: Mapping[str, torch.Tensor]


class Prompt(NamedTuple):
    """One prompt of a request."""

    tokens: Tokens
    """The prompt's tokens, without those that the attention mask hides."""
    is_padded_right: bool
    template: Template | None
    """The conversation that the prompt was rendered from. The observer adds it when it plans the completions."""
    images: str
    """The key of the prompt's `ImagesProcessed` event, or an empty string if it has no images."""
    has_its_images: bool
    """False if the prompt has placeholders for images, and the request lacks those images."""
    with_placeholders: Tokens = ()
    """For a prompt with images, its tokens with each image as the one placeholder that a template gives."""
    is_expanded_twice: bool = False
    """Whether an engine, which expands each placeholder itself, was given the tokens that a processor had expanded."""


class Decoding(NamedTuple):
    """The sampling settings of a request, with the defaults filled in."""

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
    """The tokens that may not be generated."""


class Requested(NamedTuple):
    """The job asked for completions of these prompts."""

    rank: int
    prompts: Sequence[Prompt]
    decoding: Decoding
    tokenizer: str
    """The folder from which the tokenizer loads."""
    random_state: str
    """A hash of the state of the generator that draws the tokens. It shows if two requests share their randomness."""
    is_evaluation: bool
    line: Line | None


class Planned(NamedTuple):
    """The suite planned one turn of a sample, for one row of a request."""

    request: int
    """The number of the `Requested` event."""
    row: int
    sample: int
    rollout: int
    group: str
    """A key that is equal for equal prompts."""
    repeat: int
    """The sample's index within its group."""
    marker: Tokens
    """Tokens that only this sample has, by which it is found in a batch and in a text."""
    traits: frozenset[str]
    """The edge cases in the completion, such as "truncated" or "tool call"."""


class Generated(NamedTuple):
    """A request was answered."""

    request: int
    """The number of the `Requested` event."""
    completions: Sequence[Tokens]
    """The generated tokens of each row, without padding."""
    hidden: torch.Tensor
    """The last hidden state from which each token was drawn, of shape (rows, new tokens, width)."""
    log_probs: Sequence[Sequence[float]] = ()
    """The log-probs that an inference engine reported for each row."""
    on_rounded_weights: bool = False
    """Whether an engine in fp32 was sent its weights in a narrower dtype."""
    has_a_stale_prefix: bool = False
    """Whether an engine's prefix cache held the start of a prompt from before its weights last changed."""
    weights: Mapping[str, torch.Tensor] = {}
    """The `fingerprint` of each weight that an engine held."""


class Rewarded(NamedTuple):
    """A reward function was called for one sample."""

    call: int
    """A number that all samples of one call share."""
    function: str
    sample: int | None
    """The sample's number, or None if the completion is none that was sampled."""
    value: float | None
    """The planned reward, which the job got in place of the function's result."""
    arguments: Mapping[str, str]
    """This sample's entry of each argument, as text."""
    strays: Sequence[str]
    """The names of the arguments that list completions, and have another one at this sample's index."""
    line: Line | None
    real_value: float | None = None
    """The function's real result."""


class CriticEvent(NamedTuple):
    """Wraps a critic's `Forwarded`, `Differentiated` or `Stepped`, to keep it apart from the policy's events."""

    event: Any


class Computed(NamedTuple):
    """The model computed in bf16 or fp16."""

    precision: str


class DropoutAsked(NamedTuple):
    """A trained forward would have applied dropout. The suite skips it, so that the other laws can be judged."""

    share: float
    """The dropout probability."""
    is_of_an_adapter: bool
    """Whether the dropout is in a peft adapter, such as a LoRA layer."""


class Architecture(NamedTuple):
    """All that is needed to rebuild a model, besides its weights."""

    class_name: str
    config: str
    """The model's config as JSON."""
    adapters: Mapping[str, str]
    """The config of each active peft adapter as JSON, by the adapter's name."""


class PolicyHeld(NamedTuple):
    """A snapshot of the model that is trained, taken on rank 0 just before an optimizer step.

    The suite rebuilds the model from these snapshots, to compute what each sample's outputs should have been.
    """

    network: str
    architecture: Architecture
    changed: Mapping[str, torch.Tensor]
    """The unsharded tensors that differ from the snapshot before. The first snapshot has all of them."""
    trainable: Sequence[str]


class Accumulated(NamedTuple):
    """The sum of a rank's backward passes since its last optimizer step."""

    rank: int
    sums: Mapping[str, torch.Tensor]
    """The rank's own gradients, before any other rank's are added. Large tensors are `folded`."""
    norm: float
    """The norm of the gradient that the optimizer is given."""
    loss_scale: float
    rates: Sequence[float]
    """The learning rate that the job set for each parameter group. The suite takes the step at a higher rate."""


Argument = Sequence[Any] | str
"""An argument of a reward function as plain data: a text, or a text or a list of token ids for each sample."""
