"""Runs the checks in child processes, and outlives whatever the trainer does to them."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainconform.conformance import all_laws
from trainconform.fixtures.engine.probe import Probe
from trainconform.fixtures.engine.results import Sweep
from trainconform.fixtures.hosting.code import TrainerCode
from trainconform.fixtures.ranks.launch import TORCHRUN_PREFIXES
from trainconform.runner.journal import ORDER_VARIABLE, Journal, Loaded, Order

LIFELINE_VARIABLE = "TRAINCONFORM_LIFELINE"
LOADING = "loading"
IMPORT_GRACE = 15.0
_SILENCE_ALLOWED = 180.0
_MOST_DEFAULT_WORKERS = 3
_POLL_SECONDS = 0.15


def default_workers() -> int:
    """Each worker holds torch, so more than a few cost more memory than they save time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_DEFAULT_WORKERS)


def _environment(journal: Journal, order: Order, lifeline: int) -> dict[str, str]:
    unwanted = ("PYTEST_", "PYTHONOPTIMIZE", "PYTHONWARNINGS", *TORCHRUN_PREFIXES)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    if "PYTHONPATH" in environment:
        folders = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(folder).resolve()) for folder in folders)
    return environment | {
        ORDER_VARIABLE: str(journal.folder),
        LIFELINE_VARIABLE: str(lifeline),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONHASHSEED": str(order.seed),
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


@contextlib.contextmanager
def child(journal: Journal, order: Order, arguments: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """A Python in its own process group and a scratch folder. Nothing of that group outlives the block."""
    lifeline, held = os.pipe()
    with (journal.folder / "output.log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=journal.folder,
            env=_environment(journal, order, lifeline),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lifeline],
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        os.close(lifeline)
        os.close(held)


@contextlib.contextmanager
def new_journal(order: Order) -> Iterator[Journal]:
    with tempfile.TemporaryDirectory(prefix="trainconform-", ignore_cleanup_errors=True) as folder:
        journal = Journal(Path(folder))
        journal.write_order(order)
        yield journal


def load_in_child(order: Order) -> Loaded:
    """What the adapter claims, learned without running its code in this process."""
    with new_journal(order) as journal:
        with child(journal, order, ["-c", "from trainconform.runner.worker import examination; examination()"]) as own:
            own.wait()
        return journal.loaded() or Loaded(error="the adapter hung or ended the process while it was loading")


class Supervisor:
    def __init__(self, order: Order, journal: Journal, workers: int) -> None:
        self._order, self._journal, self._workers = order, journal, workers
        wanted = (probe for law in order.laws for probe in all_laws()[law].probes)
        self._probes = [p for p in dict.fromkeys(wanted) if order.replay is None or p.name == order.replay.probe]

    def owed(self) -> list[Probe[Any, Any]]:
        """The probes that should run, as far as is known."""
        loaded = self._journal.loaded()
        return [p for p in self._probes if loaded is None or (not loaded.error and p.contract in loaded.contracts)]

    def _unfinished(self) -> list[Probe[Any, Any]]:
        return [p for p in self.owed() if not ((sweep := self._journal.sweep(p.name)) and sweep.finished)]

    def run(self, on_progress: Callable[[], None]) -> None:
        """A dead worker ends a round. The next round takes up what had not begun."""
        journal = self._journal
        (journal.folder / "pytest.ini").write_text("[pytest]\n")
        (journal.folder / "test_conformance.py").write_text("from trainconform.suite import *\n")
        while journal.loaded() is None or self._unfinished():
            before = len(self._unfinished())
            self._round(on_progress)
            if journal.loaded() is None:
                journal.write_loaded(Loaded(error=f"the adapter did not load: {self._fate(LOADING)}"))
            self._bury()
            if len(self._unfinished()) == before:
                self.give_up(f"the checks did not start: {self._fate(LOADING)}")
            on_progress()

    def _round(self, on_progress: Callable[[], None]) -> None:
        journal, workers = self._journal, min(self._workers, len(self._unfinished()))
        arguments = ["-m", "pytest", "-c", "pytest.ini", "--rootdir=.", "--confcutdir=.", "-q", "--assert=plain"]
        plugins = ["no:cacheprovider", "no:faulthandler", "no:logging", "no:warnings", "xdist.plugin"]
        for plugin in (*plugins, "trainconform.fixtures.plugin", "trainconform.runner.worker"):
            arguments += ["-p", plugin]
        if workers > 1:
            arguments += ["-n", str(workers), "--dist=loadgroup", "--max-worker-restart=0"]
        journal.heartbeat.touch()
        with child(journal, self._order, [*arguments, "test_conformance.py"]) as process:
            while process.poll() is None and (journal.loaded() is None or self._unfinished()):
                if time.time() - journal.heartbeat.stat().st_mtime > self._order.timeout + _SILENCE_ALLOWED:
                    break
                on_progress()
                time.sleep(_POLL_SECONDS)

    def _bury(self) -> None:
        """Close the sweeps whose worker died, and those that would only call the same methods again."""
        for dead in [probe for probe in self._unfinished() if self._journal.sweep(probe.name)]:
            fate = self._fate(dead.name)
            for probe in self._unfinished():
                unbegun = self._journal.sweep(probe.name) is None
                if probe is dead or (unbegun and set(dead.methods) == set(probe.methods)):
                    self._close(probe, fate)

    def give_up(self, why: str) -> None:
        if self._journal.loaded() is None:
            self._journal.write_loaded(Loaded(error=why))
        for probe in self._unfinished():
            self._close(probe, why)

    def _close(self, probe: Probe[Any, Any], why: str) -> None:
        sweep = self._journal.sweep(probe.name) or Sweep(probe=probe.name, device="cpu")
        sweep.error, sweep.finished = why, True
        self._journal.write_sweep(sweep)

    def _fate(self, name: str) -> str:
        file = self._journal.traceback_file(name)
        if not file.exists():
            last_words = (self._journal.folder / "output.log").read_text(errors="replace")[-600:]
            return f"pytest ended with: {last_words}"
        text, loaded = file.read_text(errors="replace"), self._journal.loaded()
        at = TrainerCode(loaded.roots if loaded else [], []).place_in_dump(text)
        if text.startswith("Timeout"):
            return f"the trainer hung{at}: no answer within {self._order.timeout:g} s (see --timeout)"
        if crash := re.match(r"Fatal Python error: (.+)", text):
            return f"the trainer crashed its process{at}: {crash[1]}"
        return "the process ended without an answer: the trainer called os._exit, or was killed"
