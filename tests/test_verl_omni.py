"""Tests launches of verl-omni, whose entry point and sampling pipeline run whole on real ray."""

import os
import shutil
from importlib.metadata import version
from typing import NamedTuple

import pytest

from tests.commands import checkout, checkout_to_launch, trainconform
from tests.test_any_objective import assert_one_finding
from tests.test_language_model_adapters import installed

pytestmark = pytest.mark.in_namespaces

OMNI, PINNED_VERL = "verl-omni-a1139ba", "verl-8a69493"
# From peft 0.21 on, this commit cannot gather its LoRA block by block.
OCR = "examples/flowgrpo_trainer/qwen_image/run_qwen_image_ocr_lora.sh actor_rollout_ref.rollout.layered_summon=False"
TRAINER, PIPELINE = "trainer/diffusion/ray_diffusion_trainer.py", "pipelines/qwen_image_flow_grpo"
OF_ONE_RUN = "runs same-collectives groups options trains-once on-policy gradient weight-sync"
# The worker calls a pipeline's method of this name on each adapter that it is sent.
RENAMING = """
    def map_lora_update_to_engine(self, tensors, config):
        return {name.replace(".to_out.0.", ".to_out."): tensor for name, tensor in tensors.items()}, config
"""


class OmniMistake(NamedTuple):
    law: str
    says: str
    file: str
    old: str
    new: str


MISTAKES = {
    "rewards in another order": OmniMistake(
        "launch.gradient",
        "the gradient is not the oracle's",
        TRAINER,
        '["sample_level_scores"] = reward_tensor',
        '["sample_level_scores"] = reward_tensor.roll(1, 0)',
    ),
    "a loss that grows with the micro-batches": OmniMistake(
        "launch.gradient",
        "the gradient is not the oracle's",
        "workers/engine/fsdp/diffusers_impl.py",
        "len(micro_batches) * num_timesteps",
        "num_timesteps",
    ),
    "an old adapter that stays in the server": OmniMistake(
        "launch.weight-sync",
        "still the checkpoint's",
        "workers/rollout/vllm_rollout/utils.py",
        "self.remove_lora(VLLM_LORA_INT_ID)",
        "pass",
    ),
    "the window's first timestep for all of it": OmniMistake(
        "launch.on-policy",
        "the model was given the time",
        f"{PIPELINE}/diffusers_training_adapter.py",
        "timesteps[:, step] / 1000.0",
        "timesteps[:, 0] / 1000.0",
    ),
}


def run(source, folder, *launches, laws=OF_ONE_RUN, has_its_verl=True):
    installed("verl")
    paths = [os.environ.get("PYTHONPATH"), has_its_verl and str(checkout(PINNED_VERL))]
    selected = ",".join(f"launch.{law}" for law in laws.split())
    options = "--source", source, "--select", selected, "-n1", "--timeout=400", *(f"--launch={one}" for one in launches)
    return trainconform("run", *options, cwd=folder, env={"PYTHONPATH": os.pathsep.join(filter(None, paths))})


@pytest.fixture
def mended(tmp_path):
    """Gives a copy of verl-omni whose server finds every layer of the LoRA adapter."""
    ignored = shutil.ignore_patterns(".git", "docs", "tests")
    source = shutil.copytree(checkout_to_launch(OMNI), tmp_path / "fork", ignore=ignored)
    with (source / "verl_omni" / PIPELINE / "vllm_omni_rollout_adapter.py").open("a", encoding="utf-8") as file:
        file.write(RENAMING)
    return source


def test_the_server_drops_the_adapter_of_the_attentions_output(tmp_path):
    """This is verl-omni's issue 658."""
    done = run(checkout_to_launch(OMNI), tmp_path, OCR)
    assert_one_finding(done, "launch.weight-sync", "attn.to_out.0.lora_A.weight, for which it finds no layer")
    assert "launch.gradient" in done.ids("passed"), done


def test_with_that_mended_every_law_holds(mended, tmp_path):
    laws = f"{OF_ONE_RUN} resume layout"
    done = run(mended, tmp_path, OCR, laws=laws)
    assert done.status == 0 and done.ids("passed") == {f"launch.{law}" for law in laws.split()}, done


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_one_finding(name, mended, tmp_path):
    mistake = MISTAKES[name]
    text = (file := mended / "verl_omni" / mistake.file).read_text(encoding="utf-8")
    assert mistake.old in text
    file.write_text(text.replace(mistake.old, mistake.new), encoding="utf-8")
    assert_one_finding(run(mended, tmp_path, OCR), mistake.law, mistake.says)


@pytest.mark.parametrize(
    "size", ["actor_rollout_ref.rollout.agent.num_workers=3", "actor_rollout_ref.rollout.data_parallel_size=3"]
)
def test_shrinking_repairs_no_size(size, mended, tmp_path):
    done = run(mended, tmp_path, f"{OCR} {size}", laws="runs")
    assert done.ids("failed") == {"launch.runs"}, done


def test_what_is_not_supported_says_why(mended, tmp_path):
    reasons = {
        "diffusionnft_trainer/qwen_image/run_qwen_image_ocr_lora.sh": "trainer_type=direct_preference",
        "flowgrpo_trainer/sd35/run_sd35_medium_ocr_lora.sh": "only the pipeline of Qwen-Image",
        "flowgrpo_trainer/sd35/run_sd35_medium_ocr_lora_v1.sh": "V1 trainers",
    }
    for script in list((mended / "examples").rglob("*.sh")):
        if script.relative_to(mended / "examples").as_posix() not in reasons:
            script.unlink()
    done = run(mended, tmp_path, laws="runs")
    launches = {launch["name"]: launch for launch in done.report["launches"]}
    for script, reason in reasons.items():
        launch = launches[f"examples/{script}"]
        assert launch["outcome"] == "not-covered" and reason in launch["reason"], done


def test_a_job_that_dies_on_another_verl_than_its_own_is_not_blamed(tmp_path):
    installed("verl")
    if version("verl") != "0.9.1":
        pytest.skip("needs verl 0.9.1, on which this commit does not start")
    done = run(checkout_to_launch(OMNI), tmp_path, OCR, laws="runs", has_its_verl=False)
    assert done.status == 3 and "verl_pin.txt asks for another" in done.out, done
