"""A conformance suite for RL trainers.

It checks that what was sampled is what is trained, and that the gradient is that of an independent computation, the
oracle. It calls each trainer through an adapter, and what an adapter needs is exported here. The other public modules
are `trainconform.policies`, `trainconform.protocols`, `trainconform.launches`, `trainconform.adapters`,
`trainconform.families`, `trainconform.objective` and `trainconform.suite`. They give users import paths that later
releases keep, while the internal packages may change.

docs/architecture.md maps those packages, and docs/laws.md has the glossary.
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

# `conformance`, `fixtures`, `reference` and `reports` are at the top of the repository, and symlinks make them our
# subpackages. An sdist lacks those links, and git may check them out as plain files, so Python must then look there.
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
