"""Judges `launch.update` for a diffusion job: a step takes the sum of its backward passes, at its schedule's rate."""

from __future__ import annotations

import math

from trainconform.conformance.judging.tolerance import DRIFTS
from trainconform.conformance.launch.diffusion.averages import require_averages
from trainconform.conformance.launch.diffusion.replay import compare_with_backward_passes
from trainconform.conformance.launch.diffusion.rounds import rounds, within
from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.recipe import ANOTHER_NETWORK
from trainconform.fixtures.sweeps.trial import Remark, Violation, part
from trainconform.reference.update import scheduled_rate


def _require_the_sum_of_passes(run: RunSeen, rollout: Round, number: int) -> None:
    step = rollout.seen.steps[number]
    if not step.forwards:
        return
    comparison = compare_with_backward_passes(run, rollout, step)
    if not comparison.holds:
        summary = f"the gradient of step {number} is not the sum of its backward passes, clipped as asked"
        cause = "it is cleared, clipped or changed between the passes, or is not reduced over the ranks"
        violation = comparison.violation(summary, cause, kind="other-sum", drift=DRIFTS["fp32"])
        violation.line = rollout.updates[number].line
        raise violation


def _require_one_gradient(rollout: Round) -> None:
    """Judges a network whose forwards are not seen. Its ranks must agree on a gradient that is finite and not zero."""
    for number, (step, update) in enumerate(zip(rollout.seen.steps, rollout.updates, strict=True)):
        first, *rest = step.gradients
        if not (first.isfinite().all() and first.any()):
            raise Violation(
                f"step {number} has no gradient to learn from",
                kind="no-gradient",
                expected="a finite one that is not zero",
                got="zeros" if first.isfinite().all() else "NaN or infinity",
                line=update.line,
            )
        difference = max(((gradient - first).norm() / first.norm() for gradient in rest), default=0.0)
        if difference > 1e-4:
            raise Violation(
                f"the ranks hold different gradients in step {number}",
                kind="ranks-differ",
                expected="one gradient, reduced over the ranks",
                got=f"a relative difference of {difference:.2g}",
                evidence="unreduced",
                blame="the forward bypasses the wrapper that reduces it, as through `.module`",
                line=update.line,
            )


def _require_the_schedule(run: RunSeen) -> bool:
    """Returns False if the options ask for a schedule whose formula is not known."""
    recipe = run.recipe
    if recipe.learning_rate_is_constant or not recipe.learning_rate:
        return True
    updates = [update for rollout in run.rounds for update in rollout.updates]
    rates = [max(float(group["lr"]) for group in update.groups) for update in updates]
    if len(rates) > 1 and not any(rates):
        summary = "the learning rate has been 0 throughout"
        raise Violation(summary, kind="no-rate", expected="a positive one", got=0, line=updates[-1].line)
    if recipe.schedule is None:
        return False
    length = recipe.schedule_steps or recipe.rollouts * recipe.steps
    for number, rate in enumerate(rates):
        share = scheduled_rate(number, length, recipe.warmup_steps, recipe.schedule, recipe.final_rate_share)
        owed = share * recipe.learning_rate
        if not math.isclose(rate, owed, rel_tol=1e-4, abs_tol=1e-12):
            raise Violation(
                f"the learning rate of step {number} is not that of its schedule",
                kind="schedule",
                expected=f"{owed:.4g}: {recipe.schedule}, after a warm-up of {plural(recipe.warmup_steps, 'step')}",
                got=f"{rate:.4g}",
                evidence=[float(f"{rate:.4g}") for rate in rates],
                blame="the schedule is stepped too often or never, or its formula is another",
                line=updates[number].line,
            )
    return True


def require_updates(seen: LaunchSeen) -> Remark:
    recipe = seen.exact.recipe
    for run, rollout in rounds(seen):
        # Under GRPO, launch.gradient holds the step against the oracle's, which shows more.
        if run is not seen.exact or recipe.is_grpo:
            continue
        for number in range(len(rollout.seen.steps)):
            with within(seen, run, rollout, "steps"), part(number):
                _require_the_sum_of_passes(run, rollout, number)
        if recipe.algorithm == ANOTHER_NETWORK:
            with within(seen, run, rollout, "steps"):
                _require_one_gradient(rollout)
    unjudged = {}
    with within(seen, seen.exact, None, "steps"):
        if not _require_the_schedule(seen.exact):
            unjudged[seen.option("learning_rate")] = "it follows a schedule whose formula the suite does not know"
    has_seen_the_ema = False
    for run in filter(None, (seen.exact, seen.long)):
        with within(seen, run, None, "weight sync"):
            has_seen_the_ema |= require_averages(run)
    if has_seen_the_ema:
        unjudged["the EMA's decay"] = "any average of the weights so far passes"
    elif recipe.ema_steps is not None:
        unjudged["the EMA"] = "no image was seen to be made on it"
    summary = "each rate is its schedule's, and images are made on weights that it has trained"
    return Remark(0, summary, unjudged=unjudged)
