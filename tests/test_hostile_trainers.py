"""Whatever a trainer or an adapter does, the run ends in a whole report and never in exit status 0."""

import signal
import subprocess
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from tests.commands import FAST, FORK, command, marked_processes, trainconform
from tests.forks import PACKAGE, edited_example, write_fork

BOTH = ["--effort", "quick", "--select", "packing.cap,packing.reachable,schedule.covers"]


def pack_does(statement):
    return "packing", "    samples_of: dict", f"    {statement}\n    samples_of: dict"


@pytest.mark.parametrize(
    ("statement", "status", "words", "workers"),
    [
        ("raise ValueError('no')", 1, "a schedule exists, but the trainer refused", 1),
        ("1 / (len(case.lengths) - 3)", 1, "ZeroDivisionError", 1),
        ("return 'junk'", 3, "the answer has another shape", 1),
        ("assert 'PYTEST_CURRENT_TEST' in __import__('os').environ", 1, "the trainer refused", 2),
        ("return []", 1, "without samples", 1),
        ("import sys; sys.exit(0)", 3, "tried to end the process", 1),
        ("raise KeyboardInterrupt", 3, "without an answer", 1),
        ("import os; os._exit(0)", 3, "os._exit", 1),
        ("import os; os._exit(0)", 3, "os._exit", 2),
        ("import ctypes; ctypes.string_at(0)", 3, f"{PACKAGE}/packing.py:13: Segmentation fault", 2),
        ("while len(case.lengths) == 3: pass", 3, f"hung at {PACKAGE}/packing.py:13", 1),
        ("len(case.lengths) == 3 and sum(range(10**14))", 3, "hung", 2),
    ],
)
def test_the_other_contracts_are_kept(statement, status, words, workers, tmp_path):
    write_fork(tmp_path, pack_does(statement))
    done = trainconform(
        "run", *FORK, *BOTH, "--timeout", 2, "-n", workers, cwd=tmp_path, env={"TEST_MARK": str(tmp_path)}
    )
    assert done.status == status, done
    assert words in done.out
    assert "schedule.covers" in done.ids("passed") and "packing.reachable" not in done.ids("passed")
    assert (done.folder / "report.html").exists() and ElementTree.parse(done.folder / "junit.xml")
    assert not marked_processes(str(tmp_path))


def test_a_violation_found_before_a_death_stands(tmp_path):
    dies_late = ("schedule", "    plan = []", "    pairs_per_step == 8 and __import__('os')._exit(0)\n    plan = []")
    write_fork(tmp_path, dies_late, ("schedule", "first = step * pairs_per_step", "first = 0"))
    done = trainconform("run", *FORK, *FAST, cwd=tmp_path)
    assert (done.status, done.ids("error")) == (1, {"schedule.sizes"})


def test_a_known_failure_does_not_hide_a_death(tmp_path):
    dies_when_static = pack_does("case.token_cap or __import__('os')._exit(0)")
    write_fork(tmp_path, dies_when_static, ("packing", "<= cap)", "<= cap + 1)"))
    (tmp_path / "trainconform.toml").write_text('[known-failures]\npacking.cap = "soon"')
    done = trainconform("run", *FORK, "--effort=quick", "-n1", "--select=packing.cap", cwd=tmp_path)
    assert (done.status, done.ids("error")) == (3, {"packing.cap"})


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import not_there", "No module named 'not_there'"),
        ("def (", "SyntaxError"),
        ("import os; os._exit(0)", "did not load"),
        ("B = 1", "unknown object 'A'"),
        ("A = 1", "no trainconform.Adapter"),
        ("class A(Adapter): pass", "must list what it claims"),
        ("class A(Adapter): contracts = ['shedule']", "did you mean 'schedule'"),
        ("class A(Adapter): contracts = ['schedule']; policy = []", "did you mean 'policies'"),
        ("class A(Adapter): contracts = ['schedule']", "has no method schedule()"),
        ("class A(Adapter): contracts = ['schedule']; packages = ['absent']", "absent is not installed"),
        ("class A(Adapter): contracts = ['schedule']; stand_ins = ['httpx']", "httpx cannot be a stand-in"),
        ("class A(Adapter): contracts = ['schedule']; schedule = lambda *_: []", "ran none of the trainer's code"),
    ],
)
def test_a_broken_adapter_gives_one_message(source, words, tmp_path):
    (tmp_path / "mine.py").write_text(f"from trainconform import Adapter\n{source}\n")
    done = trainconform("run", "--adapter", "mine.py:A", *FAST, cwd=tmp_path)
    assert (done.status, done.report["verdict"]) == (3, "error")
    assert done.out.count("\nERROR") == 1 and done.out.count(words) == 1


def test_a_trainers_text_stays_text(tmp_path):
    text = "<script>alert(1)</script> ]]> [bold]x \x1b[2J \x00 \ud800 \n::error::forged ##[error] ```"
    write_fork(tmp_path, ("schedule", "    plan = []", f"    raise ValueError({text!a})\n    plan = []"))
    done = trainconform("run", *FORK, *FAST, cwd=tmp_path)
    assert done.status == 1 and "[bold]x" in done.out
    assert "\x1b" not in done.out and "\n::" not in done.out and "##[" not in done.out
    html = (done.folder / "report.html").read_text(encoding="utf-8")
    assert "<script" not in html and "&lt;script&gt;alert(1)" in html
    assert "<script>alert(1)" in ElementTree.parse(done.folder / "junit.xml").find(".//failure").text

    annotations = trainconform("report", done.folder, "--format", "github", cwd=tmp_path).out.splitlines()
    assert [line.split()[0] for line in annotations] == ["::error"] * 3 + ["::notice"]
    markdown = trainconform("report", done.folder, "--format", "markdown", cwd=tmp_path).out.splitlines()
    assert [line for line in markdown if line.startswith("```")] == ["````text", "````"] * 3


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def short_tmpdir(monkeypatch):
    """Gives an empty TMPDIR whose path is short enough that a run keeps its scratch folder there."""
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


def test_a_killed_worker_leaves_no_file_and_no_daemon(tmp_path, short_tmpdir):
    daemon = "subprocess.Popen(['sleep', '999'], start_new_session=True)"
    litter = f"import os, subprocess, tempfile; tempfile.mkdtemp(); {daemon}; os.kill(os.getpid(), 9)"
    write_fork(tmp_path, ("schedule", "    plan = []", f"    {litter}\n    plan = []"))
    done = trainconform("run", *FORK, *FAST, cwd=tmp_path, env={"TEST_MARK": str(tmp_path)})
    assert (done.status, list(short_tmpdir.iterdir()), marked_processes(str(tmp_path))) == (3, [], [])


def test_a_long_tmpdir_leaves_room_for_a_launchs_sockets(tmp_path):
    listens = "import multiprocessing.connection\nmultiprocessing.connection.Listener()\nimport serving\n"
    toy = edited_example("toy_launch", tmp_path / "toy", ("train.py", "import serving\n", listens))
    (long := tmp_path / ("t" * 200)).mkdir()
    done = trainconform("run", "--adapter=adapter.py:Toy", "--effort=quick", cwd=toy, env={"TMPDIR": str(long)})
    assert (done.status, done.report["launches"][0]["outcome"], list(long.iterdir())) == (0, "passed", []), done


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda ending: ending.name
)
def test_ending_the_run_leaves_no_rank_and_no_file_behind(ending, tmp_path, monkeypatch, short_tmpdir):
    hang = f"    open({str(tmp_path / 'hanging')!r}, 'w')\n    while True: pass\n    precision ="
    write_fork(tmp_path, ("ranks", "    precision =", hang))
    monkeypatch.setenv("TEST_MARK", mark := str(tmp_path))
    run = command("run", *FORK, "--select", "ranks.gradient")
    # A shell's background job inherits an ignored SIGINT, and one under nohup an ignored SIGHUP.
    with subprocess.Popen(
        run, cwd=tmp_path, preexec_fn=lambda: ending == signal.SIGKILL or signal.signal(ending, signal.SIG_DFL)
    ) as process:
        wait_for((tmp_path / "hanging").exists)
        family = psutil.Process(process.pid).children(recursive=True)
        listening = [c.laddr.ip for member in family for c in member.net_connections() if c.status == "LISTEN"]
        assert len(family) >= 3 and set(listening) == {"127.0.0.1"}
        assert list(short_tmpdir.iterdir())
        process.send_signal(ending)
    wait_for(lambda: not marked_processes(mark))
    assert not list(short_tmpdir.iterdir())
    if ending != signal.SIGKILL:
        assert process.returncode == 130
        page = (tmp_path / "conformance-report/report.html").read_text(encoding="utf-8")
        assert "Do not merge yet, since the run was interrupted" in page
