"""The oracle and the reference trainer, each against values worked out without them."""

import pytest
import torch

from trainconform import SdeStep, policies
from trainconform.fixtures.probes.packing import by_rollout_sizes
from trainconform.reference import advantages, gradient, guidance, packing, sde, split
from trainconform.reference.trainer import packing as trainer_packing
from trainconform.reference.trainer import sde as trainer_sde
from trainconform.reference.trainer.ranks import objection
from trainconform.reference.trainer.schedule import schedule

SIGMAS = [1, 0.75, 0.5, 0.25, 0]
X, V, Y = (torch.full((1, 1, 1), value, dtype=torch.float64) for value in (1, 0.5, 0.8))


@pytest.mark.parametrize(
    ("step", "kernel", "mean", "std", "log_prob"),
    [
        (0, "flow", 0.63, 0.7, -0.5917534),
        (1, "flow", 0.599375, 0.6062178, -0.4731850),
        (1, "dance", 0.783125, 0.35, 0.1297213),
        (1, "cps", 0.5678697, 0.4455033, -0.0538845),
    ],
)
def test_sde(step, kernel, mean, std, log_prob):
    policy = policies.Sde(kernel=kernel)
    mu, d = sde.transition(X, V, SIGMAS, step, 0.7, policy)
    assert (mu.item(), d, sde.log_prob(Y, mu, d, policy).item()) == pytest.approx((mean, std, log_prob), abs=1e-7)
    if kernel == "flow":
        table = torch.tensor(SIGMAS, dtype=torch.float64)
        got = trainer_sde.log_prob(SdeStep(table[:-1] * 1000, table, [step], X, V, 0.7), Y)
        assert got.item() == pytest.approx(log_prob, abs=1e-7)


def test_schedule():
    assert schedule(4, 2, 3) == [[range(3), range(3, 4)], [range(4, 7), range(7, 8)]]


def test_split():
    assert split.shards(7, 3, policies.Split()) == [[0, 1], [2, 3], [4, 5]]
    assert split.shards(7, 3, policies.Split(layout="strided")) == [[0, 3], [1, 4], [2, 5]]


def test_guidance():
    positive, negative = torch.tensor([0.0, 2.0]), torch.tensor([-3.0, 0.0])
    assert guidance.combine(positive, negative, 2, None, policies.Guidance()).tolist() == [3, 4]
    assert guidance.combine(positive, negative, 9, 2, policies.Guidance()).tolist() == pytest.approx([1.2, 1.6])


@pytest.mark.parametrize("advantage", [-7.0, -1.0, 1.0, 7.0])
@pytest.mark.parametrize("ratio", [0.5, 0.9, 1.1, 2.0])
def test_the_slope_is_the_derivative_of_the_loss(ratio, advantage):
    log_ratio = torch.tensor(ratio).log().requires_grad_()
    a = max(-5.0, min(5.0, advantage))
    torch.maximum(-a * log_ratio.exp(), -a * log_ratio.exp().clamp(0.8, 1.2)).backward()
    slope = 0 if gradient.is_clipped(ratio, advantage, 0.2) else gradient.unclipped_slope(ratio, advantage, 5)
    assert slope == pytest.approx(log_ratio.grad.item())


def test_advantages():
    assert advantages.advantages([1, 2, 3], [1, 2, 3], policies.Advantages(eps=0)) == [-1, 0, 1]
    assert advantages.advantages([0, 2], [0, 2], policies.Advantages(eps=1, std="population")) == [-0.5, 0.5]


@pytest.mark.parametrize(
    ("sizes", "ranks", "rollouts", "samples"),
    [([2, 2] + [1] * 510, 4, 510, 512), ([3, 2, 3, 1, 2], 4, 3, 8), ([2, 1] + [2] * 510, 2, 1, 2)],
)
def test_packing_keeps(sizes, ranks, rollouts, samples):
    case = by_rollout_sizes(sizes, ranks)
    assert [step.keep for step in packing.owed(case, policies.Packing()).steps] == [rollouts]
    (step,) = trainer_packing.pack(case)
    assert (step.size, sum(len(batch) for rank in step.ranks for batch in rank)) == (rollouts, samples)


def test_packing_refuses_where_no_prefix_aligns():
    case = by_rollout_sizes([1, 1, 4, 1, 3, 1], 4)
    assert packing.owed(case, policies.Packing()).may_refuse
    with pytest.raises(ValueError, match=r"step 0: .* 11 samples .* multiple of 4 .* raise the token cap"):
        trainer_packing.pack(case)


def test_the_count_guard_compares_step_by_step():
    assert objection([[2, 2], [2, 2]]) is None
    assert objection([[1, 3], [2, 2]]) == "rank 1 would run [2, 2] micro-batches, and rank 0 [1, 3]"
