"""A run replaces the files that the suite wrote, in any release, and no others."""

import shutil

import pytest

from tests.commands import FAST, ROOT, assert_usage_error, trainconform
from trainconform.contract.errors import UsageError
from trainconform.runner import output
from trainconform.runner.files import read_report, write_text

STORED = ROOT / "tests/stored/v1"
# How the first release begins these two.
RELEASED = {
    "junit.xml": '<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="trainconform" tests="0"/>',
    "report.html": """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>non-conformant: fork</title>""",
}
FOREIGN = {
    "report.json": '{"schema": 1, "checks": []}',
    "report.html": "<!DOCTYPE html><title>error: trainconform is slow</title>",
    "junit.xml": '<?xml version="1.0"?>\n<testsuites name="pytest tests"><testsuite name="trainconform"/></testsuites>',
    "report.json.stale": "[]",
    "cases/split.equal.json": "{}",
    "cases/split.equal.cuda.json.stale": "",
    "earlier": "notes",
}


def earlier_report(folder):
    shutil.copytree(STORED / "cases", folder / "cases")
    shutil.copy(STORED / "report.json", folder)
    for name, text in RELEASED.items():
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {
        path: path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes() for path in folder.rglob("*")
    }


def write_into(folder):
    output.set_aside(folder)
    with output.claimed(folder):
        output.write(folder, read_report(STORED), {})


def test_a_report_of_the_first_release_is_replaced_and_so_is_todays(tmp_path):
    earlier_report(tmp_path)
    (tmp_path / ".gitignore").write_text("mine")
    for _ in range(2):
        write_into(tmp_path)
        assert {path.name for path in tmp_path.rglob("*.*")} == {"report.json", *RELEASED, ".gitignore"}
    assert (tmp_path / ".gitignore").read_text() == "mine"


@pytest.mark.parametrize("name", FOREIGN)
def test_a_file_of_the_users_among_ours_is_refused_and_nothing_is_renamed(name, tmp_path):
    (earlier_report(tmp_path) / name).write_text(FOREIGN[name])
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=f"holds {name}, which trainconform did not write"):
        write_into(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("target", [STORED / "report.json", "nowhere"])
def test_a_link_is_the_users_wherever_it_leads(target, tmp_path):
    (tmp_path / "report.json").symlink_to(target)
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="did not write"):
        write_into(tmp_path)
    assert contents(tmp_path) == before


def test_a_file_that_appears_during_the_run_is_kept(tmp_path):
    with output.claimed(tmp_path), pytest.raises(UsageError, match="did not write"):
        (tmp_path / "junit.xml").write_text("mine")
        output.write(tmp_path, read_report(STORED), {})
    assert (tmp_path / "junit.xml").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", *FAST], "report.json, report.html, junit.xml, which trainconform did not write"),
        (["report", STORED], "did not write"),
        (["run", "--select", "nosuch"], "nosuch"),
        (["run", "--efort", "quick"], "unrecognized"),
    ],
)
def test_no_command_touches_the_users_own_results(arguments, words, tmp_path):
    for name in ("report.json", *RELEASED):
        (tmp_path / name).write_text(FOREIGN[name])
    before = contents(tmp_path)
    assert_usage_error(trainconform(*arguments, "--out", ".", cwd=tmp_path), words)
    assert contents(tmp_path) == before


def test_a_file_that_is_rewritten_keeps_its_permissions(tmp_path):
    (file := tmp_path / "trainconform.toml").touch(mode=0o600)
    write_text(file, "new")
    assert file.stat().st_mode & 0o777 == 0o600 and list(tmp_path.iterdir()) == [file]
