"""Tests how the launcher reads the scripts and configurations of flow_grpo's forks."""

import shutil
from types import SimpleNamespace

import pytest

from tests.commands import checkout_to_launch, trainconform
from trainconform.fixtures.adapters.flow_grpo.launcher import FlowGrpoLauncher
from trainconform.launches import ENTRY_POINT

CONFIGURATION = {
    "pretrained.model": "stabilityai/stable-diffusion-3.5-medium",
    "mixed_precision": "fp16",
    "per_prompt_stat_tracking": True,
    "sample.num_steps": 10,
    "sample.noise_level": 0.7,
    "sample.train_batch_size": 4,
    "sample.num_batches_per_epoch": 4,
    "sample.num_image_per_prompt": 4,
    "sample.sde_window_size": 2,
    "sample.sde_window_range": (1, 4),
    "train.gradient_accumulation_steps": 2,
    "train.num_inner_epochs": 1,
    "train.timestep_fraction": 0.99,
    "train.weighting": 2,
}
WINDOWED = "steps = config.sample.sde_window_size"


@pytest.mark.parametrize(
    ("script", "code", "changes", "expected"),
    [
        ("train_sd3", "", {}, {"sde_window": None, "skipped_last": 1, "kl_variance": "rate", "unknown": ()}),
        ("train_sd3", WINDOWED, {}, {"sde_window": 2, "sde_candidates": (1, 2, 3), "unknown": ()}),
        ("train_sd3", WINDOWED, {"sample.sde_window_size": 0}, {"sde_window": None, "skipped_last": 1}),
        (
            "train_sd3_fast",
            "",
            {"sample.sde_type": "cps"},
            {"sde_window": 2, "sde.kernel": "cps", "kl_variance": "step"},
        ),
        ("train_sd3_fast", "", {"sample.sde_type": "mine"}, {"unknown": ("--config.sample.sde_type",)}),
        ("train_sd3", "", {"sample.kl_reward": 0}, {"kl_variance": "step"}),
        ("train_sd3_GRPO_Guard", "config.rationorm", {"rationorm": True}, {"algorithm": "GRPO-Guard"}),
        ("train_sd3", "config.train.weighting", {}, {"unknown": ("--config.train.weighting",)}),
        ("train_sd3", "getattr(config.train, 'weighting', 0)", {}, {"unknown": ("--config.train.weighting",)}),
        ("train_sd3", "from flow_grpo.losses import loss", {}, {"unknown": ("--config.train.weighting",)}),
        ("train_sd3", "config.train.weighting", {"train.weighting": 0}, {"unknown": ()}),
        ("train_sd3", "wandb.log(config.train.weighting)", {}, {"unknown": ()}),
        ("train_mine", "", {}, {"unknown": ("train_mine.py",)}),
    ],
)
def test_a_field_counts_where_the_script_uses_it(script, code, changes, expected, tmp_path):
    files = {f"scripts/{script}.py": code, "flow_grpo/losses.py": "def loss(train): return train['weighting']"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    given = {f"--config.{name}": value for name, value in (CONFIGURATION | changes).items()}
    launcher = FlowGrpoLauncher(SimpleNamespace(root=tmp_path))
    settings = launcher.settings(given | {ENTRY_POINT: str(tmp_path / f"scripts/{script}.py")}, 2)
    assert {name: settings.get(name) for name in expected} == expected


def launch(source, script, cwd, *options):
    return trainconform("run", "--source", source, "--select", "launch", "--launch", script, *options, cwd=cwd)


def test_upstreams_windowed_launch_passes(tmp_path):
    done = launch(checkout_to_launch("flow_grpo-c419168"), "scripts/multi_node/sd3_fast.sh", tmp_path)
    assert done.status == 0 and "launch.gradient" in done.ids("passed"), done


def test_a_bias_that_is_averaged_over_the_micro_batch_depends_on_the_layout(tmp_path):
    done = launch(checkout_to_launch("flow_grpo-c419168"), "scripts/multi_node/sd3_grpo_guard.sh", tmp_path)
    assert done.ids("failed") == {"launch.layout"} and "launch.resume" in done.ids("passed"), done


def test_a_window_that_is_seeded_by_the_rank_alone_never_moves(tmp_path):
    done = launch(checkout_to_launch("flow_grpo-c419168"), "scripts/single_node/grpo_qwenimage.sh", tmp_path)
    assert done.ids("failed") == {"launch.options"} and "never moves" in done.out, done
    assert "launch.gradient" in done.ids("passed")


def test_a_kl_term_with_another_variance_fails_until_it_is_declared(tmp_path):
    unwanted = shutil.ignore_patterns("dataset", ".git")
    fork = shutil.copytree(checkout_to_launch("flow_grpo-a482878"), tmp_path / "fork", ignore=unwanted)
    step, returned = fork / "flow_grpo/diffusers_patch/sd3_sde_with_logprob.py", "prev_sample_mean, std_dev_t"
    step.write_text(step.read_text("utf-8").replace(returned, f"{returned} * (-dt).sqrt()"), "utf-8")
    done = launch(fork, "scripts/multi_node/sd3/main.sh", tmp_path)
    assert done.ids("failed") == {"launch.gradient"}, done
    advice = done.checks["launch.gradient"]["failure"]["would_hold"]
    assert advice == "--set launch.kl_variance=step"
    assert launch(fork, "scripts/multi_node/sd3/main.sh", tmp_path, *advice.split()).status == 0


@pytest.mark.parametrize("limit", ["0.5", "float('inf')"])
def test_a_fork_may_limit_its_advantages_to_a_fraction_or_not_at_all(limit, tmp_path):
    unwanted = shutil.ignore_patterns("dataset", ".git")
    fork = shutil.copytree(checkout_to_launch("flow_grpo-a482878"), tmp_path / "fork", ignore=unwanted)
    base = fork / "config/base.py"
    before, after = base.read_text("utf-8").split("train.adv_clip_max = 5")
    base.write_text(f"{before}train.adv_clip_max = {limit}{after}", "utf-8")
    done = launch(fork, "scripts/multi_node/sd3/main.sh", tmp_path)
    assert done.status == 0 and "launch.gradient" in done.ids("passed"), done
    assert not any("adv_clip_max" in flag for flag in done.report["launches"][0]["overridden"])
