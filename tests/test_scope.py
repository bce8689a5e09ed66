"""Tests what a verdict says of its own limits, and which runs must not count as a pass."""

import fcntl
import os
from pathlib import Path

import pytest

from tests.commands import FAST, FORK, RELATIVE_INDICES, ROOT, assert_usage_error, trainconform
from tests.forks import ADAPTER, claiming, edit_fork, write_fork
from trainconform.reports import scope
from trainconform.reports.model import LaunchResult
from trainconform.runner.files import read_report

VAGUE = "packing", 'f"step {step}: neither its {len(bin_of)} samples', 'f"neither'


def test_the_terminal_the_html_and_the_summary_say_what_is_not_covered(tmp_path):
    (write_fork(tmp_path) / "adapter.py").write_text(
        ADAPTER + "    contracts = ['schedule', 'split']\n    forced_off = ['--kl']\n"
    )
    done = trainconform("run", *FORK, *FAST, "--verbose", cwd=tmp_path)
    gaps = {kind: ", ".join(names) for kind, names in scope.gaps(read_report(done.folder)).items()}
    assert (gaps["off in other laws"], gaps["not selected"]) == ("--kl", "split, schedule.equal-counts")
    assert "none was judged" in gaps["launches"] and "gradient" in gaps["not claimed"]
    html = (done.folder / "report.html").read_text(encoding="utf-8").split("<h2")
    (html,) = (section for section in html if section.startswith(' id="gaps"'))
    summary = trainconform("report", done.folder, "--format=markdown", cwd=tmp_path).out.replace("\\", "")
    for text in (done.out, html.replace("&#39;", "'"), summary):
        assert all(kind in text and names[:30] in text for kind, names in gaps.items())


def test_a_stage_without_launches_leaves_the_unclaimed_contracts_to_the_merged_report(tmp_path):
    fork = claiming(write_fork(tmp_path), "schedule", "launch")
    done = trainconform("run", *FORK, *FAST, "--stage", "stage-a-cpu", cwd=fork)
    assert "not claimed" not in scope.gaps(read_report(done.folder))
    trainconform("report", done.folder, "--out", "merged", cwd=fork)
    assert "gradient" in scope.gaps(read_report(fork / "merged"))["not claimed"]


def test_the_options_of_launches_are_part_of_the_scope():
    report = read_report(ROOT / "tests/stored/v1")
    options = {"overridden": {"--eval": "30 → off", "--lr": "1 → 2"}, "unjudged": {"--new": "unknown"}}
    report.launches = [
        LaunchResult(name="a.sh", mode="a", outcome="passed", **options),
        LaunchResult(name="b.sh", mode="b", outcome="not-covered"),
    ]
    gaps = scope.gaps(report)
    assert (gaps["launches"], gaps["off in launches"], gaps["not judged"]) == (["b.sh"], ["--eval"], ["--new"])


@pytest.mark.parametrize(
    ("outcomes", "state", "note"),
    [
        ("passed not-applicable", "held", ""),
        ("passed warned", "held", "with warnings"),
        ("passed not-selected", "held", "in part"),
        ("passed error", "not covered", "no answer"),
        ("passed known-failure", "broken", "known"),
        ("error failed", "broken", ""),
    ],
)
def test_each_step_of_the_data_path_has_one_state(outcomes, state, note):
    report = read_report(ROOT / "tests/stored/v1")
    report.checks = [report.checks[0].model_copy(update={"outcome": outcome}) for outcome in outcomes.split()]
    assert scope.data_path(report) == [(report.checks[0].contract, state, note)]


@pytest.mark.parametrize(
    ("options", "in_full"),
    [("--select=packing", False), ("--select=packing --verbose", True), ("--select=packing.actionable-refusal", True)],
)
def test_a_warning_is_one_line_unless_it_is_asked_for(options, in_full, tmp_path):
    done = trainconform("run", *FORK, "--effort=quick", *options.split(), cwd=write_fork(tmp_path, VAGUE))
    assert "WARNED packing.actionable-refusal: " in done.out
    assert ("smallest case" in done.out) == in_full


def test_an_adapter_and_its_helper_are_no_trainer(tmp_path):
    (tmp_path / "helper.py").write_text((write_fork(tmp_path / "x") / "forked_trainer/schedule.py").read_text())
    (tmp_path / "mine.py").write_text(
        "from trainconform import Adapter\nclass A(Adapter):\n    contracts = ['schedule']\n"
        "    def schedule(self, *sizes):\n        return __import__('helper').schedule(*sizes)\n"
    )
    done = trainconform("run", "--adapter=mine.py:A", "--effort=quick", cwd=tmp_path)
    assert (done.report["verdict"], done.ids("passed")) == ("partial", set())
    assert "may be its helper" in done.out
    named = trainconform("run", "--adapter=mine.py:A", "--effort=quick", "--source=.", cwd=tmp_path)
    assert named.report["verdict"] == "conformant"


def test_a_passing_run_keeps_a_failing_report_that_it_does_not_answer(tmp_path):
    fork = claiming(write_fork(tmp_path, RELATIVE_INDICES), "schedule", "packing")
    for _ in range(2):
        assert trainconform("run", *FORK, *FAST, cwd=fork).report["displaced"] is None
    done = trainconform("run", *FORK, "--effort=quick", "--select=packing.cap", cwd=fork)
    assert "An earlier run into this folder failed schedule.covers, schedule.offsets" in done.out
    earlier = fork / done.report["displaced"]["folder"]
    assert read_report(earlier).verdict == "non-conformant"
    assert trainconform("replay", earlier / "cases/schedule.covers.json", cwd=fork).status == 1

    trainconform("run", *FORK, *FAST, cwd=fork)
    mended = trainconform("run", *FORK, *FAST, cwd=edit_fork(fork, ("schedule", *RELATIVE_INDICES[:0:-1])))
    assert (mended.status, mended.report["displaced"]) == (0, None)
    assert list(earlier.parent.iterdir()) == [earlier]


def test_two_runs_cannot_write_into_one_folder_at_once(tmp_path):
    Path(tmp_path, "report.json").write_text("the other run's")
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert_usage_error(trainconform("run", *FAST, "--out=.", cwd=tmp_path), "another run", "--out")
    os.close(descriptor)
    assert Path(tmp_path, "report.json").read_text() == "the other run's"
