"""The choices on which correct trainers differ. An adapter declares them and the oracle follows."""

from trainconform.contract.policies import (
    Advantages,
    Conditioning,
    Flatten,
    Gradient,
    Guidance,
    Launch,
    Objective,
    Packing,
    Policy,
    Prompts,
    Ranks,
    Schedule,
    Sde,
    Sigmas,
    Split,
    Tokens,
)

__all__ = [
    "Advantages",
    "Conditioning",
    "Flatten",
    "Gradient",
    "Guidance",
    "Launch",
    "Objective",
    "Packing",
    "Policy",
    "Prompts",
    "Ranks",
    "Schedule",
    "Sde",
    "Sigmas",
    "Split",
    "Tokens",
]
