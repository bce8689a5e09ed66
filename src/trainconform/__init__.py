"""A conformance suite for RL trainers.

What an adapter needs is exported here. The other public modules are `trainconform.policies`,
`trainconform.protocols`, `trainconform.adapters` and `trainconform.suite`; the rest is internal.
"""

from trainconform.contract.adapter import Adapter
from trainconform.contract.cases.samples import PackingCase, PromptsCase
from trainconform.contract.data import (
    Completion,
    Job,
    Pair,
    PairId,
    Payload,
    PlannedStep,
    Rollout,
    SdeStep,
    Text,
    TokenJob,
)
from trainconform.contract.errors import CannotRun

__all__ = [
    "Adapter",
    "CannotRun",
    "Completion",
    "Job",
    "PackingCase",
    "Pair",
    "PairId",
    "Payload",
    "PlannedStep",
    "PromptsCase",
    "Rollout",
    "SdeStep",
    "Text",
    "TokenJob",
]
