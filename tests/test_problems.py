"""Tests that one fault is reported as one finding, even if it breaks several laws."""

import pytest

from tests.broken import all_faults
from tests.commands import FORK, ROOT, trainconform
from tests.forks import Fork, examine, write_fork
from trainconform.reports.problems import faults
from trainconform.runner.files import read_report

HALVED = ("loop", "losses.sum() / pairs_per_step", "losses.sum() / pairs_per_step / 2")


def folded(checks):
    report = read_report(ROOT / "tests/stored/v1")
    report.checks = list(checks.values())
    return {root.id: {check.id for check in followers} for root, followers in faults(report)}


def test_a_halved_loss_is_one_finding_and_seven_failures(tmp_path):
    done = trainconform("run", *FORK, "--effort=quick", "-n1", "--select=gradient", cwd=write_fork(tmp_path, HALVED))
    assert len(done.ids("failed")) == 7
    assert (done.out.count("\nFAILED"), done.out.count("usual cause"), done.out.count("so also")) == (1, 1, 1)
    assert "Found 1 problem in" in done.out and "FAILED gradient.oracle" in done.out
    where = done.checks["gradient.oracle"]["failure"]["where"]
    assert HALVED[2] in (tmp_path / where["file"]).read_text().splitlines()[where["line"] - 1]
    html = (done.folder / "report.html").read_text(encoding="utf-8")
    assert (html.count('<section class="card failed"'), html.count("<summary>So also")) == (1, 6)
    annotations = trainconform("report", done.folder, "--format=github", "--out=again", cwd=tmp_path).out
    assert annotations.count("::error") == 1 and "gradient.bf16" in annotations


@pytest.mark.parametrize(
    ("fault", "root"),
    [
        ("no zero_grad", "gradient.steps"),
        ("mean of means", "gradient.micro-batch-size"),
        ("optimistic bound", "gradient.clipping"),
        ("sum for mean", "sde.log-prob"),
        ("mask one too long", "conditioning.collate"),
    ],
)
def test_the_root_is_the_law_that_knows_the_cause(fault, root, tmp_path):
    fork = Fork(write_fork(tmp_path, *all_faults()[fault].edits))
    found = folded(examine(fork, "conditioning.collate", "conditioning.padding", "sde.log-prob", "gradient"))
    assert list(found) == [root] and "gradient.oracle" in found[root]


def test_a_failure_hides_under_no_known_failure_and_under_none_of_other_modes(tmp_path):
    checks = examine(Fork(write_fork(tmp_path, HALVED)), "gradient.oracle", "gradient.steps", "gradient.bf16")
    checks["gradient.bf16"].broken_modes.append("other")
    assert folded(checks) == {"gradient.oracle": {"gradient.steps"}, "gradient.bf16": set()}
    checks["gradient.oracle"].outcome = "known-failure"
    assert set(folded(checks)) == set(checks)
