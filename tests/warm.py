"""Runs a command of trainconform in a fork of a process that has imported the libraries.

Imports are most of the time that a command takes on the tiny trainers of these tests. All of the command's own code
runs as for a user. Its workers are still processes of their own, which are forked where they would start Python.
"""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from functools import cache
from importlib import import_module
from multiprocessing import forkserver
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from trainconform.runner import supervisor

_ROOT = Path(__file__).parent.parent
# Libraries read these when they are imported, so the server needs what the supervisor would give a worker.
_OF_A_WORKER = supervisor.SETTINGS_READ_AT_START | {"PYTHONHASHSEED": "0"}


@cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_ROOT)]))
    with patch.dict(os.environ, _OF_A_WORKER, PYTHONPATH=path):
        forkserver.ensure_running()
    return context


def _become(folder, environment, output, errors):
    """Gives this fork what a new process would have been given."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    os.dup2(output.fileno(), 1)
    os.dup2(errors.fileno(), 2)


class _ForkedPython:
    """Has the part of `subprocess.Popen` that the supervisor uses to start `python -c SCRIPT`."""

    def __init__(self, command, *, cwd, env, stdin, stdout, stderr, start_new_session):
        assert command[:2] == [sys.executable, "-c"] and stdin == subprocess.DEVNULL and start_new_session
        self.returncode, self.pid = None, os.fork()
        if self.pid:
            return
        try:
            os.setsid()
            _become(cwd, env, stdout, stderr)
            os.closerange(3, 1024)
            for number in (signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            # The objects of the command's process must not close descriptors that now mean other files.
            gc.freeze()
            exec(command[2], {})
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def poll(self, flags=os.WNOHANG):
        try:
            pid, status = os.waitpid(self.pid, flags)
        except ChildProcessError:
            pid, status = self.pid, 0
        if pid and self.returncode is None:
            self.returncode = status
        return self.returncode

    def wait(self):
        return self.poll(0)


def _run(arguments, folder, environment, files):
    with files[0].open("wb") as output, files[1].open("wb") as errors:
        _become(folder, environment, output, errors)
    multiprocessing.set_start_method(None, force=True)
    supervisor.subprocess = SimpleNamespace(Popen=_ForkedPython, DEVNULL=subprocess.DEVNULL)
    # The tests themselves keep every core busy, so a command has one worker unless it asks for more.
    supervisor.usable_cores = lambda: 1
    sys.exit(import_module("trainconform.cli.main").main(arguments))


def run_warm(arguments, folder):
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "out"), Path(scratch, "err")
        process = _context().Process(target=_run, args=(arguments, folder, dict(os.environ), files))
        process.start()
        process.join()
        output, errors = (file.read_text(encoding="utf-8") for file in files)
    return subprocess.CompletedProcess(arguments, process.exitcode, output, errors)
