"""Cleans up after a run: it kills every process that the run started, and then removes its scratch folder.

The janitor is a separate process that acts when its standard input closes, so it acts even if the run ends by SIGKILL.
It is started by its path, and imports nothing of this package.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_MOST_ROUNDS = 100


def _kill_processes(variable: str, folder: str) -> None:
    """Kills the processes that inherited `variable` with this folder as its value, even orphans and daemons."""
    # A process may fork while the others are killed, so the search is repeated until it finds none.
    for _ in range(_MOST_ROUNDS):
        has_killed = False
        janitor_started = psutil.Process().create_time()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.create_time() >= janitor_started and process.environ().get(variable) == folder:
                    process.kill()
                    has_killed = True
        if not has_killed:
            return
        time.sleep(0.02)


@contextmanager
def cleaning_up(variable: str, folder: Path) -> Iterator[None]:
    """Starts a janitor, which cleans up when the block ends or this process dies."""
    # The janitor gets a session of its own, so that the terminal's signals do not reach it.
    with subprocess.Popen(
        [sys.executable, __file__, variable, str(folder)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        yield


if __name__ == "__main__":
    os.read(sys.stdin.fileno(), 1)
    _kill_processes(sys.argv[1], sys.argv[2])
    shutil.rmtree(sys.argv[2], ignore_errors=True)
