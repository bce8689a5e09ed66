"""Tests `--since`, which reports the changed lines that ran under a law."""

import importlib
import multiprocessing
import os
import resource
import runpy
import signal
import sys
import textwrap
from pathlib import Path
from unittest.mock import patch
from xml.etree import ElementTree

import pytest

from tests.commands import FORK, assert_usage_error, committed, git, trainconform
from tests.forks import PACKAGE, claiming, edit_fork, write_fork
from trainconform.fixtures.hosting.lines import LineLog
from trainconform.runner.files import read_report
from trainconform.runner.journal import LoadedAdapter
from trainconform.runner.since.history import base_of
from trainconform.runner.since.marking import since
from trainconform.runner.since.unseen import JudgedUpTo

RUN = "run", *FORK, "--effort=quick", "--since=main"
PLAN = "    plan = []\n"
RARE = "schedule", PLAN, "    plan = list()\n    if size == 12345:\n        return []\n"


@pytest.fixture
def fork(tmp_path):
    return committed(claiming(write_fork(tmp_path / "fork"), "schedule"))


def marked(done, *, ran):
    """Returns the text of the changed lines that ran, or of those that did not."""
    files = read_report(done.folder).since.files
    return [line.text.strip() for changed in files for line in changed.lines if line.ran is ran]


def test_a_changed_line_that_never_ran_is_named_everywhere_and_makes_the_verdict_partial(fork):
    done = trainconform(*RUN, cwd=edit_fork(fork, RARE))
    assert (done.status, done.report["verdict"]) == (0, "partial")
    rows = [line.split() for line in done.out.splitlines()]
    assert ["ran", f"{PACKAGE}/schedule.py:5-6"] in rows and ["never", "ran", f"{PACKAGE}/schedule.py:7"] in rows
    assert "✗ never ran</td><td>7</td><td>+         return []" in (done.folder / "report.html").read_text("utf-8")
    annotations = trainconform("report", done.folder, "--format=github", cwd=fork).out
    assert f"::warning file={PACKAGE}/schedule.py,line=7,endLine=7,title=never ran::" in annotations
    assert "- never ran: " in trainconform("report", done.folder, "--format=markdown", cwd=fork).out

    strict = trainconform(*RUN, "--strict", cwd=fork)
    assert (strict.status, strict.ids("failed")) == (1, set())
    assert "schedule.py:7" in ElementTree.parse(strict.folder / "junit.xml").find(".//failure").text


def test_changes_that_all_ran_stay_conformant(fork):
    git(fork, "checkout -qb work")
    git(edit_fork(fork, ("schedule", PLAN, "    # Why.\n    plan = list()\n")), "commit -qam work", "checkout -q main")
    git(edit_fork(fork, ("prompts", "repeats < 1", "repeats <= 0")), "commit -qam later", "checkout -q work")
    (fork / "notes.md").write_text("new")
    done = trainconform(*RUN, "--strict", cwd=fork)
    assert (done.report["verdict"], marked(done, ran=True)) == ("conformant", ["plan = list()"])
    assert done.report["since"]["untraced"] == ["notes.md"]


def test_what_only_an_import_ran_has_not_run_under_a_law(fork):
    (fork / PACKAGE / "extra.py").write_text("def table():\n    return [1]\n\n\nTABLE = table()\n")
    lazily = "schedule", PLAN, f"    from {PACKAGE} import extra\n\n{PLAN}"
    done = trainconform(*RUN, cwd=edit_fork(fork, lazily))
    assert marked(done, ran=False) == ["def table():", "return [1]", "TABLE = table()"]


def test_an_import_inside_a_function_neither_loses_lines_nor_gives_them_to_another_file(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("LATE = 1\n")
    (tmp_path / "inner.py").write_text("def run():\n    import late\n    return late.LATE\n")
    (tmp_path / "outer.py").write_text("import inner\n\n\ndef run():\n    got = inner.run()\n    return got\n")
    monkeypatch.syspath_prepend(tmp_path)
    log = LineLog(tmp_path, tmp_path)
    # In this order, since coverage does not survive being dropped from sys.modules.
    with log.noting(), patch.dict(sys.modules):
        importlib.import_module("outer").run()
    ran = {Path(file).stem: lines for file, lines in log.read().items() if lines}
    assert ran == {"inner": {2, 3}, "outer": {5, 6}}


def test_a_process_that_is_killed_while_it_saves_its_lines_spoils_no_others(tmp_path):
    (script := tmp_path / "script.py").write_text("ran = 1\n")
    log = LineLog(tmp_path, tmp_path)

    def work(most_bytes):
        with log.noting():
            runpy.run_path(str(script))
        # The system kills the process at the write that passes the limit.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
        log.save()

    for most_bytes, status in ((10, -signal.SIGXFSZ), (10_000, -signal.SIGXFSZ), (10**9, os.EX_OK)):
        (process := multiprocessing.get_context("fork").Process(target=work, args=(most_bytes,))).start()
        process.join()
        assert process.exitcode == status
    assert log.read() == {str(script): {1}}


def test_lines_count_from_workers_ranks_and_launches_and_add_up_over_stages(tmp_path):
    fork = committed(claiming(write_fork(tmp_path), "schedule", "ranks", "launch"))
    (fork / "trainconform.toml").write_text(
        'adapter = "adapter.py:Fork"\n[stages.a]\nselect = ["schedule"]\n[stages.b]\nselect = ["ranks.gradient"]\n'
        '[stages.c]\nselect = ["launch.gradient"]\n'
    )
    edit_fork(
        fork,
        ("schedule", PLAN, "    plan = list()\n"),
        ("ranks", "    precision =", "    if dist.get_rank() == 1:\n        on_a_process = 1\n    precision ="),
        ("main", "    rollouts_done =", "    if dist.get_rank() == 1:\n        in_a_launch = 1\n    rollouts_done ="),
    )
    parts = [trainconform(*RUN, "--strict", f"--stage={name}", "--out", name, cwd=fork) for name in "abc"]
    assert [done.status for done in parts] == [0, 0, 0], "a stage alone cannot tell that a line never runs"
    two = trainconform("report", "a", "b", cwd=fork)
    assert (two.status, marked(two, ran=False)) == (1, ["if dist.get_rank() == 1:", "in_a_launch = 1"])
    assert "on_a_process = 1" in marked(two, ran=True)
    whole = trainconform("report", "a", "b", "c", cwd=fork)
    assert (whole.status, marked(whole, ran=False)) == (0, [])


def test_a_ref_that_cannot_be_had_is_wrong_usage(fork, tmp_path):
    for ref in ("nowhere", "--output=x", ""):
        assert_usage_error(trainconform(*RUN, f"--since={ref}", cwd=fork), "is no commit", "git fetch")
    git(edit_fork(fork, RARE), "commit -qam second")
    git(tmp_path, f"clone -q --depth=1 file://{fork} shallow")
    assert_usage_error(trainconform(*RUN, "--since=HEAD~1", cwd=tmp_path / "shallow"), "--unshallow", "fetch-depth: 0")
    assert_usage_error(trainconform(*RUN, cwd=write_fork(tmp_path / "copy")), "needs a git checkout")


def test_a_trainer_that_git_ignores_is_not_taken_for_unchanged(tmp_path):
    (write_fork(tmp_path) / ".gitignore").write_text(PACKAGE)
    assert_usage_error(trainconform(*RUN, "--select=schedule", cwd=committed(tmp_path)), "git knows no file")


def marks(folder, old, new, **options):
    """Lines of `new` that end in "# ran" are taken to have run. Gives (sign, text, ran) for each marked line."""
    (folder / "pack").mkdir()
    (file := folder / "pack/own.py").write_text(textwrap.dedent(old))
    base = base_of(committed(folder), "HEAD")
    file.write_text(textwrap.dedent(new))
    ran = {at for at, line in enumerate(file.read_text().splitlines(), 1) if line.endswith("# ran")}
    changes = since(base, LoadedAdapter(package_paths=[folder / "pack"]), {file: ran}, **options)
    lines = (line for changed in changes.files for line in changed.lines if line.ran is not None)
    return [(line.sign, line.text.removesuffix("# ran").strip(), line.ran) for line in lines]


BEFORE = """
    EPS = 1
    def used(a=1):
        x = a  # ran
        x += EPS  # ran
        if x < 0:  # ran
            x = 0
            x -= 1
        return x  # ran
    def unused(a=1):
        return a
"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("    EPS = 1", "    import os\n    # Why.\n    BASE = 1\n    EPS = 2 * BASE", []),
        ("    EPS = 1", "    EPS = 1\n    OTHER = 1", [("+", "OTHER = 1", False)]),
        ("    EPS = 1", "    EPS = 1\n    torch.set_grad_enabled(0)", [("+", "torch.set_grad_enabled(0)", False)]),
        ("def used(a=1):", 'def used(a=2):\n        """Told."""', []),
        ("def unused(a=1)", "def unused(a=2)", [("+", "def unused(a=2):", False)]),
        ("x = 0", "x = (0)  # the same code", []),
        ("        x += EPS  # ran\n", "", [("-", "x += EPS", True)]),
        ("            x -= 1\n", "", [("-", "x -= 1", False)]),
        ("x -= 1", "# x -= 1", [("-", "x -= 1", False)]),
        ("    def unused(a=1):\n        return a\n", "", []),
        (
            "x = a  # ran",
            "x = (  # ran\n            f()\n            if a  # ran\n            else a  # ran\n        )",
            [("+", "x = (", True), ("+", "f()", False), ("+", "if a", True), ("+", "else a", True), ("+", ")", True)],
        ),
        ("return a", "return a a", [("+", "(invalid syntax (<unknown>, line 11))", False)]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_how_each_kind_of_line_is_marked(old, new, expected, tmp_path):
    assert BEFORE.count(old) == 1
    assert marks(tmp_path, BEFORE, BEFORE.replace(old, new)) == expected


STEP = """
    def optimizer_step(self):
        self.optimizer.step()  # ran
    def train(self):
        loss, metrics = self.loss()  # ran
        metrics["loss"] = loss  # ran
        norm = clip_grad_norm_(self.weights, self.limit)  # ran
        self.lr_scheduler.step()  # ran
"""


@pytest.mark.parametrize(
    ("old", "new", "at_a_seam", "in_a_whole_launch"),
    [
        ("self.limit", "inf", False, True),
        ("clip_grad_norm_(self.weights, self.limit)", "0", False, True),
        ("        norm = clip_grad_norm_(self.weights, self.limit)  # ran\n", "", False, False),
        ("norm = clip_grad_norm_(self.weights, self.limit)", "return clip_grad_norm_(self.weights, inf)", False, True),
        ("optimizer.step()", "optimizer.step(None)", False, True),
        ("lr_scheduler.step()", "lr_scheduler.step(0)", False, False),
        ("= loss  #", "= -loss  #", False, False),
        ("self.loss()", "self.loss(1)", True, True),
    ],
)
def test_a_line_whose_effect_no_law_sees_has_not_run_under_one(old, new, at_a_seam, in_a_whole_launch, tmp_path):
    for is_whole, expected in [(False, at_a_seam), (True, in_a_whole_launch)]:
        (folder := tmp_path / str(is_whole)).mkdir()
        found = marks(
            folder, STEP, STEP.replace(old, new), judged_up_to=JudgedUpTo.UPDATE if is_whole else JudgedUpTo.GRADIENT
        )
        assert found and all(ran for *_, ran in found) == expected


def test_nor_has_a_line_that_only_feeds_such_a_one(tmp_path):
    before = STEP.replace("norm =", "limit = 1  # ran\n        norm =").replace("self.limit", "limit")
    assert [ran for *_, ran in marks(tmp_path, before, before.replace("limit = 1", "limit = inf"))] == [False]


def test_a_renamed_file_has_only_its_edits_and_tests_are_no_part_of_the_trainer(fork):
    git(fork, f"mv {PACKAGE}/packing.py {PACKAGE}/moved.py", f"rm -q {PACKAGE}/lora.py")
    (fork / PACKAGE / "test_own.py").write_text("assert 1\n")
    edit_fork(fork, ("moved", "<= cap)", "< cap + 1)"))
    changes = since(base_of(fork, "main"), LoadedAdapter(package_paths=[fork / PACKAGE]), {})
    assert ([changed.file for changed in changes.files], changes.untried) == ([f"{PACKAGE}/moved.py"], 1)
    assert changes.untraced == [f"{PACKAGE}/lora.py", f"{PACKAGE}/test_own.py"]
