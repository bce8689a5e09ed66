"""Ends a worker in which one call of the trainer takes too long.

The worker only writes a file before each call. The supervisor's process does the timing, so a hang is caught even in
native code that holds the worker's GIL.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from pydantic import BaseModel

from trainconform.fixtures.hosting.clock import Countdown
from trainconform.fixtures.sweeps.results import Sweep
from trainconform.fixtures.sweeps.watcher import Watcher
from trainconform.runner.files import write_text
from trainconform.runner.journal import Journal

LOADING = "loading"
"""Stands in for a probe's name while a worker loads the adapter or imports libraries."""
HUNG = "Timeout"
"""The first word in the traceback file of a worker that was ended."""
_IMPORT_GRACE_SECONDS = 15.0
# Launches, ranks and scenarios have timeouts of their own, which give better messages and keep the worker alive. The
# watchdog waits this much longer, so that those fire first.
_GRACE_SECONDS = 2.0
_SECONDS_BETWEEN_ANNOUNCEMENTS = 0.5
_SECONDS_FOR_A_TRACEBACK = 2.0
_POLL_SECONDS = 0.2
# This signal makes a worker dump its traceback and die. Trainers have no use for it.
_DUMP_AND_DIE = signal.SIGVTALRM


class _Call(BaseModel, frozen=True):
    """A worker's announcement that it has begun a call of the trainer, and how long that may take."""

    pid: int
    began: float
    seconds: float
    traceback: Path


class Announcer(Watcher):
    """Runs in the worker, and writes each call and each result into the journal, where the supervisor reads them."""

    def __init__(self, journal: Journal, timeout: float) -> None:
        self._journal = journal
        self._timeout = timeout
        self._traceback: TextIO | None = None
        self._probe_name = ""
        self._call: _Call | None = None

    @property
    def _announcement(self) -> Path:
        """The file that holds this worker's current call. Each forked worker has its own."""
        return self._journal.folder / f"{os.getpid()}.call"

    def watch(self, name: str) -> None:
        """Attributes any later hang or crash to `name`. The timeout is off until the next call of the trainer."""
        self._announcement.unlink(missing_ok=True)
        previous_traceback = self._traceback
        self._traceback = self._journal.traceback_file(name).open("a")
        faulthandler.enable(self._traceback)
        faulthandler.register(_DUMP_AND_DIE, self._traceback, chain=True)
        if previous_traceback:
            previous_traceback.close()
        self._probe_name = name
        self._call = None

    def alive(self, *, importing: bool = False) -> None:
        self._announce(self._timeout + (_IMPORT_GRACE_SECONDS if importing else _GRACE_SECONDS))

    def _announce(self, seconds: float) -> None:
        now = time.monotonic()
        last_call = self._call
        # Writing a file for each of 100,000 cases would be too slow.
        if last_call and last_call.seconds == seconds and now - last_call.began < _SECONDS_BETWEEN_ANNOUNCEMENTS:
            return
        traceback = self._journal.traceback_file(self._probe_name)
        self._call = _Call(pid=os.getpid(), began=now, seconds=seconds, traceback=traceback)
        write_text(self._announcement, self._call.model_dump_json())
        self._journal.heartbeat.touch()

    def update(self, sweep: Sweep) -> None:
        if sweep.finished or sweep.probe != self._probe_name:
            self.watch(sweep.probe)
        elif self._call:
            # Progress is a sign of life too, as when one launch after another is read.
            self._announce(self._call.seconds)
        self._journal.write_sweep(sweep)


def _calls_under_way(journal: Journal) -> Iterator[_Call]:
    for announcement in journal.folder.glob("*.call"):
        with suppress(OSError, ValueError):
            yield _Call.model_validate_json(announcement.read_bytes())


def _is_in_session(session: int, pid: int) -> bool:
    """Returns whether a pid is in the workers' session. A dead worker's pid may have gone to another program."""
    with suppress(ProcessLookupError, PermissionError):
        return os.getsid(pid) == session
    return False


def _send_signal(pid: int, signal_number: signal.Signals, session: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if _is_in_session(session, pid):
            os.kill(pid, signal_number)


def _enforce_timeouts(journal: Journal, session: int, stop: threading.Event) -> None:
    """Polls the announcements. A worker that is out of time is asked for its traceback, and then killed."""
    countdowns: dict[_Call, Countdown] = {}
    kill_countdowns: dict[int, Countdown] = {}
    while not stop.wait(_POLL_SECONDS):
        calls = [
            call
            for call in _calls_under_way(journal)
            if _is_in_session(session, call.pid) and call.pid not in kill_countdowns
        ]
        countdowns = {call: countdowns.get(call) or Countdown(call.seconds, call.pid) for call in calls}
        for call, countdown in countdowns.items():
            if countdown.has_run_out():
                with call.traceback.open("a") as file:
                    print(HUNG, file=file)
                _send_signal(call.pid, _DUMP_AND_DIE, session)
                kill_countdowns[call.pid] = Countdown(_SECONDS_FOR_A_TRACEBACK, call.pid)
        for pid, countdown in kill_countdowns.items():
            if countdown.has_run_out():
                _send_signal(pid, signal.SIGKILL, session)


@contextmanager
def ending_hung_workers(journal: Journal, session: int) -> Iterator[None]:
    """Times the workers of that session from a thread of this process, for the length of the block."""
    stop = threading.Event()
    thread = threading.Thread(target=_enforce_timeouts, args=(journal, session, stop), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
