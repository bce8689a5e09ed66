"""Lists faults in flattening rollouts into train pairs, and in dividing the pairs among ranks and micro-batches."""

from tests.broken import fault

BOUNDS = "bounds = [(rank * share, (rank + 1) * share) for rank in range(ranks)]"
LAST_RANK_TAKES_THE_REST = ("pairs", BOUNDS, f"{BOUNDS}\n    bounds[-1] = bounds[-1][0], len(payload.pairs)")
RETURN_PAYLOAD = "return Payload(pairs, first.timesteps, first.sigmas)"

FAULTS = [
    fault(
        "skips the last step",
        "flatten.complete",
        (
            "pairs",
            "pairs.append(TrainPair(rollout, step))",
            "pairs += [TrainPair(rollout, step)] * (step < max(1, len(rollout.timesteps) - 1))",
        ),
    ),
    fault("all samples use the first's steps", "flatten.complete", ("pairs", "in rollout.steps:", "in first.steps:")),
    fault(
        "step-major",
        "flatten.order",
        ("pairs", RETURN_PAYLOAD, f"pairs.sort(key=lambda pair: pair.step)\n    {RETURN_PAYLOAD}"),
    ),
    fault(
        "sorted by sample index",
        "flatten.order",
        ("pairs", RETURN_PAYLOAD, f"pairs.sort(key=lambda pair: pair.sample_index)\n    {RETURN_PAYLOAD}"),
    ),
    fault(
        "log-prob by place in the selection",
        "flatten.alignment",
        ("pairs", "rollout.log_probs[step]", "rollout.log_probs[rollout.steps.index(step)]"),
    ),
    fault(
        "next latent stored in half precision",
        "flatten.alignment",
        ("pairs", "latents[step + 1]", "latents[step + 1].half()"),
    ),
    fault("raw reward as advantage", "flatten.advantage", ("pairs", "= rollout.advantage", "= rollout.reward")),
    fault(
        "sigmas left behind",
        "flatten.scheduler",
        ("pairs", RETURN_PAYLOAD, "return Payload(pairs, first.timesteps, None)"),
    ),
    fault(
        "only timesteps are compared",
        "flatten.mixed-schedules",
        ("pairs", " and _same(rollout.sigmas, first.sigmas)", ""),
    ),
    fault(
        "samples of another schedule are left out",
        "flatten.mixed-schedules",
        ("pairs", 'raise ValueError(f"rollout {position} has another schedule than rollout 0")', "continue"),
    ),
    fault("empty batch accepted", "flatten.guards", ("pairs", "if not pairs:", "if False:")),
    fault(
        "step range unchecked",
        "flatten.clear-errors",
        ("pairs", "if not 0 <= step < len(rollout.timesteps):", "if False:"),
    ),
    fault("sigmas always rebuilt", "sigmas.stored", ("pairs", "if payload.sigmas is not None:", "if False:")),
    fault("1000 written out", "sigmas.fallback", ("pairs", "/ num_train_timesteps", "/ 1000")),
    fault(
        "default schedule",
        "sigmas.guards",
        (
            "pairs",
            'raise ValueError("the payload has no timesteps")',
            "payload.timesteps = torch.linspace(1000, 100, 10)",
        ),
    ),
    fault("last rank takes the rest", "split.equal split.conserves schedule.equal-counts", LAST_RANK_TAKES_THE_REST),
    fault(
        "drops the first pairs",
        "split.conserves",
        ("pairs", "(rank * share, (rank + 1) * share)", "(extra + rank * share, extra + (rank + 1) * share)"),
    ),
    fault(
        "strided",
        "split.layout",
        ("pairs", "payload.pairs[start:stop]", "payload.pairs[start // share : share * ranks : ranks]"),
    ),
    fault("drop logged as info", "split.announces-drop", ("pairs", "logger.warning", "logger.info")),
    fault("always warns", "split.announces-drop", ("pairs", "if extra:", "if True:")),
    fault(
        "sigmas only for rank 0",
        "split.metadata",
        (
            "pairs",
            "payload.timesteps, payload.sigmas) for",
            "payload.timesteps, None if start else payload.sigmas) for",
        ),
    ),
    fault("refuses one pair a rank", "split.guards", ("pairs", "if share == 0:", "if share <= 1:")),
    fault("accepts empty shards", "split.guards", ("pairs", "if share == 0:", "if False:")),
    fault(
        "tail floored away",
        "schedule.covers",
        ("schedule", "range(first, end, size)", "range(first, end - size + 1, size)"),
    ),
    fault("relative indices", "schedule.offsets", ("schedule", "first = step * pairs_per_step", "first = 0")),
    fault(
        "short micro-batch first",
        "schedule.sizes",
        ("schedule", "range(first, end, size)])", "range(first, end, size)][::-1])"),
    ),
]
