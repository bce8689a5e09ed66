"""Tests miles_diffusion's adapter: its policies, the options that shrink together, and launches of edited checkouts."""

import shutil
from importlib.util import find_spec

import pytest
import torch

from tests.commands import checkout, trainconform
from tests.forks import examine, honest_fork, with_outcome
from trainconform import CannotRun, policies
from trainconform.adapters import MilesDiffusion
from trainconform.fixtures.adapters.miles_diffusion.dependents import shrunk_with
from trainconform.fixtures.checkpoints.families import base, diffusion
from trainconform.fixtures.hosting.host import Host
from trainconform.launches import Recipe

needs_peft = pytest.mark.skipif(not find_spec("peft"), reason="needs the extra miles-diffusion")
DATA, BACKENDS = "miles/utils/train_data_utils.py", "miles/backends/fsdp_utils/sde_step_backend.py"
QWEN = "scripts/run-diffusion-grpo-pickscore-5gpu-flowgrpo-aligned.sh"
# As upstream's fix does, this never closes a bucket between the two halves of a layer.
PAIRS_STAY_TOGETHER = (
    "miles/backends/fsdp_utils/diffusion_update_weight_utils.py",
    "if bucket and bucket_size + sz >= self.args.update_weight_buffer_size:\n                    self",
    "if sgld_name[-1] == 'A' and bucket_size + sz >= self.args.update_weight_buffer_size:\n                    self",
)
SCORES_THE_BARE_SQUARE = (
    BACKENDS,
    "self.log_prob(prev_sample, prev_mean, noise_std)",
    "-(prev_sample - prev_mean).square().flatten(1).mean(1)",
)
REAL = {"--num-rollout": 600, "--lr": 1e-4, "--rollout-batch-size": 32, "--colocate": True}
SMALL = Recipe(ranks=2, rollouts=3, steps=2, prompts=4, learning_rate=0.004, lora_rank=8)


def edited(folder, *edits):
    original = checkout("miles_diffusion-b5944f5")
    for part in ("miles", "scripts"):
        shutil.copytree(original / part, folder / part)
    shutil.copy(original / "train_diffusion.py", folder)
    for name, old, new in edits:
        text = (folder / name).read_text()
        assert text.count(old) == 1, old
        (folder / name).write_text(text.replace(old, new))
    return folder


def launched(source, launch, folder):
    options = "--select=launch", "--effort=quick", "-n1", "--timeout=400", f"--launch={launch}"
    return trainconform("run", "--source", source, *options, cwd=folder)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"--lr-warmup-iters": 100}, {"--lr-warmup-iters": 1}),
        ({"--lr-warmup-iters": 1199}, {"--lr-warmup-iters": 5}),
        ({"--lr-warmup-iters": 1200}, {"--lr-warmup-iters": 6}),
        ({"--lr-warmup-iters": 100, "--num-rollout": None}, {"--lr-warmup-iters": 3}),
        ({"--lr-warmup-iters": 10, "--lr-decay-iters": 20}, {"--lr-warmup-iters": 1, "--lr-decay-iters": 2}),
        ({"--lr-warmup-iters": 30, "--lr-decay-iters": 20}, {"--lr-warmup-iters": 1, "--lr-decay-iters": 1}),
        ({"--lr-wsd-decay-iters": 400}, {"--lr-wsd-decay-iters": 2}),
        ({"--min-lr": 1e-4, "--lr-warmup-init": 2e-4}, {"--min-lr": 0.004, "--lr-warmup-init": 0.008}),
        ({"--over-sampling-batch-size": 32}, {"--over-sampling-batch-size": 4}),
        ({"--over-sampling-batch-size": 64}, {"--over-sampling-batch-size": 5}),
        ({"--start-rollout-id": 100}, {"--start-rollout-id": None}),
        ({"--start-rollout-id": 600}, {"--start-rollout-id": 3}),
        ({"--rollout-num-gpus-per-engine": 4}, {"--rollout-num-gpus": 2, "--rollout-num-gpus-per-engine": 2}),
        ({"--rollout-num-gpus-per-engine": 3}, {"--rollout-num-gpus": 2, "--rollout-num-gpus-per-engine": 3}),
        ({"--colocate": False, "--rollout-num-gpus": 4}, {"--rollout-num-gpus": 1}),
    ],
)
def test_a_dependent_option_shrinks_and_stays_as_valid_as_it_was(given, expected):
    """The real job has 1,200 steps on 8 ranks, and the small one 6 on 2."""
    values = given | shrunk_with(REAL | given, {"ranks": 8, "steps": 2}, SMALL)
    assert {flag: values[flag] for flag in expected} == expected


def test_lora_of_a_small_rank_still_fills_several_buckets():
    a_weight = 8 * 16 * 4
    assert shrunk_with(REAL, {"ranks": 8, "steps": 2}, SMALL)["--update-weight-buffer-size"] // a_weight == 11


@pytest.mark.parametrize(("declared", "failed"), [("out", set()), ("in", {"sde.log-prob"})])
def test_a_bare_square_is_a_log_prob_only_where_it_is_declared(declared, failed, tmp_path):
    trainer = honest_fork(tmp_path, [policies.Sde(variance=declared)], ("model", 'policy.variance == "out"', "True"))
    check = examine(trainer, "sde.log-prob")["sde.log-prob"]
    assert with_outcome({check.id: check}, "failed") == failed
    assert not failed or check.failure.would_hold.endswith("variance=out")


def test_policies_come_from_the_source_and_need_none_of_it_to_run(tmp_path):
    (file := tmp_path / DATA).parent.mkdir(parents=True)
    (tmp_path / "miles/__init__.py").write_text("raise RuntimeError")
    adapter = MilesDiffusion(tmp_path)
    with Host(adapter).active():
        assert [policy.absent for policy in adapter.policies_for("sigmas")] == ["refuse"]
        file.write_text("def scheduler_meta_from_rollout(data, num_train_timesteps):\n    raise ValueError\n")
        assert [policy.absent for policy in adapter.policies_for("sigmas")] == ["fallback"]


@pytest.mark.parametrize(
    ("old", "new", "law"),
    [
        ("if num_pairs_per_optim_step % micro_batch_size != 0:", "if False:", "schedule.sizes"),
        ("sigmas = torch.cat([timesteps /", "raise ValueError('no sigmas')  #", "sigmas.fallback"),
    ],
)
def test_a_changed_behaviour_does_not_declare_itself_lawful(old, new, law, tmp_path):
    assert examine(MilesDiffusion(edited(tmp_path, (DATA, old, new))), law)[law].outcome == "failed"


def test_an_argument_that_diffusers_has_retired_is_told_the_releases_that_take_it(monkeypatch):
    monkeypatch.setattr(base, "parameters_of", lambda forward: ("hidden_states",))
    with pytest.raises(CannotRun, match=r"passes txt_seq_lens.*pip install .*'diffusers>=0.37,<0.39'"):
        diffusion("qwen-image").fresh(0, torch.float32, "cpu")(txt_seq_lens=[1])


@needs_peft
def test_with_whole_pairs_a_warm_up_and_sglangs_bare_square_a_launch_passes(tmp_path):
    source = edited(tmp_path / "fork", PAIRS_STAY_TOGETHER, SCORES_THE_BARE_SQUARE)
    options = "--diffusion-log-prob-no-const --lr-warmup-iters 100 --diffusion-debug-mode"
    done = launched(source, f"{QWEN} {options} --rollout-num-gpus-per-engine 2", tmp_path)
    assert (done.status, len(done.ids("passed"))) == (0, 11), done


@needs_peft
def test_parted_lora_pairs_and_a_density_against_sglangs_bare_square_fail(tmp_path):
    done = launched(checkout("miles_diffusion-b5944f5"), f"{QWEN} --diffusion-log-prob-no-const", tmp_path)
    assert {"launch.weight-sync", "launch.gradient"} <= done.ids("failed"), done
    assert "was not in the same request" in done.checks["launch.weight-sync"]["failure"]["blame"]


@needs_peft
def test_a_launch_is_judged_in_a_version_that_lacks_the_other_contracts_seams(tmp_path):
    launch = "scripts/run-diffusion-grpo-ocr-2gpu-flowgrpo-aligned.sh"
    done = launched(checkout("miles_diffusion-a48476c"), launch, tmp_path)
    assert (done.ids("error"), done.ids("failed")) == (set(), {"launch.resume"}), done
