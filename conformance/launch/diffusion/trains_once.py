"""Judges `launch.trains-once` for a diffusion job: each sample is trained on as often as the options say.

Under GRPO each pair is counted, which `pairs` does. Under any other objective, the rows of each sample are.
"""

from __future__ import annotations

import statistics
from collections import Counter

from trainconform.conformance.judging import drops
from trainconform.conformance.launch.diffusion import pairs
from trainconform.conformance.launch.diffusion.advantages import with_advantages
from trainconform.conformance.launch.diffusion.rounds import rounds, skip_if_model_is_frozen, within
from trainconform.conformance.launch.diffusion.rows import STRANGE_ROWS, TrainedRow, has_strange_rows, trained_rows
from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.policies import Launch
from trainconform.fixtures.sweeps.trial import NotCovered, Violation


def _require_step_count(seen: LaunchSeen, rollout: Round) -> None:
    if len(rollout.updates) != rollout.seen.recipe.steps:
        raise Violation(
            f"the optimizer steps are not those of {seen.option('steps')}",
            kind="step-count",
            expected=rollout.seen.recipe.steps,
            got=len(rollout.updates),
            line=rollout.updates[-1].line if rollout.updates else None,
        )


def _require_equal_row_counts(run: RunSeen, rollout: Round, rows: list[TrainedRow]) -> None:
    """Requires that each sample is in as many rows as the options say, or else in as many as most samples are."""
    recipe = run.recipe
    # A row of pure noise could be that of any sample of its prompt, and then a whole group is counted together.
    by_sample = all(row.source.is_certain for row in rows)
    keys = [number if by_sample else sample.prompt for number, sample in enumerate(rollout.seen.samples)]
    sample_counts = Counter(keys)
    row_counts = Counter(keys[row.source.sample] for row in rows)
    rows_each = {key: row_counts[key] / samples for key, samples in sample_counts.items()}
    if by_sample and run.declared.policy(Launch).zero_advantages == "left-out":
        advantaged = with_advantages(run, rollout).samples
        rows_each = {key: count for key, count in rows_each.items() if count or advantaged[int(key)].advantage}
    owed = recipe.trained_steps * recipe.passes if recipe.trained_steps else statistics.mode(rows_each.values())
    wrong = [key for key, count in rows_each.items() if count != owed]
    if not wrong:
        return
    if all(rows_each[key] == 0 for key in wrong):
        lost = sum(sample_counts[key] * owed for key in wrong) / recipe.passes
        if drops.is_announced(
            int(lost), drops.announcements(rollout.warnings), remainder=0, pairs_per_sample=int(owed)
        ):
            return
    subject = f"sample {wrong[0]}" if by_sample else f"a sample of {wrong[0]!r}"
    raise Violation(
        f"{subject} is not trained on its share of timesteps",
        kind="share-of-steps",
        expected=plural(int(owed), "row"),
        got=f"{rows_each[wrong[0]]:g}",
        evidence=sorted(rows_each[key] for key in wrong),
        line=rows[0].forward.line,
    )


def require_each_sample_once(seen: LaunchSeen) -> None:
    skip_if_model_is_frozen(seen, "which samples are trained")
    has_counted_all = True
    for run, rollout in rounds(seen):
        with within(seen, run, rollout, "steps"):
            _require_step_count(seen, rollout)
        if run.recipe.is_grpo:
            pairs.require_each_pair_once(seen, run, rollout)
            continue
        steps = rollout.seen.steps
        rows = [row for step in steps for row in trained_rows(run, rollout, step.forwards) if row.has_a_prompt]
        if has_strange_rows(steps) or not rows:
            has_counted_all = False
        elif run.recipe.trains_every_sample:
            with within(seen, run, rollout, "ranks"):
                _require_equal_row_counts(run, rollout, rows)
    if not has_counted_all:
        raise NotCovered(STRANGE_ROWS)
