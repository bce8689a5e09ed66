"""Tests that harmless habits of real trainers pass: naming CUDA, keeping one timer or group, and compiling."""

import pytest

from tests.broken import all_faults
from tests.forks import PACKAGE, Fork, examine, honest_fork, with_outcome, write_fork
from trainconform.conformance import all_laws
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Options
from trainconform.policies import Packing

CONSTANT = "_CLIP_RANGE = 0.2\n"
FIRST = "    per_step = len(completions) // job.steps\n"
LAST = "        job.optimizer.step()\n"
KEPT = ("tokens", CONSTANT, f"{CONSTANT}_KEPT = {{}}\n")
TIMER = [
    KEPT,
    ("tokens", FIRST, f'    assert "timer" not in _KEPT, "already started"\n    _KEPT["timer"] = 0\n{FIRST}'),
    ("tokens", LAST, f'{LAST}    del _KEPT["timer"]\n'),
]
GROUP = [
    KEPT,
    ("tokens", FIRST, f'    _KEPT["rank"] = dist.get_rank()\n{FIRST}'),
    ("tokens", "        # Data parallelism", '        assert _KEPT["rank"] == dist.get_rank()\n        #'),
]


@pytest.mark.parametrize("planner", ["central", "per-rank"])
def test_a_packer_may_ask_for_the_current_gpu(planner, tmp_path):
    edit = ("data", "    bins = []\n", "    bins = torch.zeros(0, device=torch.cuda.current_device()).tolist()\n")
    trainer = honest_fork(tmp_path, [Packing(planner=planner)], edit)
    trainer.assumes_cuda = True
    assert with_outcome(examine(trainer, "packing.conserves"), "passed")


@pytest.mark.parametrize("edits", [TIMER, GROUP], ids=["timer", "group"])
def test_state_of_the_whole_process_is_judged_on_processes(edits, tmp_path):
    options, law = Options(effort="quick", may_fork=True), all_laws()["tokens.ranks"]
    examination = Examination(Fork(write_fork(tmp_path, *edits)), options, selected=[law.id])
    assert examination.check(law).outcome == "passed"
    assert any("the ranks are processes" in shim for shim in examination.host.shims)


def test_a_fault_beside_such_state_still_fails_as_itself(tmp_path):
    fork = write_fork(tmp_path, *TIMER, *all_faults()["the mean over ranks is not undone"].edits)
    check = examine(Fork(fork), "tokens.ranks")["tokens.ranks"]
    assert check.outcome == "failed" and "0.50" in check.failure.blame


def test_nothing_is_compiled(tmp_path):
    edit = ("tokens", "def _losses(", "@torch.compile(backend=lambda graph, inputs: 1 / 0)\ndef _losses(")
    assert with_outcome(examine(Fork(write_fork(tmp_path, edit)), "tokens.oracle"), "passed")


def test_the_trainers_own_runtime_error_is_a_violation_with_a_case(tmp_path):
    fork = write_fork(tmp_path, ("tokens", FIRST, f'    raise RuntimeError("no loss")\n{FIRST}'))
    check = examine(Fork(fork), "tokens.oracle")["tokens.oracle"]
    assert check.outcome == "failed" and check.failure.case.startswith("2 completions")
    assert "RuntimeError" in check.failure.got and check.failure.where.file == f"{PACKAGE}/tokens.py"
