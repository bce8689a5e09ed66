"""Which trainer is meant, and which adapter drives it."""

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
from trainconform.runner.moved import Moved
from trainconform.runner.settings import Settings

_REFERENCE_TRAINER = Path(trainconform.reference.__file__).resolve().with_name("trainer")


class Target(BaseModel):
    adapter: str
    """A shipped name, FILE.py:OBJECT with an absolute path, or MODULE:OBJECT."""
    source: Path | None
    base: Path
    """The folder in which a MODULE is looked for first."""
    moved: Moved | None = None
    """Where it is the trainer as it was at another commit."""


def recognise(source: Path) -> str | None:
    """The shipped adapter for this checkout."""
    return next((name for name, own in SHIPPED.items() if any((source / f).is_file() for f in own.landmarks)), None)


def existing_folder(name: str, base: Path) -> Path:
    try:
        folder = (base / Path(name).expanduser()).resolve()
        if name and folder.is_dir():
            return folder
    except (OSError, ValueError, RuntimeError):
        pass
    raise UsageError(f"the source {name!r} is not a folder" + (f" (looked from {base})" if name[:1] != "/" else ""))


def located(launch: str, base: Path) -> str:
    """A launch's FILE counts from `base` if it is there, and else from the source."""
    try:
        file, *arguments = shlex.split(launch)
    except ValueError:
        raise UsageError("a launch is 'FILE [ARG ...]', with a FILE and with every quote closed") from None
    near = base / os.path.expanduser(file)  # noqa: PTH111
    return shlex.join([str(near.resolve()) if os.path.isfile(near) else file, *arguments])  # noqa: PTH113


def _checked_adapter(name: str, base: Path) -> str:
    where, _, member = name.rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"name the adapter's class too, as in {name}:MyAdapter")
    if not where:
        if name not in SHIPPED:
            raise UsageError(unknown("adapter", name, SHIPPED) + " (your own is FILE.py:OBJECT or MODULE:OBJECT)")
        return name
    if not where.endswith(".py"):
        return name
    if not (base / where).is_file():
        raise UsageError(f"the adapter file {base / where} does not exist")
    return f"{(base / where).resolve()}:{member}"


def _names_a_job_here(launches: Sequence[str]) -> bool:
    """Without a source, a launch is otherwise one of the reference trainer."""
    words = [word for launch in launches for word in launch.split()]
    files = [Path(word).resolve() for word in words if word.endswith((".py", ".yaml", ".yml")) and os.path.isfile(word)]  # noqa: PTH113
    return any(file.is_relative_to(Path.cwd().resolve()) and file.parent != _REFERENCE_TRAINER for file in files)


def choose_target(
    adapter: str | None, source: Path | None, settings: Settings, folder: Path | None, launches: Sequence[str] = ()
) -> Target:
    """The command line comes first, then the settings kept in `folder`, then the look of the checkout."""
    base = Path.cwd() if adapter is not None or folder is None else folder
    adapter = settings.adapter if adapter is None else adapter
    if source is None and folder is not None:
        if settings.source is not None:
            source = existing_folder(settings.source, folder)
        elif (own := recognise(folder)) and adapter in (None, own):
            source = folder
    if adapter in (None, "job") and source is None:
        if folder is not None and (launches or settings.launches or adapter):
            source = folder
        elif folder is None and (adapter or _names_a_job_here(launches)):
            source = Path.cwd().resolve()
    if adapter is None and source is not None and (launches or settings.launches):
        adapter = recognise(source) or "job"
    if adapter is None and source is None and folder is not None:
        raise UsageError(
            f"{folder} is no checkout of a known trainer, and no settings there name one. "
            "Run `trainconform init`, name its job in `launches` or with --launch, or give --adapter"
        )
    if adapter is None:
        adapter = "reference" if source is None else recognise(source)
    if adapter is None:
        shipped = ", ".join(name for name in SHIPPED if SHIPPED[name].landmarks)
        raise UsageError(
            f"{source} is no checkout of a known trainer ({shipped}). "
            "Name its job, as in --launch 'train.py ARGS', or an adapter with --adapter; `trainconform init` writes one"
        )
    if adapter == "reference" and source is not None:
        raise UsageError("the reference adapter certifies the built-in trainer, and takes no source")
    return Target(adapter=_checked_adapter(adapter, base), source=source, base=base)


def load_adapter(target: Target) -> Adapter:
    """Runs the adapter's code, so only a supervised process calls this."""
    if target.moved:
        target.moved.redirect_imports()
    shipped = SHIPPED.get(target.adapter)
    spec = f"trainconform.fixtures.adapters.{shipped.target}" if shipped else target.adapter
    where, _, member = spec.rpartition(":")
    if not shipped:
        near = Path(where).parent if where.endswith(".py") else target.base
        sys.path[:0] = [str(folder) for folder in (target.source, near) if folder]
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        module = import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
        if not hasattr(module, member):
            raise CannotRun(f"{where} has an {unknown('object', member, dir(module))}")
        found = getattr(module, member)
        adapter = found() if callable(found) and not isinstance(found, Adapter) else found
    except CannotRun:
        raise
    except (Exception, SystemExit) as error:
        raise CannotRun(f"the adapter {target.adapter} does not load: {type(error).__name__}: {error}") from None
    finally:
        sys.dont_write_bytecode = wrote_bytecode
    if not isinstance(adapter, Adapter):
        raise CannotRun(f"{target.adapter} is no trainconform.Adapter, but {type(adapter).__name__}")
    adapter.source = target.source or adapter.source
    if target.moved and adapter.source:
        adapter.source = target.moved.path(Path(adapter.source).resolve())
    return adapter
