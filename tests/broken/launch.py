"""Lists faults that only a whole launch shows, anywhere from the job's options to its checkpoint."""

from tests.broken import fault
from tests.broken.ranks import BACKWARD

SYNC = "        engine.load(state.changed_weights(job.model))\n"
RAW_REWARDS = ("main", "sample.advantage = advantage", "sample.advantage = sample.reward")

FAULTS = [
    fault(
        "the prompt set runs out",
        "launch.runs",
        ("main", "prompt_set[group % len(prompt_set)]", "prompt_set[group]"),
    ),
    fault(
        "a rank skips a micro-batch at advantage 0",
        "launch.same-collectives",
        ("loop", BACKWARD, f"            if any(pair.advantage for pair in batch):\n    {BACKWARD}"),
    ),
    fault("the seeds of two groups overlap", "launch.groups", ("main", "group * size + member", "group + member")),
    fault(
        "LoRA's rank and alpha are swapped",
        "launch.options",
        ("main", "options.lora_rank, options.lora_alpha)", "int(options.lora_alpha), options.lora_rank)"),
    ),
    fault(
        "each step trains on the first one's pairs",
        "launch.trains-once",
        ("schedule", "first = step * pairs_per_step", "first = 0"),
    ),
    fault(
        "the text is cut at 256 tokens",
        "launch.on-policy",
        (
            "loop",
            "    one_sample = all(",
            "    texts = [replace(t, embeds=t.embeds[:256], length=min(t.length, 256)) for t in texts]\n"
            "    one_sample = all(",
        ),
    ),
    fault("a mean in each micro-batch", "launch.layout", ("loop", "losses.sum() / pairs_per_step", "losses.mean()")),
    fault("raw rewards for advantages", "launch.gradient", RAW_REWARDS),
    fault("the KL term is subtracted", "launch.gradient", ("loop", "losses + kl_beta", "losses - kl_beta")),
    fault("the norm is not clipped", "launch.gradient", ("loop", "if max_grad_norm is not None", "if False")),
    fault(
        "the last rollout's gradient carries over",
        "launch.gradient",
        ("loop", "        job.optimizer.zero_grad()", "        step is plan[0] or job.optimizer.zero_grad()"),
    ),
    fault(
        "a step without a forward applies the last gradient again",
        "launch.gradient",
        ("loop", "    for step in plan:\n", "    job.optimizer.step()\n    for step in plan:\n"),
    ),
    fault(
        "the engine is synced only once", "launch.weight-sync", ("main", SYNC, f"        number or {SYNC.strip()}\n")
    ),
    fault(
        "the optimizer's state is not loaded",
        "launch.resume",
        ("state", '    optimizer.load_state_dict(saved["optimizer"])\n', ""),
    ),
    fault("a resumed job starts again", "launch.resume", ("state", 'return int(saved["rollouts"])', "return 0")),
]
