"""Lists faulty edits of verl at commit 1dda039, each as (file under verl/, old text, new text)."""

LORA = "examples/tuning/lora/run_qwen3_8b_fsdp.sh"
_ENGINE, _TRAINER = "workers/engine/fsdp/transformer_impl.py", "trainer/ppo/v1/trainer_base.py"

# Each with the one law that it breaks.
MISTAKES = {
    "mask-shifted": (
        "launch.same-tokens",
        (
            "experimental/agent_loop/single_turn_agent_loop.py",
            "=response_mask[: self.response_length]",
            "=[0, *response_mask[:-1]][: self.response_length]",
        ),
    ),
    "no-generation-prompt": (
        "launch.prompt",
        (
            "utils/tokenizer/continuous_token.py",
            "(messages, add_generation_prompt=True, tools=tools)",
            "(messages, add_generation_prompt=False, tools=tools)",
        ),
    ),
    "reference-keeps-its-adapter": (
        "launch.reference",
        (_TRAINER, '["no_lora_adapter"] = True', '["no_lora_adapter"] = False'),
    ),
    "weights-not-synced": (
        "launch.weight-sync",
        (
            "trainer/ppo/v1/trainer_sync.py",
            "            self.checkpoint_manager.update_weights(self.global_steps)",
            "            self.checkpoint_manager.wake_up_replicas()",
        ),
    ),
    "loader-not-restored": (
        "launch.resume",
        (_TRAINER, "self.train_dataloader.load_state_dict(dataloader_state_dict)", "pass"),
    ),
    "schedule-by-micro-batch": (
        "launch.update",
        (_ENGINE, "  loss.backward()\n", "  loss.backward()\n                    self.lr_scheduler.step()\n"),
    ),
    "clipping-off": (
        "launch.update",
        (_ENGINE, "clip_grad_norm_(self.optimizer_config.clip_grad)", "clip_grad_norm_(float('inf'))"),
    ),
}
