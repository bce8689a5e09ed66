"""Says what was certified: the trainer's commit, the adapter's hash, the libraries' versions."""

import hashlib
import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from trainconform.contract.version import VERSION
from trainconform.reports.model import AdapterIdentity, Trainer
from trainconform.runner.journal import Loaded
from trainconform.runner.target import Target

_LIBRARIES = ("torch", "diffusers", "transformers", "numpy", "pytest", "hypothesis")


def _version(distribution: str, folder: Path | None = None) -> str | None:
    path = sys.path if folder is None else [str(folder)]
    return next((found.version for found in metadata.distributions(name=distribution, path=path)), None)


def libraries() -> dict[str, str]:
    versions = {name: _version(name) for name in _LIBRARIES}
    return {"trainconform": VERSION, "python": platform.python_version()} | {
        name: found for name, found in versions.items() if found
    }


def _git(folder: Path, *arguments: str) -> str | None:
    # Without optional locks, `git status` does not rewrite the index.
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30, env=environment)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def _python_files(root: Path) -> Iterator[Path]:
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


def describe_trainer(target: Target, loaded: Loaded) -> Trainer:
    source = loaded.source or target.source
    trainer = Trainer(name=loaded.name or target.adapter, is_reference=target.adapter == "reference")
    if source is not None:
        trainer.source = str(source)
        # An untracked copy inside some repository is not at that repository's commit.
        if _git(source, "ls-tree", "HEAD", "."):
            trainer.commit = _git(source, "rev-parse", "HEAD")
            trainer.dirty = _git(source, "status", "--porcelain", ".") != ""
    if trainer.is_reference:
        trainer.version = VERSION
    elif loaded.packages and not trainer.commit:
        trainer.version = _version(loaded.packages[0].partition(".")[0], loaded.roots[0][1])
    if loaded.roots:
        trainer.code_hash = _hash(file for root, _ in loaded.roots for file in _python_files(root))
    return trainer


def describe_adapter(target: Target, loaded: Loaded) -> AdapterIdentity:
    return AdapterIdentity(
        name=Path(target.adapter).name, hash=_hash(loaded.adapter_files) if loaded.adapter_files else None
    )
