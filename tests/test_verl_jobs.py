"""Tests launches of verl, whose entry point runs whole on real ray."""

import shutil
from importlib.util import find_spec

import pytest

from tests.commands import checkout, trainconform
from tests.test_language_model_adapters import ALGORITHMS, edited, installed
from tests.verl_jobs.mistakes import LORA, MISTAKES

pytestmark = pytest.mark.in_namespaces

VERL, ACTOR, ROLLOUT = "verl-1dda039", "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
SCRIPT = f"""
DEVICE=${{DEVICE:-$(python3 -c 'import torch_npu' && echo npu || echo gpu)}}
START=(python3)
[ "$DEVICE" = gpu ] && START=(uv run python3)
"${{START[@]}}" -m verl.trainer.main_ppo algorithm.adv_estimator=grpo {ROLLOUT}.name=vllm {ROLLOUT}.n=5 \\
  data.train_files=/cluster/train.parquet data.val_files=/cluster/test.parquet data.train_batch_size=64 \\
  actor_rollout_ref.model.path=/cluster/model {ACTOR}.ppo_mini_batch_size=16 {ACTOR}.use_dynamic_bsz=True \\
  {ACTOR}.clip_ratio_high=0.28 {ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_coef=0.01 {ACTOR}.optim.lr=1e-6 \\
  trainer.experiment_name=mine "$@"
"""
# Each is appended to verl's file of algorithms, and comes with the option that chooses it.
LAWFUL = {
    f"{ACTOR}.policy_loss.loss_mode=mine": 'register_policy_loss("mine")(compute_policy_loss_vanilla)',
    "algorithm.adv_estimator=median": """
@register_adv_est("median")
def median_advantage(token_level_rewards, response_mask, index, **_):
    scores = token_level_rewards.sum(-1)
    medians = torch.stack([scores[torch.as_tensor(index == group)].quantile(0.5) for group in index])
    advantages = (scores - medians)[:, None] * response_mask
    return advantages, advantages
""",
}


def launches(folder, *named, source=None, more=()):
    installed("verl")
    (folder / "job.sh").write_text(SCRIPT)
    options = [f"--launch={launch}" for launch in named] + ([f"--source={source}"] if source else [])
    done = trainconform("run", "--adapter=verl", "--select=launch", "-n1", "--timeout=400", *options, *more, cwd=folder)
    return done, done.report["launches"]


def fork(folder, file, change):
    source = shutil.copytree(checkout(VERL), folder / "fork", ignore=shutil.ignore_patterns(".git", "docs", "tests"))
    text = (source / "verl" / file).read_text(encoding="utf-8")
    assert change(text) != text
    (source / "verl" / file).write_text(change(text), encoding="utf-8")
    return source


def test_a_whole_job_holds_every_law_and_shares_its_runs_with_one_that_is_alike(tmp_path):
    renamed = "job.sh trainer.experiment_name=other +ray_kwargs.wandb_key=0123456789abcdef"
    done, (plain, alike) = launches(tmp_path, "job.sh", renamed)
    assert (done.status, plain["outcome"], plain["part"], plain["not_covered"]) == (0, "passed", None, []), done
    held = "prompt", "same-tokens", "on-policy", "reference", "update", "weight-sync", "resume", "gradient", "layout"
    assert {f"launch.{law}" for law in held} <= set(plain["held"])
    assert plain["overridden"][f"{ROLLOUT}.n"] == "5 → 4" and "1.28" in plain["objective"]
    assert alike["same_as"] == plain["name"] and "0123456789abcdef" not in str(done.report)


def test_verl_validates_a_recipe_at_its_real_sizes(tmp_path):
    fixed = f"{ACTOR}.use_dynamic_bsz=False {ACTOR}.ppo_micro_batch_size_per_gpu=1"
    mistakes = {
        "algorithm.gama=1": "algorithm.gama",
        f"+{ACTOR}.clip_ratio_hgih=0.3": "clip_ratio_hgih",
        f"{fixed} data.train_batch_size=63": "(315) must be divisible",
    }
    done, broken = launches(tmp_path, *(f"job.sh {options}" for options in mistakes))
    assert (done.status, done.ids("failed")) == (1, {"launch.runs"}), done
    for launch, said in zip(broken, mistakes.values(), strict=True):
        assert launch["outcome"] == "failed" and said in launch["reason"]


def test_an_option_that_does_not_reach_the_loss_fails(tmp_path):
    checkout(VERL)
    edit = ALGORITHMS, "1 - cliprange_low, 1 + cliprange_high", "1 - cliprange_low, 1 + cliprange"
    done, _ = launches(tmp_path, "job.sh", source=edited("verl", tmp_path / "fork", *edit))
    assert (done.status, done.ids("failed")) == (1, {"launch.gradient"}), done


def test_a_gspo_that_ignores_the_aggregation_fails_until_that_is_declared(tmp_path):
    launch, policy = f"job.sh {ACTOR}.policy_loss.loss_mode=gspo", "objective.gspo_aggregation=sequence-mean"
    done, _ = launches(tmp_path, launch, source=checkout(VERL))
    assert done.ids("failed") == {"launch.gradient"} and f"--set {policy}" in str(done.checks["launch.gradient"]), done
    done, (declared,) = launches(tmp_path, launch, source=checkout(VERL), more=["--set", policy])
    assert done.status == 0 and "launch.gradient" in declared["held"], done


@pytest.mark.parametrize(
    "option", [f"{ACTOR}.ppo_max_token_len_per_gpu=256", f"{ROLLOUT}.tensor_model_parallel_size=16"]
)
def test_shrinking_does_not_repair_a_size(option, tmp_path):
    done, (launch,) = launches(tmp_path, f"job.sh {option}", source=checkout(VERL))
    assert done.status and "Error at verl/" in launch["reason"], done


def with_images(folder, source):
    from tests.small_files import qwen_vl_files

    qwen_vl_files(folder / "model")
    (folder / "trainconform.toml").write_text('adapter = "verl"\njob.checkpoint = "./model"\n')
    return launches(folder, "job.sh", source=source)


@pytest.mark.skipif(find_spec("qwen_vl_utils") is None, reason="it needs torchvision and qwen-vl-utils")
def test_a_job_with_images_passes_and_fails_once_its_packed_samples_see_each_other(tmp_path):
    done, (launch,) = with_images(tmp_path, checkout(VERL))
    assert done.status == 0 and {"launch.on-policy", "launch.update", "launch.gradient"} <= set(launch["held"]), done
    edit = "and not (torch.diff(position_ids, dim=-1) >= 0).all():", "and False:"
    done, _ = with_images(tmp_path, fork(tmp_path, "models/transformers/qwen2_vl.py", lambda text: text.replace(*edit)))
    assert "launch.on-policy" in done.ids("failed"), done


@pytest.mark.skipif(find_spec("qwen_vl_utils") is not None, reason="qwen-vl-utils is installed")
def test_the_libraries_that_images_need_are_named(tmp_path):
    done, (launch,) = with_images(tmp_path, checkout(VERL))
    assert done.status == 3 and "pip install" in launch["reason"] and "qwen_vl_utils" in launch["reason"], done


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_outside_the_loss_is_one_finding(name, tmp_path):
    law, (file, old, new) = MISTAKES[name]
    source = fork(tmp_path, file, lambda text: text.replace(old, new))
    done, _ = launches(tmp_path, source / LORA, source=source)
    assert done.status == 1 and done.out.count("FAILED ") == 1 and f"FAILED {law}" in done.out, done


@pytest.mark.parametrize("option", LAWFUL, ids=["loss", "estimator"])
def test_what_a_fork_has_registered_gets_every_law_that_needs_no_formula(option, tmp_path):
    source = fork(tmp_path, ALGORITHMS, lambda text: f"{text}\n{LAWFUL[option]}\n")
    done, (launch,) = launches(tmp_path, f"job.sh {option}", source=source)
    assert (done.status, launch["outcome"], launch["not_covered"]) == (0, "passed", ["launch.gradient"]), done
    assert {"launch.rewards", "launch.layout"} <= set(launch["held"])
