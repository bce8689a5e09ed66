"""Exports the policies, which are the choices on which correct trainers differ, such as the epsilon in advantages.

An adapter declares its trainer's choices in `Adapter.policies`, and the oracle follows them, so that a legitimate
choice is not reported as a fault. docs/policies.md lists them all.
"""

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
