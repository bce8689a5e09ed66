"""Loads the adapter and runs the probes, in a child of the supervisor that the trainer may crash or hang.

With several workers, this process imports torch and the model libraries once, and forks the workers from itself.
"""

from __future__ import annotations

import gc
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from trainconform.contract.errors import CannotRun
from trainconform.fixtures.hosting.host import adapter_files
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Probe
from trainconform.fixtures.sweeps.shrink import codec
from trainconform.runner.journal import JOURNAL_VARIABLE, Journal, LoadedAdapter, Order
from trainconform.runner.target import load_adapter
from trainconform.runner.watchdog import LOADING, Announcer


@cache
def journal_and_order() -> tuple[Journal, Order]:
    journal = Journal(Path(os.environ[JOURNAL_VARIABLE]))
    return journal, journal.order()


@cache
def _announcer() -> Announcer:
    journal, order = journal_and_order()
    return Announcer(journal, order.options.timeout)


@cache
def load_trainer() -> Examination | None:
    """Loads the adapter and writes what it claims into the journal. Returns None if the adapter does not load."""
    journal, order = journal_and_order()
    announcer = _announcer()
    announcer.watch(LOADING)
    try:
        if order.device == "cuda":
            from trainconform.fixtures.hosting.numerics import require

            require("cuda")
        announcer.alive(importing=True)
        adapter = load_adapter(order.target)
        # The probes may fork, which is safe because the supervisor has limited torch to one thread.
        options = replace(order.options, may_fork=True)
        examination = Examination(adapter, options, selected=order.laws, watcher=announcer, cwd=order.target.base)
        examination.host.build_adapter = partial(load_adapter, order.target)
        loaded = LoadedAdapter(
            name=adapter.name or type(adapter).__name__,
            contracts=list(adapter.contracts),
            packages=list(adapter.packages),
            roots=list(examination.host.code.roots),
            package_paths=examination.host.packages,
            source=adapter.source,
            forced_off=list(adapter.forced_off),
            adapter_files=adapter_files(adapter),
            stand_ins=examination.host.stand_ins,
        )
    except Exception as error:
        message = str(error) if isinstance(error, CannotRun) else f"the adapter does not load: {error!r}"
        examination = None
        loaded = LoadedAdapter(error=message)
    # Loading is over, so its timeout is switched off.
    announcer.watch(LOADING)
    journal.write_loaded(loaded)
    return examination


def _run_probes(examination: Examination, probes: Sequence[Probe[Any, Any]]) -> None:
    """Runs each of these probes that no other worker has taken."""
    journal, order = journal_and_order()
    for probe in probes:
        if journal.claim(probe.name):
            replay = None
            if order.replay is not None:
                replay = order.replay.mode, codec(probe.case_type).validate_python(order.replay.case)
            examination.sweep(probe, order.device, replay)


def _fork_a_worker(examination: Examination, probes: Sequence[Probe[Any, Any]]) -> int:
    """Forks a worker and returns its pid. Using multiprocessing would keep a trainer from choosing a start method."""
    if pid := os.fork():
        return pid
    try:
        _run_probes(examination, probes)
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def _import_libraries(preloads: Sequence[Callable[[], object]]) -> None:
    """Imports libraries in this process, so that the workers that are forked later share them."""
    journal, _ = journal_and_order()
    for preload in dict.fromkeys(preloads):
        # No trainer runs here, so --timeout does not apply. Only a heartbeat that stops for minutes ends the run.
        journal.heartbeat.touch()
        # The probe that needs a broken library imports it again, and reports the error.
        with suppress(Exception):
            preload()
    # Otherwise each fork's collector would walk, and so copy, the memory that it shares with the others.
    gc.freeze()


def _can_fork(order: Order) -> bool:
    """Returns whether forking is safe. A fork lacks the adapter's threads, and cannot use CUDA after its parent."""
    return sys.platform == "linux" and order.device == "cpu" and threading.active_count() == 1


def main(workers: int) -> None:
    """Runs every probe that has not begun, in up to `workers` processes."""
    # Importing torch makes a million long-lived objects, which the garbage collector would otherwise scan repeatedly.
    gc.set_threshold(100_000)
    journal, order = journal_and_order()
    if (examination := load_trainer()) is None:
        return
    claimed_probes = [
        probe for probe in order.probes().values() if probe.contract in examination.host.adapter.contracts
    ]
    # The longest come first, so that no worker is left alone with a long probe at the end.
    probes = sorted(
        (probe for probe in claimed_probes if not journal.sweep(probe.name)), key=lambda probe: -probe.seconds
    )
    workers = min(workers, len(probes))
    if workers <= 1:
        _run_probes(examination, probes)
    elif _can_fork(order):
        pids = []
        # While this process imports a library, another core runs the probes that can do without it.
        if any(probe.needs != "python" for probe in probes):
            pids.append(_fork_a_worker(examination, [probe for probe in probes if probe.needs == "python"]))
            _import_libraries([partial(import_module, "torch")])
        if any(probe.uses_model for probe in probes):
            pids.append(_fork_a_worker(examination, [probe for probe in probes if probe.needs == "torch"]))
            _import_libraries([probe.preload for probe in probes])
        for pid in [*pids, *(_fork_a_worker(examination, probes) for _ in range(workers))]:
            os.waitpid(pid, 0)
    else:
        command = [sys.executable, "-c", f"from {__name__} import main; main(1)"]
        for process in [subprocess.Popen(command) for _ in range(workers)]:
            process.wait()
