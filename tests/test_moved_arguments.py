"""Tests the adapters of diffusion trainers on forks that have moved or renamed functions and arguments."""

from importlib import import_module
from pathlib import Path

import pytest

from tests.forks import examine, with_outcome
from trainconform.adapters import FlowGrpo
from trainconform.contract.errors import SeamMoved
from trainconform.fixtures.hosting.calling import call
from trainconform.reference.trainer import sde
from trainconform.runner.target import recognise

STEP = """
from trainconform import SdeStep
from . import kernel

def my_sde_step_with_logprob(scheduler, latents, noise_pred, timesteps, next_latents=None, {noise}verbose=False):
    steps = [scheduler.index_for_timestep(t) for t in timesteps]
    step = SdeStep(scheduler.timesteps, scheduler.sigmas, steps, latents.float(), noise_pred.float(), {level})
    return (next_latents, kernel.log_prob(step, next_latents)) if next_latents is not None else kernel.sample(step)
"""
TRACKER = """
import numpy as np

class PerPromptStatTracker:
    def __init__(self, global_std):
        self.global_std = global_std

    def update(self, prompts, rewards):
        rewards, same = np.array(rewards, float), np.equal.outer(prompts, prompts)
        stds = [np.std(rewards if self.global_std else rewards[row]) for row in same]
        return [(reward - rewards[row].mean()) / ({divisor}) for reward, row, std in zip(rewards, same, stds)]
"""


def fork(folder, *, noise="eta=0.1, ", level="eta", divisor="std + 1e-4"):
    files = {
        "scripts/train_wan.py": "from flow_grpo.step import my_sde_step_with_logprob\nmy_sde_step_with_logprob()\n",
        "flow_grpo/__init__.py": "",
        "flow_grpo/step.py": STEP.format(noise=noise, level=level),
        "flow_grpo/kernel.py": Path(sde.__file__).read_text(encoding="utf-8"),
        "flow_grpo/stat_tracking.py": TRACKER.format(divisor=divisor),
        "flow_grpo/diffusers_patch/sd3_sde_with_logprob.py": "def sde_step_with_logprob(): raise SystemExit('stale')",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return FlowGrpo(folder)


@pytest.mark.parametrize(
    ("noise", "level", "overrides", "outcome"),
    [
        ("eta=0.1, ", "eta", {}, "passed"),
        ("eta=0.1, ", "0.7", {}, "failed"),
        ("", "0.7", {}, "passed"),
        ("", "0.5", {}, "failed"),
        ("", "0.5", {"sde.fixed_noise": "0.5"}, "passed"),
        ("eta, window, ", "eta", {}, "error"),
    ],
)
def test_the_step_that_a_script_calls_is_judged(noise, level, overrides, outcome, tmp_path):
    checks = examine(fork(tmp_path, noise=noise, level=level), "sde.log-prob", overrides=overrides)
    assert checks["sde.log-prob"].outcome == outcome


@pytest.mark.parametrize(
    ("divisor", "declared", "outcome"),
    [
        ("std + 1e-4", "added", "passed"),
        ("max(std, 1e-4)", "floor", "passed"),
        ("max(std, 1e-2)", "floor", "failed"),
        ("std or 1", "floor", "failed"),
    ],
)
def test_a_declared_floor_is_still_judged(divisor, declared, outcome, tmp_path):
    checks = examine(fork(tmp_path, divisor=divisor), "advantages.oracle", overrides={"advantages.eps_form": declared})
    assert checks["advantages.oracle"].outcome == outcome


def test_a_floor_that_nobody_declared_fails_and_is_told_how_to_declare_it(tmp_path):
    check = examine(fork(tmp_path, divisor="max(std, 1e-4)"), "advantages.oracle")["advantages.oracle"]
    assert check.outcome == "failed" and check.failure.would_hold.endswith(".eps_form=floor")


def test_a_subclass_follows_a_step_that_has_moved(tmp_path):
    class Fork(FlowGrpo):
        def log_prob(self, step, next_latent):
            return import_module("flow_grpo.kernel").log_prob(step, next_latent)

        def sample(self, step):
            return import_module("flow_grpo.kernel").sample(step)

    fork(tmp_path)
    (tmp_path / "flow_grpo/step.py").unlink()
    assert examine(Fork(tmp_path), "sde.log-prob")["sde.log-prob"].outcome == "passed"


def test_unequal_groups_are_not_given_where_none_can_arise(tmp_path):
    checks = examine(fork(tmp_path), "advantages", overrides={"advantages.sizes": "equal"})
    assert with_outcome(checks, "not-applicable", "failed", "error") == {"advantages.ragged"}
    assert checks["advantages.ragged"].outcome == "not-applicable"


def test_a_needed_argument_is_never_dropped():
    def draw(size, repeats=1):
        return size, repeats

    assert call(draw, {"k repeats": 4, "size": 2}, {"seed": 0}) == (2, 4)
    with pytest.raises(SeamMoved, match="draw takes no argument named k or group_size"):
        call(draw, {"k group_size": 4, "size": 2})
    with pytest.raises(SeamMoved, match="draw is missing a required argument: 'size'"):
        call(draw, {"repeats": 4})


@pytest.mark.parametrize(
    ("files", "name"),
    [
        (["fastvideo/__init__.py", "fastvideo/train_grpo_flux.py"], "dance-grpo"),
        (["fastvideo/__init__.py"], "fastvideo"),
        (["src/flow_factory/__init__.py"], "flow-factory"),
    ],
)
def test_a_checkout_is_recognised(files, name, tmp_path):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    assert recognise(tmp_path) == name
