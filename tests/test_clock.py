"""Tests the timeout clock: on a busy machine a slow trainer is not reported as hung, and one that hangs still is."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from tests.commands import FAST, FORK, trainconform
from tests.forks import PACKAGE, write_fork
from trainconform.fixtures.hosting.clock import seconds_if_idle, wait_at_most
from trainconform.fixtures.hosting.code import TrainerCode
from trainconform.fixtures.sweeps.calling import OutOfTime, time_limit
from trainconform.fixtures.sweeps.results import Sweep
from trainconform.runner.journal import Journal
from trainconform.runner.watchdog import Announcer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who waits for a core")

SETUP = SimpleNamespace(host=SimpleNamespace(code=TrainerCode([], [])))
RIVALS = 7
# A rival spins on the given core while the flag file exists, and sleeps otherwise.
RIVAL = """
import os, sys, time
os.sched_setaffinity(0, [int(sys.argv[2])])
while True:
    if not os.path.exists(sys.argv[1]):
        time.sleep(0.02)
"""
# This function computes for `seconds` by the wall clock, of which the rivals leave it an eighth.
# It is source text, because some tests plant it in a trainer.
COMPUTE_SLOWLY = """
def compute_slowly(flag, core, seconds):
    import os, time
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [core])
    open(flag, "w").close()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
    os.unlink(flag)
    os.sched_setaffinity(0, cores)
"""


@pytest.fixture
def crowded_core(tmp_path):
    """Gives a flag file's path and a core. While that file exists, rival programs crowd that core."""
    flag = str(tmp_path / "crowded")
    core = max(os.sched_getaffinity(0))
    # The rivals are started as orphans, since this process's own children would count as the trainer's.
    start = "import subprocess as s, sys; print(s.Popen(sys.argv[1:], stdout=s.DEVNULL, start_new_session=True).pid)"
    rival = [sys.executable, "-S", "-c", RIVAL, flag, str(core)]
    rivals = [int(subprocess.check_output([sys.executable, "-S", "-c", start, *rival])) for _ in range(RIVALS)]
    yield flag, core
    for pid in rivals:
        os.kill(pid, signal.SIGKILL)


def compute_slowly(*arguments):
    exec(f"{COMPUTE_SLOWLY}\ncompute_slowly(*{arguments!r})", {})


def in_a_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("cpu_seconds", "runnable", "expected"),
    [(0.0, 0, 8.0), (8.0, 1, 8.0), (2.0, 1, 2.0), (16.0, 4, 8.0), (4.0, 4, 2.0), (30.0, 1, 8.0)],
    ids=["asleep", "spinning", "slowed", "four ranks on two cores", "the same, slowed", "many threads"],
)
def test_eight_seconds_count_as_they_would_on_an_idle_machine(cpu_seconds, runnable, expected):
    assert seconds_if_idle(8.0, cpu_seconds, runnable, cores=2) == expected


@pytest.mark.parametrize("threaded", [False, True])
def test_a_slowed_call_is_not_interrupted(threaded, crowded_core):
    with time_limit(SETUP, 1.0):
        if threaded:
            in_a_thread(compute_slowly, *crowded_core, 1.5)
        else:
            compute_slowly(*crowded_core, 1.5)


@pytest.mark.parametrize("how", ["sleeps", "polls", "spins", "spins in a thread"])
def test_a_call_that_never_ends_is_interrupted(how):
    test_is_over = threading.Event()

    def hang():
        while not test_is_over.is_set():
            if how in ("sleeps", "polls"):
                time.sleep(999 if how == "sleeps" else 0.01)

    try:
        with pytest.raises(OutOfTime), time_limit(SETUP, 0.3):
            if how.endswith("thread"):
                in_a_thread(hang)
            else:
                hang()
    finally:
        test_is_over.set()


def test_a_slowed_rank_or_launch_is_waited_for(crowded_core):
    process = multiprocessing.get_context("fork").Process(target=compute_slowly, args=(*crowded_core, 1.5))
    process.start()
    assert wait_at_most(1.0, [process.sentinel]) == [process.sentinel]
    process.join()


def test_a_slowed_worker_gives_its_verdict(crowded_core, tmp_path):
    # The fifth call is the slow one, since the first gets extra time for its imports.
    program = f"{COMPUTE_SLOWLY}compute_slowly(*{crowded_core!r}, 4)"
    slow_once = f"""    schedule.calls = getattr(schedule, "calls", 0) + 1
    if schedule.calls == 5:
        exec({program!r}, {{}})
    plan = []"""
    write_fork(tmp_path, ("schedule", "    plan = []", slow_once))
    run = trainconform("run", *FORK, *FAST, "--timeout=1", cwd=tmp_path)
    assert (run.status, len(run.ids("passed"))) == (0, 3), run


def test_a_worker_that_sleeps_is_named_at_its_line(tmp_path):
    sleeps = "    if size == 3: __import__('time').sleep(999)\n    plan = []"
    write_fork(tmp_path, ("schedule", "    plan = []", sleeps))
    run = trainconform("run", *FORK, *FAST, "--timeout=1", cwd=tmp_path)
    assert run.status == 3 and f"hung at {PACKAGE}/schedule.py:5" in run.out, run


def test_progress_starts_the_workers_time_anew(tmp_path, monkeypatch):
    """Many quick steps, such as reading a hundred recipes, must not add up to a hang."""
    monkeypatch.setattr(
        "trainconform.runner.watchdog.faulthandler", SimpleNamespace(enable=id, register=lambda *_, **__: 0)
    )
    monkeypatch.setattr("trainconform.runner.watchdog._SECONDS_BETWEEN_ANNOUNCEMENTS", 0)
    announcer = Announcer(Journal(tmp_path), 60)
    sweep = Sweep(probe="launch/runs", device="cpu")
    announcer.update(sweep)
    announcer.alive()
    (announcement,) = tmp_path.glob("*.call")
    first = announcement.read_text()
    announcer.update(sweep)
    assert announcement.read_text() != first
