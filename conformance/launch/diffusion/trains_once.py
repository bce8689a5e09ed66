"""Judges `launch.trains-once` for a diffusion job: each sample is trained on as often as the options say.

A sample that is dropped wastes its rollout, and one that is repeated counts twice. Under GRPO, the module `pairs`
counts each denoising step of each sample. Under any other objective, this module counts the rows of the trained
forwards that came from each sample. The number of optimizer steps is checked for both.
"""

from __future__ import annotations

import statistics
from collections import Counter

from trainconform.conformance.judging import drops
from trainconform.conformance.launch.diffusion import pairs
from trainconform.conformance.launch.diffusion.advantages import with_advantages
from trainconform.conformance.launch.diffusion.rounds import (
    finished_rollouts,
    locating_violations,
    skip_if_model_is_frozen,
)
from trainconform.conformance.launch.diffusion.rows import STRANGE_ROWS, TrainedRow, has_strange_rows, trained_rows
from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.policies import Launch
from trainconform.fixtures.sweeps.trial import NotCovered, Violation


def _require_step_count(launch: LaunchSeen, rollout: Round) -> None:
    if len(rollout.updates) != rollout.seen.recipe.steps:
        raise Violation(
            f"the optimizer steps are not those of {launch.option('steps')}",
            kind="step-count",
            expected=rollout.seen.recipe.steps,
            got=len(rollout.updates),
            line=rollout.updates[-1].line if rollout.updates else None,
        )


def _require_equal_row_counts(run: RunSeen, rollout: Round, rows: list[TrainedRow]) -> None:
    """Requires that each sample is in as many rows as the options say, or else in as many as most samples are."""
    recipe = run.recipe
    # A row of pure noise could be that of any sample of its prompt, and then a whole group is counted together.
    counts_by_sample = all(row.source.is_certain for row in rows)
    keys = [number if counts_by_sample else sample.prompt for number, sample in enumerate(rollout.seen.samples)]
    sample_counts = Counter(keys)
    row_counts = Counter(keys[row.source.sample] for row in rows)
    rows_per_sample = {key: row_counts[key] / samples for key, samples in sample_counts.items()}
    if counts_by_sample and run.declared.policy(Launch).zero_advantages == "left-out":
        # This trainer may leave out a sample whose advantage is 0.
        advantaged_samples = with_advantages(run, rollout).samples
        rows_per_sample = {
            key: count for key, count in rows_per_sample.items() if count or advantaged_samples[int(key)].advantage
        }
    expected_rows = (
        recipe.trained_steps * recipe.passes if recipe.trained_steps else statistics.mode(rows_per_sample.values())
    )
    wrong_keys = [key for key, count in rows_per_sample.items() if count != expected_rows]
    if not wrong_keys:
        return
    # A trainer may drop whole samples if it prints a warning that says how many.
    if all(rows_per_sample[key] == 0 for key in wrong_keys):
        dropped_per_pass = sum(sample_counts[key] * expected_rows for key in wrong_keys) / recipe.passes
        if drops.is_announced(
            int(dropped_per_pass),
            drops.announcements(rollout.warnings),
            remainder=0,
            pairs_per_sample=int(expected_rows),
        ):
            return
    subject = f"sample {wrong_keys[0]}" if counts_by_sample else f"a sample of {wrong_keys[0]!r}"
    raise Violation(
        f"{subject} is not trained on its share of timesteps",
        kind="share-of-steps",
        expected=plural(int(expected_rows), "row"),
        got=f"{rows_per_sample[wrong_keys[0]]:g}",
        evidence=sorted(rows_per_sample[key] for key in wrong_keys),
        line=rows[0].forward.line,
    )


def require_each_sample_once(launch: LaunchSeen) -> None:
    """Checks each rollout's number of optimizer steps, and how often each of its samples was trained on."""
    skip_if_model_is_frozen(launch, "which samples are trained")
    has_counted_all = True
    for run, rollout in finished_rollouts(launch):
        with locating_violations(launch, run, rollout, stage="steps"):
            _require_step_count(launch, rollout)
        if run.recipe.is_grpo:
            pairs.require_each_pair_once(launch, run, rollout)
            continue
        steps = rollout.seen.steps
        rows = [row for step in steps for row in trained_rows(run, rollout, step.forwards) if row.has_a_prompt]
        if has_strange_rows(steps) or not rows:
            has_counted_all = False
        elif run.recipe.trains_every_sample:
            with locating_violations(launch, run, rollout, stage="ranks"):
                _require_equal_row_counts(run, rollout, rows)
    if not has_counted_all:
        raise NotCovered(STRANGE_ROWS)
