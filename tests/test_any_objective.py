"""Plants mistakes in real diffusion trainers, and tests that each is found without a formula for the loss."""

import shutil
from typing import NamedTuple

import pytest

from tests.commands import checkout_to_launch, trainconform

FLOW_FACTORY, FLOW_GRPO, MILES = "Flow-Factory-a0b2bc5", "flow_grpo-a482878", "miles_diffusion-b0ab82a"
NFT, NFT_TRAINER = "examples/nft/lora/sd3_5/default.yaml", "src/flow_factory/trainers/nft.py"
GRPO, GRPO_TRAINER = "examples/grpo/lora/sd3_5/default.yaml", "src/flow_factory/trainers/grpo.py"
COSINE = "scripts/run-diffusion-grpo-ocr-4gpu-flowgrpo-aligned.sh --lr-decay-style cosine"
SD3 = "scripts/multi_node/sd3/main.sh"


class Mistake(NamedTuple):
    law: str
    says: str
    checkout: str
    launch: str
    file: str
    old: str
    new: str


MISTAKES = {
    "a negated loss": Mistake(
        "launch.rewards",
        "the wrong sign",
        FLOW_FACTORY,
        NFT,
        NFT_TRAINER,
        "loss = policy_loss\n",
        "loss = -policy_loss\n",
    ),
    "a step for each timestep": Mistake(
        "launch.trains-once",
        "the optimizer steps",
        FLOW_FACTORY,
        NFT,
        "src/flow_factory/hparams/args.py",
        "gradient_accumulation_steps *= num_train_timesteps",
        "gradient_accumulation_steps *= 1",
    ),
    "one sample in place of another": Mistake(
        "launch.trains-once",
        "its share",
        FLOW_FACTORY,
        NFT,
        NFT_TRAINER,
        "samples[i] for i in perm",
        "samples[i // 2] for i in perm",
    ),
    "latents under another prompt": Mistake(
        "launch.on-policy",
        "was drawn for",
        FLOW_FACTORY,
        NFT,
        NFT_TRAINER,
        "clean_latents = batch['all_latents'][:, -1]",
        "clean_latents = batch['all_latents'][:, -1]; batch['prompt_embeds'] = batch['prompt_embeds'].roll(1, 0)",
    ),
    "a gradient that is never cleared": Mistake(
        "launch.update",
        "backward passes",
        FLOW_FACTORY,
        f"{NFT} --config_file null",
        NFT_TRAINER,
        "self.optimizer.zero_grad()",
        "pass",
    ),
    "a schedule that gives 0": Mistake(
        "launch.update",
        "its schedule",
        MILES,
        COSINE,
        "miles/backends/fsdp_utils/lr_scheduler.py",
        "coeff = 0.5 * (math.cos(math.pi * decay_ratio) + 1.0)",
        "coeff = float(decay_ratio == 0)",
    ),
    "an EMA that is zeroed": Mistake(
        "launch.update",
        "no average",
        FLOW_GRPO,
        SD3,
        "flow_grpo/ema.py",
        "ema_parameter.add_(one_minus_decay * (parameter - ema_parameter))",
        "ema_parameter.zero_()",
    ),
    "an EMA that is never stepped": Mistake(
        "launch.update",
        "still has the first",
        FLOW_FACTORY,
        GRPO,
        GRPO_TRAINER,
        "self.adapter.ema_step(step=self.epoch)",
        "pass",
    ),
    "a window that stays": Mistake(
        "launch.options", "never moves", FLOW_FACTORY, GRPO, GRPO_TRAINER, "set_seed(self.epoch + ", "set_seed("
    ),
}


def launch(source, name, folder):
    laws = "runs same-collectives groups options trains-once rewards on-policy update gradient weight-sync"
    selected = ",".join(f"launch.{law}" for law in laws.split())
    return trainconform("run", "--source", source, "--select", selected, "--launch", name, "-n1", cwd=folder)


def assert_one_finding(done, law, says):
    assert done.status == 1 and done.out.count("FAILED ") == 1 and f"FAILED {law}" in done.out, done
    assert says in done.out, done


@pytest.mark.in_namespaces
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_one_finding(name, tmp_path):
    mistake = MISTAKES[name]
    source = shutil.copytree(
        checkout_to_launch(mistake.checkout), tmp_path / "fork", ignore=shutil.ignore_patterns(".git")
    )
    text = (source / mistake.file).read_text(encoding="utf-8")
    assert mistake.old in text
    (source / mistake.file).write_text(text.replace(mistake.old, mistake.new), encoding="utf-8")
    assert_one_finding(launch(source, mistake.launch, tmp_path), mistake.law, mistake.says)


def test_one_autocast_block_around_several_steps_is_named(tmp_path):
    done = launch(
        checkout_to_launch(FLOW_FACTORY), f"{GRPO} --config_file null --model.master_weight_dtype fp32", tmp_path
    )
    assert_one_finding(done, "launch.on-policy", "one autocast block")
