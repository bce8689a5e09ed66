"""The terminal says whether to merge, what is wrong and where, and what to do next. No trainer runs here."""

from pathlib import Path

import pytest

from tests.commands import ROOT
from trainconform.conformance import all_laws
from trainconform.fixtures.sweeps.outcome import blank_check
from trainconform.reports import terminal, wording
from trainconform.reports.github import annotations
from trainconform.reports.html import render_html
from trainconform.reports.model import LaunchResult, Place, Witness
from trainconform.reports.since import ChangedFile, Line, Since
from trainconform.runner.files import read_report
from trainconform.runner.verdict import settle

JUDGED = ["launch.runs", "launch.gradient"]


def report_on(contracts, *launches, **outcomes):
    """Returns a report in which the laws of these contracts pass, except for `outcomes`, as in launch_runs="failed"."""
    report = read_report(ROOT / "tests/stored/v1")
    report.checks = [blank_check(law, "cpu") for law in all_laws().values()]
    for check in report.checks:
        usual = "passed" if check.contract in contracts.split() else "not-claimed"
        check.outcome = outcomes.get(check.id.replace(".", "_").replace("-", "_"), outcomes.get(check.contract, usual))
        check.cases = int(check.outcome != "not-claimed")
        if check.outcome in ("failed", "warned"):
            check.message, check.failure = "it is wrong", Witness(summary="it is wrong", case="a.sh", mode="a")
            check.broken_modes = ["a"]
    report.launches, report.scenarios, report.policies, report.coverage, report.functions = (
        list(launches),
        [],
        {},
        [],
        {},
    )
    report.settings_file, report.trainer.is_reference = None, False
    settle(report)
    return report


def launch(name, outcome="passed", held=JUDGED, **fields):
    return LaunchResult(name=name, mode=name.partition(".")[0], outcome=outcome, held=held, **fields)


@pytest.fixture
def printed(capsys):
    def lines_of(report, **options):
        terminal.Terminal(**options).conclude(report, Path("out"))
        return capsys.readouterr().out.splitlines()

    return lines_of


def test_a_failure_is_told_in_the_order_verdict_problem_next_step(printed):
    lines = printed(report_on("gradient", gradient="failed", gradient_no_silent_drop="passed"))
    assert lines[0].startswith("non-conformant: do not merge. Found 1 problem in ")
    starts = [line.split()[0] for line in lines if line[:1].isupper()]
    assert starts == ["FAILED", "Not", "Next:", "The"]
    assert any("--against" in line for line in lines) and any("trainconform init --pin" in line for line in lines)


def test_an_interrupted_run_says_so_before_anything_else(printed):
    report = report_on("gradient", gradient="failed")
    report.interrupted = True
    lines = printed(report)
    assert "since the run was interrupted" in lines[0] and not any("--pin" in line for line in lines)


def test_a_warning_names_its_place(printed):
    report = report_on("packing", packing="warned")
    for check in report.checks:
        if check.failure:
            check.failure.where = Place(file="pack.py", line=7)
    assert "(at pack.py:7)" in next(line for line in printed(report) if line.startswith("WARNED"))


def test_an_annotation_goes_to_the_changed_line_nearest_to_the_fault():
    report = report_on("launch", launch_gradient="failed")
    failure = next(check.failure for check in report.checks if check.failure)
    failure.where = Place(file="library/loss.py", line=300)
    hunks = [[Line(sign="+", number=number, text="loss /= 2", ran=True)] for number in (8, 80)]
    changed = ChangedFile(file="train.py", in_package=True, hunks=hunks)
    report.since = Since(ref="main", commit="abc", files=[changed])
    assert next(annotations(report)).startswith("::error file=library/loss.py,line=300,")
    failure.changed = ["train.py:8"]
    assert next(annotations(report)).startswith("::error file=train.py,line=8,")
    failure.where = Place(file="train.py", line=95)
    assert next(annotations(report)).startswith("::error file=train.py,line=80,")


@pytest.mark.parametrize(("file", "is_compared", "count"), [("a.py", True, 1), ("b.py", True, 0), ("b.py", False, 1)])
def test_a_pull_request_is_annotated_only_with_the_warnings_about_its_files(file, is_compared, count):
    report = report_on("launch", launch_runs="warned")
    next(check.failure for check in report.checks if check.failure).where = Place(file="a.py", line=3)
    changed = ChangedFile(file=file, in_package=True, hunks=[])
    report.since = Since(ref="main", commit="abc", files=[changed], is_compared=is_compared)
    assert sum(line.startswith("::warning file=a.py") for line in annotations(report)) == count


def test_only_the_long_form_of_a_failure_lists_further_steps_of_the_same_launch():
    check = next(check for check in report_on("launch", launch_gradient="failed").checks if check.failure)
    check.also = [f"in step 2: {check.failure.case}", f"in step 3: {check.failure.case}", "in step 0: other.sh"]
    short, long = ("\n".join(wording.failure_lines(check, in_full=in_full)) for in_full in (False, True))
    assert "in step 2" in long and "in step 2" not in short and "other.sh" in short
    assert short.count("further failures of this launch") == 1


def test_a_pass_fits_in_fifteen_lines_however_much_there_is_to_say(printed):
    launches = [launch(f"{n}.sh", unjudged={f"--option-{n}": "it is unknown"}) for n in range(20)]
    launches += [launch("u.sh", held=[]), launch("c.sh", "not-covered"), launch("s.sh", "not-selected")]
    report = report_on("launch packing sde", *launches, packing="warned", sde="warned", flatten="warned")
    lines = printed(report)
    # The opening line and two lines of progress come before these.
    assert report.is_green and len(lines) <= 12 < len(printed(report, verbose=True))
    assert "the gradient of 1 launch was not judged" in lines[0] and any("--verbose" in line for line in lines)


@pytest.mark.parametrize("others", [0, 5])
def test_a_launch_has_never_just_passed_if_its_gradient_was_not_judged(others, printed):
    unjudged = launch("a.sh", held=["launch.runs"], unjudged={"the gradient": "there is no oracle"})
    report = report_on("launch", unjudged, *(launch(f"{n}.sh") for n in range(others)))
    for lines in (printed(report), render_html(report).splitlines()):
        (line,) = (line for line in lines if "a.sh" in line and "passed" in line)
        assert "its gradient was not judged" in line


def test_one_cause_is_one_error_however_many_laws_it_stops(printed):
    report = report_on("launch", launch("a.sh", "error", reason="ray is missing"), launch="error")
    for check in report.checks:
        check.message = "a.sh: ray is missing"
    text = "\n".join(printed(report))
    assert "Found 1 error in" in text and text.count("ray is missing") == 1


@pytest.mark.parametrize(
    ("contracts", "launches", "named"),
    [("launch", [launch("a.sh")], []), ("tokens launch", [], ["packing"]), ("split", [], ["sigmas", "gradient"])],
)
def test_only_contracts_of_the_trainers_kind_are_named(contracts, launches, named, printed):
    report = report_on(contracts, *launches)
    for text in ("\n".join(printed(report, verbose=True)), render_html(report).partition('id="contracts"')[0]):
        assert [name for name in ("packing", "sigmas", "gradient,") if name in text] == [
            name.replace("gradient", "gradient,") for name in named
        ]


def test_a_log_gets_a_line_of_progress_less_and_less_often(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(terminal.time, "monotonic", lambda: now)
    with terminal.Terminal().progress() as show:
        for now in range(300):  # noqa: B007
            show("checking launch")
    assert capsys.readouterr().out.split("\n")[:-1] == [f"  checking launch ({seconds} s)" for seconds in (30, 90, 270)]


def test_a_known_crash_does_not_hide_that_a_gradient_was_not_judged(printed):
    crashed = launch("a.sh", "failed", held=[], not_covered=["launch.gradient"])
    lines = printed(report_on("launch", crashed, launch("b.sh"), launch_runs="known-failure"))
    assert "you may merge, but the gradient of 1 launch was not judged" in lines[0]
    assert ["judged", "in", "part", "a.sh"] in [line.split() for line in lines]


def test_advice_after_a_launchs_error_does_not_make_it_two(printed):
    report = report_on("launch", launch("a.sh", "error", reason="it is new"), launch_unchanged="error")
    for check in report.checks:
        check.message = "it is new. Add a trailer"
    assert [line for line in printed(report) if "it is new" in line] == ["ERROR a.sh: it is new. Add a trailer"]
