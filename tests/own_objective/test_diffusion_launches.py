"""Tests diffusion launches whose objective is changed on purpose."""

import shutil
from dataclasses import replace

import pytest

from tests.commands import checkout_to_launch, trainconform
from tests.forks import Fork, edit_fork, write_fork
from tests.own_objective import BY_TIMESTEP, MEDIAN, declared, edit, named_in_the_settings
from tests.own_objective.test_seams import PPO, TO_THE_MEDIAN
from trainconform.conformance import all_laws
from trainconform.fixtures.jobs.diffusion import reading
from trainconform.fixtures.probes.launch.sweeping import LAUNCHES
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Options

TERMS = """
@term("policy")
def with_a_clip_of_its_own(pair):
    advantage = pair.advantage.clamp(-pair.options.advantage_limit, pair.options.advantage_limit)
    return -advantage * pair.ratio.clamp(max=1.0)

@term("shrinkage")
def shrinkage(pair):
    return 0.01 * pair.mean.square().mean()
"""


def launched(folder, objective):
    options = Options(may_fork=True, objective=objective)
    sweep = Examination(Fork(folder), options, selected=[all_laws()["launch.gradient"].id]).sweep(LAUNCHES, "cpu")
    (launch,), (law_result,) = sweep.launches, sweep.law_results
    return launch, law_result.finding and law_result.finding.witness


def test_declared_formulas_pass_and_hide_no_wrong_term(tmp_path, monkeypatch):
    """In the first step of a rollout every ratio is about 1, and so lies on the declared clip's edge."""
    changed = (
        "    losses = -advantage * ratio.clamp(max=1.0) * torch.stack([pair.timestep for pair in batch]) / 500\n"
        "    losses = losses + 0.01 * sde._next_latent(step).mean.square().flatten(1).mean(1)\n"
    )
    write_fork(tmp_path, ("loop", PPO, changed), TO_THE_MEDIAN)
    launch, failure = launched(tmp_path, objective := declared(tmp_path, BY_TIMESTEP, MEDIAN, TERMS))
    assert launch.outcome == "passed", failure
    assert "the advantages are `median_baseline`, as declared in objective.py" in launch.objective
    assert launch.objective.endswith("the policy term is weighted by `by_timestep`, as declared in objective.py.")
    edit_fork(tmp_path, ("loop", "losses + kl_beta", "losses - kl_beta"))
    # Without formulas, an unknown option would turn this failure into an error.
    monkeypatch.setattr(reading, "_as_declared", lambda recipe, policy: replace(recipe, unknown=("--mine",)))
    blame = launched(tmp_path, objective)[1].blame
    assert "the KL term weighs -1.0" in blame and "If that is meant, declare it in objective.py" in blame


FLOW_GRPO = {
    "weight": (
        BY_TIMESTEP,
        "scripts/train_sd3.py",
        "torch.mean(torch.maximum(unclipped_loss, clipped_loss))",
        'torch.mean(2 * sample["timesteps"][:, j] / 1000 * torch.maximum(unclipped_loss, clipped_loss))',
    ),
    "median": (MEDIAN, "flow_grpo/stat_tracking.py", "mean = np.mean(self.stats", "mean = np.median(self.stats"),
}


@pytest.mark.parametrize("change", FLOW_GRPO)
def test_a_fork_of_flow_grpo_has_no_new_failure_once_it_declares_its_change(change, tmp_path):
    formula, file, *replacement = FLOW_GRPO[change]
    unwanted = shutil.ignore_patterns("dataset", ".git")
    fork = shutil.copytree(checkout_to_launch("flow_grpo-a482878"), tmp_path / "fork", ignore=unwanted)
    edit(fork / file, replacement)
    named_in_the_settings(fork, formula)
    run = "run", "--source", fork, "--launch", "scripts/multi_node/sd3/main.sh", "-n", "1"
    done = trainconform(*run, cwd=tmp_path)
    # Upstream's own sampler of prompts breaks this law.
    assert done.ids("failed") | done.ids("error") == {"prompts.guards"}, done
    assert {"launch.gradient", "advantages.oracle"} <= done.ids("passed"), done
    assert "as declared in objective.py" in done.report["launches"][0]["objective"]
    edit(fork / "scripts/train_sd3.py", ("policy_loss + config.train.beta", "policy_loss - config.train.beta"))
    done = trainconform(*run, "--select", "launch", cwd=tmp_path)
    assert (
        done.ids("failed") == {"launch.gradient"}
        and "the KL term weighs -1." in done.checks["launch.gradient"]["failure"]["blame"]
    ), done
