"""Tests merging, comparing and reading stored reports and cases."""

import json
import shutil

import jsonschema
import pytest

from tests.commands import FORK, RELATIVE_INDICES, ROOT, assert_usage_error, trainconform
from tests.forks import write_fork
from trainconform.cli.replay import described
from trainconform.conformance import all_laws
from trainconform.reports.changes import changes
from trainconform.reports.html import render_html
from trainconform.runner.files import read_case, read_report

STORED = ROOT / "tests/stored/v1"
SCHEDULE_ONLY = "from adapter import Fork\nclass Only(Fork):\n    contracts = ['schedule']\n"


def run(fork, out, select="schedule"):
    (fork / "only.py").write_text(SCHEDULE_ONLY)
    trainconform("run", "--adapter=only.py:Only", "--effort=quick", "-n1", f"--select={select}", "--out", out, cwd=fork)
    return fork / out / "report.json"


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    right, faulty = (
        write_fork(tmp_path_factory.mktemp("right")),
        write_fork(tmp_path_factory.mktemp("bad"), RELATIVE_INDICES),
    )
    return {
        "a": run(right, "a", "schedule.covers,schedule.offsets"),
        "b": run(right, "b", "schedule.sizes,schedule.equal-counts"),
        "faulty": run(faulty, "all"),
    }


def test_stages_merge_into_one_certificate(reports, tmp_path):
    assert trainconform("report", reports["a"], cwd=tmp_path).report["verdict"] == "partial"
    done = trainconform("report", reports["a"], reports["b"], cwd=tmp_path)
    assert (done.status, done.report["verdict"], len(done.ids("passed"))) == (0, "conformant", 3)


def test_reports_of_other_code_are_refused(reports, tmp_path):
    assert_usage_error(trainconform("report", reports["a"], reports["faulty"], cwd=tmp_path), "code hash differs")
    other = json.loads(reports["b"].read_text(encoding="utf-8"))
    other["trainer"]["commit"] = "f" * 40
    (tmp_path / "other.json").write_text(json.dumps(other))
    assert_usage_error(trainconform("report", reports["a"], "other.json", cwd=tmp_path), "commit differs")


def test_rendering_again_keeps_failures_replayable_and_recomputes_the_verdict(reports, tmp_path):
    folder = shutil.copytree(reports["faulty"].parent, tmp_path / "copy")
    file = folder / "report.json"
    file.write_text(file.read_text(encoding="utf-8").replace('"non-conformant"', '"conformant"'), encoding="utf-8")
    for out in ("conformance-report", "copy"):
        assert trainconform("report", file, "--out", out, cwd=tmp_path).status == 1
        assert trainconform("replay", f"{out}/cases/schedule.offsets.json", cwd=tmp_path).status == 1


def test_diff_exits_1_on_a_regression_only(reports, tmp_path):
    broke = trainconform("diff", reports["a"], reports["faulty"], cwd=tmp_path)
    assert broke.status == 1 and "broke             schedule.offsets (passed to failed)" in broke.out
    mended = trainconform("diff", reports["faulty"], reports["a"], cwd=tmp_path)
    assert mended.status == 0 and "mended            schedule.offsets" in mended.out


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("passed", "passed", None),
        ("passed", "warned", "broke"),
        ("passed", "error", "broke"),
        ("passed", "known-failure", "broke"),
        ("not-claimed", "failed", "broke"),
        ("passed", "not-claimed", "stopped claiming"),
        ("failed", "not-applicable", "stopped claiming"),
        ("failed", "known-failure", "still broken"),
        ("known-failure", "passed", "mended"),
        ("error", "passed", "mended"),
        ("not-claimed", "passed", "now claims"),
        ("passed", "not-selected", "not compared"),
    ],
)
def test_what_a_change_is_called(old, new, kind, reports):
    pair = read_report(reports["a"]), read_report(reports["a"])
    for report, outcome in zip(pair, (old, new), strict=True):
        report.checks[0].outcome = outcome
    assert [change.kind for change in changes(*pair)] == ([kind] if kind else [])


def test_a_law_that_breaks_in_one_more_mode_is_a_regression(reports):
    old, new = read_report(reports["faulty"]), read_report(reports["faulty"])
    next(check for check in new.checks if check.id == "schedule.covers").broken_modes.append("static")
    assert [change.kind for change in changes(old, new)] == ["broke", "still broken"]


@pytest.mark.parametrize("command", ["report", "replay"])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[: len(text) // 2], "cut off"),
        (lambda text: '{"tests": []}', "is not a trainconform"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "newer than this trainconform"),
        (lambda text: text.replace('"cpu"', '"tpu"'), "device"),
        (lambda text: "[" * 100_000, "not JSON"),
    ],
    ids=["cut off", "foreign", "newer", "invalid", "deep"],
)
def test_a_bad_file_gets_a_clear_error(command, spoil, words, tmp_path):
    good = STORED / ("report.json" if command == "report" else "cases/split.equal.json")
    (tmp_path / "bad.json").write_text(spoil(good.read_text(encoding="utf-8")), encoding="utf-8")
    assert_usage_error(trainconform(command, "bad.json", cwd=tmp_path), "bad.json", words)


def test_a_case_past_the_limits_is_refused(tmp_path):
    saved = json.loads((STORED / "cases/split.equal.json").read_text())
    saved["case"]["ranks"] = 10**9
    (tmp_path / "big.json").write_text(json.dumps(saved))
    assert_usage_error(trainconform("replay", "big.json", cwd=tmp_path), "4096")


def test_the_version_1_report_opens_whole():
    stored = json.loads((STORED / "report.json").read_text(encoding="utf-8"))
    report = read_report(STORED)
    assert report.model_dump(mode="json", by_alias=True, exclude_unset=True) == stored
    assert {check.id for check in report.checks} <= set(all_laws())
    assert render_html(report).count("<svg") > 20


@pytest.mark.parametrize("file", sorted((STORED / "cases").iterdir()), ids=lambda file: file.stem)
def test_version_1_cases_open(file):
    (check,) = (check for check in read_report(STORED).checks if check.case_file == f"cases/{file.name}")
    released, today = check.failure.case.split(", "), described(read_case(file), file).split(", ")
    assert [part for part in today if part in released] == released  # It may say more of a case, but no less.


def test_a_version_1_case_replays(tmp_path):
    write_fork(tmp_path, RELATIVE_INDICES)
    assert trainconform("replay", STORED / "cases/schedule.offsets.json", *FORK, "--source=.", cwd=tmp_path).status == 1


def test_a_case_that_the_policies_rule_out_is_no_violation(tmp_path):
    saved = json.loads((STORED / "cases/schedule.equal-counts.json").read_text())
    (tmp_path / "case.json").write_text(json.dumps(saved | {"policies": {"split.remainder": "refuse"}}))
    done = trainconform("replay", "case.json", "--adapter=reference", cwd=tmp_path)
    assert done.status == 3 and "does not fit the policies" in done.out


def test_reports_follow_the_published_schema(reports):
    schema = json.loads((ROOT / "docs/report.schema.json").read_text(encoding="utf-8"))
    for file in (*reports.values(), STORED / "report.json"):
        jsonschema.validate(json.loads(file.read_text(encoding="utf-8")), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"schema": 1, "verdict": "fine", "checks": []}, schema)
