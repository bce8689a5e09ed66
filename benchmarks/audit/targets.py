"""Lists, for each trainer, the code that `misses.py` mutates and the contracts that then judge it, cheapest first."""

from typing import NamedTuple

from tests.forks import PACKAGE, Fork
from trainconform.adapters import (
    DanceGrpo,
    FastVideo,
    FlowFactory,
    FlowGrpo,
    Miles,
    MilesDiffusion,
    Reference,
    Slime,
    Trl,
    Verl,
)


class Part(NamedTuple):
    file: str
    contracts: str
    functions: str = ".*"
    unreached: str = ""
    """A pattern of the statements that no contract covers, such as metrics, debugging, KL and legacy paths."""
    span: str = ".*"
    """A pattern of the stretch of the file that is mutated."""


class Target(NamedTuple):
    adapter: type
    checkout: str | None
    """REPOSITORY-COMMIT, or the name of an installed package."""
    parts: list[Part]
    one_in: int = 1
    """Only one in so many mutants is tried, for trainers on which a survivor takes a minute."""
    launches: tuple[str, ...] = ()


class ForkOfBothFamilies(Fork):
    """Is judged on SD3 too, as the reference itself is."""

    def policies_for(self, contract):
        return Reference().policies_for(contract)


class SoundSlime(Slime):
    """Leaves out the options under which slime has real faults, which would take whole laws out of the audit."""

    def offers(self, wanted):
        faulty = {"gae", "several-rows", "masked-rows"}
        if "reinforce++" in wanted:
            faulty |= {"context-2", "context-4"}
        return super().offers(wanted) and wanted.isdisjoint(faulty)


class SoundMiles(Miles):
    """Leaves out the options under which miles has real faults, for the same reason."""

    def offers(self, wanted):
        faulty = {"masked-rows"}
        if wanted & {"gae", "reinforce++", "reinforce++-baseline"}:
            faulty |= {"context-2", "context-4"}
        if "reinforce++" in wanted:
            faulty |= {"kl-reward"}
        if self.mode == "fsdp":
            faulty |= {"token-mean", "several-rows"}
        return super().offers(wanted) and wanted.isdisjoint(faulty)


_LOOP_CONTRACTS = "gradient guidance conditioning ranks"
_MILES = "miles/backends/fsdp_utils"
_MILES_UNREACHED = r"^log_stats|^if kl_beta|kl_loss|no_grad|reduced|prof\.|global_step"

_WITHOUT_GRADIENT = (
    r"^assert|^raise|metric|clipfrac|reported|^(tis|ice)_abs|^ois|abs_diff|opsm|opd|allgather_cp|top_p|== 'ppo'"
)
_LOGGING = r"^print|^if .*(main_process|get_rank)|info\b|clip_frac|_metrics|(avg|total)_loss|zero_std|get_stats"
_SLIME, _MILES_LOSS = "slime/backends/megatron_utils", "miles/backends/training_utils"

TARGETS = {
    "reference": Target(
        ForkOfBothFamilies,
        None,
        [
            Part(f"{PACKAGE}/pairs.py", "flatten sigmas split gradient"),
            Part(f"{PACKAGE}/schedule.py", "schedule"),
            Part(f"{PACKAGE}/conditioning.py", "conditioning gradient"),
            Part(f"{PACKAGE}/guidance.py", "guidance"),
            Part(f"{PACKAGE}/sde.py", "sde launch"),
            Part(f"{PACKAGE}/loop.py", f"{_LOOP_CONTRACTS} launch"),
            Part(f"{PACKAGE}/ranks.py", "ranks"),
            Part(f"{PACKAGE}/packing.py", "packing"),
            Part(f"{PACKAGE}/prompts.py", "prompts"),
            Part(f"{PACKAGE}/advantages.py", "advantages"),
            Part(f"{PACKAGE}/tokens.py", "tokens"),
        ],
    ),
    "objective": Target(
        Fork, None, [Part(f"{PACKAGE}/{name}.py", "objective") for name in ("objective", "rows", "returns", "losses")]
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
            Part(
                f"{_MILES}/actor.py",
                _LOOP_CONTRACTS,
                "_train_core|_forward_train_pair_batch|_cast_cond.*",
                _MILES_UNREACHED,
            ),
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
    "slime-job": Target(
        SoundSlime,
        "slime-624b824",
        [
            Part(file, "objective", functions, _WITHOUT_GRADIENT)
            for file, functions in [
                (
                    f"{_SLIME}/loss.py",
                    "compute_advantages_and_returns|(policy_)?loss_function|(vanilla_tis|icepop)_f.*",
                ),
                (f"{_SLIME}/cp_utils.py", "get_sum_of_sample_mean|get_logits_and_tokens.*|slice_with_cp"),
                ("slime/utils/ppo_utils.py", "compute_(approx_kl|gspo_kl|policy_loss|cispo_loss)"),
            ]
        ],
        one_in=6,
    ),
    "miles": Target(
        SoundMiles,
        "miles-31f1ca9",
        [
            Part("miles/utils/dp_schedule.py", "packing", "build_dp_schedule", "^assert|^raise|logger"),
            Part("miles/ray/rollout/train_data_conversion.py", "advantages objective", "_normalize_rewards_by.*"),
            Part(f"{_MILES_LOSS}/loss.py", "objective", "loss_function", _WITHOUT_GRADIENT + "|multi_lora"),
            Part(
                "miles/backends/fsdp_utils/actor.py",
                "objective",
                "_train_(core|step)",
                "log_|routing|prof|ci_test|debug",
            ),
        ],
        one_in=4,
    ),
    "verl": Target(
        Verl,
        "verl-1dda039",
        [
            Part(
                "verl/trainer/ppo/core_algos.py",
                "objective advantages tokens",
                "compute_(grpo_outcome_advantage|gae_advantage_return|policy_loss_vanilla|value_loss)|agg_loss",
                _WITHOUT_GRADIENT,
            ),
            Part("verl/workers/utils/losses.py", "objective tokens", "ppo_loss", _WITHOUT_GRADIENT),
        ],
        one_in=4,
    ),
    "trl": Target(
        Trl,
        "trl",
        [
            Part(
                "trl/trainer/grpo_trainer.py",
                "objective tokens",
                "_compute_loss|_prepare_inputs",
                _WITHOUT_GRADIENT + "|clip(ped)? =|_clip|sapo|vespo|luspo|adaptive|quantile|off_policy|aux",
            )
        ],
        one_in=3,
    ),
    "fastvideo": Target(
        FastVideo,
        "FastVideo-9f9c8d5",
        [Part("fastvideo/train/methods/rl/utils/data.py", "prompts", "__init__|__iter__|set_epoch", "file_path|open")],
    ),
    "dance-grpo": Target(
        DanceGrpo,
        "DanceGRPO-15cc71d",
        [
            Part("fastvideo/train_grpo_flux.py", "sde", "flux_step"),
            Part("fastvideo/train_grpo_flux.py", "advantages", "train_one_step", r"^(?!n =|.*(group|_idx|range\(n\)))"),
        ],
    ),
    "flow-factory": Target(
        FlowFactory,
        "Flow-Factory-a0b2bc5",
        [
            Part("src/flow_factory/scheduler/flow_match_euler_discrete.py", "sde", "step", "logger|^raise|step_index"),
            Part("src/flow_factory/advantage/advantage_processor.py", "advantages", "compute_weighted_sum", "metrics"),
        ],
        one_in=3,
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
    "flow-grpo-loop": Target(
        FlowGrpo,
        "flow_grpo-a482878",
        [
            Part("scripts/train_sd3.py", "launch", "compute_log_prob"),
            Part("scripts/train_sd3.py", "launch", "main", _LOGGING, r"while True:\s+#+ EVAL.*"),
        ],
        one_in=3,
        launches=("scripts/multi_node/sd3/main.sh --config.train.timestep_fraction 0.7",),
    ),
    "flow-factory-loop": Target(
        FlowFactory,
        "Flow-Factory-a0b2bc5",
        [
            Part(
                "src/flow_factory/trainers/grpo.py",
                "launch",
                "start|sample|prepare_feedback|optimize",
                _LOGGING,
                "class GRPOTrainer.*class GRPOGuardTrainer",
            )
        ],
        one_in=3,
        launches=("examples/grpo/lora/sd3_5/nocfg.yaml --train.kl_beta 1",),
    ),
    "dance-grpo-loop": Target(
        DanceGrpo,
        "DanceGRPO-15cc71d",
        [Part("fastvideo/train_grpo_flux.py", "launch", "run_sample_step|grpo_one_step|train_one_step", _LOGGING)],
        one_in=3,
        launches=("scripts/finetune/finetune_flux_grpo.sh",),
    ),
}
