"""Saves a trace, which is the list of events from one run of a job, to a file, and loads it again.

The project's tests use this to show that a trace is plain data, which the laws can judge without the job. The format is
internal, and loading runs no code from the file.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from trainconform.contract.lazy import torch
from trainconform.contract.trace import Trace

_TYPE_KEY = "@type"
_PACKAGE = "trainconform.contract."


def _is_a_record(value_type: object) -> bool:
    """Returns whether `value_type` is a dataclass or a named tuple."""
    return isinstance(value_type, type) and (dataclasses.is_dataclass(value_type) or hasattr(value_type, "_fields"))


def _encode(value: Any) -> Any:
    """Converts records to dicts that name their type, since torch loads only plain containers without running code."""
    value_type = type(value)
    if _is_a_record(value_type):
        names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        name_of_type = f"{value_type.__module__.removeprefix(_PACKAGE)}:{value_type.__name__}"
        return {_TYPE_KEY: name_of_type} | {name: _encode(getattr(value, name)) for name in names}
    if isinstance(value, frozenset):
        return {_TYPE_KEY: "frozenset", "items": list(value)}
    if isinstance(value, Mapping):
        return {key: _encode(item) for key, item in value.items()}
    return value_type(map(_encode, value)) if value_type in (list, tuple) else value


def _decode(value: Any) -> Any:
    """Reverses `_encode`. It builds only the record types of `trainconform.contract`."""
    if not isinstance(value, dict):
        return type(value)(map(_decode, value)) if type(value) in (list, tuple) else value
    items = {key: _decode(item) for key, item in value.items() if key != _TYPE_KEY}
    if _TYPE_KEY not in value:
        return items
    if value[_TYPE_KEY] == "frozenset":
        return frozenset(items["items"])
    module, _, name = value[_TYPE_KEY].partition(":")
    value_type = getattr(import_module(_PACKAGE + module), name)
    if not _is_a_record(value_type) or _PACKAGE not in value_type.__module__:
        raise ValueError(f"{value[_TYPE_KEY]} is no part of a trace")
    return value_type(**items)


def save(trace: Trace, file: Path) -> None:
    torch.save(_encode(trace.events), file)


def load(file: Path) -> Trace:
    return Trace(_decode(torch.load(file, weights_only=True)))
