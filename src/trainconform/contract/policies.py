"""The policies, which are the choices on which correct trainers differ.

A trainer declares them, and the oracle follows. There is one class for each contract, or group of laws. Every default
is the reference trainer's choice, and docs/policies.md lists every policy with its values.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field

from trainconform.contract.objective_file import NO_OBJECTIVE_FILE, ObjectiveFile
from trainconform.contract.recipe import DEFAULT_FAMILY


class Policy(BaseModel):
    """The choices for one contract, in one of the trainer's modes."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    contract: ClassVar[str]
    mode: str = Field(default="default", pattern=r"^[\w-]+$")
    """The name of the mode. A trainer that has several ways to do one job declares a policy for each."""


class FamilyPolicy(Policy):
    """The base of the policies whose contracts run a diffusion model."""

    family: str = DEFAULT_FAMILY
    """The model family on which this mode is judged."""


class Flatten(Policy):
    """How diffusion samples are flattened into train pairs, one for each selected denoising step."""

    contract = "flatten"
    no_selection: Literal["refuse", "all-steps"] = "refuse"
    """What happens to a sample that has no selected steps."""


class Sigmas(Policy):
    """Where the trainer gets each denoising step's sigma from."""

    contract = "sigmas"
    absent: Literal["fallback", "refuse"] = "fallback"
    """Whether a payload without sigmas falls back on t/1000, or is refused."""
    source: Literal["stored", "timesteps"] = "stored"
    """Whether the stored sigmas are used, or always t/1000."""


class Split(Policy):
    """How train pairs are split among the ranks."""

    contract = "split"
    layout: Literal["contiguous", "strided", "any"] = "contiguous"
    """Whether rank r gets the r-th block of pairs, or pairs r, r + ranks and so on, or any pairs."""
    remainder: Literal["drop", "refuse", "uneven", "pad"] = "drop"
    """What happens to the last pairs if the number of ranks does not divide the number of pairs."""
    carries_schedule: bool = True
    """Whether each shard carries the timesteps and sigmas."""


class Schedule(Policy):
    """How a rank divides its pairs into optimizer steps and micro-batches."""

    contract = "schedule"
    ragged: Literal["short-tail", "refuse"] = "short-tail"
    """What happens to a step that the micro-batch size does not divide."""


class Conditioning(FamilyPolicy):
    """How the texts of a micro-batch are collated for the model."""

    contract = "conditioning"


class Guidance(FamilyPolicy):
    """How classifier-free guidance combines the positive and the negative prediction."""

    contract = "guidance"
    rescale: Literal["true-cfg", "always", "never"] = "true-cfg"
    """When the result is rescaled to the norm of the positive prediction."""
    joint_order: Literal["pos-neg", "neg-pos", "none"] = "pos-neg"
    """The order of the two sides in a joint batch, or that the trainer makes no joint batch."""
    guides_above: Literal[1, 0, "never"] = 1
    """At or below this scale, the trainer uses the positive prediction alone."""
    counts_from: Literal["negative", "positive"] = "negative"
    """The side that a scale of 0 gives."""


class Sde(Policy):
    """How the SDE step and its log-prob are computed."""

    contract = "sde"
    kernel: Literal["flow", "dance", "cps"] = "flow"
    """The formula of the step. See docs/numbers.md."""
    constant: Literal["in", "out"] = "in"
    """Whether the log-prob includes the Gaussian's normalising constant."""
    variance: Literal["in", "out"] = "in"
    """Under "out" the log-prob is −(y − μ)² alone, with no divisor and no constant, as it always is for cps."""
    inputs: Literal["any", "fp32"] = "any"
    """Whether the step accepts bf16, or leaves the cast to its caller."""
    fixed_noise: float = Field(default=0, ge=0, lt=1)
    """The noise level, if the step has it hard-coded. 0 means that the step takes it as an argument."""

    @property
    def divides(self) -> bool:
        """Whether the log-prob divides by the step's variance."""
        return self.variance == "in" and self.kernel != "cps"


class Gradient(FamilyPolicy):
    """How a diffusion trainer's loop goes through its shard."""

    contract = "gradient"
    order: Literal["in-order", "any"] = "in-order"
    """Whether the loop trains on the pairs in order, or may shuffle them."""
    unit: Literal["pairs", "samples"] = "pairs"
    """What the sizes of steps, micro-batches and shards count."""


class Packing(Policy):
    """How samples of different lengths are packed into micro-batches and dealt to the ranks."""

    contract = "packing"
    batching: Literal["dynamic", "static"] = "dynamic"
    """Whether a token cap ("dynamic") or a number of samples ("static") limits a micro-batch."""
    planner: Literal["central", "per-rank"] = "central"
    """Whether one call plans for all ranks, or each rank packs its own shard."""
    unreachable: Literal["drop-trailing", "refuse"] = "drop-trailing"
    """What happens to a step that cannot give all ranks the same number of micro-batches."""
    cap: Literal["lone-oversize", "hard", "unenforced"] = "lone-oversize"
    """Whether a sample over the cap sits alone or is refused, or the cap is only a target."""
    packer: Literal["first-fit", "first-fit-decreasing", "unspecified"] = "first-fit"
    """The algorithm that the oracle assumes when it decides which schedules exist."""
    leftover: Literal["drop", "short-step"] = "drop"
    """What happens to the rollouts that fill no whole step."""
    ragged: Literal["short-tail", "refuse"] = "short-tail"
    """What happens to a step that a static micro-batch size does not divide."""
    context_parallel: bool = True
    """Whether the trainer supports context parallelism."""
    virtual_pipeline: bool = True
    """Whether the trainer supports a virtual pipeline."""
    reports_step_size: bool = True
    """Whether the packer returns a step size for loss scaling."""


class Prompts(Policy):
    """How prompts are drawn, repeated and dealt to the ranks."""

    contract = "prompts"
    placement: Literal["one-rank", "scattered"] = "one-rank"
    """Whether all repeats of a prompt go to one rank."""
    min_repeats: Literal[1, 2] = 1
    """The fewest repeats of a prompt that the trainer accepts."""
    loader_workers: int = Field(default=1, ge=0, le=16)
    """The number of workers in the trainer's `DataLoader`."""
    skips_stale_tags: bool = True
    """Whether the loop skips batches that are tagged with another epoch."""
    span: Literal["one-batch", "batches"] = "one-batch"
    """Whether the repeats of a prompt may run on into the next batch."""
    at_end: Literal["restart", "wrap"] = "restart"
    """Under "wrap" a batch runs past the end of the data into a new order, and so may hold a prompt twice."""


class Advantages(Policy):
    """How rewards become advantages, as (reward − mean) / (std + eps)."""

    contract = "advantages"
    std: Literal["sample", "population", "none"] = "sample"
    eps: float = Field(default=1e-4, ge=0, allow_inf_nan=False)
    eps_form: Literal["added", "floor", "under-root"] = "added"
    """Whether the divisor is std + eps, max(std, eps) or √(std² + eps)."""
    std_scope: Literal["group", "batch"] = "group"
    """Which rewards the standard deviation is taken over."""
    groups: Literal["by-id", "by-position"] = "by-id"
    """Whether groups are found by their labels, or as consecutive runs of the nominal size."""
    sizes: Literal["any", "equal"] = "any"
    """Whether groups may differ in size."""


class Ranks(Policy):
    """How the ranks stay in step with each other."""

    contract = "ranks"
    count_guard: bool = True
    """Whether the loop checks that all ranks have the same number of micro-batches."""


class Tokens(Policy):
    """How a language-model trainer combines the losses of its tokens into the loss of a step."""

    contract = "tokens"
    aggregation: Literal["token-mean", "token-sum", "sequence-mean", "constant-divisor"] = "token-mean"
    denominator: Literal["step", "generation-batch", "micro-batch"] = "step"
    """Whose tokens token-mean counts. Declare micro-batch only where the trainer documents that dependence."""
    divisor: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    """Under constant-divisor, what each sequence's sum is divided by before the mean over sequences."""
    empty_sequences: Literal["counted", "left-out"] = "counted"
    """Whether a mean over sequences counts the sequences whose every token is masked."""
    ragged: Literal["short-tail", "refuse"] = "short-tail"
    """What happens to a step that the micro-batch size does not divide."""
    masks: bool = True
    """Whether the trainer can leave tokens of a completion out of the loss."""


class Objective(Policy):
    """The conventions of a language-model trainer's loss that none of its options state."""

    contract = "objective"
    data_parallel: Literal["the-suites", "its-own"] = "the-suites"
    """Who reduces the ranks' gradients. A trainer that does so itself gets processes, and each rank is judged."""
    usual_aggregation: Literal["token-mean", "token-sum", "sequence-mean"] = "token-mean"
    """The aggregation in the cases that do not ask for one."""
    denominator: Literal["step", "generation-batch", "micro-batch"] = "step"
    """Whose tokens token-mean counts."""
    empty_sequences: Literal["counted", "left-out"] = "counted"
    """Whether a mean over sequences counts the sequences whose every token is masked."""
    gspo: Literal["sequence", "token"] = "sequence"
    """Whether the gradient flows through the sequence's ratio, or through each token's own probability."""
    gspo_aggregation: Literal["as-asked", "sequence-mean"] = "as-asked"
    """Whether GSPO's policy term is always a mean over sequences, as it was published."""
    cispo_clips: Literal["both-sides", "above"] = "both-sides"
    """On which sides CISPO's importance weight is clipped."""
    entropy: Literal["as-the-loss", "micro-batch-mean"] = "as-the-loss"
    """How the entropy bonus is aggregated. Declare micro-batch-mean only where the trainer documents it."""
    rejected: Literal["left-out", "counted"] = "left-out"
    """Whether a token mean counts the tokens that were rejected for the sampler's error."""
    rows: Literal["as-one", "apart"] = "as-one"
    """Whether a rollout of several rows counts as one sequence in a step's size and in a mean.

    Within its group it always counts as one.
    """
    discount: Literal["by-trained-token", "by-position"] = "by-trained-token"
    """Whether REINFORCE++ discounts a return while it passes over masked tokens."""
    value_loss: Literal["halved", "whole"] = "halved"
    """Whether the critic's squared error is halved."""
    value_targets: Literal["with-kl-reward", "without-kl-reward"] = "with-kl-reward"
    """Whether the returns that the critic learns include the KL penalty on the reward."""


class Launch(Policy):
    """How a whole job behaves where its options do not say."""

    contract = "launch"
    prompt_order: Literal["wrap", "drop-last", "once", "random"] = "wrap"
    """What happens at the end of the prompt set.

    The rollout continues at its start, or the short rest is left out, or the job ends, or prompts are drawn at random.
    """
    rollout_size: Literal["as-asked", "rounded-up"] = "as-asked"
    """Whether the job may draw more prompts than its options say, so that ranks, batches and steps divide them."""
    resumes: bool | Literal["weights"] = True
    """Whether the trainer can resume from a checkpoint. Under "weights" it restores only the weights."""
    ends: bool = True
    """Whether an option says how many rollouts the job makes. If none does, the suite stops the job."""
    zero_advantages: Literal["trained", "left-out"] = "trained"
    """Whether samples at advantage 0 may be left out. Micro-batches then differ in size, and weigh the same."""
    kl_variance: Literal["usual", "step", "rate", "none"] = "usual"
    """What a diffusion KL term divides by, where a fork differs from its launcher. See `LossOptions.kl_variance`."""
    unknown: Literal["may-bear", "inert", "own-objective"] = "may-bear"
    """Whether a script or option that the launcher does not know may affect the loss, cannot, or replaces it."""
    left_out: Literal["nothing", "truncated-samples", "any-tokens"] = "nothing"
    """Which sampled tokens a language job keeps from its loss by design, where no option says so."""
    reference: Literal["fixed", "moving"] = "fixed"
    """Whether a language job moves its reference model by design, where no option says so."""
    layout: Literal["independent", "dependent"] = "independent"
    """Whether the loss depends by design on how a step's samples are split into micro-batches and among ranks."""


_KINDS = (Flatten, Sigmas, Split, Schedule, Conditioning, Guidance, Sde, Gradient, Packing, Prompts, Advantages, Ranks)
CONTRACTS: dict[str, type[Policy]] = {kind.contract: kind for kind in (*_KINDS, Tokens, Objective, Launch)}


SomePolicy = TypeVar("SomePolicy", bound=Policy)


@dataclass(frozen=True)
class Declared:
    """What a trainer declares in one mode. A law knows nothing else about the trainer, besides what was observed."""

    mode: str
    policies: Mapping[type[Policy], Any]
    optional_methods: frozenset[str] = frozenset()
    """The optional methods that the trainer's adapter implements."""
    objective_file: ObjectiveFile = NO_OBJECTIVE_FILE
    """The user's own formulas and laws."""

    def policy(self, kind: type[SomePolicy]) -> SomePolicy:
        policy: SomePolicy = self.policies[kind]
        return policy

    def has(self, method: str) -> bool:
        return method in self.optional_methods


def _values_of(annotation: object) -> tuple[object, ...]:
    """Lists the values of a `bool`, a `Literal` or a union of those. For any other type the result is empty."""
    if annotation is bool:
        return True, False
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(value for member in get_args(annotation) for value in _values_of(member))


def choices(contract: str) -> dict[str, str]:
    """Describes each policy of a contract by its values, with the default first."""
    described = {}
    for name, field in CONTRACTS[contract].model_fields.items():
        allowed = _values_of(field.annotation) or ("any model family" if name == "family" else "any number",)
        values = field.default, *(value for value in allowed if value != field.default)
        if name != "mode":
            described[name] = " | ".join(str(value).lower() for value in values)
    return described


# `eps` has no list of choices, so these common values are tried as its alternatives.
_USUAL_EPS = (1e-4, 1e-6, 1e-8, 1e-5, 1e-3)
# A failure never suggests these values, since they excuse so much that a real fault would pass under them too.
_NEVER_ADVISED = {
    ("packer", "unspecified"),
    ("cap", "unenforced"),
    ("denominator", "micro-batch"),
    ("entropy", "micro-batch-mean"),
    ("layout", "dependent"),
}
# These policies choose which methods the suite calls and with what, so another value cannot explain a failure.
_NOT_BEHAVIOUR = {"batching", "planner", "unit", "data_parallel", "usual_aggregation", "kl_variance", "unknown"}


def alternatives(policy: Policy) -> Iterator[tuple[str, object]]:
    """Yields each (name, value) that a trainer could have meant to declare, so that a failure can suggest it."""
    for name, field in type(policy).model_fields.items():
        # Only choices among named values are tried, and no booleans.
        named = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        for value in _USUAL_EPS if name == "eps" else named:
            if value != getattr(policy, name) and name not in _NOT_BEHAVIOUR and (name, value) not in _NEVER_ADVISED:
                yield name, value
