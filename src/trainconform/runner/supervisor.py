"""Runs the probes in worker processes, so that a trainer which hangs, crashes or exits still gets a report.

If a worker dies, its probe gets an error that says why, and new workers take up the other probes. `watchdog.py` ends a
worker that hangs, and `worker.py` is the code that runs inside one.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainconform.fixtures.hosting.clock import Countdown, usable_cores
from trainconform.fixtures.hosting.code import TrainerCode
from trainconform.fixtures.hosting.scratch import scratch_for_a_run
from trainconform.fixtures.ranks.placement import TORCHRUN_PREFIXES
from trainconform.fixtures.sweeps.probe import Probe
from trainconform.fixtures.sweeps.results import NOT_YET_JUDGED, Sweep
from trainconform.fixtures.sweeps.scenarios import TOO_SLOW
from trainconform.runner.janitor import cleaning_up
from trainconform.runner.journal import JOURNAL_VARIABLE, Journal, LoadedAdapter, Order
from trainconform.runner.watchdog import HUNG, LOADING, ending_hung_workers

# The workers count as hung once the heartbeat has stopped for this much longer than --timeout.
_HEARTBEAT_GRACE_SECONDS = 180.0
_MOST_DEFAULT_WORKERS = 3
_POLL_SECONDS = 0.05
# A worker's libraries read these once, when they are loaded.
SETTINGS_READ_AT_START = {
    "HF_HUB_OFFLINE": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise glibc gives the memory of each large tensor back, and the next one faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TOP_PAD_": str(16 * 2**20),
}


def default_workers() -> int:
    """Returns one worker for each core, up to a small limit, since each worker keeps torch in memory."""
    return min(usable_cores(), _MOST_DEFAULT_WORKERS)


def _environment(journal: Journal, order: Order) -> dict[str, str]:
    """Returns a worker's environment, which makes it deterministic, single-threaded and offline."""
    unwanted_prefixes = ("PYTEST_", "PYTHONOPTIMIZE", "PYTHONWARNINGS", *TORCHRUN_PREFIXES)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unwanted_prefixes)}
    if "PYTHONPATH" in environment:
        folders = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(folder).resolve()) for folder in folders)
    return environment | {
        JOURNAL_VARIABLE: str(journal.folder),
        "TMPDIR": str(journal.folder),
        "PYTHONHASHSEED": str(order.options.seed),
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        **SETTINGS_READ_AT_START,
        # Workers are offline, except to fetch a checkpoint's small files. This keeps the user's own choice for that.
        "TRAINCONFORM_HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", ""),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


@contextlib.contextmanager
def child(journal: Journal, order: Order, arguments: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Starts Python in its own process group, in the journal's folder. Nothing of that group outlives the block."""
    with (journal.folder / "output.log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=journal.folder,
            env=_environment(journal, order),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        with ending_hung_workers(journal, process.pid):
            yield process
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def new_journal(order: Order) -> Iterator[Journal]:
    """Creates a journal. Neither its folder nor any process that was started with it outlives the block."""
    with scratch_for_a_run() as folder, cleaning_up(JOURNAL_VARIABLE, Path(folder)):
        journal = Journal(Path(folder))
        journal.write_order(order)
        yield journal


def load_in_child(order: Order) -> LoadedAdapter:
    """Loads the adapter in a child process, and returns what it claims."""
    script = "from trainconform.runner.worker import load_trainer; load_trainer()"
    with new_journal(order) as journal:
        with child(journal, order, ["-c", script]) as process:
            process.wait()
        return journal.loaded() or LoadedAdapter(error="the adapter hung or ended the process while it was loading")


class Supervisor:
    """Starts workers until every probe has finished, and follows their progress through the journal's files."""

    def __init__(self, order: Order, journal: Journal) -> None:
        self._order = order
        self._journal = journal
        self._probes = list(order.probes().values())

    def expected_probes(self) -> list[Probe[Any, Any]]:
        """Returns the probes that should run. Until the adapter has loaded, those are all the selected ones."""
        loaded = self._journal.loaded()
        if loaded is None:
            return list(self._probes)
        if loaded.error:
            return []
        return [probe for probe in self._probes if probe.contract in loaded.contracts]

    def _has_begun(self, probe: Probe[Any, Any]) -> bool:
        return self._journal.sweep(probe.name) is not None

    def _has_finished(self, probe: Probe[Any, Any]) -> bool:
        sweep = self._journal.sweep(probe.name)
        return sweep is not None and sweep.finished

    def _unfinished_probes(self) -> list[Probe[Any, Any]]:
        return [probe for probe in self.expected_probes() if not self._has_finished(probe)]

    def progress(self) -> str:
        """Says in a few words which contracts are being checked, and how far the run has come."""
        unfinished = self._unfinished_probes()
        expected = self.expected_probes()
        sweeps = [sweep for probe in unfinished if (sweep := self._journal.sweep(probe.name))]
        contracts = ", ".join(dict.fromkeys(sweep.probe.partition("/")[0] for sweep in sweeps))
        activity = f"checking {contracts}" if contracts else "importing libraries"
        counts = [f"{len(expected) - len(unfinished)} of {len(expected)} parts done"] if len(expected) > 1 else []
        launches = [launch for sweep in sweeps for launch in sweep.launches if launch.outcome != "not-selected"]
        if len(launches) > 1:
            counts.append(f"{sum(launch.reason != NOT_YET_JUDGED for launch in launches)} of {len(launches)} launches")
        return ", ".join([activity, *counts])

    def _work_remains(self) -> bool:
        return self._journal.loaded() is None or bool(self._unfinished_probes())

    def run(self, on_progress: Callable[[], None]) -> None:
        """Runs all probes. If workers die, new ones are started for the probes that had not begun."""
        journal = self._journal
        while self._work_remains():
            unfinished_count = len(self._unfinished_probes())
            self._run_workers(on_progress)
            if journal.loaded() is None:
                journal.write_loaded(
                    LoadedAdapter(error=f"the adapter did not load: {self._why_worker_ended(LOADING)}")
                )
            self._fail_interrupted_sweeps()
            if len(self._unfinished_probes()) == unfinished_count:
                self.give_up(f"the checks did not start: {self._why_worker_ended(LOADING)}")
            on_progress()

    def _run_workers(self, on_progress: Callable[[], None]) -> None:
        journal = self._journal
        journal.heartbeat.touch()
        script = f"from trainconform.runner.worker import main; main({self._order.options.workers})"
        with child(journal, self._order, ["-c", script]) as process:
            # The watchdog times the trainer's calls. This countdown is for a worker that hangs between two calls.
            last_beat = None
            heartbeat_countdown = None
            while process.poll() is None and self._work_remains():
                beat = journal.heartbeat.stat().st_mtime_ns
                if heartbeat_countdown is None or beat != last_beat:
                    last_beat = beat
                    heartbeat_countdown = Countdown(self._order.options.timeout + _HEARTBEAT_GRACE_SECONDS, process.pid)
                if heartbeat_countdown.has_run_out():
                    break
                on_progress()
                time.sleep(_POLL_SECONDS)

    def _fail_interrupted_sweeps(self) -> None:
        """Gives an error to each probe whose worker died, and to each waiting probe that calls the same methods."""
        interrupted = [probe for probe in self._unfinished_probes() if self._has_begun(probe)]
        for dead_probe in interrupted:
            why = self._why_worker_ended(dead_probe.name)
            for probe in self._unfinished_probes():
                would_die_too = not self._has_begun(probe) and set(probe.methods) == set(dead_probe.methods)
                if probe is dead_probe or would_die_too:
                    self._finish_with_error(probe, why)

    def give_up(self, why: str) -> None:
        """Ends every unfinished probe with this error."""
        if self._journal.loaded() is None:
            self._journal.write_loaded(LoadedAdapter(error=why))
        for probe in self._unfinished_probes():
            self._finish_with_error(probe, why)

    def _finish_with_error(self, probe: Probe[Any, Any], why: str) -> None:
        sweep = self._journal.sweep(probe.name) or Sweep(probe=probe.name, device="cpu")
        if sweep.scenarios and sweep.scenarios[-1].would == TOO_SLOW:
            why += f"; the last scenario that was begun is {sweep.scenarios[-1].name!r}"
        sweep.error = why
        sweep.moved = None
        sweep.finished = True
        self._journal.write_sweep(sweep)

    def _why_worker_ended(self, name: str) -> str:
        """Explains a worker's death from its traceback file. `name` is the probe that it ran, or `LOADING`."""
        file = self._journal.traceback_file(name)
        if not file.exists():
            end_of_log = (self._journal.folder / "output.log").read_text(errors="replace")[-600:]
            return f"the worker ended with: {end_of_log}"
        text = file.read_text(errors="replace")
        loaded = self._journal.loaded()
        at_line = TrainerCode(loaded.roots if loaded else [], []).place_in_dump(text)
        if text.startswith(HUNG):
            return f"the trainer hung{at_line}: no answer within {self._order.options.timeout:g} s (see --timeout)"
        if crash := re.match(r"Fatal Python error: (.+)", text):
            return f"the trainer crashed its process{at_line}: {crash[1]}"
        return "the process ended without an answer: the trainer called os._exit, or was killed"
