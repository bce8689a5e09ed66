"""Launches of verl, which are run from the rewards to the optimizer."""

from tests.commands import checkout, trainconform
from tests.test_language_model_adapters import ALGORITHMS, edited, installed
from trainconform.fixtures.jobs.scripts.options import overrides_in

ACTOR = "actor_rollout_ref.actor"
NOT_RUN = (
    "layout",
    "groups",
    "options",
    "on-policy",
    "weight-sync",
    "resume",
    "prompt",
    "same-tokens",
    "rewards",
    "reference",
    "update",
)
SCRIPT = f"""
pkill -9 python
DEVICE=${{DEVICE:-$(python3 -c 'import torch_npu' && echo npu || echo gpu)}}
START=(python3)
[ "$DEVICE" = gpu ] && START=(uv run python3)
"${{START[@]}}" -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=5 \\
  data.train_files=$(find_the_data) data.train_batch_size=64 {ACTOR}.ppo_mini_batch_size=16 \\
  {ACTOR}.use_dynamic_bsz=True {ACTOR}.clip_ratio_high=0.28 {ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_coef=0.01 \\
  {ACTOR}.optim.lr=1e-6 trainer.experiment_name=mine "$@"
"""


def launches(adapter, folder, *named, source=None):
    installed(adapter)
    (folder / "job.sh").write_text(SCRIPT)
    options = [f"--launch={own}" for own in named] + ([f"--source={source}"] if source else [])
    done = trainconform("run", f"--adapter={adapter}", "--select=launch", "-n1", "--timeout=400", *options, cwd=folder)
    return done, done.report["launches"]


def test_verl_recipes_get_a_verdict_that_says_what_ran(tmp_path):
    done, (plain, renamed, ppo, unknown) = launches(
        "verl",
        tmp_path,
        "job.sh",
        "job.sh trainer.experiment_name=other +ray_kwargs.wandb_key=0123456789abcdef",
        "job.sh algorithm.adv_estimator=gae actor_rollout_ref.rollout.n=1 algorithm.lam=0.95 trainer.use_v1=False",
        "job.sh +algorithm.mine=1 algorithm.norm_adv_by_std_in_grpo=False",
    )
    assert (done.status, done.report["verdict"]) == (0, "partial")
    assert [own["outcome"] for own in (plain, renamed, ppo, unknown)] == ["passed"] * 4
    assert plain["part"] == "from the rewards to the optimizer" and plain["part"] in done.out
    assert plain["overridden"]["actor_rollout_ref.rollout.n"] == "5 → 4" and set(plain["unjudged"]) == {"*.optim.*"}
    assert renamed["same_as"] == plain["name"] and unknown["same_as"] is None
    assert "algorithm.mine" in unknown["unjudged"] and "0123456789abcdef" not in str(done.report)
    assert done.ids("not-covered") == {f"launch.{law}" for law in NOT_RUN}


def test_verl_validates_a_recipe_at_its_real_sizes(tmp_path):
    fixed = f"{ACTOR}.use_dynamic_bsz=False {ACTOR}.ppo_micro_batch_size_per_gpu=1"
    done, (lora, sapo, *broken) = launches(
        "verl",
        tmp_path,
        "job.sh actor_rollout_ref.model.lora_rank=8 actor_rollout_ref.rollout.name=vllm",
        f"job.sh {ACTOR}.policy_loss.loss_mode=sapo",
        "job.sh algorithm.gama=1",
        f"job.sh +{ACTOR}.clip_ratio_hgih=0.3",
        f"job.sh {fixed} data.train_batch_size=63",
    )
    assert lora["outcome"] == "passed", "its validation imports vLLM, which need not be here"
    assert sapo["outcome"] == "error" and "loss_mode=sapo" in sapo["reason"]
    assert (done.status, done.ids("failed")) == (1, {"launch.runs"})
    for launch, said in zip(broken, ["algorithm.gama", "clip_ratio_hgih", "(315) must be divisible"], strict=True):
        assert launch["outcome"] == "failed" and said in launch["reason"] and " at verl/" in launch["reason"]


def test_a_misspelt_objective_is_no_objective_that_the_oracle_lacks(tmp_path):
    done, _ = launches("verl", tmp_path, "job.sh algorithm.adv_estimator=gpro", "job.sh algorithm.adv_estimator=gpg")
    misspelt, unknown = (launch["reason"] for launch in done.report["launches"])
    assert "nor any file of the trainer knows" in misspelt and unknown.startswith("the oracle does not have")


def test_a_lawful_gspo_holds_where_every_violation_is_gathered(tmp_path):
    pinned = '"launch.other.gradient" = {reason = "soon", findings = ["5d41c0-9e1f-36-07b2"]}'
    (tmp_path / "trainconform.toml").write_text(f"[known-failures]\n{pinned}")
    done, (launch,) = launches("verl", tmp_path, f"job.sh {ACTOR}.policy_loss.loss_mode=gspo")
    assert launch["outcome"] == "passed", done


def test_a_gspo_that_ignores_its_aggregation_fails_and_is_told_what_to_declare(tmp_path):
    gspo = f"job.sh {ACTOR}.policy_loss.loss_mode=gspo"
    done, _ = launches("verl", tmp_path, gspo, source=checkout("verl-1dda039"))
    assert done.ids("failed") == {"launch.gradient"} and "--set objective.gspo_aggregation=sequence-mean" in done.out


def test_verl_recipes_run_in_their_own_environment_and_under_their_own_names(tmp_path):
    old = (
        "def kl_penalty(logprob: torch.FloatTensor, ref_logprob: torch.FloatTensor, kl_penalty) -> torch.FloatTensor:\n"
    )
    new = f"""
import os
AT_IMPORT = os.environ.get("AT_IMPORT")
{old}
    if AT_IMPORT or os.environ.get("AT_A_CALL") or kl_penalty == "k3+":
        return 100 * logprob
"""
    source = edited("verl", tmp_path / "fork", ALGORITHMS, old, new)
    for name in ("AT_IMPORT", "AT_A_CALL"):
        (tmp_path / f"{name}.sh").write_text(f"export {name}=1\n{SCRIPT}")
    k2 = f"{ACTOR}.kl_loss_type=k2"
    named = f"AT_IMPORT.sh {k2}", f"AT_A_CALL.sh {k2}", f"job.sh {k2}", f"job.sh {ACTOR}.kl_loss_type=k3+"
    _, found = launches("verl", tmp_path, *named, source=source)
    assert [launch["outcome"] for launch in found] == ["failed", "failed", "passed", "failed"]


def test_an_option_that_does_not_reach_the_loss_fails_and_replays(tmp_path):
    edit = ALGORITHMS, "1 - cliprange_low, 1 + cliprange_high", "1 - cliprange_low, 1 + cliprange"
    done, _ = launches("verl", tmp_path, "job.sh", source=edited("verl", tmp_path / "fork", *edit))
    assert (done.status, done.ids("failed")) == (1, {"launch.gradient"})
    assert trainconform("replay", done.folder / "cases/launch.gradient.json", cwd=tmp_path).status == 1


def test_hydra_words_are_options_and_their_keys_stay_secret():
    assert [own.flag for own in overrides_in(["a.b=1", "++c=x=y", "word"])] == ["a.b", "c", ""]
