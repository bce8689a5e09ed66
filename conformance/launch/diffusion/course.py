"""Checks what changes over the steps of a job: its learning rate, the average of its weights, and its SDE window."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import Held, LaunchSeen, RunSeen
from trainconform.contract.lazy import torch
from trainconform.fixtures.sweeps.trial import Violation
from trainconform.reference.update import scheduled_rate

# How far an average may be from a mixture of the weights, as a share of how far those have come.
_ROUNDING = 0.01


def require_the_schedule(seen: LaunchSeen) -> bool:
    """Gives False if the options ask for a schedule whose formula is not known."""
    recipe, updates = seen.exact.recipe, [update for rollout in seen.exact.rounds for update in rollout.updates]
    if recipe.learning_rate_is_constant or not recipe.learning_rate:
        return True
    rates = [max(float(group["lr"]) for group in update.groups) for update in updates]
    if len(rates) > 1 and not any(rates):
        summary = "the learning rate has been 0 throughout"
        raise Violation(summary, kind="no-rate", expected="a positive one", got=0, line=updates[-1].line)
    if recipe.schedule is None:
        return False
    length = recipe.schedule_steps or recipe.rollouts * recipe.steps
    for number, rate in enumerate(rates):
        share = scheduled_rate(number, length, recipe.warmup_steps, recipe.schedule, recipe.final_rate_share)
        if not math.isclose(rate, owed := share * recipe.learning_rate, rel_tol=1e-4, abs_tol=1e-12):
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


def _vector(tensors: Mapping[str, torch.Tensor], names: Sequence[str]) -> torch.Tensor:
    return torch.cat([tensors[name].flatten() for name in names]).double()


def _shares_of_steps(run: RunSeen, decoding: Held) -> list[float] | None:
    """How much of each step so far the weights hold. None if they are no mixture of those that the model has had."""
    names, first = list(decoding.weights), run.rounds[0].seen.weights.tensors
    afters = [update.after.tensors for rollout in run.rounds for update in rollout.updates][: decoding.steps_before]
    history = torch.stack([_vector(tensors, names) for tensors in (first, *afters)])
    moves, way = history.diff(dim=0), _vector(decoding.weights, names) - history[0]
    sizes = moves.norm(dim=1)
    moves = moves[sizes > _ROUNDING * sizes.max()]
    if not way.isfinite().all():
        return None
    shares = torch.linalg.lstsq(moves.T, way[:, None], driver="gelsd").solution[:, 0] if len(moves) else way[:0]
    # An average holds all of the first weights, and of each step at most as much as of the one before.
    falls = torch.cat([torch.ones(1), shares, torch.zeros(1)]).diff().max() < _ROUNDING
    is_explained = (way - shares @ moves).norm() <= 2 * _ROUNDING * sizes.max() + 1e-6 * history[0].norm()
    return shares.tolist() if falls and is_explained else None


def require_averages(run: RunSeen) -> bool:
    """Judges the weights on which the job samples or evaluates. True if that was after its EMA was due to move."""
    was_due = False
    swapped = [held for rollout in run.rounds for held in rollout.swapped_in] if run.recipe.ema_kl_beta else []
    for number, decoding in enumerate([*run.decodings, *swapped]):
        when = f"after {plural(decoding.steps_before, 'step')}"
        if (shares := _shares_of_steps(run, decoding)) is None:
            raise Violation(
                f"{when}, it runs its model on weights that are no average of those it has trained",
                kind="no-average",
                expected="the weights as they are, or an average of those so far",
                got="others",
                blame="the update of its EMA is wrong",
                line=decoding.line,
            )
        due = run.recipe.ema_steps
        is_due = number < len(run.decodings) and due is not None and decoding.steps_before >= due
        if is_due and shares and shares[0] < 1e-5:
            raise Violation(
                f"{when}, its EMA still has the first weights",
                kind="idle-average",
                expected="an average that follows the trained weights",
                got="the first weights",
                blame="the EMA is never stepped, or is stepped on a copy",
                line=decoding.line,
            )
        # A rollout's own samples are made on the weights as they are, and show nothing of the EMA.
        was_due |= is_due and min(shares, default=1) < 1 - _ROUNDING
    return was_due


def require_a_moving_window(seen: LaunchSeen) -> None:
    """A window that has stayed in the exact run may have done so by chance, so a long run has the last word."""
    if (run := seen.long) is None or run.raised or run.stuck:
        return
    if run.recipe.window_moves and seen.exact.has_one_window and run.has_one_window:
        rollout = run.rounds[0]
        raise Violation(
            "the SDE window never moves",
            kind="fixed-window",
            expected=f"steps that are drawn anew from {list(run.recipe.sde_candidates or ())}",
            got=f"steps {rollout.seen.samples[0].steps} in all {len(run.rounds)} rollouts",
            evidence=rollout.seen.samples[0].steps,
            blame="its random generator has the same seed in every rollout",
            line=rollout.line,
        )
