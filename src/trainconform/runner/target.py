"""Works out from the command line and the settings which trainer to judge, and loads the adapter that drives it.

Users seldom name everything, so the adapter is inferred from the checkout's files or from a launch. The choice is a
`Target`, which is plain data: the supervisor makes it without importing the user's code, and a worker loads it.
"""

import importlib
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

import trainconform.reference
from trainconform.contract.adapter import Adapter
from trainconform.contract.errors import CannotRun, UsageError, unknown
from trainconform.fixtures.adapters import SHIPPED
from trainconform.fixtures.hosting.scripts import import_file
from trainconform.runner.commit_copy import CommitCopy
from trainconform.runner.settings import Settings

_REFERENCE_TRAINER = Path(trainconform.reference.__file__).resolve().with_name("trainer")


class Target(BaseModel):
    """The trainer to judge, and its adapter."""

    adapter: str
    """The name of a built-in adapter, FILE.py:OBJECT with an absolute path, or MODULE:OBJECT."""
    source: Path | None
    """The trainer's checkout. It is None if the trainer is installed or built in."""
    base: Path
    """The folder in which a MODULE is looked for first."""
    commit_copy: CommitCopy | None = None
    """This is set if the target is the trainer as it was at another commit."""


def recognise(source: Path) -> str | None:
    """Returns the built-in adapter for this checkout, which is recognised by a file that is typical of its trainer."""
    for name, adapter in SHIPPED.items():
        if any((source / landmark).is_file() for landmark in adapter.landmarks):
            return name
    return None


def existing_folder(name: str, base: Path) -> Path:
    """Resolves the trainer's source against `base`, and raises unless it is a folder."""
    try:
        folder = (base / Path(name).expanduser()).resolve()
        if name and folder.is_dir():
            return folder
    except (OSError, ValueError, RuntimeError):
        pass
    raise UsageError(f"the source {name!r} is not a folder" + (f" (looked from {base})" if name[:1] != "/" else ""))


def located(launch: str, base: Path) -> str:
    """Makes a launch's FILE absolute if it exists in `base`. Otherwise it stays relative to the trainer's source."""
    try:
        file, *arguments = shlex.split(launch)
    except ValueError:
        raise UsageError("a launch is 'FILE [ARG ...]', with a FILE and with every quote closed") from None
    candidate = base / os.path.expanduser(file)  # noqa: PTH111
    return shlex.join([str(candidate.resolve()) if os.path.isfile(candidate) else file, *arguments])  # noqa: PTH113


def _checked_adapter(name: str, base: Path) -> str:
    """Validates an adapter's name, and makes its file absolute if it has one."""
    module, _, member = name.rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"name the adapter's class too, as in {name}:MyAdapter")
    if not module:
        if name not in SHIPPED:
            raise UsageError(unknown("adapter", name, SHIPPED) + " (your own is FILE.py:OBJECT or MODULE:OBJECT)")
        return name
    if not module.endswith(".py"):
        return name
    if not (base / module).is_file():
        raise UsageError(f"the adapter file {base / module} does not exist")
    return f"{(base / module).resolve()}:{member}"


def _names_a_local_script(launches: Sequence[str]) -> bool:
    """Returns whether a launch names a file in the current folder, other than the reference trainer's scripts."""
    words = [word for launch in launches for word in launch.split()]
    files = [Path(word).resolve() for word in words if word.endswith((".py", ".yaml", ".yml")) and os.path.isfile(word)]  # noqa: PTH113
    return any(file.is_relative_to(Path.cwd().resolve()) and file.parent != _REFERENCE_TRAINER for file in files)


def _default_source(
    adapter: str | None, settings: Settings, settings_folder: Path | None, launches: Sequence[str]
) -> Path | None:
    """Returns the trainer's checkout for a command line without --source, or None if there is none."""
    # The adapter "job" runs any training script, so it needs no checkout of a known trainer.
    may_use_the_job_adapter = adapter in (None, "job")
    if settings_folder is None:
        is_a_local_job = may_use_the_job_adapter and (adapter or _names_a_local_script(launches))
        return Path.cwd().resolve() if is_a_local_job else None
    if settings.source is not None:
        return existing_folder(settings.source, settings_folder)
    if (recognised := recognise(settings_folder)) and adapter in (None, recognised):
        return settings_folder
    return settings_folder if may_use_the_job_adapter and (launches or settings.launches or adapter) else None


def _default_adapter(source: Path | None, settings_folder: Path | None, *, has_launches: bool) -> str:
    if source is None:
        if settings_folder is None:
            return "reference"
        raise UsageError(
            f"{settings_folder} is no checkout of a known trainer, and no settings there name one. "
            "Run `trainconform init`, name its job in `launches` or with --launch, or give --adapter"
        )
    if recognised := recognise(source):
        return recognised
    if has_launches:
        return "job"
    shipped = ", ".join(name for name in SHIPPED if SHIPPED[name].landmarks)
    raise UsageError(
        f"{source} is no checkout of a known trainer ({shipped}). "
        "Name its job, as in --launch 'train.py ARGS', or an adapter with --adapter; `trainconform init` writes one"
    )


def choose_target(
    adapter: str | None,
    source: Path | None,
    settings: Settings,
    settings_folder: Path | None,
    launches: Sequence[str] = (),
) -> Target:
    """Chooses the trainer and its adapter from the command line, or else the settings, or else the checkout's files."""
    base = Path.cwd() if adapter is not None or settings_folder is None else settings_folder
    if adapter is None:
        adapter = settings.adapter
    if source is None:
        source = _default_source(adapter, settings, settings_folder, launches)
    if adapter is None:
        adapter = _default_adapter(source, settings_folder, has_launches=bool(launches or settings.launches))
    if adapter == "reference" and source is not None:
        raise UsageError("the reference adapter certifies the built-in trainer, and takes no source")
    return Target(adapter=_checked_adapter(adapter, base), source=source, base=base)


def load_adapter(target: Target) -> Adapter:
    """Imports and creates the adapter. This runs the user's code, so only a supervised process calls it."""
    if target.commit_copy:
        target.commit_copy.redirect_imports()
    shipped = SHIPPED.get(target.adapter)
    spec = f"trainconform.fixtures.adapters.{shipped.target}" if shipped else target.adapter
    module_name, _, member = spec.rpartition(":")
    if not shipped:
        adapter_folder = Path(module_name).parent if module_name.endswith(".py") else target.base
        sys.path[:0] = [str(folder) for folder in (target.source, adapter_folder) if folder]
    dont_write_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        module = import_file(Path(module_name)) if module_name.endswith(".py") else importlib.import_module(module_name)
        if not hasattr(module, member):
            raise CannotRun(f"{module_name} has an {unknown('object', member, dir(module))}")
        named_object = getattr(module, member)
        adapter = named_object() if callable(named_object) and not isinstance(named_object, Adapter) else named_object
    except CannotRun:
        raise
    except (Exception, SystemExit) as error:
        raise CannotRun(f"the adapter {target.adapter} does not load: {type(error).__name__}: {error}") from None
    finally:
        sys.dont_write_bytecode = dont_write_bytecode
    if not isinstance(adapter, Adapter):
        raise CannotRun(f"{target.adapter} is no trainconform.Adapter, but {type(adapter).__name__}")
    adapter.source = target.source or adapter.source
    if target.commit_copy and adapter.source:
        adapter.source = target.commit_copy.path(Path(adapter.source).resolve())
    return adapter
