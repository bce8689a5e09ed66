"""Holds the oracle and the reference trainer against values worked out by hand, so that they share no mistake."""

import pytest
import torch

from trainconform import SdeStep, policies
from trainconform.contract.objective_file import Formulas
from trainconform.contract.recipe import LossOptions
from trainconform.fixtures.probes.packing_cases import by_rollout_sizes
from trainconform.reference import advantages, guidance, packing, sde, split
from trainconform.reference.gradient import Score
from trainconform.reference.model import merged
from trainconform.reference.objectives import pairs
from trainconform.reference.trainer import packing as trainer_packing
from trainconform.reference.trainer import sde as trainer_sde
from trainconform.reference.trainer.ranks import objection
from trainconform.reference.trainer.schedule import schedule

SIGMAS = [1, 0.75, 0.5, 0.25, 0]
LATENT, VELOCITY, NEXT_LATENT = (torch.full((1, 1, 1), value, dtype=torch.float64) for value in (1, 0.5, 0.8))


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
    got_mean, got_std = sde.transition(LATENT, VELOCITY, SIGMAS, step, 0.7, policy)
    assert (got_mean.item(), got_std, sde.log_prob(NEXT_LATENT, got_mean, got_std, policy).item()) == pytest.approx(
        (mean, std, log_prob), abs=1e-7
    )
    if kernel == "flow":
        table = torch.tensor(SIGMAS, dtype=torch.float64)
        got = trainer_sde.log_prob(SdeStep(table[:-1] * 1000, table, [step], LATENT, VELOCITY, 0.7), NEXT_LATENT)
        assert got.item() == pytest.approx(log_prob, abs=1e-7)


def test_schedule():
    assert schedule(4, 2, 3) == [[range(3), range(3, 4)], [range(4, 7), range(7, 8)]]


def test_split():
    assert split.shards(7, [2, 2, 2], policies.Split()) == [[0, 1], [2, 3], [4, 5]]
    assert split.shards(7, [2, 2, 2], policies.Split(layout="strided")) == [[0, 3], [1, 4], [2, 5]]


def test_guidance():
    positive, negative = torch.tensor([0.0, 2.0]), torch.tensor([-3.0, 0.0])
    assert guidance.combine(positive, negative, 2, None, policies.Guidance()).tolist() == [3, 4]
    assert guidance.combine(positive, negative, 9, 2, policies.Guidance()).tolist() == pytest.approx([1.2, 1.6])


def score_with(log_prob):
    """Returns a pair's score with this log-prob. Its mean lies [1, 2] from the base model's."""
    schedule = {"step": 1, "steps": 4, "timestep": 750, "sigma": 0.75, "next_sigma": 0.5}
    mean, base_mean = torch.tensor([[1.0, 3.0], [0.0, 1.0]])
    return Score(log_prob, mean, lambda: base_mean, **schedule, std=0.5, velocity_slope=1)


@pytest.mark.parametrize(
    ("advantage", "slopes"),
    [(-7, [0, 4.5, 5.5, 10]), (-1, [0, 0.9, 1.1, 2]), (1, [-0.5, -0.9, -1.1, 0]), (7, [-2.5, -4.5, -5.5, 0])],
)
def test_the_slope_of_the_clipped_loss(advantage, slopes):
    log_prob = torch.tensor([0.5, 0.9, 1.1, 2.0]).log().requires_grad_()
    pair = score_with(log_prob).pair(0.0, advantage, LossOptions(clip_range=0.2, advantage_limit=5))
    pairs.loss(pair, Formulas()).sum().backward()
    assert log_prob.grad.tolist() == pytest.approx(slopes)


@pytest.mark.parametrize(("variance", "kl"), [("step", 0.5), ("rate", 0.125)])
def test_the_kl_term_adds_to_the_policy_term(variance, kl):
    pair = score_with(torch.tensor(0.0)).pair(0.0, 2.0, LossOptions(kl_beta=0.1, kl_variance=variance))
    assert pairs.loss(pair, Formulas(), ["KL"]).item() == pytest.approx(kl)
    assert pairs.loss(pair, Formulas()).item() == pytest.approx(kl - 2)


def test_lora_is_merged_into_its_layer():
    tensors = {"x.weight": [[1.0, 1.0]], "x.bias": [7.0], "x.lora_A.weight": [[1.0, 2.0]], "x.lora_B.weight": [[3.0]]}
    result = merged({name: torch.tensor(value) for name, value in tensors.items()}, 0.5)
    assert {name: value.tolist() for name, value in result.items()} == {"x.weight": [[2.5, 4.0]], "x.bias": [7.0]}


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
