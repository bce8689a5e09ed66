"""Tests what works differently on a machine with a GPU, as far as that can be shown without one."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from tests.broken import all_faults
from tests.commands import FORK, trainconform
from tests.forks import Fork, examine, write_fork
from tests.pretend_gpu import pretend_gpu
from tests.test_language_model_adapters import edited, only
from trainconform import CannotRun
from trainconform.adapters import Reference, Verl
from trainconform.conformance import all_laws
from trainconform.fixtures.hosting.host import Host
from trainconform.fixtures.hosting.optimizer import whole
from trainconform.fixtures.hosting.rehosting import HostBlueprint
from trainconform.fixtures.ranks.placement import Placement
from trainconform.fixtures.ranks.processes import RankProcesses
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Options

# A law for each way in which a model is driven in this process.
PLACED = "conditioning.batch-size", "guidance.joint-order", "gradient.bf16", "tokens.oracle", "objective.critic"


def on_the_pretend_gpu(adapter, *laws):
    examination = Examination(adapter, Options(effort="quick"), selected=laws)
    with pretend_gpu():
        return {law: examination.check(all_laws()[law], "cuda") for law in laws}


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda there: there + torch.ones(2), "same device"),
        (lambda there: torch.cat([there[:1], there.cpu()]), "same device"),
        (lambda there: torch.ones(2)[there.long()], "same device"),
        (lambda there: torch.nn.Linear(2, 2)(there), "same device"),
        (lambda there: (there * torch.tensor(2.0)).numpy(), "numpy"),
        (lambda there: torch.randn(2, device=there.device, generator=torch.Generator()), "generator"),
    ],
)
def test_the_pretend_gpu_refuses_what_cuda_does(slip, words):
    with pretend_gpu(), pytest.raises((RuntimeError, TypeError), match=words):
        slip(torch.ones(2, device="cuda"))


def test_the_suite_and_the_reference_place_their_tensors():
    checks = on_the_pretend_gpu(Reference(), *PLACED)
    assert {law: check.outcome for law, check in checks.items()} == dict.fromkeys(PLACED, "passed")


@pytest.mark.parametrize(
    ("law", "edit"),
    [
        ("gradient.bf16", ("loop", "for pair in batch], device=job.device)", "for pair in batch])")),
        ("tokens.ranks", ("tokens", "batch_first=True).to(job.device)", "batch_first=True)")),
    ],
    ids=["in one thread", "on ranks"],
)
def test_a_tensor_left_on_the_cpu_fails_only_there(law, edit, tmp_path):
    write_fork(tmp_path, edit)
    assert examine(Fork(tmp_path), law)[law].outcome == "passed"
    check = on_the_pretend_gpu(Fork(tmp_path), law)[law]
    assert check.outcome == "failed" and "same device" in check.model_dump_json()


def test_a_run_on_the_cpu_hides_the_gpu_from_the_trainer_but_does_not_fork(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    trainer = Reference()
    trainer.assumes_cuda = True
    host = Host(trainer)
    with host.active(shim_cuda=True), host.in_this_thread():
        with pytest.warns(UserWarning, match="Disabling autocast"), torch.autocast("cuda", torch.bfloat16):
            assert (torch.ones(1, 1).cuda() @ torch.ones(1, 1)).dtype == torch.float32
        assert not Placement(may_fork=True).forks


def gathered_through_the_cpu(seat):
    values, grid = torch.arange(15.0).view(5, 3), init_device_mesh("cpu", (2, 2))
    shards = [
        distribute_tensor(values, seat.mesh, [Shard(0)]),
        distribute_tensor(values, grid, [Replicate(), Shard(1)]),
        DTensor.from_local(values / 4, seat.mesh, [Partial()]),
    ]
    return lambda: [whole(shard).equal(values) for shard in shards]


def test_uneven_replicated_and_partial_shards_are_gathered():
    host = Host(Reference())
    with host.active(), RankProcesses(host, 4, Placement(may_fork=True), preload=list) as ranks:
        assert ranks.run(gathered_through_the_cpu).results == [[True] * 3] * 4


HOLDS_A_MODULE = """
    def __init__(self):
        self.library = __import__("math")

# As on a machine with a GPU, where no rank is forked.
__import__("torch").cuda.device_count = lambda: 1
"""


def test_spawned_ranks_build_an_adapter_that_does_not_pickle(tmp_path):
    write_fork(tmp_path, *all_faults()["divides by the ranks once more"].edits)
    with (tmp_path / "adapter.py").open("a") as adapter:
        adapter.write(HOLDS_A_MODULE)
    done = trainconform("run", *FORK, "--select=ranks.gradient", "--effort=quick", "-n", "1", cwd=tmp_path, env={})
    assert done.ids("failed") == {"ranks.gradient"} and "every pair weighs 0.50" in done.out


def test_an_adapter_object_that_does_not_pickle_is_told_the_cure():
    trainer = Reference()
    trainer.library = torch
    with pytest.raises(CannotRun, match=r"cannot pickle 'module'.*cached_property"):
        HostBlueprint(Host(trainer), list)


def test_verl_beside_flash_attn_is_judged_on_the_cpu(tmp_path):
    importing = "from flash_attn.ops.triton.cross_entropy import cross_entropy_loss"
    kernel = "def cross_entropy_loss(*args, **kwargs): raise ValueError('Triton cannot read a CPU tensor')"
    edited("verl", tmp_path, "utils/torch_functional.py", importing, kernel)
    checks = examine(only(Verl, "engine_token-mean")(tmp_path), "tokens.ranks")
    assert checks["tokens.ranks"].outcome == "passed"
