"""Tests `trainconform run`, `replay` and `checks` from the command line."""

import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.broken.diffusion import MEAN_OF_MEANS
from tests.commands import FAST, FORK, RELATIVE_INDICES, assert_usage_error, committed, trainconform
from tests.forks import PACKAGE, write_fork
from tests.test_report_folder import earlier_report
from trainconform.conformance import all_laws
from trainconform.contract.lazy import torch


def test_with_nothing_named_it_says_first_and_last_that_this_is_the_reference(tmp_path):
    done = trainconform("run", *FAST, cwd=tmp_path)
    lines = done.out.splitlines()
    assert "reference trainer" in lines[0] and "reference trainer" in lines[-1]
    assert (done.status, done.report["verdict"], done.report["schema"]) == (0, "partial", 1)
    assert list(done.checks) == list(all_laws())
    assert len(done.ids("passed")) == 3 and len(done.ids("not-selected")) == len(all_laws()) - 3


def test_all_that_is_claimed_held_is_conformant(tmp_path):
    write_fork(tmp_path)
    (tmp_path / "only.py").write_text("from adapter import Fork\nclass Only(Fork):\n    contracts = ['schedule']\n")
    done = trainconform("run", "--adapter", "only:Only", "--effort", "quick", cwd=tmp_path)
    assert (done.status, done.report["verdict"]) == (0, "conformant")
    assert done.checks["schedule.equal-counts"]["message"] == "the adapter does not claim split"
    assert done.checks["split.equal"]["outcome"] == "not-claimed"
    assert [place["function"] for place in done.report["functions"]["schedule"]] == ["schedule"]
    assert_usage_error(trainconform("run", "--adapter", "only:Only", "--select", "split", cwd=tmp_path), "empty")


def test_a_failure_replays_until_it_is_mended(tmp_path):
    fork = write_fork(tmp_path / "a fork's $(copy)", RELATIVE_INDICES)
    done = trainconform("run", *FORK, *FAST, "--out", "../it's; here", cwd=fork)
    assert done.status == 1
    assert "smallest case   1 pair a step, 2 steps, micro-batch size 1" in done.out
    assert f"{PACKAGE}/schedule.py:4" in done.out
    replay = shlex.split(next(line for line in done.out.splitlines() if "offsets.json" in line))[2:]
    again = trainconform(*replay, cwd=fork)
    assert again.status == 1 and "FAILED schedule.offsets" in again.out

    suite = ElementTree.parse(tmp_path / "it's; here/junit.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("errors")) == ("2", "0")
    assert sorted(path.name for path in fork.rglob("*") if path.is_dir()) == [PACKAGE], "it wrote into the fork"

    mended = write_fork(tmp_path / "mended")
    case = fork / replay[-1]
    assert trainconform("replay", case, "--source", mended, cwd=tmp_path).status == 0


def test_a_wrong_gradient_is_blamed_on_its_pairs(tmp_path):
    done = trainconform(
        "run", *FORK, "--select", "gradient.oracle", "--effort=quick", cwd=write_fork(tmp_path, MEAN_OF_MEANS)
    )
    assert done.checks["gradient.oracle"]["failure"]["blame"] == "pair 2 weighs 1.50, the rest 0.75"


def test_strict_turns_a_warning_into_a_failure(tmp_path):
    write_fork(tmp_path, ("packing", 'f"step {step}: neither its {len(bin_of)} samples', 'f"neither'))
    options = "run", *FORK, "--effort", "quick", "--select", "packing.actionable-refusal"
    lenient = trainconform(*options, cwd=tmp_path)
    assert (lenient.status, lenient.ids("warned")) == (0, {"packing.actionable-refusal"})
    strict = trainconform(*options, "--strict", cwd=tmp_path)
    assert (strict.status, strict.ids("failed")) == (1, {"packing.actionable-refusal"})


def test_set_declares_a_policy(tmp_path):
    done = trainconform("run", *FAST, "--set", "schedule.ragged=refuse", cwd=tmp_path)
    assert done.ids("failed") == {"schedule.sizes"}
    assert done.report["policies"]["schedule"] == [{"mode": "default", "ragged": "refuse"}]
    assert trainconform("replay", done.folder / "cases/schedule.sizes.json", cwd=tmp_path).status == 1


def test_the_commit_is_recorded_and_the_report_does_not_dirty_it(tmp_path):
    committed(write_fork(tmp_path))
    clean = trainconform("run", *FORK, *FAST, "--source", ".", cwd=tmp_path).report["trainer"]
    assert len(clean["commit"]) == 40 and clean["dirty"] is False
    (tmp_path / PACKAGE / "extra.py").write_text("")
    dirty = trainconform("run", *FORK, *FAST, "--source", ".", cwd=tmp_path).report["trainer"]
    assert dirty["dirty"] and dirty["code_hash"] != clean["code_hash"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--source nowhere", "is not a folder"),
        ("--source .", "no checkout of a known trainer"),
        ("--adapter slim", "did you mean 'slime'"),
        ("--adapter missing.py:A", "does not exist"),
        ("--adapter missing.py", "name the adapter's class"),
        ("--adapter reference --source .", "takes no source"),
        ("--select split.equl", "did you mean 'split.equal'"),
        ("--select ,", "empty"),
        ("--select gradient --stage stage-a-cpu", "empty"),
        ("--stage stage-a", "did you mean 'stage-a-cpu'"),
        ("--stage stage-a-cpu --device cuda", "runs on cpu"),
        ("--set split.layot=strided", "did you mean 'layout'"),
        ("--set split.layout=round", "'contiguous', 'strided' or 'any'"),
        ("--set layout", "CONTRACT.POLICY=VALUE"),
        ("--since HEAD", "name it with --source"),
        ("--seed -1", "whole number"),
        ("--timeout nan", "number from"),
        ("--efort quick", "unrecognized"),
    ],
)
def test_wrong_usage_is_one_message_and_leaves_no_report_looking_current(arguments, words, tmp_path):
    folder = earlier_report(tmp_path / "conformance-report")
    (folder / "cases/mine.json").write_text("mine")
    old = (folder / "report.json").read_bytes()
    assert_usage_error(trainconform("run", *arguments.split(), cwd=tmp_path), words)
    assert {path.name for path in folder.rglob("*.*") if path.suffix != ".stale"} == {"mine.json"}
    assert (folder / "report.json.stale").read_bytes() == old


def test_an_out_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").write_text("")
    assert_usage_error(trainconform("run", "--out", "file", cwd=tmp_path), "cannot write the report")


def test_cuda_without_a_gpu_is_one_error(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    done = trainconform("run", "--device", "cuda", "-n", "1", cwd=tmp_path)
    assert (done.status, done.ids("passed")) == (3, set())
    assert done.out.count("need a GPU") == 1


def test_one_seed_gives_the_same_cases_for_any_number_of_workers(tmp_path):
    def outcome(*options):
        report = trainconform("run", "--effort=quick", "--select=packing,split,sigmas", *options, cwd=tmp_path).report
        return report["checks"], report["coverage"]

    alone = outcome("-n", "1", "--seed", "7")
    assert alone == outcome("-n", "3", "--seed", "7")
    assert alone != outcome("-n", "1", "--seed", "8")


@pytest.mark.parametrize("arguments", ["--help", "checks", "checks packing", "checks gradient.oracle"])
def test_help_and_checks_import_no_torch(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "trainconform", *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout and "trainconform.cli" in done.stderr
    assert " torch\n" not in done.stderr


def test_judging_a_pure_python_packer_imports_no_torch(tmp_path):
    (tmp_path / "torch.py").write_text("import os; os._exit(9)")
    done = trainconform("run", "--select", "packing", "--effort", "quick", cwd=tmp_path, env={"PYTHONPATH": "."})
    assert (done.status, len(done.ids("passed"))) == (0, 11)
    assert any(sweep["complete"] and "up to 4 samples" in sweep["bound"] for sweep in done.report["coverage"])


def test_checks_lists_and_explains(tmp_path):
    listing = trainconform("checks", cwd=tmp_path).out
    assert all(law in listing for law in all_laws()) and "stage-c-cuda" in listing
    assert "the job hangs" in trainconform("checks", "packing.equal-counts", cwd=tmp_path).out
    assert_usage_error(trainconform("checks", "packing.equal", cwd=tmp_path), "unknown law")
