"""Where faults are planted, and which contracts then run, cheapest first."""

from typing import NamedTuple

from tests.forks import PACKAGE, Fork
from trainconform.adapters import FastVideo, FlowGrpo, MilesDiffusion, Slime


class Part(NamedTuple):
    file: str
    contracts: str
    functions: str = ".*"
    unreached: str = ""
    """Statements of features that no contract covers: metrics, debugging, KL, legacy paths."""


class Target(NamedTuple):
    adapter: type
    checkout: str | None
    parts: list[Part]


_LOOP = "gradient guidance conditioning ranks"
_MILES = "miles/backends/fsdp_utils"
_MILES_UNREACHED = r"^log_stats|^if kl_beta|kl_loss|no_grad|reduced|prof\.|global_step"

TARGETS = {
    "reference": Target(
        Fork,
        None,
        [
            Part(f"{PACKAGE}/pairs.py", "flatten sigmas split gradient"),
            Part(f"{PACKAGE}/schedule.py", "schedule"),
            Part(f"{PACKAGE}/conditioning.py", "conditioning"),
            Part(f"{PACKAGE}/guidance.py", "guidance"),
            Part(f"{PACKAGE}/sde.py", "sde"),
            Part(f"{PACKAGE}/loop.py", _LOOP),
            Part(f"{PACKAGE}/ranks.py", "ranks"),
            Part(f"{PACKAGE}/packing.py", "packing"),
            Part(f"{PACKAGE}/prompts.py", "prompts"),
            Part(f"{PACKAGE}/advantages.py", "advantages"),
            Part(f"{PACKAGE}/tokens.py", "tokens"),
        ],
    ),
    "miles-diffusion": Target(
        MilesDiffusion,
        "miles_diffusion-f752c7f",
        [
            Part(
                "miles/utils/train_data_utils.py",
                "flatten sigmas split schedule gradient",
                "scheduler_meta.*|convert_samples|_expand_s.*|_sample_req.*|_build_per.*|split_by_dp|build_microbatch.*",
                "debug|mode not in",
            ),
            Part("miles/utils/train_data_utils.py", "ranks", "validate_same.*"),
            Part("miles/utils/sde_log_prob.py", "sde gradient"),
            Part(f"{_MILES}/configs/qwen_image.py", "conditioning", "prepare_cond.*|collate.*", "pad_to_len is"),
            Part(f"{_MILES}/configs/qwen_image.py", "guidance", "cfg_combine"),
            Part(f"{_MILES}/actor.py", _LOOP, "_train_core|_forward_train_pair_batch|_cast_cond.*", _MILES_UNREACHED),
            Part("miles/ray/rollout.py", "advantages", "_post_process_rewards"),
        ],
    ),
    "slime": Target(
        Slime,
        "slime-bbb198d",
        [
            Part("slime/utils/dp_schedule.py", "packing"),
            Part("slime/utils/seqlen_balancing.py", "packing", "first_fit_pack|_split_bin.*|expand_bins.*"),
            Part("slime/ray/rollout.py", "advantages", "_post_process_rewards"),
        ],
    ),
    "fastvideo": Target(
        FastVideo,
        "FastVideo-9f9c8d5",
        [Part("fastvideo/train/methods/rl/utils/data.py", "prompts", "__init__|__iter__|set_epoch", "file_path|open")],
    ),
    "flow-grpo": Target(
        FlowGrpo,
        "flow_grpo-ac4c86e",
        [
            Part("scripts/train_sd3.py", "prompts", "__init__|__iter__|set_epoch", "file_path|open"),
            Part("flow_grpo/stat_tracking.py", "advantages", "update", "type == '(rwr|sft|dpo)'"),
            Part("flow_grpo/diffusers_patch/sd3_sde_with_logprob.py", "sde"),
        ],
    ),
}
