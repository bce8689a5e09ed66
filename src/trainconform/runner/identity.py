"""Collects the trainer's commit, the adapter's hash and the libraries' versions for the report.

They show which code a verdict is about, and keep the reports of different code from being merged.
"""

import hashlib
import os
import platform
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainconform.contract.version import VERSION
from trainconform.fixtures.hosting.installed import installed_distribution
from trainconform.reports.model import AdapterIdentity, Trainer
from trainconform.runner import git
from trainconform.runner.journal import LoadedAdapter
from trainconform.runner.target import Target

_LIBRARIES = ("torch", "diffusers", "transformers", "peft", "numpy", "pytest", "hypothesis")


def libraries() -> dict[str, str]:
    versions = {"trainconform": VERSION, "python": platform.python_version()}
    for name in _LIBRARIES:
        if distribution := installed_distribution(name):
            versions[name] = distribution.version
    return versions


def _python_files(root: Path) -> Iterator[Path]:
    """Yields the Python files below a folder in a fixed order, and skips virtual environments."""
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if name.isidentifier())
        if "pyvenv.cfg" in files:
            subfolders.clear()
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(".py"))


def _hash(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        if file.is_file() and os.access(file, os.R_OK):
            digest.update(os.fsencode(file.name) + file.read_bytes())
    return digest.hexdigest()[:16]


def describe_trainer(target: Target, loaded: LoadedAdapter) -> Trainer:
    source = loaded.source or target.source
    trainer = Trainer(name=loaded.name or target.adapter, is_reference=target.adapter == "reference")
    if source is not None:
        trainer.source = str(source)
        # An untracked copy inside some repository is not at that repository's commit.
        if git.answer(source, "ls-tree", "HEAD", "."):
            trainer.commit = git.answer(source, "rev-parse", "HEAD")
            trainer.dirty = git.answer(source, "status", "--porcelain", ".") != ""
    if trainer.is_reference:
        trainer.version = VERSION
    elif loaded.packages and not trainer.commit:
        top_package = loaded.packages[0].partition(".")[0]
        _, parent_folder = loaded.roots[0]
        distribution = installed_distribution(top_package, parent_folder)
        trainer.version = distribution.version if distribution else None
    if loaded.roots:
        trainer.code_hash = _hash(file for root, _ in loaded.roots for file in _python_files(root))
    return trainer


def describe_adapter(target: Target, loaded: LoadedAdapter) -> AdapterIdentity:
    return AdapterIdentity(
        name=Path(target.adapter).name, hash=_hash(loaded.adapter_files) if loaded.adapter_files else None
    )
