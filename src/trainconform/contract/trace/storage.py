"""Saves a trace to a file, and loads it. The format is internal, and loading runs no code from the file."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from trainconform.contract.lazy import torch
from trainconform.contract.trace import Trace

_TYPE = "@type"
_PACKAGE = "trainconform.contract."


def _is_a_record(kind: object) -> bool:
    """Returns whether `kind` is a dataclass or a named tuple."""
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))


def _encode(value: Any) -> Any:
    """Converts records to dicts that name their type, since torch loads only plain containers without running code."""
    kind = type(value)
    if _is_a_record(kind):
        names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        name_of_type = f"{kind.__module__.removeprefix(_PACKAGE)}:{kind.__name__}"
        return {_TYPE: name_of_type} | {name: _encode(getattr(value, name)) for name in names}
    if isinstance(value, frozenset):
        return {_TYPE: "frozenset", "items": list(value)}
    if isinstance(value, Mapping):
        return {key: _encode(item) for key, item in value.items()}
    return kind(map(_encode, value)) if kind in (list, tuple) else value


def _decode(value: Any) -> Any:
    """Reverses `_encode`. It builds only the record types of `trainconform.contract`."""
    if not isinstance(value, dict):
        return type(value)(map(_decode, value)) if type(value) in (list, tuple) else value
    items = {key: _decode(item) for key, item in value.items() if key != _TYPE}
    if _TYPE not in value:
        return items
    if value[_TYPE] == "frozenset":
        return frozenset(items["items"])
    module, _, name = value[_TYPE].partition(":")
    kind = getattr(import_module(_PACKAGE + module), name)
    if not _is_a_record(kind) or _PACKAGE not in kind.__module__:
        raise ValueError(f"{value[_TYPE]} is no part of a trace")
    return kind(**items)


def save(trace: Trace, file: Path) -> None:
    torch.save(_encode(trace.events), file)


def load(file: Path) -> Trace:
    return Trace(_decode(torch.load(file, weights_only=True)))
