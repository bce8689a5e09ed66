"""Lists faults that show only where two features meet, on a later rollout, or at a larger size."""

from tests.broken import fault

# These are pieces of the reference trainer's source, at which the faults below are planted.
ZERO_GRAD = "        job.optimizer.zero_grad()\n"
LOSSES = "            losses = _losses("
AFTER_DT = "    # At sigma 1"
START_OF_PACK = "    samples_of: dict"
AFTER_TABLES = "    pairs_per_step, extra"
HALVES = "positive, negative = both.chunk(2)"
AFTER_NEGATIVES = "    if job.joint_guidance:"

FAULTS = [
    fault(
        "every micro-batch gets the first one's negatives",
        "gradient.features",
        (
            "loop",
            AFTER_NEGATIVES,
            f"    negatives = job.kept.setdefault((job.rollout, len(batch)), negatives)\n{AFTER_NEGATIVES}",
        ),
    ),
    fault(
        "in bf16 the negative side is detached",
        "gradient.features",
        (
            "loop",
            "    return guidance.combine(",
            "    negative = negative if negative.dtype == torch.float32 else negative.detach()\n"
            "    return guidance.combine(",
        ),
    ),
    fault(
        "a joint batch is halved at the nominal size",
        "gradient.features",
        ("loop", HALVES, "positive, negative = both[: len(batch)], both[-job.micro_batch_size :][: len(batch)]"),
    ),
    fault(
        "the last rollout's gradient carries over",
        "gradient.features ranks.gradient",
        ("loop", ZERO_GRAD, f"        if step is not plan[0]:\n    {ZERO_GRAD}"),
    ),
    fault(
        "the first rollout's sigmas are kept",
        "gradient.features",
        ("loop", AFTER_TABLES, f'    sigmas = job.kept.setdefault("sigmas", sigmas)\n{AFTER_TABLES}'),
    ),
    fault(
        "texts are cached by their place in the shard",
        "gradient.features",
        (
            "loop",
            AFTER_TABLES,
            "    for index, pair in enumerate(shard.pairs):\n"
            f"        pair.positive = job.kept.setdefault(index, pair.positive)\n{AFTER_TABLES}",
        ),
    ),
    fault(
        "pairs of advantage 0 are left out of the mean",
        "gradient.features",
        ("loop", "/ pairs_per_step)", "/ max(1, sum(shard.pairs[i].advantage != 0 for part in step for i in part)))"),
    ),
    fault(
        "a rank skips a micro-batch whose advantages are all 0",
        "ranks.same-collectives",
        ("loop", LOSSES, f"            if not any(pair.advantage for pair in batch): continue\n{LOSSES}"),
    ),
    fault(
        "the SDE step runs in its inputs' dtype",
        "sde.log-prob",
        ("sde", AFTER_DT, f"    sigma, dt = sigma.to(step.latent.dtype), dt.to(step.latent.dtype)\n{AFTER_DT}"),
    ),
    fault(
        "the loop keeps the log-prob in the forward's dtype",
        "gradient.bf16",
        ("loop", "sde.log_prob(step, next_latent)", "sde.log_prob(step, next_latent).to(job.forward_dtype)"),
    ),
    fault(
        "old log-probs are moved in the forward's dtype",
        "gradient.bf16",
        (
            "loop",
            "pair.old_log_prob for pair in batch]).to(job.device",
            "pair.old_log_prob for pair in batch]).to(job.device, job.forward_dtype",
        ),
    ),
    fault(
        "text is cut at 256 tokens",
        "conditioning.collate conditioning.padding",
        ("conditioning", "text.embeds[: text.length] for text", "text.embeds[: text.length][:256] for text"),
    ),
    fault(
        "a micro-batch is cut at 15 pairs",
        "gradient.oracle",
        ("loop", "for index in indices]", "for index in indices[:15]]"),
    ),
    fault(
        "ranks are ordered by name",
        "split.layout",
        ("pairs", "for rank in range(ranks)]", "for rank in sorted(range(ranks), key=str)]"),
    ),
    fault(
        "prompts are dealt by the rank within a node of 8",
        "prompts.repeats",
        ("prompts", "chosen[self._rank ::", "chosen[self._rank % 8 ::"),
    ),
    fault(
        "labels pass through fp32",
        "advantages.oracle",
        ("advantages", "torch.tensor(groups)", "torch.tensor(groups).float()"),
    ),
    fault(
        "rollout ids pass through fp32",
        "packing.reachable",
        (
            "packing",
            START_OF_PACK,
            "    import dataclasses, torch\n"
            "    case = dataclasses.replace(case, rollout_ids=torch.tensor(case.rollout_ids).float().tolist())\n"
            + START_OF_PACK,
        ),
    ),
    fault(
        "bins are balanced after they are counted",
        "packing.cap",
        (
            "packing",
            "        _split_to_align(bins, align)\n",
            "        _split_to_align(bins, align)\n"
            "        longest_first = sorted(sum(bins, []), key=lambda sample: -case.lengths[sample])\n"
            "        bins = [[] for _ in bins]\n"
            "        for sample in longest_first:\n"
            "            min(bins, key=lambda held: sum(case.lengths[index] for index in held)).append(sample)\n",
        ),
    ),
]
