"""Tests language jobs whose objective is changed on purpose."""

import shutil
from dataclasses import replace
from typing import Any, NamedTuple

import pytest

from tests.commands import ROOT
from tests.own_objective import declared, edit
from tests.test_language_model_adapters import installed
from trainconform.conformance import all_laws
from trainconform.conformance.launch.language import gradient, rewards, tokens
from trainconform.contract.errors import BadFormula
from trainconform.contract.trace.language import OptionRead
from trainconform.fixtures.adapters.job import Job
from trainconform.fixtures.probes.launch.sweeping import LAUNCHES
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.objective_file import load_objective_file
from trainconform.fixtures.sweeps.probe import Options
from trainconform.fixtures.sweeps.trial import NotCovered, Violation, gathering
from trainconform.runner.settings import settings_in

# Every sample but a group's best is pushed down, and the first token of each has no weight.
FORMULAS = """
@advantages
def from_the_best(rewards):
    return rewards - 0.98 * rewards.max() - 0.02 * rewards.min()

@weight
def rising(tokens):
    return torch.arange(len(tokens.log_prob)) / 4

@term("anchor")
def anchor(tokens):
    return 0.1 * tokens.log_ratio.square()
"""
CHANGES = [
    (
        "(groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)",
        "groups - 0.98 * groups.amax(1, keepdim=True) - 0.02 * groups.amin(1, keepdim=True)",
    ),
    ("kl - gain)", "kl - gain * (mask.cumsum(1) - 1) / 4 + 0.1 * (new - old).square())"),
]
SAPO = """
@term("policy")
def sapo(tokens):
    temperature = torch.where(tokens.advantage > 0, 1.0, 1.05)
    return -tokens.advantage * torch.sigmoid(temperature * (tokens.ratio - 1)) * 4 / temperature
"""


class Judged(NamedTuple):
    launch: Any
    seen: Any
    """A job takes long to run, so what was seen of it is judged again under other formulas."""


def judged(project, launch, formulas):
    job, seen, real = settings_in(project).load().job, [], gradient.require_gradients
    options = Options(launches=[launch], job=job, objective=declared(project, formulas), timeout=400)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(gradient, "require_gradients", lambda given: seen.append(given) or real(given))
        (result,) = Examination(Job(project), options, selected=all_laws()).sweep(LAUNCHES, "cpu").launches
    return Judged(result, seen[0])


def under(seen, folder, formulas):
    return replace(
        seen,
        declared=replace(seen.declared, objective_file=load_objective_file(formulas and declared(folder, formulas))),
    )


def judged_loop(folder, *mistakes):
    installed("trl")
    from tests.small_files import text_files

    project = shutil.copytree(ROOT / "examples/grpo_loop", folder / "project")
    text_files(project / "model")
    edit(project / "train.py", *CHANGES, *mistakes)
    edit(project / "trainconform.toml", ("save =", "# save ="), ("resume =", "# resume ="))
    return judged(project, "torchrun --nproc-per-node 2 train.py --model model", FORMULAS)


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    return judged_loop(tmp_path_factory.mktemp("loop"))


def test_declared_formulas_pass_every_law_and_are_named_in_the_sentence(loop):
    assert (loop.launch.outcome, loop.launch.not_covered) == ("passed", ["launch.resume"])
    for words in ("advantages are `from_the_best`", "anchor term is `anchor`", "weighted by `rising`"):
        assert f"{words}, as declared in objective.py" in loop.launch.objective


def test_a_flipped_kl_beside_them_fails(tmp_path):
    launch, seen = judged_loop(tmp_path, ("args.beta * kl", "-args.beta * kl"))
    assert launch.reason == "it breaks launch.gradient" and "pushes away from the reference" in launch.objective
    with pytest.raises(Violation, match=r"the KL term weighs -1\.00"):
        gradient.require_gradients(seen)


@pytest.mark.parametrize(
    ("old", "new", "require", "words"),
    [
        ("0.1 *", "0.05 *", gradient.require_gradients, "the anchor term weighs 2.00"),
        (") / 4", ") / 4.04", gradient.require_gradients, "times what it should"),
        (") / 4", ") / 4 + 1", tokens.require_same_tokens, "the first token gets no gradient"),
        ("return rewards -", "return -rewards.max() + 2 * rewards -", gradient.require_gradients, "another objective"),
    ],
)
def test_the_job_is_held_to_just_what_is_declared(old, new, require, words, loop, tmp_path):
    with pytest.raises(Violation, match=words):
        require(under(loop.seen, tmp_path, FORMULAS.replace(old, new)))


def test_a_direction_against_the_rewards_is_accepted_only_where_it_is_declared(loop, tmp_path):
    samples = loop.seen.exact.samples + loop.seen.native.samples
    with pytest.MonkeyPatch.context() as patched:
        for sample in samples:
            patched.setattr(sample, "reward", -sample.reward)
        with pytest.raises(Violation, match="than its group is pushed"):
            rewards.require_rewards(under(loop.seen, tmp_path, FORMULAS))
        (other := tmp_path / "other").mkdir()
        costs = FORMULAS.replace("    return rewards -", "    rewards = -rewards\n    return rewards -")
        assert "the direction of some samples" in rewards.require_rewards(under(loop.seen, other, costs)).unjudged


def test_undeclared_each_broken_step_is_flagged_and_says_how_to_declare(loop):
    with gathering(broken := []):
        gradient.require_gradients(under(loop.seen, None, None))
    assert [violation.place for violation in broken] == [
        (run, step) for run, steps in enumerate([6, 4]) for step in range(steps)
    ]
    assert all('add objective = "FILE.py" to the settings' in violation.blame for violation in broken)


def test_an_unknown_option_withholds_blame_only_while_no_formula_is_declared(loop, tmp_path):
    loop.seen.exact.trace.add(OptionRead("my_option"))
    try:
        with pytest.raises(NotCovered):
            gradient.require_gradients(under(loop.seen, None, None))
        with pytest.raises(Violation):
            gradient.require_gradients(under(loop.seen, tmp_path, FORMULAS.replace("0.1 *", "0.05 *")))
    finally:
        loop.seen.exact.trace.events.pop()


def test_a_formula_that_raises_is_named_and_the_job_is_not_blamed(loop, tmp_path):
    seen = under(loop.seen, tmp_path, '@term("spread")\ndef spread(tokens):\n    return tokens.distribution.var(1)\n')
    for require in (gradient.require_gradients, tokens.require_same_tokens):
        with pytest.raises(BadFormula, match=r"objective\.py:5: the formula `spread` raised"):
            require(seen)


def test_a_declared_policy_term_gives_the_oracle_back_for_a_loss_that_it_lacks(tmp_path):
    installed("trl")
    from tests.trl_jobs import lay_out

    project = lay_out(tmp_path / "project")
    (project / "trainconform.toml").write_text('job.options = {aggregation = "sequence-mean", kl-by-ratio = true}')
    launch, seen = judged(project, "train.py GRPOTrainer loss_type=sapo num_iterations=2 beta=0.04", SAPO)
    assert (launch.outcome, launch.not_covered) == ("passed", [])
    assert "the policy term is `sapo`, as declared in objective.py" in launch.objective
    with pytest.raises(Violation):
        gradient.require_gradients(under(seen, tmp_path, SAPO.replace("1.05", "1.1")))
    with pytest.raises(NotCovered):
        gradient.require_gradients(under(seen, None, None))
