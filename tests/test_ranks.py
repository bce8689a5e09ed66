"""Tests how the ranks contract reports deadlocks, dead ranks and a faulty torch, and how it runs under torchrun."""

import json
import multiprocessing
import re
import socket
import subprocess
import sys

import pytest

from tests.broken import all_faults
from tests.commands import FORK, trainconform
from tests.forks import PACKAGE, Fork, examine, write_fork
from trainconform.conformance import all_laws
from trainconform.contract.cases.loops import RanksCase
from trainconform.fixtures.probes.ranks import FSDP, LOCKSTEP
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Options

EXTRA_MICRO_BATCH = all_faults()["an extra micro-batch on the last rank"].edits
AT_A_LINE = rf"at {PACKAGE}/loop\.py:\d+"


def findings(fork, probe, case, **options):
    """Runs one case of a probe on a fork, and returns the witness of each law that fails, by the law's id."""
    all_laws()  # Importing the laws registers them with their probes.
    sweep = Examination(Fork(fork), Options(**{"may_fork": True} | options)).sweep(probe, "cpu", ("default", case))
    assert sweep.error is None
    return {law_result.law: law_result.finding.witness for law_result in sweep.law_results if law_result.finding}


@pytest.mark.parametrize(("probe", "ranks"), [(FSDP, 4), (LOCKSTEP, 4), (LOCKSTEP, 64)], ids=["gloo", "4", "64"])
def test_a_deadlock_is_named_with_its_ranks_collectives_and_lines(probe, ranks, tmp_path):
    fork = write_fork(tmp_path, *EXTRA_MICRO_BATCH)
    witness = findings(fork, probe, RanksCase(ranks, ranks + 1))["ranks.same-collectives"]
    finished_ranks = f"ranks 0-{ranks - 2} have gone on to optimizer.step"
    waiting_rank = f"rank {ranks - 1} waits in all_gather"
    assert re.fullmatch(
        f"deadlock at step 0: {finished_ranks} {AT_A_LINE}; {waiting_rank} {AT_A_LINE}", witness.summary
    )
    assert "reduce_scatter" in witness.figures[0].timelines[0].calls[-1]


def test_unequal_shards_with_equal_counts_are_blamed(tmp_path):
    fork = write_fork(tmp_path, *all_faults()["unequal shards with equal counts"].edits)
    witnesses = findings(fork, FSDP, RanksCase(ranks=2, pairs=7, micro_batch_size=2, pairs_per_sample=2))
    assert list(witnesses) == ["ranks.gradient"]
    assert witnesses["ranks.gradient"].blame == "pairs 4, 5 and 6 weigh 1.17, the rest 0.88"


def test_spawned_ranks_judge_as_forked_ones_do(tmp_path):
    fork = write_fork(tmp_path, *all_faults()["divides by the ranks once more"].edits)
    assert findings(fork, FSDP, RanksCase(2, 2), may_fork=False)["ranks.gradient"].blame == "every pair weighs 0.50"


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("__import__('os').kill(__import__('os').getpid(), 9)", "rank 1 died of SIGKILL"),
        ("__import__('os')._exit(0)", "rank 1 ended with status 0"),
        ("__import__('ctypes').string_at(0)", f"rank 1 died of SIGSEGV at {PACKAGE}/ranks.py"),
        ("__import__('time').sleep(600)", f"rank 1 hung at {PACKAGE}/ranks.py"),
    ],
)
def test_a_lost_rank_is_named_and_none_is_left(statement, expected, tmp_path):
    write_fork(tmp_path, ("ranks", "    precision =", f"    if dist.get_rank() == 1: {statement}\n    precision ="))
    check = examine(Fork(tmp_path), "ranks.gradient", timeout=1 if "hung" in expected else 60)["ranks.gradient"]
    assert check.outcome == "error" and expected in check.message and "rank 0" not in check.message
    assert not multiprocessing.active_children()


def test_a_torch_that_sums_where_it_should_average_is_the_environments_fault(tmp_path, monkeypatch):
    from torch.distributed import fsdp

    real = fsdp.fully_shard

    def summing(module, **options):
        real(module, **options)
        # This keeps the output and doubles the gradient, as a sum over two ranks would.
        module.register_forward_hook(lambda module, inputs, out: 2 * out - out.detach())

    monkeypatch.setattr(fsdp, "fully_shard", summing)
    check = examine(Fork(write_fork(tmp_path)), "ranks.gradient")["ranks.gradient"]
    assert check.outcome == "error"
    assert check.message.startswith("the environment is at fault") and "off by 1" in check.message


CRASHES = """
import os, pathlib, signal
from trainconform.fixtures.ranks import rank

def crash_on_rank_0(mesh, device, real=rank.check_environment, log=pathlib.Path(__file__).with_name("crashes")):
    if mesh.get_rank() == 0 and len(log.read_text()) < {times}:
        log.write_text(log.read_text() + "x")
        os.kill(os.getpid(), signal.SIGSEGV)
    real(mesh, device)

rank.check_environment = crash_on_rank_0
"""


def make_rank_0_crash(folder, times):
    """Makes rank 0 crash outside the trainer on its first `times` starts. Each adds an "x" to the file "crashes"."""
    (folder / "crashes").touch()
    with (folder / "adapter.py").open("a") as adapter:
        adapter.write(CRASHES.format(times=times))


def test_ranks_that_crash_outside_the_trainer_are_started_only_once_more(tmp_path):
    make_rank_0_crash(write_fork(tmp_path), 3)
    check = trainconform("run", *FORK, "--select=ranks.gradient", cwd=tmp_path).checks["ranks.gradient"]
    assert (
        check["outcome"] == "error" and "rank 0 died of SIGSEGV outside the trainer, at adapter.py" in check["message"]
    )
    assert (tmp_path / "crashes").read_text() == "xx"


@pytest.mark.parametrize(
    ("edits", "crashes", "status"),
    [((), 0, "partial"), (EXTRA_MICRO_BATCH, 1, "non-conformant")],
    ids=["right", "faulty"],
)
def test_two_torchrun_nodes_share_one_group_and_one_report(edits, crashes, status, tmp_path):
    make_rank_0_crash(write_fork(tmp_path, *edits), crashes)
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    nodes = [
        subprocess.Popen(
            [
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"),
                *("--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"),
                *("-m", "trainconform", "run", *FORK, "--select=ranks.gradient", f"--out=node-{node}"),
            ],
            cwd=tmp_path,
        )
        for node in range(2)
    ]
    try:
        assert [node.wait(300) == 0 for node in nodes] == [status == "partial"] * 2
    finally:
        for node in nodes:
            node.terminate()
    report = json.loads((tmp_path / "node-0/report.json").read_text(encoding="utf-8"))
    assert report["verdict"] == status
    assert not (tmp_path / "node-1").exists()
