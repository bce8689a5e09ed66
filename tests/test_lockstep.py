"""Tests that the lockstep process group, whose ranks are threads, gives the results and deadlocks of real gloo."""

import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from trainconform import CannotRun
from trainconform.adapters import Reference
from trainconform.fixtures.hosting.host import Host
from trainconform.fixtures.hosting.optimizer import RecordingOptimizer
from trainconform.fixtures.ranks.lockstep import run_in_lockstep
from trainconform.fixtures.ranks.placement import Placement
from trainconform.fixtures.ranks.processes import RankProcesses

RANKS = 4


def values_of(rank, size=RANKS):
    """Returns a tensor that differs from rank to rank."""
    return torch.arange(size, dtype=torch.float32) * (rank + 1) - rank


def reductions(rank):
    results = []
    for op in ("SUM", "MAX", "MIN", "PRODUCT", "AVG"):
        dist.all_reduce(value := values_of(rank), getattr(dist.ReduceOp, op))
        results.append(value.tolist())
    dist.all_reduce(count := torch.tensor(rank), async_op=True).wait()
    dist.reduce(value := values_of(rank), dst=2)
    dist.reduce_scatter_tensor(share := torch.empty(2), values_of(rank, 2 * RANKS))
    dist.reduce_scatter(piece := torch.empty(1), list(values_of(rank).split(1)))
    return results, count.item(), value.tolist() if rank == 2 else None, share.tolist(), piece.tolist()


def movements(rank):
    dist.broadcast(sent := values_of(rank), src=1)
    dist.all_gather(parts := [torch.empty(RANKS) for _ in range(RANKS)], values_of(rank))
    dist.all_gather_into_tensor(whole := torch.empty(RANKS * RANKS), values_of(rank))
    at_root = [torch.empty(RANKS) for _ in range(RANKS)] if rank == 3 else None
    dist.gather(values_of(rank), at_root, dst=3)
    dist.scatter(dealt := torch.empty(1), list(values_of(9).split(1)) if rank == 1 else None, src=1)
    dist.barrier()
    return [tensor.tolist() for tensor in (sent, *parts, whole, *(at_root or []), dealt)]


def objects(rank):
    dist.all_gather_object(everyone := [None] * RANKS, {"rank": "x" * rank})
    dist.gather_object([rank], at_root := [None] * RANKS if rank == 1 else None, dst=1)
    dist.broadcast_object_list(broadcast := [f"from {rank}", rank], src=2)
    return everyone, at_root, broadcast


def objects_as_weights(rank):
    dist.all_gather_object(everyone := [None] * RANKS, rank, weights_only=True)
    dist.gather_object([rank], at_root := [None] * RANKS if rank == 1 else None, dst=1, weights_only=True)
    return everyone, at_root


def gathers_into_one(rank):
    dist.gather_single(torch.tensor([rank, -rank]), whole := torch.zeros(2 * RANKS).long(), dst=3)
    return whole.tolist()


def one_rank_gathers(rank):
    if rank == 2:
        dist.gather_single(values_of(rank), dst=0)


def subgroups(rank):
    groups = [dist.new_group(members, backend="gloo") for members in ([0, 2], [1, 3])]
    value = values_of(rank)
    # The two groups need not keep pace with each other.
    for _ in range(1 + rank % 2):
        dist.all_reduce(value, group=groups[rank % 2])
    dist.broadcast(sent := values_of(rank), src=2 + rank % 2, group=groups[rank % 2])
    dist.all_gather_object(members := [None] * 2, rank, group=groups[rank % 2])
    dist.all_reduce(value)
    return value.tolist(), sent.tolist(), members, dist.get_rank(groups[rank % 2])


def fsdp(rank):
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Linear(RANKS, 8, bias=False)
    model.weight.data = torch.arange(8.0 * RANKS).view(8, RANKS)
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    model(values_of(rank)).square().sum().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf")).full_tensor()
    optimizer = RecordingOptimizer(model)
    optimizer.step()
    return optimizer.gradients()[0].tolist(), round(norm.item())


def one_rank_idles(rank):
    dist.barrier()
    if rank != 2:
        dist.all_reduce(values_of(rank))


def different_collectives(rank):
    dist.all_reduce(values_of(rank))
    if rank == 3:
        dist.broadcast(values_of(rank), src=0)
    else:
        dist.all_reduce(values_of(rank))


def different_sizes(rank):
    dist.all_reduce(values_of(rank, size=3 if rank == 0 else 2))


def crossed_subgroups(rank):
    groups = [dist.new_group([0, 1], backend="gloo") for _ in range(2)]
    if rank == 0:
        groups.reverse()
    if rank < 2:
        for group in groups:
            dist.barrier(group)


def run_with_rank_number(rank, program):
    result = program(rank.number)
    return lambda: result


@pytest.fixture(scope="module")
def host():
    return Host(Reference())


@pytest.fixture(scope="module")
def gloo(host):
    """Gives a function that runs a program on real ranks."""
    with host.active():
        processes = RankProcesses(host, RANKS, Placement(may_fork=True), preload=list)
    with processes:
        yield lambda program: processes.run(run_with_rank_number, program)


@pytest.mark.parametrize("program", [reductions, movements, objects, subgroups, fsdp])
def test_results_equal_those_of_gloo(program, host, gloo):
    real = gloo(program)
    assert real.deadlock is None and None not in real.results
    assert run_in_lockstep(program, RANKS, host) == real


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (one_rank_idles, "ranks 0-1, 3 have gone on to all_reduce; rank 2 has finished"),
        (different_collectives, "ranks 0-2 wait in all_reduce; rank 3 has gone on to broadcast"),
        (different_sizes, "rank 0 waits in all_reduce (3 × torch.float32"),
        (crossed_subgroups, "rank 0 waits in barrier ("),
    ],
)
def test_deadlocks_equal_those_of_gloo(program, expected, host, gloo):
    assert expected in gloo(program).deadlock.summary
    assert expected in run_in_lockstep(program, RANKS, host).deadlock.summary


def test_a_deadlock_among_1024_ranks_names_the_one_that_left(host):
    def program(rank):
        if rank != 700:
            dist.all_reduce(values_of(rank))

    run = run_in_lockstep(program, 1024, host)
    assert "ranks 0-699, 701-1023 wait in all_reduce; rank 700 has finished" in run.deadlock.summary


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="needs torch 2.14")
def test_the_collectives_of_torch_2_14(host, gloo):
    test_results_equal_those_of_gloo(objects_as_weights, host, gloo)
    test_deadlocks_equal_those_of_gloo(one_rank_gathers, "rank 2 waits in gather", host, gloo)
    # gloo has no such collective to compare with.
    assert run_in_lockstep(gathers_into_one, RANKS, host).results[2:] == [[0] * 8, [0, 0, 1, -1, 2, -2, 3, -3]]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: dist.all_to_all_single(torch.empty(2), torch.empty(2)), "all_to_all"),
        (lambda: dist.send(torch.empty(2), 1 - dist.get_rank()), "send"),
        (lambda: dist.all_reduce(torch.tensor(1), dist.ReduceOp.BXOR), "the reduction BXOR"),
    ],
)
def test_a_collective_that_lockstep_lacks_is_named(call, name, host):
    with pytest.raises(CannotRun, match=f"lacks {name}"):
        run_in_lockstep(lambda rank: call(), 2, host)


def test_each_rank_has_its_own_random_state(host):
    def draw():
        return random.random(), numpy.random.rand(), torch.rand(1).item()

    def program(rank):
        unseeded = draw()
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(5)
        dist.barrier()
        return unseeded, draw()

    before = torch.get_rng_state()
    (unseeded_0, seeded_0), (unseeded_1, seeded_1) = run_in_lockstep(program, 2, host).results
    assert not set(unseeded_0) & set(unseeded_1) and seeded_0 == seeded_1
    assert torch.equal(before, torch.get_rng_state()) and not dist.is_initialized()
