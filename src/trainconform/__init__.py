"""A conformance suite for RL trainers.

What an adapter needs is exported here. The other public modules are `trainconform.policies`,
`trainconform.protocols`, `trainconform.launches`, `trainconform.adapters`, `trainconform.objective` and
`trainconform.suite`; the rest is internal.
"""

from pathlib import Path as _Path

from trainconform.contract.adapter import Adapter
from trainconform.contract.cases.samples import PackingCase, PromptsCase
from trainconform.contract.data import (
    Completion,
    Job,
    ObjectiveJob,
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

# An sdist has no symlinks to the four top-level folders, and git may have checked them out as plain files.
if not _Path(__file__).with_name("fixtures").is_dir():
    __path__.append(str(_Path(__file__).parents[2]))

__all__ = [
    "Adapter",
    "CannotRun",
    "Completion",
    "Job",
    "ObjectiveJob",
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
