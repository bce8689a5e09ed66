"""Tests launches of slime and miles, whose train.py runs whole on real ray and megatron-core."""

import pytest

from tests.commands import checkout, trainconform
from tests.test_megatron import MILES, SLIME, edited, needs_megatron

pytestmark = [pytest.mark.in_namespaces, needs_megatron]

PLAIN = "scripts/run-qwen3-4B.sh"
# Each with the one law that it breaks.
MISTAKES = {
    "no-generation-prompt": (
        "launch.prompt",
        ("slime/utils/data.py", "add_generation_prompt=True", "add_generation_prompt=False"),
    ),
    "weights-not-synced": ("launch.weight-sync", ("train.py", "        actor_model.update_weights()", "        pass")),
    "one-weight-misnamed": (
        "launch.weight-sync",
        ("slime/backends/megatron_utils/megatron_to_hf/llama.py", '"model.norm.weight"', '"model.final_norm.weight"'),
    ),
    "place-in-the-data-not-restored": (
        "launch.resume",
        ("slime/rollout/data_source.py", 'state_dict.get("sample_offset", 0)', "0"),
    ),
}


def launches(source, folder, *named):
    options = [f"--launch={launch}" for launch in named]
    done = trainconform("run", f"--source={source}", "--select=launch", "--timeout=400", *options, cwd=folder)
    return done, [launch for launch in done.report["launches"] if launch["outcome"] != "not-selected"]


def test_a_whole_job_holds_every_law_and_the_report_names_what_stood_in(tmp_path):
    done, (launch,) = launches(checkout(SLIME), tmp_path, PLAIN)
    assert (done.status, launch["outcome"], launch["part"], launch["not_covered"]) == (0, "passed", None, []), done
    assert "stood in" in launch["unjudged"]["Megatron"] and "--tensor-model-parallel-size" in launch["unjudged"]


def test_a_recipe_is_validated_at_its_real_sizes(tmp_path):
    mores = "--eps-clip-hihg 0.3", "--over-sampling-batch-size 3", "--global-batch-size 100 --num-steps-per-rollout 1"
    done, (misspelt, *rejected) = launches(checkout(SLIME), tmp_path, *(f"{PLAIN} {more}" for more in mores))
    assert misspelt["outcome"] == "failed" and "did you mean --eps-clip-high" in misspelt["reason"], done
    for launch in rejected:
        assert launch["outcome"] == "failed" and "slime/utils/arguments.py" in launch["reason"], done


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_outside_the_loss_is_one_finding(name, tmp_path):
    law, edit = MISTAKES[name]
    done, _ = launches(edited(SLIME, tmp_path, *edit), tmp_path, PLAIN)
    assert done.status == 1 and done.out.count("FAILED ") == 1 and f"FAILED {law}" in done.out, done


@pytest.mark.parametrize(("size", "words"), [(512, "at slime/"), (96, "launch.trains-once")], ids=["large", "ragged"])
def test_shrinking_does_not_repair_a_batch_size(size, words, tmp_path):
    done, (launch,) = launches(checkout(SLIME), tmp_path, f"{PLAIN} --global-batch-size {size}")
    assert done.status and words in launch["reason"], done


def test_a_filter_that_keeps_equal_rewards_fails(tmp_path):
    file, stock = (
        "slime/rollout/filter_hub/dynamic_sampling_filters.py",
        "slime.rollout.filter_hub.dynamic_sampling_filters",
    )
    source = edited(SLIME, tmp_path, file, "keep=keep", "keep=True")
    filtering = f"--dynamic-sampling-filter-path {stock}.check_reward_nonzero_std"
    done, _ = launches(source, tmp_path, f"{PLAIN} {filtering}")
    assert done.ids("failed") == {"launch.options"} and "equal rewards through" in done.out, done


def test_miless_ppo_recipe_passes_once_it_whitens_over_all_ranks(tmp_path):
    file = "miles/backends/training_utils/loss_hub/advantages.py"
    source = edited(MILES, tmp_path, file, "effective_dp.group", "intra_dp_cp.group")
    # Without this option, a resumed job of miles counts its steps twice.
    done, (launch,) = launches(
        source, tmp_path, "examples/ppo/run_qwen3_4b_ppo.py -- --use-checkpoint-opt-param-scheduler"
    )
    assert launch["outcome"] == "passed" and "launch.gradient" in launch["held"], done
