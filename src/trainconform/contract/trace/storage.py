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
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))


def _plain(value: Any) -> Any:
    """Only the containers that torch loads without running code."""
    kind = type(value)
    if _is_a_record(kind):
        names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        name_of_type = f"{kind.__module__.removeprefix(_PACKAGE)}:{kind.__name__}"
        return {_TYPE: name_of_type} | {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, frozenset):
        return {_TYPE: "frozenset", "items": list(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return kind(map(_plain, value)) if kind in (list, tuple) else value


def _rebuilt(value: Any) -> Any:
    if not isinstance(value, dict):
        return type(value)(map(_rebuilt, value)) if type(value) in (list, tuple) else value
    items = {key: _rebuilt(item) for key, item in value.items() if key != _TYPE}
    if _TYPE not in value:
        return items
    if value[_TYPE] == "frozenset":
        return frozenset(items["items"])
    module, _, name = value[_TYPE].partition(":")
    if not _is_a_record(kind := getattr(import_module(_PACKAGE + module), name)) or _PACKAGE not in kind.__module__:
        raise ValueError(f"{value[_TYPE]} is no part of a trace")
    return kind(**items)


def save(trace: Trace, file: Path) -> None:
    torch.save(_plain(trace.events), file)


def load(file: Path) -> Trace:
    return Trace(_rebuilt(torch.load(file, weights_only=True)))
