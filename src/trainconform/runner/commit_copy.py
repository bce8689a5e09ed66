"""Redirects paths and imports from the working tree to a copy of the repository at another commit, for --against.

The same launch can then run that commit's code, without any change to the user's checkout.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


class CommitCopy(NamedTuple):
    """A copy of the user's repository at another commit."""

    repository: Path
    folder: Path
    """The copy's top folder."""

    def path(self, path: Path) -> Path:
        """Returns the copy's counterpart of a path in the repository, and any other path unchanged."""
        is_inside = path.is_relative_to(self.repository) and not path.is_relative_to(self.folder)
        return self.folder / path.relative_to(self.repository) if is_inside else path

    def text(self, text: str) -> str:
        """Redirects every absolute path in a text, including one that leads into the repository through a link."""

        def redirect_resolved_path(match: re.Match[str]) -> str:
            real_path = Path(os.path.realpath(match[0]))
            if self.path(real_path) == real_path or match[0].startswith(str(self.folder)):
                return match[0]
            return str(self.path(real_path))

        text = re.sub(rf"(?<![\w./-]){re.escape(str(self.repository))}(?![\w.-])", lambda _: str(self.folder), text)
        return re.sub(r"(?<![\w./:-])/[\w./-]+", redirect_resolved_path, text)

    def redirect_imports(self) -> None:
        """Makes imports load from the copy. An editable install would otherwise compare today's code with itself."""
        if not any(isinstance(finder, _RedirectingFinder) for finder in sys.meta_path):
            sys.meta_path.insert(0, _RedirectingFinder(self))


class _RedirectingFinder:
    """Lets the other finders locate a module, and takes its counterpart in the copy if it lies in the repository."""

    def __init__(self, copy: CommitCopy) -> None:
        self._copy = copy

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None:
            # The module may exist only at the other commit.
            folders = [str(self._copy.path(Path(folder).resolve())) for folder in path or sys.path]
            return PathFinder.find_spec(name, folders)
        if not (spec.origin and spec.has_location) or name.partition(".")[0] == "trainconform":
            return spec
        origin = Path(spec.origin)
        if origin.is_relative_to(self._copy.folder) or not _LIBRARY_FOLDERS.isdisjoint(origin.parts):
            return spec
        file = self._copy.path(origin.resolve())
        if file.resolve() == origin.resolve():
            return spec
        # A module of today may be a package at the other commit, or the other way round.
        stem = file.parent if file.stem == "__init__" else file.with_suffix("")
        for candidate in (file, stem / "__init__.py", stem.with_suffix(".py")):
            if candidate.is_file():
                return spec_from_file_location(name, candidate)
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
