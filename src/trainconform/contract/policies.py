"""Contracts and their policies. Every default is the reference trainer's choice."""

from typing import ClassVar, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field


class Policy(BaseModel):
    """The choices for one contract, in one of the trainer's modes."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    contract: ClassVar[str]
    mode: str = Field(default="default", pattern=r"^[\w-]+$")


class Flatten(Policy):
    contract = "flatten"
    no_selection: Literal["refuse", "all-steps"] = "refuse"


class Sigmas(Policy):
    contract = "sigmas"


class Split(Policy):
    contract = "split"
    layout: Literal["contiguous", "strided"] = "contiguous"
    remainder: Literal["drop", "refuse"] = "drop"


class Schedule(Policy):
    contract = "schedule"
    ragged: Literal["short-tail", "refuse"] = "short-tail"


class Conditioning(Policy):
    contract = "conditioning"


class Guidance(Policy):
    contract = "guidance"
    rescale: Literal["true-cfg", "always", "never"] = "true-cfg"
    joint_order: Literal["pos-neg", "neg-pos", "none"] = "pos-neg"
    guides_above: Literal[1, 0] = 1


class Sde(Policy):
    contract = "sde"
    kernel: Literal["flow", "dance", "cps"] = "flow"
    constant: Literal["in", "out"] = "in"


class Gradient(Policy):
    contract = "gradient"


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


class Advantages(Policy):
    contract = "advantages"
    std: Literal["sample", "population", "none"] = "sample"
    eps: float = Field(default=1e-4, ge=0, allow_inf_nan=False)
    std_scope: Literal["group", "batch"] = "group"
    groups: Literal["by-id", "by-position"] = "by-id"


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


_KINDS = (Flatten, Sigmas, Split, Schedule, Conditioning, Guidance, Sde, Gradient, Packing, Prompts, Advantages, Ranks)
CONTRACTS: dict[str, type[Policy]] = {kind.contract: kind for kind in (*_KINDS, Tokens)}


def choices(contract: str) -> dict[str, str]:
    """Each policy of a contract with its values, the default first."""
    described = {}
    for name, field in CONTRACTS[contract].model_fields.items():
        values = get_args(field.annotation) or (field.default, "any number")
        if field.annotation is bool:
            values = ("true", "false") if field.default else ("false", "true")
        if name != "mode":
            described[name] = " | ".join(map(str, values))
    return described
