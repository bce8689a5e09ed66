"""A language job whose objective is changed on purpose."""

import shutil

import pytest

from tests.commands import ROOT, trainconform
from tests.own_objective import declared, edit, named_in_the_settings
from tests.test_language_model_adapters import installed
from trainconform.conformance import all_laws
from trainconform.fixtures.adapters.job import Job
from trainconform.fixtures.engine.examination import Examination
from trainconform.fixtures.engine.probe import Options
from trainconform.fixtures.probes.launch import LAUNCHES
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


@pytest.fixture
def loop(tmp_path):
    installed("trl")
    from tests.small_files import text_files

    folder = shutil.copytree(ROOT / "examples/grpo_loop", tmp_path / "project")
    text_files(folder / "model")
    edit(folder / "train.py", *CHANGES)
    edit(folder / "trainconform.toml", ("train.py:reward", "__main__:reward"))
    return folder


def judged(project, objective, *scripts, **options):
    launches = [f"torchrun --nproc-per-node 2 {script} --model model" for script in scripts]
    options = Options(launches=launches, job=settings_in(project).load().job, objective=objective, **options)
    laws = all_laws().keys() - {"launch.resume"}
    return Examination(Job(project), options, selected=laws).sweep(LAUNCHES, "cpu")


def failures(sweep, law):
    return [finding.witness for tally in sweep.tallies if tally.law == law for finding in tally.findings]


def test_declared_formulas_pass_every_law_and_hide_no_other_mistake(loop):
    mistakes = {"kl.py": ("args.beta * kl", "-args.beta * kl"), "anchor.py": ("+ 0.1 *", "+ 0.2 *")}
    mistakes["end.py"] = "ends.cumsum(1) - ends == 0", "ends.cumsum(1) == 0"
    for name, mistake in mistakes.items():
        edit(shutil.copy(loop / "train.py", loop / name), mistake)
    sweep = judged(loop, declared(loop, FORMULAS), "train.py", *mistakes, timeout=400)
    honest, flipped, _, without_the_end = sweep.launches
    assert honest.outcome == "passed" and not honest.not_covered, failures(sweep, "launch.gradient")
    for words in ("advantages are `from_the_best`", "anchor term is `anchor`", "weighted by `rising`"):
        assert f"{words}, as declared in objective.py" in honest.objective
    assert flipped.reason == "it breaks launch.gradient" and "pushes away from the reference" in flipped.objective
    summaries = " ".join(failure.summary for failure in failures(sweep, "launch.gradient"))
    assert "the KL term weighs -1.00" in summaries and "the anchor term weighs 2.00" in summaries
    assert "launch.same-tokens" in without_the_end.reason


def test_undeclared_each_broken_step_is_flagged_and_says_how_to_declare(loop):
    sweep = judged(loop, None, "train.py", surveyed=["launch.gradient"], timeout=400)
    broken = failures(sweep, "launch.gradient")
    assert {failure.summary.split()[1] for failure in broken} == set("012345")
    assert all('add objective = "FILE.py" to the settings' in failure.blame for failure in broken)


def test_a_formula_that_raises_is_an_error_and_nothing_is_blamed_on_the_job(loop):
    formula = '@term("spread")\ndef spread(tokens):\n    return tokens.distribution.var(1)\n'
    sweep = judged(loop, declared(loop, formula), "train.py", timeout=400)
    (launch,) = sweep.launches
    assert launch.outcome == "error" and launch.reason.startswith("objective.py:5: the formula `spread` raised")
    assert "launch.on-policy" in launch.held and "launch.gradient" not in launch.held


def test_a_declared_policy_term_gives_the_oracle_back_for_a_loss_that_it_lacks(tmp_path):
    installed("trl")
    from tests.trl_jobs import lay_out

    project = lay_out(tmp_path / "project")
    (project / "trainconform.toml").write_text('job.options = {aggregation = "sequence-mean", kl-by-ratio = true}')
    named_in_the_settings(project, SAPO)
    launch = "--launch=train.py GRPOTrainer loss_type=sapo num_iterations=2 beta=0.04"
    launches = launch, f"{launch} sapo_temperature_neg=1.2"
    done = trainconform("run", "--source", project, "--timeout=400", *launches, cwd=tmp_path)
    honest, other = done.report["launches"]
    assert (honest["outcome"], honest["not_covered"]) == ("passed", []), done
    assert "the policy term is `sapo`, as declared in objective.py" in honest["objective"]
    assert other["reason"] == "it breaks launch.gradient" and "declared" not in other["objective"]
