"""Tests launches as a user meets them: the report, bad input, and trainers that misbehave."""

import sys
import uuid

import pytest

from tests.broken.launch import RAW_REWARDS
from tests.commands import FORK, assert_usage_error, marked_processes, trainconform
from tests.forks import (
    OF_LANGUAGE_JOBS,
    ONLY_ON_REQUEST,
    Fork,
    examine,
    example_fixture,
    with_outcome,
    write_fork,
)
from trainconform.conformance import all_laws
from trainconform.contract.trace import storage
from trainconform.fixtures.hosting.scripts import import_file
from trainconform.fixtures.probes.launch.sweeping import LAUNCHES
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Options
from trainconform.runner.discovery import discover_launches
from trainconform.runner.journal import Order
from trainconform.runner.target import Target

TOY = "--adapter", "adapter.py:Toy", "-n", "1"
# The tests import the adapter themselves.
ADAPTERS_BYTECODE = f"adapter.{sys.implementation.cache_tag}"
SYNC = "    server.push(dict(model.named_parameters()))\n"
STEP = "    optimizer.step()\n"


toy = example_fixture("toy_launch")


def launched(folder, *named, may_fork=True):
    """Runs the launches in this process. Returns their results, and the witness of each broken law by the law's id."""
    adapter = import_file(folder / "adapter.py").Toy(folder)
    examination = Examination(adapter, Options(may_fork=may_fork, launches=named), selected=all_laws())
    sweep = examination.sweep(LAUNCHES, "cpu")
    assert not sweep.error, sweep.error
    return sweep.launches, {
        law_result.law: law_result.finding.witness for law_result in sweep.law_results if law_result.finding
    }


def test_a_trace_is_saved_and_loaded_whole(toy, tmp_path, monkeypatch):
    from trainconform.fixtures.jobs.runner import Runner

    def run(runner, setup, command, seed, boundaries, sampler, lines=None, real=Runner.run):
        ended = real(runner, setup, command, seed, boundaries, sampler, lines)
        storage.save(sampler.trace, tmp_path / "trace")
        saved.append(len(sampler.trace.events))
        sampler.trace.events[:] = storage.load(tmp_path / "trace").events
        return ended

    saved = []
    monkeypatch.setattr(Runner, "run", run)
    (launch,), _ = launched(toy(), "train.sh")
    assert launch.outcome == "passed" and max(saved) > 20


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.stem != ADAPTERS_BYTECODE}


def test_the_example_is_conformant_and_its_report_says_what_was_overridden(toy, tmp_path):
    folder = toy(("train.py", STEP, f"{STEP}    Path('loss.log').write_text('')\n"))
    before = files_in(folder)
    done = trainconform("run", "--adapter", folder / "adapter.py:Toy", "--source", folder, cwd=tmp_path)
    assert (done.status, done.report["verdict"], len(done.ids("passed"))) == (0, "conformant", 8), done
    (launch,) = done.report["launches"]
    assert (launch["name"], launch["outcome"], launch["unjudged"]) == ("train.sh", "passed", {})
    assert launch["overridden"]["--prompts"] == "32 → 4"
    assert files_in(folder) == before


def test_a_failure_is_placed_blamed_drawn_and_replayed(tmp_path):
    fork = write_fork(tmp_path, RAW_REWARDS)
    done = trainconform("run", *FORK, "--select", "launch", cwd=fork)
    assert (done.status, done.ids("failed")) == (1, {"launch.gradient"}), done
    failure = done.checks["launch.gradient"]["failure"]
    assert "step 0 (exact run, rollout 0)" in failure["summary"] and "weigh" in failure["blame"]
    assert failure["where"]["file"] == "forked_trainer/loop.py"
    path = done.report["launches"][0]["path"]
    assert [[path["stages"][at] for at in row["broken"]] for row in path["rows"][:2]] == [["steps"], []]
    assert "exact run, rollout 0" in (done.folder / "report.html").read_text(encoding="utf-8")
    assert trainconform("replay", done.folder / "cases/launch.gradient.json", cwd=fork).status == 1


def test_launches_that_differ_only_in_what_is_overridden_are_judged_once(toy):
    (first, more_prompts, more_noise), _ = launched(toy(), "train.sh", "train.sh --prompts 64", "train.sh --noise 0.9")
    assert [launch.outcome for launch in (first, more_prompts, more_noise)] == ["passed"] * 3
    assert (more_prompts.same_as, more_noise.same_as) == ("train.sh", None)


def test_an_option_that_the_oracle_does_not_know_is_listed(toy):
    option = 'parser.add_argument("--log-dir")\n'
    (launch,), _ = launched(toy(("train.py", option, f'{option}parser.add_argument("--ema")\n')), "train.sh --ema 0.9")
    assert list(launch.unjudged) == ["--ema"]


def test_a_launch_needs_a_file_and_a_launch_law(tmp_path):
    assert_usage_error(trainconform("run", "--launch", "'open", cwd=tmp_path), "every quote closed")
    assert_usage_error(trainconform("run", "--launch", "a.sh", "--select", "split", cwd=tmp_path), "every launch law")


@pytest.mark.parametrize(
    ("statement", "outcome", "words"),
    [
        ("raise SystemExit(0)", "failed", "launch.runs"),
        ("raise SystemExit(4)", "failed", "launch.runs"),
        ("[][0]", "failed", "launch.runs"),
        ("__import__('os')._exit(0)", "error", "ended without an answer"),
        ("__import__('ctypes').string_at(0)", "error", "crashed at train.py:"),
    ],
)
def test_a_launch_that_ends_early_never_passes(statement, outcome, words, toy):
    (launch,), _ = launched(toy(("train.py", STEP, f"{STEP}    {statement}\n")))
    assert launch.outcome == outcome and words in launch.reason, launch.reason


def test_a_launch_that_hangs_ends_in_a_whole_report_and_leaves_no_process(toy):
    folder, mark = (
        toy(("train.py", STEP, f"{STEP}    __import__('os').fork(); __import__('time').sleep(999)\n")),
        uuid.uuid4().hex,
    )
    done = trainconform("run", *TOY, "--timeout", "3", cwd=folder, env={"TEST_MARK": mark})
    assert done.status == 3 and "hung at train.py:" in done.report["launches"][0]["reason"], done
    assert not marked_processes(mark)


def test_a_text_of_one_length_is_tried_at_its_real_length(toy):
    _, findings = launched(toy(("train.py", 'sample["text"][None]', 'sample["text"][None, :256]')))
    assert {law: witness.got for law, witness in findings.items()} == {"launch.on-policy": "256"}


def test_without_forking_from_the_observer(toy):
    """As in a fork's own pytest run, and beside a GPU."""
    (launch,), _ = launched(toy(), may_fork=False)
    assert launch.outcome == "passed", launch.reason


def test_a_refactor_is_no_fault(tmp_path):
    edits = [("loop", "def _guided_velocity", "def _velocity"), ("loop", "    velocity = _guided_", "    velocity = _")]
    edits += [
        ("loop", "velocity=_guided_", "velocity=_"),
        ("loop", "for indices in step:", "for indices in step[::-1]:"),
    ]
    checks = examine(Fork(write_fork(tmp_path, *edits)), "launch")
    assert with_outcome(checks, "passed") == set(checks) - OF_LANGUAGE_JOBS - ONLY_ON_REQUEST


def test_a_survey_gives_the_real_sizes_or_the_obstacle(toy):
    folder = toy()
    (folder / "old.sh").write_text((folder / "train.sh").read_text().replace("--lr", "--rate"))
    old, new = discover_launches(
        Order(target=Target(adapter=f"{folder}/adapter.py:Toy", source=folder, base=folder), laws=[])
    )
    assert "--rate" in old.obstacle and old.scenario is None and old.is_supported
    assert (new.name, new.scenario.prompts, new.scenario.repeats, new.scenario.sde_steps) == ("train.sh", 32, 2, 2)
