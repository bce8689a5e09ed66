"""A copy of a repository at another commit, which takes the place of the working tree in paths and in imports."""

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


class Moved(NamedTuple):
    top: Path
    copy: Path

    def path(self, path: Path) -> Path:
        is_inside = path.is_relative_to(self.top) and not path.is_relative_to(self.copy)
        return self.copy / path.relative_to(self.top) if is_inside else path

    def text(self, text: str) -> str:
        """With every absolute path in it moved, also one that leads into the repository through a link."""

        def through_links(word: re.Match[str]) -> str:
            real = Path(os.path.realpath(word[0]))
            return word[0] if self.path(real) == real or word[0].startswith(str(self.copy)) else str(self.path(real))

        text = re.sub(rf"(?<![\w./-]){re.escape(str(self.top))}(?![\w.-])", lambda _: str(self.copy), text)
        return re.sub(r"(?<![\w./:-])/[\w./-]+", through_links, text)

    def redirect_imports(self) -> None:
        """An editable install or PYTHONPATH would bring in today's code, which would then be compared with itself."""
        if not any(isinstance(finder, _Redirect) for finder in sys.meta_path):
            sys.meta_path.insert(0, _Redirect(self))


class _Redirect:
    def __init__(self, moved: Moved) -> None:
        self._moved = moved

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None:
            # The module may have been renamed or removed since.
            folders = [str(self._moved.path(Path(folder).resolve())) for folder in path or sys.path]
            return PathFinder.find_spec(name, folders)
        if not (spec.origin and spec.has_location) or name.partition(".")[0] == "trainconform":
            return spec
        origin = Path(spec.origin)
        if origin.is_relative_to(self._moved.copy) or not _LIBRARY_FOLDERS.isdisjoint(origin.parts):
            return spec
        if (file := self._moved.path(origin.resolve())).resolve() == origin.resolve():
            return spec
        # The module may have become a package since, or the other way round.
        stem = file.parent if file.stem == "__init__" else file.with_suffix("")
        for candidate in (file, stem / "__init__.py", stem.with_suffix(".py")):
            if candidate.is_file():
                return spec_from_file_location(name, candidate)
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
