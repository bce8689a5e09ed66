"""Contracts and their policies. Every default is the reference trainer's choice."""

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


class OfAFamily(Policy):
    family: str = DEFAULT_FAMILY
    """The model family on which this mode is judged."""


class Flatten(Policy):
    contract = "flatten"
    no_selection: Literal["refuse", "all-steps"] = "refuse"


class Sigmas(Policy):
    contract = "sigmas"
    absent: Literal["fallback", "refuse"] = "fallback"
    source: Literal["stored", "timesteps"] = "stored"


class Split(Policy):
    contract = "split"
    layout: Literal["contiguous", "strided", "any"] = "contiguous"
    remainder: Literal["drop", "refuse", "uneven", "pad"] = "drop"
    carries_schedule: bool = True


class Schedule(Policy):
    contract = "schedule"
    ragged: Literal["short-tail", "refuse"] = "short-tail"


class Conditioning(OfAFamily):
    contract = "conditioning"


class Guidance(OfAFamily):
    contract = "guidance"
    rescale: Literal["true-cfg", "always", "never"] = "true-cfg"
    joint_order: Literal["pos-neg", "neg-pos", "none"] = "pos-neg"
    guides_above: Literal[1, 0, "never"] = 1
    counts_from: Literal["negative", "positive"] = "negative"
    """The side that a scale of 0 gives."""


class Sde(Policy):
    contract = "sde"
    kernel: Literal["flow", "dance", "cps"] = "flow"
    constant: Literal["in", "out"] = "in"
    variance: Literal["in", "out"] = "in"
    """Under `out` the log-prob is −(y − μ)² alone, with no divisor and no constant. That of cps always is."""
    inputs: Literal["any", "fp32"] = "any"
    fixed_noise: float = Field(default=0, ge=0, lt=1)

    @property
    def divides(self) -> bool:
        """Whether the log-prob divides by the step's variance."""
        return self.variance == "in" and self.kernel != "cps"


class Gradient(OfAFamily):
    contract = "gradient"
    order: Literal["in-order", "any"] = "in-order"
    unit: Literal["pairs", "samples"] = "pairs"


class Packing(Policy):
    contract = "packing"
    batching: Literal["dynamic", "static"] = "dynamic"
    planner: Literal["central", "per-rank"] = "central"
    unreachable: Literal["drop-trailing", "refuse"] = "drop-trailing"
    cap: Literal["lone-oversize", "hard", "unenforced"] = "lone-oversize"
    packer: Literal["first-fit", "first-fit-decreasing", "unspecified"] = "first-fit"
    leftover: Literal["drop", "short-step"] = "drop"
    ragged: Literal["short-tail", "refuse"] = "short-tail"
    context_parallel: bool = True
    virtual_pipeline: bool = True
    reports_step_size: bool = True


class Prompts(Policy):
    contract = "prompts"
    placement: Literal["one-rank", "scattered"] = "one-rank"
    min_repeats: Literal[1, 2] = 1
    loader_workers: int = Field(default=1, ge=0, le=16)
    skips_stale_tags: bool = True
    span: Literal["one-batch", "batches"] = "one-batch"
    at_end: Literal["restart", "wrap"] = "restart"


class Advantages(Policy):
    contract = "advantages"
    std: Literal["sample", "population", "none"] = "sample"
    eps: float = Field(default=1e-4, ge=0, allow_inf_nan=False)
    eps_form: Literal["added", "floor", "under-root"] = "added"
    std_scope: Literal["group", "batch"] = "group"
    groups: Literal["by-id", "by-position"] = "by-id"
    sizes: Literal["any", "equal"] = "any"


class Ranks(Policy):
    contract = "ranks"
    count_guard: bool = True


class Tokens(Policy):
    contract = "tokens"
    aggregation: Literal["token-mean", "token-sum", "sequence-mean", "constant-divisor"] = "token-mean"
    denominator: Literal["step", "generation-batch", "micro-batch"] = "step"
    """Whose tokens token-mean counts. Declare micro-batch only where the trainer documents that dependence."""
    divisor: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    """Under constant-divisor, what each sequence's sum is divided by before the mean over sequences."""
    empty_sequences: Literal["counted", "left-out"] = "counted"
    """Whether a mean over sequences counts those whose every token is masked."""
    ragged: Literal["short-tail", "refuse"] = "short-tail"
    masks: bool = True
    """Whether the trainer can leave tokens of a completion out of the loss."""


class Objective(Policy):
    contract = "objective"
    data_parallel: Literal["the-suites", "its-own"] = "the-suites"
    """Who reduces the ranks' gradients. A trainer that does so itself gets processes, and each rank is judged."""
    usual_aggregation: Literal["token-mean", "token-sum", "sequence-mean"] = "token-mean"
    """For the cases that ask for none."""
    denominator: Literal["step", "generation-batch", "micro-batch"] = "step"
    empty_sequences: Literal["counted", "left-out"] = "counted"
    gspo: Literal["sequence", "token"] = "sequence"
    """Whether the gradient flows through the sequence's ratio, or through each token's own probability."""
    gspo_aggregation: Literal["as-asked", "sequence-mean"] = "as-asked"
    """Of the policy term alone. GSPO was published as a mean over sequences."""
    cispo_clips: Literal["both-sides", "above"] = "both-sides"
    entropy: Literal["as-the-loss", "micro-batch-mean"] = "as-the-loss"
    """How the bonus is aggregated. Declare micro-batch-mean only where the trainer says so itself."""
    rejected: Literal["left-out", "counted"] = "left-out"
    """Whether a token mean counts the tokens that were rejected for the sampler's error."""
    rows: Literal["as-one", "apart"] = "as-one"
    """Whether the rows of a rollout are one sequence to a step's size and to a mean. To its group they always are."""
    discount: Literal["by-trained-token", "by-position"] = "by-trained-token"
    """Whether REINFORCE++ discounts a return while it passes over masked tokens."""
    value_loss: Literal["halved", "whole"] = "halved"
    value_targets: Literal["with-kl-reward", "without-kl-reward"] = "with-kl-reward"


class Launch(Policy):
    contract = "launch"
    prompt_order: Literal["wrap", "drop-last", "once", "random"] = "wrap"
    """At an epoch's end a rollout runs on, or its short tail is left out, or the job ends. Or there are no epochs."""
    rollout_size: Literal["as-asked", "rounded-up"] = "as-asked"
    """Whether it may draw more prompts than its options say, until ranks, batches and steps divide them."""
    resumes: bool | Literal["weights"] = True
    """Whether the trainer can go on from a checkpoint. Under `weights` it loads those alone."""
    ends: bool = True
    """Whether an option says how many rollouts it makes. If none does, the suite stops it."""
    zero_advantages: Literal["trained", "left-out"] = "trained"
    """Whether samples at advantage 0 may be left out. Micro-batches then differ in size, and weigh the same."""
    kl_variance: Literal["usual", "step", "rate", "none"] = "usual"
    """What a diffusion KL term divides by, where a fork differs from its launcher. See `Objective.kl_variance`."""
    unknown: Literal["may-bear", "inert", "own-objective"] = "may-bear"
    """What to make of a script or an option that the launcher names as unknown."""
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
    """What a trainer says of itself in one mode: all that a law knows of it, besides what was observed."""

    mode: str
    policies: Mapping[type[Policy], Any]
    optional_methods: frozenset[str] = frozenset()
    objective_file: ObjectiveFile = NO_OBJECTIVE_FILE
    """The user's own formulas and laws."""

    def policy(self, kind: type[SomePolicy]) -> SomePolicy:
        policy: SomePolicy = self.policies[kind]
        return policy

    def has(self, method: str) -> bool:
        return method in self.optional_methods


def _values_of(annotation: object) -> tuple[object, ...]:
    """Of a `bool`, a `Literal` or a union of those. Any other type has none that could be listed."""
    if annotation is bool:
        return True, False
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(value for member in get_args(annotation) for value in _values_of(member))


def choices(contract: str) -> dict[str, str]:
    """Each policy of a contract with its values, the default first."""
    described = {}
    for name, field in CONTRACTS[contract].model_fields.items():
        others = _values_of(field.annotation) or ("any model family" if name == "family" else "any number",)
        values = field.default, *(value for value in others if value != field.default)
        if name != "mode":
            described[name] = " | ".join(str(value).lower() for value in values)
    return described


_USUAL_EPS = (1e-4, 1e-6, 1e-8, 1e-5, 1e-3)
# These excuse so much that a real fault would hold under them too.
_NEVER_ADVISED = {
    ("packer", "unspecified"),
    ("cap", "unenforced"),
    ("denominator", "micro-batch"),
    ("entropy", "micro-batch-mean"),
    ("layout", "dependent"),
}
# These choose which methods are called, and with what.
_NOT_BEHAVIOUR = {"batching", "planner", "unit", "data_parallel", "usual_aggregation", "kl_variance", "unknown"}


def alternatives(policy: Policy) -> Iterator[tuple[str, object]]:
    """The other values that a trainer could have meant to declare."""
    for name, field in type(policy).model_fields.items():
        # Only a choice among named values is tried, and no switch.
        named = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        for value in _USUAL_EPS if name == "eps" else named:
            if value != getattr(policy, name) and name not in _NOT_BEHAVIOUR and (name, value) not in _NEVER_ADVISED:
                yield name, value
