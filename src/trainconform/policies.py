"""The choices on which correct trainers differ. An adapter declares them and the oracle follows."""

from trainconform.contract.policies import (
    Advantages,
    Flatten,
    Guidance,
    Packing,
    Policy,
    Prompts,
    Ranks,
    Schedule,
    Sde,
    Split,
    Tokens,
)

__all__ = [
    "Advantages",
    "Flatten",
    "Guidance",
    "Packing",
    "Policy",
    "Prompts",
    "Ranks",
    "Schedule",
    "Sde",
    "Split",
    "Tokens",
]
