"""Provides a `torch` that is imported on first use, so that listing the laws and judging pure Python stay quick."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["torch"]


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        # pytest probes every global of a test module for private markers and `pytestmark`.
        if name.startswith(("_", "pytest")):
            raise AttributeError(name)
        return getattr(importlib.import_module("torch"), name)


if TYPE_CHECKING:
    import torch
else:
    torch = _LazyTorch()
