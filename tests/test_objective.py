"""Tests the language objective's oracle on values worked out by hand, and its laws on trainers that differ lawfully."""

import math
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest
import torch

from tests.forks import Fork, examine, with_outcome, write_fork
from trainconform import policies
from trainconform.adapters import Reference
from trainconform.conformance.judging.actor_critic import ExpectedOfActor, require_actor
from trainconform.conformance.judging.batch import GenerationBatch
from trainconform.contract.cases.objective import ObjectiveCase, go_together
from trainconform.contract.policies import Declared
from trainconform.contract.token_recipe import OPTIONS, TokenRecipe
from trainconform.fixtures.sweeps.trial import Violation
from trainconform.objective import ScoredTokens
from trainconform.reference import corrections, estimators
from trainconform.reference.estimators import Episode
from trainconform.reference.objectives.tokens import BUILT_IN_TERMS, entropy, kl, surrogate, value

DECLARED = Declared("default", {kind: kind() for kind in (policies.Objective, policies.Advantages)})


def slopes(term, ratios, advantage=1.0, policy=None, reference=0.0, **options):
    """Returns the derivative of the term's summed loss by each token's log-probability, as a `pytest.approx`."""
    log_prob = torch.tensor(ratios, dtype=torch.float64).log().requires_grad_()
    ones = torch.ones_like(log_prob)
    recipe, conventions = TokenRecipe(**options), policies.Objective(**policy or {})
    loss = term.loss(ScoredTokens(log_prob, 0 * ones, reference * ones, advantage * ones, ones, recipe, conventions))
    return pytest.approx(torch.autograd.grad(loss.sum(), log_prob)[0].tolist())


def test_clipping_by_hand():
    clips, ratios = {"clip_range": 0.2, "clip_range_high": 0.3, "dual_clip": 3}, [0.7, 0.9, 1.25, 2, 4]
    assert slopes(surrogate, ratios, 1, **clips) == [-0.7, -0.9, -1.25, 0, 0]
    assert slopes(surrogate, ratios, -1, **clips) == [0, 0.9, 1.25, 2, 0]
    assert slopes(surrogate, ratios, surrogate="cispo", **clips) == [-0.8, -0.9, -1.25, -1.3, -1.3]
    assert slopes(surrogate, [0.7], policy={"cispo_clips": "above"}, surrogate="cispo", **clips) == [-0.7]
    for gspo in ("sequence", "token"):
        assert slopes(surrogate, [0.5, 2.42], policy={"gspo": gspo}, surrogate="gspo", **clips) == [-1.1, -1.1]


def test_kl_entropy_and_value_by_hand():
    expected = {"k1": 1, "k2": math.log(0.5), "k3": -1, "abs": -1}
    for name, slope in expected.items():
        assert slopes(kl, [0.5], kl_beta=1, kl_estimator=name) == [slope]
    assert slopes(kl, [0.5], kl_beta=1, kl_by_ratio=True) == [0.5 * math.log(0.5)]
    uniform = ScoredTokens(*[None] * 5, TokenRecipe(entropy_bonus=2), None, torch.full((1, 4), 0.25).log())
    assert entropy.loss(uniform).item() == pytest.approx(-2 * math.log(4))
    values, old_values, targets = torch.tensor([1.0, -1]), torch.zeros(2), torch.full((2,), 2.0)
    losses = value.loss(
        values, old_values, targets, TokenRecipe(value_clip_range=0.5), policies.Objective(value_loss="whole")
    )
    assert losses.tolist() == [1.5**2, 3**2]


def test_corrections_by_hand():
    def weights(**options):
        old, sampled = [math.log(probability) for probability in (0.1, 0.3, 0.8)], [math.log(0.25)] * 3
        return corrections.weights(old, sampled, TokenRecipe(correction_bounds=(0.5, 2), **options))

    assert weights(correction="token") == pytest.approx([0.5, 1.2, 2])
    assert weights(correction="token", beyond_bounds="zero") == pytest.approx([0, 1.2, 0])
    assert weights(correction="token", beyond_bounds="reject") == [None, 1, None]
    assert weights(correction="sequence") == pytest.approx([1.536] * 3)


def test_estimators_by_hand():
    def advantages(episodes, **options):
        recipe = TokenRecipe(group_size=len({episode.rollout for episode in episodes}), **options)
        rows = estimators.token_advantages(episodes, recipe, policies.Advantages())
        return pytest.approx([advantage for row in rows for advantage in row])

    group = [Episode(rollout, reward, [0], [0], [0]) for rollout, reward in enumerate((1, 0, 4))]
    assert advantages(group, estimator="rloo") == [-1, -2.5, 3.5]
    assert advantages([*group, group[-1]], estimator="rloo") == [-1, -2.5, 3.5, 3.5]
    # The returns are 0.25 − 0.25, 0.5 and 1.
    episode = Episode(0, 1, [0, 1, 2], [0.25, 0, 0], [0] * 3)
    assert advantages([episode], estimator="reinforce++", gamma=0.5, whitens=True) == [-1, 0, 1]
    assert advantages([episode._replace(times=[0, 2, 3])], estimator="reinforce++", gamma=0.5) == [-0.125, 0.5, 1]
    # The errors are 0.5·0.4 − 0.2 and 1 − 0.4.
    recipe = TokenRecipe(gamma=0.5, gae_lambda=0.5)
    targets = estimators.value_targets(Episode(0, 1, [0, 1], [0, 0], [0.2, 0.4]), recipe, policies.Objective())
    assert targets == pytest.approx([0.15 + 0.2, 0.6 + 0.4])


BACKWARD = "(loss * dist.get_world_size()).backward()"
# For each lawful choice of a policy: the law that shows it, and the edits with which the reference trainer makes it.
OTHER_CHOICES = {
    "cispo_clips=above": ("objective.clipping", ("losses", "clipped.detach()", "ratio.clamp(max=1 + above).detach()")),
    "gspo=token": (
        "objective.features",
        (
            "losses",
            "    ratio, advantage",
            "        log_ratio = log_ratio.detach() + log_prob - log_prob.detach()\n    ratio, advantage",
        ),
    ),
    "gspo_aggregation=sequence-mean": (
        "objective.clipping",
        (
            "losses",
            'recipe.aggregation == "token-mean"',
            'recipe.aggregation == "token-mean" and recipe.surrogate != "gspo"',
        ),
        (
            "losses",
            'recipe.aggregation == "sequence-mean"',
            'recipe.aggregation == "sequence-mean" or recipe.surrogate == "gspo"',
        ),
    ),
    "denominator=generation-batch": (
        "objective.clipping",
        ("objective", "[step.mask.sum(),", "[rows.mask.sum() / job.steps,"),
    ),
    "empty_sequences=left-out": (
        "objective.features",
        ("objective", "step.rollouts.unique()", "step.rollouts[step.mask.any(1)].unique()"),
    ),
    "rejected=counted": (
        "objective.corrections",
        ("objective", "    rows.weights, rows.mask", "    rows.unmasked = rows.mask\n    rows.weights, rows.mask"),
        ("objective", "[step.mask.sum(),", "[step.unmasked.sum(),"),
    ),
    "entropy=micro-batch-mean": (
        "objective.entropy",
        ("losses", " - recipe.entropy_bonus * entropy", ""),
        (
            "objective",
            BACKWARD,
            "bonus = (log_probs(job.model, batch, recipe.temperature)[1] * batch.mask).sum() / batch.mask.sum()\n"
            "                bonus = recipe.entropy_bonus * bonus * len(batch.ids) / len(step.ids)\n"
            "                (loss * dist.get_world_size() - bonus).backward()",
        ),
    ),
}


@pytest.mark.parametrize("choice", OTHER_CHOICES)
def test_another_lawful_choice_holds_only_once_it_is_declared(choice, tmp_path):
    law, *edits = OTHER_CHOICES[choice]
    name, declared = choice.split("=")
    fork = Fork(write_fork(tmp_path, *edits))
    assert examine(fork, law, effort="standard")[law].outcome == "failed"
    check = examine(fork, law, effort="standard", overrides={f"objective.{name}": declared})[law]
    assert check.outcome == "passed", check.failure


def test_a_failure_names_its_option_and_its_term(tmp_path):
    fork = Fork(write_fork(tmp_path, ("losses", "recipe.kl_beta * kl", "recipe.kl_beta * kl / 2")))
    failure = examine(fork, "objective.kl")["objective.kl"].failure
    assert failure.case.endswith("1 rank, with kl-k1") and failure.blame == "KL weighs 0.50"


def test_an_overflow_of_fp32_only_warns(tmp_path):
    fork = Fork(write_fork(tmp_path, ("losses", "log_ratio.clamp(max=20).exp()", "log_ratio.exp()")))
    check = examine(fork, "objective.finite")["objective.finite"]
    assert check.outcome == "warned" and "overflowing" in check.failure.case


class RecordingAdapter(Reference):
    """Runs the reference trainer without the options that it `lacks`, and records each job that it is given."""

    def __init__(self, *lacks):
        self.lacks = set(lacks)
        self.jobs = []

    def offers(self, options):
        return not options & self.lacks

    def train_objective(self, job, completions):
        self.jobs.append((job.recipe, completions))
        super().train_objective(job, completions)


def test_an_option_that_is_not_offered_is_never_asked_for_and_its_law_says_so():
    adapter = RecordingAdapter("entropy", "gae", "gspo")
    checks = examine(adapter, "objective")
    assert with_outcome(checks, "not-applicable") == {"objective.entropy", "objective.critic"}
    assert checks["objective.entropy"].message == "the adapter offers no option for entropy"
    for recipe, completions in adapter.jobs:
        assert not (recipe.entropy_bonus or recipe.estimator == "gae" or recipe.surrogate == "gspo")
        assert all(math.isnan(completion.advantage) for completion in completions)


def test_every_pair_of_options_that_can_meet_does(monkeypatch):
    cases = []
    monkeypatch.setattr(
        "trainconform.fixtures.sweeps.sweep.ModeSweep._try", lambda self, new, _: cases.extend(new) or 0
    )
    examine(Reference(), "objective.features", effort="standard")
    met = {pair for case in cases for pair in combinations(case.options, 2)}
    # A case that names no aggregation has the usual one.
    offered = [
        option
        for option in OPTIONS
        if Reference().offers({option}) and option != policies.Objective().usual_aggregation
    ]
    assert met == {pair for pair in combinations(offered, 2) if go_together(pair)}


def batches_of(law, monkeypatch):
    """Runs a law on the reference trainer, and returns the batches that it would have judged."""
    batches = []
    monkeypatch.setattr("trainconform.conformance.test_objective.require_actor", lambda batch, _: batches.append(batch))
    examine(Reference(), law)
    return batches


def judged_with(update, step, gradient):
    """Judges the update as if the trainer had had this gradient in that step."""
    steps = [
        replace(recorded, gradients=[gradient]) if number == step else recorded
        for number, recorded in enumerate(update.actor.steps)
    ]
    update = replace(update, actor=replace(update.actor, steps=steps))
    return require_actor(GenerationBatch(update, DECLARED), "differs")


def test_a_token_on_the_edge_of_the_clip_excuses_only_its_own_term(monkeypatch):
    batch = next(batch for batch in batches_of("objective.clipping", monkeypatch) if batch.recipe.steps == 2)
    expected = ExpectedOfActor(batch, batch.update.actor, 1)
    model = batch.model(expected.step.weights, torch.float64)
    scored = [expected._scored(model, member) for member in expected.step.members]
    highest = max(tokens.log_ratio.max().item() for tokens in scored if tokens.advantage[0] > 0)

    def with_edge(edge):
        return replace(batch.update, recipe=replace(batch.recipe, clip_range_high=math.exp(edge) - 1))

    def oracle(edge):
        return ExpectedOfActor(GenerationBatch(with_edge(edge), DECLARED), batch.update.actor, 1).exact

    clipped, free = oracle(highest - 1e-3), oracle(highest + 1e-3)
    for edge in (highest - 1e-9, highest + 1e-9):
        for lawful in (clipped, free):
            assert judged_with(with_edge(edge), 1, lawful).weight < 1
        for wrong in (-free, 1.01 * clipped, 2 * free - clipped):
            with pytest.raises(Violation):
                judged_with(with_edge(edge), 1, wrong)
    with pytest.raises(Violation):
        judged_with(with_edge(highest + 1e-3), 1, clipped)


def test_a_k3_that_may_be_clamped_excuses_only_its_own_term(monkeypatch):
    batch = next(
        batch
        for batch in batches_of("objective.kl", monkeypatch)
        if batch.recipe.kl_estimator == "k3" and batch.recipe.kl_beta
    )
    member = next(member for member in batch.update.actor.steps[0].members if batch.trained[member])
    first, *rest = batch.trained[member]
    batch.trained[member] = [first._replace(reference_log_prob=first.old_log_prob + 4), *rest]

    def oracle():
        return ExpectedOfActor(batch, batch.update.actor, 0)

    whole = oracle().exact
    with monkeypatch.context() as patched:
        patched.setitem(BUILT_IN_TERMS, "KL", lambda *given: kl.loss(*given).clamp(max=10 * batch.recipe.kl_beta))
        clamped = oracle().exact
    assert not torch.allclose(whole, clamped)
    gradients = whole, clamped, -whole, 1.01 * clamped
    assert [oracle().compare(gradient).holds for gradient in gradients] == [True, True, False, False]


def test_completions_that_never_reach_the_model_are_an_error_and_no_violation():
    class Elsewhere(Reference):
        def train_objective(self, job, completions):
            super().train_objective(
                job, [replace(completion, tokens=[2] * len(completion.tokens)) for completion in completions]
            )

    check = examine(Elsewhere(), "objective.clipping")["objective.clipping"]
    assert check.outcome == "error" and "did not reach it" in check.message


def test_options_that_do_not_go_together_make_no_case():
    for options in (("gspo", "cispo"), ("token-rejection", "gae"), ("gpso",)):
        with pytest.raises(ValueError, match="go together"):
            ObjectiveCase(options=options)


class NeverReduces(Reference):
    policies = (policies.Objective(data_parallel="its-own"),)

    def train_objective(self, job, completions):
        Path("train.log").touch()
        super().train_objective(job, completions)


def test_ranks_that_run_a_whole_trainer_write_only_to_scratch_while_a_failure_is_confirmed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert examine(NeverReduces(), "objective.layouts")["objective.layouts"].outcome == "failed"
    assert list(tmp_path.iterdir()) == []
