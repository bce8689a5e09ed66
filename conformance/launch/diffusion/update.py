"""Judges `launch.update` for a diffusion job, with checks of the optimizer step that need no formula of the loss.

- A step's gradient is the sum of its backward passes, reduced over the ranks and clipped as the options ask.
- Each step's learning rate is that of its schedule.
- Images are made with the trained weights or an EMA of them, which `averages` checks.
"""

from __future__ import annotations

import math

from trainconform.conformance.judging.tolerance import DRIFTS
from trainconform.conformance.launch.diffusion.averages import require_averages
from trainconform.conformance.launch.diffusion.replay import compare_with_backward_passes
from trainconform.conformance.launch.diffusion.rounds import finished_rollouts, locating_violations
from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.recipe import ANOTHER_NETWORK
from trainconform.fixtures.sweeps.trial import Remark, Violation, part
from trainconform.reference.update import scheduled_rate


def _require_the_sum_of_passes(run: RunSeen, rollout: Round, step_number: int) -> None:
    step = rollout.seen.steps[step_number]
    if not step.forwards:
        return
    comparison = compare_with_backward_passes(run, rollout, step)
    if not comparison.holds:
        summary = f"the gradient of step {step_number} is not the sum of its backward passes, clipped as asked"
        cause = "it is cleared, clipped or changed between the passes, or is not reduced over the ranks"
        violation = comparison.violation(summary, cause, kind="other-sum", drift=DRIFTS["fp32"])
        violation.line = rollout.updates[step_number].line
        raise violation


def _require_same_gradient_on_all_ranks(rollout: Round) -> None:
    """Requires that the ranks agree on a gradient that is finite and not zero.

    This is all that can be checked if the job trains another network than the diffusion model, since the suite does not
    see that network's forwards.
    """
    for step_number, (step, update) in enumerate(zip(rollout.seen.steps, rollout.updates, strict=True)):
        first, *rest = step.gradients
        if not (first.isfinite().all() and first.any()):
            raise Violation(
                f"step {step_number} has no gradient to learn from",
                kind="no-gradient",
                expected="a finite one that is not zero",
                got="zeros" if first.isfinite().all() else "NaN or infinity",
                line=update.line,
            )
        difference = max(((gradient - first).norm() / first.norm() for gradient in rest), default=0.0)
        if difference > 1e-4:
            raise Violation(
                f"the ranks hold different gradients in step {step_number}",
                kind="ranks-differ",
                expected="one gradient, reduced over the ranks",
                got=f"a relative difference of {difference:.2g}",
                evidence="unreduced",
                blame="the forward bypasses the wrapper that reduces it, as through `.module`",
                line=update.line,
            )


def _require_the_schedule(run: RunSeen) -> bool:
    """Requires that each step has the learning rate of its schedule. `launch.options` judges a constant rate.

    Returns False if the options ask for a schedule whose formula is not known.
    """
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
    schedule_steps = recipe.schedule_steps or recipe.rollouts * recipe.steps
    for step_number, rate in enumerate(rates):
        share_of_peak = scheduled_rate(
            step_number, schedule_steps, recipe.warmup_steps, recipe.schedule, recipe.final_rate_share
        )
        expected_rate = share_of_peak * recipe.learning_rate
        if not math.isclose(rate, expected_rate, rel_tol=1e-4, abs_tol=1e-12):
            warmup = plural(recipe.warmup_steps, "step")
            raise Violation(
                f"the learning rate of step {step_number} is not that of its schedule",
                kind="schedule",
                expected=f"{expected_rate:.4g}: {recipe.schedule}, after a warm-up of {warmup}",
                got=f"{rate:.4g}",
                evidence=[float(f"{rate:.4g}") for rate in rates],
                blame="the schedule is stepped too often or never, or its formula is another",
                line=updates[step_number].line,
            )
    return True


def require_updates(launch: LaunchSeen) -> Remark:
    recipe = launch.exact.recipe
    for run, rollout in finished_rollouts(launch):
        # The sum of the passes is checked in fp32 only. GRPO does not need it, since `launch.gradient` compares its
        # whole gradient with the oracle's, which shows more.
        if run is not launch.exact or recipe.is_grpo:
            continue
        for step_number in range(len(rollout.seen.steps)):
            with locating_violations(launch, run, rollout, stage="steps"), part(step_number):
                _require_the_sum_of_passes(run, rollout, step_number)
        if recipe.algorithm == ANOTHER_NETWORK:
            with locating_violations(launch, run, rollout, stage="steps"):
                _require_same_gradient_on_all_ranks(rollout)
    unjudged = {}
    with locating_violations(launch, launch.exact, stage="steps"):
        is_schedule_known = _require_the_schedule(launch.exact)
        if not is_schedule_known:
            unjudged[launch.option("learning_rate")] = "it follows a schedule whose formula the suite does not know"
    has_seen_the_ema = False
    for run in filter(None, (launch.exact, launch.long)):
        with locating_violations(launch, run, stage="weight sync"):
            has_seen_the_ema |= require_averages(run)
    if has_seen_the_ema:
        unjudged["the EMA's decay"] = "any average of the weights so far passes"
    elif recipe.ema_steps is not None:
        unjudged["the EMA"] = "no image was seen to be made on it"
    summary = "each rate is its schedule's, and images are made on weights that it has trained"
    return Remark(0, summary, unjudged=unjudged)
