"""Lists faults in drawing prompts, normalising rewards and packing samples."""

from tests.broken import fault

NEVER_DROPS = (
    "packing",
    "kept = _drop_trailing(bins, rollouts, step, align)",
    'kept = len(rollouts)\n        assert len(bins) + -len(bins) % align <= len(samples), "cannot align"',
)
SHUFFLED_REPEATS = (
    "prompts",
    "            yield [(self._epoch, prompt) for prompt in rank_prompts for _ in range(self._repeats)]",
    "            repeated = shared.sample(chosen * self._repeats, len(chosen) * self._repeats)\n"
    "            yield [(self._epoch, prompt) for prompt in repeated[self._rank :: self._ranks]]",
)
SEEDED_GENERATOR = 'random.Random(f"{self._seed}/{self._epoch}")'
NO_DATA_GUARD = ("prompts", "if prompts < ranks * self._groups:", "if False:")
SLICED = ("prompts", "self._ranks * self._groups)", "self._prompts)[: self._ranks * self._groups]")

FAULTS = [
    fault("bins never split", "packing.equal-counts", ("packing", "        _split_to_align(bins, align)\n", "")),
    fault("pipeline ignored", "packing.aligned", ("packing", "align *= case.group_size", "pass")),
    fault(
        "aligned with empty bins", "packing.non-empty", ("packing", "half = len(fullest) // 2", "half = len(fullest)")
    ),
    fault("split bins keep their copy", "packing.conserves", ("packing", "        del fullest[half:]\n", "")),
    fault(
        "steps overlap",
        "packing.conserves",
        ("packing", "rollouts[step * size : (step + 1) * size]", "rollouts[step : step + size]"),
    ),
    fault(
        "rollouts sorted by id",
        "packing.whole-rollouts",
        ("packing", "for rollout in case.rollout_ids}", "for rollout in sorted(case.rollout_ids)}"),
    ),
    fault("cap off by one", "packing.cap", ("packing", "<= cap)", "<= cap + 1)")),
    fault("asserts where it could drop", "packing.reachable packing.actionable-refusal", NEVER_DROPS),
    fault("context parallel ignored", "packing.minimal-drop", ("packing", " * case.context_parallel", "")),
    fault(
        "static bins split to align",
        "packing.reachable",
        (
            "packing",
            "    if len(bins) % align:",
            "    if len(bins) + -len(bins) % align <= len(samples):\n        _split_to_align(bins, align)\n    else:",
        ),
    ),
    fault(
        "floors the sample count",
        "packing.minimal-drop",
        ("packing", "while count < len(bins) + -len(bins) % align:", "while count % align:"),
    ),
    fault(
        "configured step size",
        "packing.step-size",
        ("packing", "range(case.ranks)], kept)", "range(case.ranks)], len(rollouts))"),
    ),
    fault("drop logged as debug", "packing.announces-drop", ("packing", "logger.warning", "logger.debug")),
    fault("indices from 1", "prompts.batch-size", ("prompts", "range(self._prompts)", "range(1, self._prompts + 1)")),
    fault(
        "each rank its own seed",
        "prompts.repeats",
        ("prompts", SEEDED_GENERATOR, 'random.Random(f"{self._seed + self._rank}/{self._epoch}")'),
    ),
    fault("repeats shuffled across ranks", "prompts.one-rank", SHUFFLED_REPEATS),
    fault("global generator", "prompts.deterministic", ("prompts", SEEDED_GENERATOR, "random")),
    fault("tags stuck at 0", "prompts.deterministic", ("prompts", "(self._epoch, prompt)", "(0, prompt)")),
    fault("epoch not in the seed", "prompts.varies", ("prompts", SEEDED_GENERATOR, "random.Random(self._seed)")),
    fault("seed ignored", "prompts.varies", ("prompts", SEEDED_GENERATOR, "random.Random(self._epoch)")),
    fault("groups cut short", "prompts.guards", ("prompts", "if batch_size % repeats:", "if False:")),
    fault("short data unchecked", "prompts.guards", NO_DATA_GUARD, SLICED),
    fault("no epoch tags", "prompts.prefetch", ("prompts", "(self._epoch, prompt)", "prompt")),
    fault("population std", "advantages.oracle", ("advantages", "(count - 1).clamp(min=1)", "count")),
    fault("eps under the root", "advantages.oracle", ("advantages", "(std + _EPS)", "(std**2 + _EPS**2).sqrt()")),
    fault(
        "batch mean",
        "advantages.isolation",
        ("advantages", "values - group_sum(values) / count", "values - values.nanmean()"),
    ),
    fault("groups taken as adjacent", "advantages.labels", ("advantages", ".unique(", ".unique_consecutive(")),
    fault(
        "nominal group size",
        "advantages.ragged",
        ("advantages", "count = group_sum(torch.ones_like(values))", "count = torch.bincount(group).max()"),
    ),
    fault(
        "a missing reward counts as 0",
        "advantages.finite",
        ("advantages", "torch.nan if reward is None", "0 if reward is None"),
    ),
    fault("NaN in the mean", "advantages.finite", ("advantages", "torch.where(known, terms, 0.0)", "terms")),
    fault(
        "fp32 with a tiny eps",
        "advantages.constant-group",
        ("advantages", "torch.float64", "torch.float32"),
        ("advantages", "_EPS = 1e-4", "_EPS = 1e-8"),
    ),
]
