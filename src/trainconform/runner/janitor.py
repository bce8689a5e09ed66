"""Clears a run away: first every process that it started, and then its scratch folder.

It is a process of its own, which acts when its standard input closes. So it acts however the run ends, even by SIGKILL.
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


def _end_processes(variable: str, folder: str) -> None:
    """Those that inherited `variable` with this folder as its value, though they be orphans or in another session."""
    for _ in range(_MOST_ROUNDS):
        found, born = False, psutil.Process().create_time()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.create_time() >= born and process.environ().get(variable) == folder:
                    process.kill()
                    found = True
        if not found:
            return
        time.sleep(0.02)


@contextmanager
def clearing_away(variable: str, folder: Path) -> Iterator[None]:
    # In a session of its own, which the terminal's signals do not reach.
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
    _end_processes(sys.argv[1], sys.argv[2])
    shutil.rmtree(sys.argv[2], ignore_errors=True)
