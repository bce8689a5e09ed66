"""Judges `launch.update` for a language job, which covers all that follows the backward passes.

Each backward pass can be right and the step still wrong, as when the gradient is not cleared or not reduced over the
ranks. A step must take the sum of its passes, alike on all ranks and clipped as asked, and apply it by Adam at its
schedule's rate. None of that depends on the job's loss.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise, product

from trainconform.conformance.judging.tolerance import best_factor
from trainconform.conformance.launch.language.runs import finished, within
from trainconform.contract.language_job import JobRun, JobSeen, Step
from trainconform.contract.lazy import torch
from trainconform.contract.trace.events import Piece, is_folded
from trainconform.contract.trace.language import PolicyHeld
from trainconform.fixtures.comparisons.closeness import Tensors, distance, vectors
from trainconform.fixtures.jobs.language.rounding import is_rounding
from trainconform.fixtures.sweeps.trial import Remark, Violation
from trainconform.reference.update import AdamW, scheduled_rate

_ROUNDING = {"fp32": 1e-4, "fp16": 0.03, "bf16": 0.05}


def values_of(pieces: Mapping[str, Piece]) -> dict[str, torch.Tensor]:
    return {name: piece.values for name, piece in pieces.items()}


def sum_of_passes(step: Step) -> dict[str, torch.Tensor]:
    """Returns the sum of the step's backward passes, averaged over the ranks and without the loss scale."""
    sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(()))
    for accumulated, _, _ in step.ranks:
        for name, tensor in accumulated.sums.items():
            sums[name] = sums[name] + tensor / (len(step.ranks) * accumulated.loss_scale)
    return dict(sums)


def gain(step: Step) -> float | None:
    """Returns the factor by which that sum was multiplied on its way to the optimizer, or None if it is zero."""
    got, passes = vectors(values_of(step.ranks[0].before.gradients), sum_of_passes(step))
    return best_factor(got, passes) if passes.any() else None


def reductions(run: JobRun) -> set[int]:
    """Returns the factors that reducing over ranks may put on their mean. An unknown trainer may take their sum."""
    return {1} if run.library else {1, run.ended.ranks}


def _violation(step: Step, kind: str, summary: str, expected: object, got: object, blame: str = "") -> Violation:
    return Violation(
        f"{summary}, in step {step.number}", kind=kind, expected=expected, got=str(got), blame=blame, line=step.line
    )


def _require_alike_ranks(run: JobRun, step: Step) -> None:
    unreduced = "the gradients are not reduced over the ranks, as when a forward goes round DDP's wrapper"
    for field, blame in [("weights", ""), ("gradients", unreduced)]:
        first, *rest = vectors(*(values_of(getattr(rank.before, field)) for rank in step.ranks))
        error = max((distance(vector, first) for vector in rest), default=0)
        if error > _ROUNDING[run.precision] / 10:
            got = f"a relative difference of {error:.2g}"
            raise _violation(step, f"other-{field}", f"the ranks hold different {field}", "the same on all", got, blame)


def _require_the_sum_of_passes(run: JobRun, step: Step, previous: Step | None) -> None:
    """Requires that the optimizer's gradient is a positive multiple of that sum. The multiple is judged apart."""
    old = values_of(previous.ranks[0].before.gradients) if previous else {}
    got, passes, old_gradient = vectors(values_of(step.ranks[0].before.gradients), sum_of_passes(step), old)
    if not got.isfinite().all():
        blame = _why_not_finite(run, step)
        raise _violation(step, "not-finite", "the gradient is not finite", "finite values", "NaN or infinity", blame)
    factor = gain(step) or 0.0
    error = distance(got, factor * passes)
    if error > _ROUNDING[run.precision] or (passes.any() and factor <= 0):
        basis = torch.stack([passes, old_gradient], 1)
        explained = basis @ torch.linalg.lstsq(basis, got[:, None], driver="gelsd").solution[:, 0]
        if old_gradient.any() and distance(got, explained) < error / 10:
            kind = "stale"
            blame = "the gradient of the step before was not cleared"
        else:
            kind = "other-sum"
            blame = "the gradient is cleared, clipped or changed between the passes, or is not reduced as a whole"
        summary = "the gradient is not the sum of the step's backward passes"
        raise _violation(step, kind, summary, "each pass once", f"a relative error of {error:.2g}", blame)


def _why_not_finite(run: JobRun, step: Step) -> str:
    broken = {trained.sample for trained in step.trained if not trained.gradient.isfinite().all()}
    groups = [group for group in run.groups() if not broken.isdisjoint(group)]
    if any(len({sample.reward for sample in group}) == 1 for group in groups):
        return "a group's rewards are all equal, so its standard deviation is 0"
    return "a sample has no token left to train on" if any(sample.is_truncated for sample in broken) else ""


def _require_the_norm_limit(run: JobRun, step: Step) -> None:
    if run.options.max_grad_norm is None or not (factor := gain(step)):
        return
    norm = step.ranks[0].accumulated.norm
    right = [min(run.options.norm_limit, reduction * norm / factor) for reduction in reductions(run)]
    if not any(math.isclose(norm, value, rel_tol=10 * _ROUNDING[run.precision], abs_tol=1e-6) for value in right):
        summary = f"the gradient is not clipped as {run.options.flag('max_grad_norm')} says"
        expected = f"a norm of {right[0]:.3g}, since the passes add up to one of {norm / factor:.3g}"
        raise _violation(step, "norm", summary, expected, f"{norm:.3g}")


def _require_every_weight(step: Step) -> None:
    """Requires that each weight on which the loss depends is in the optimizer, and has a gradient there."""
    before = step.ranks[0].before
    # A forward on wrong inputs, as without its images, may leave weights unused. `launch.on-policy` reports that.
    if not all(
        is_rounding(row.error, "fp32") for trained in step.trained for row in trained.rows if row.error is not None
    ):
        return
    should_learn = [name for name, gradient in step.replayed_gradient.items() if gradient.any()]
    for name in should_learn:
        if name not in before.held:
            summary = "a weight that should learn is not in the optimizer"
            raise _violation(step, "not-held", summary, "every trainable weight", f"an optimizer without {name}")
        if name not in before.gradients:
            summary = "a weight that should learn gets no gradient"
            raise _violation(step, "no-gradient", summary, "one for every trainable weight", f"none for {name}")


def _largest_change(got: Tensors, right: Tensors, names: Iterable[str]) -> tuple[float, str]:
    changes = ((float((got[name].double() - right[name]).abs().max()), name) for name in names)
    return max(changes, default=(0.0, ""))


def _require_unchanged_between_steps(previous: Step, step: Step) -> None:
    """Compares a step's weights with those that the step before left. A frozen adapter is left to launch.reference."""
    left = values_of(previous.ranks[0].before.weights) | values_of(previous.ranks[0].after.weights)
    current = values_of(step.ranks[0].before.weights)
    trainable = step.ranks[0].before.trainable
    names = [name for name in current if name in left and (name in trainable or "lora_" not in name)]
    change, name = _largest_change(current, left, names)
    if change > 1e-4:
        summary = "the weights change outside the optimizer's steps"
        raise _violation(step, "weights", summary, "as the step before left them", f"{name} is off by {change:.2g}")


def _adams_settings(step: Step) -> tuple[tuple[float, float], float] | None:
    """Returns the betas and the epsilon, if the step is one of plain AdamW."""
    before = step.ranks[0].before
    is_decoupled = before.optimizer == "AdamW" or not any(group.get("weight_decay") for group in before.groups)
    if before.optimizer not in ("Adam", "AdamW") or not is_decoupled or before.skipped:
        return None
    settings = {(tuple(group["betas"]), group["eps"]) for group in before.groups}
    return settings.pop() if len(settings) == 1 and not any(group.get("amsgrad") for group in before.groups) else None


def _require_adam(run: JobRun) -> None:
    """Follows Adam's state through the run. Which group a weight is in is unknown, so any group's rate may fit."""
    states: dict[str, AdamW] = defaultdict(AdamW)
    whole = next(run.trace.all(PolicyHeld)).changed
    for step in run.steps:
        if (settings := _adams_settings(step)) is None:
            return
        betas, eps = settings
        _, before, after = step.ranks[0]
        rates_and_decays = [(float(group["lr"]), group.get("weight_decay", 0)) for group in before.groups]
        for name in sorted(before.held & before.gradients.keys() & after.weights.keys()):
            # A large matrix is recorded as sums of its rows, from which Adam's elementwise update cannot be computed.
            if name not in whole or is_folded(whole[name].shape):
                continue
            weight, moved = before.weights[name].values.double(), after.weights[name].values.double()
            change_at_rate_1 = states[name].change(weight, before.gradients[name].values.double(), 1.0, betas, eps, 0.0)
            error = min(
                float((weight + rate * (change_at_rate_1 - decay * weight) - moved).abs().max()) / (rate or 1)
                for rate, decay in rates_and_decays
            )
            if error > 0.02:
                summary = "the update is not Adam's, on the gradients so far"
                blame = "the optimizer loses its state between steps"
                raise _violation(step, "optimizer", summary, "Adam's", f"{name} off by {error:.2g} rates", blame)


def _require_the_schedule(run: JobRun) -> None:
    options = run.options
    rates = [step.ranks[0].accumulated.rates for step in run.steps]
    if len(rates) > 1 and not any(rate > 0 for group_rates in rates for rate in group_rates):
        raise _violation(run.steps[-1], "no-rate", "the learning rate has been 0 throughout", "a positive one", 0)
    if options.schedule is None or (options.schedule != "constant" and not options.steps):
        return
    length = (options.steps or 0) // options.steps_per_rate
    lengths, warmups = [length], [options.warmup_steps]
    if options.real_schedule:
        # Either number may be a constant in the job's code, which shrinking the job has left at its real value.
        real_length, real_warmup = options.real_schedule
        lengths.append(real_length)
        warmups.append(real_warmup)
    violations = [_schedule_violation(run, *choice) for choice in product(lengths, warmups)]
    if violations[0] and all(violations):
        raise violations[0]


def _schedule_violation(run: JobRun, steps: int, warmup_steps: int) -> Violation | None:
    options = run.options
    rates = [step.ranks[0].accumulated.rates for step in run.steps]
    schedule = options.schedule or ""
    shares = [
        scheduled_rate(step.number // options.steps_per_rate, steps, warmup_steps, schedule, options.final_rate_share)
        for step in run.steps
    ]
    # Where no option gives the rate, the job's own highest does.
    full = options.learning_rate or max(map(max, rates)) / (max(shares) or 1)
    for step, group_rates, share in zip(run.steps, rates, shares, strict=True):
        # Further groups may have rates of their own.
        if not any(math.isclose(rate, full * share, rel_tol=1e-6) for rate in group_rates):
            summary = f"the learning rate does not follow {options.flag('learning_rate')} and its schedule"
            unit = "steps" if options.steps_per_rate == 1 else "rollouts"
            expected = f"{full * share:.4g} ({schedule} over {steps} {unit}, {warmup_steps} of them a warm-up)"
            return _violation(step, "rate", summary, expected, f"{max(group_rates):.4g}")
    return None


def require_updates(seen: JobSeen) -> Remark:
    for run in finished(seen):
        for previous, step in pairwise([None, *run.steps]):
            assert step is not None
            with within(seen, run, step.number):
                # A loss scaler backs off until fp16 no longer overflows, which takes more steps than are run here.
                if not (step.ranks[0].before.skipped and run.precision == "fp16"):
                    _require_alike_ranks(run, step)
                    _require_the_sum_of_passes(run, step, previous)
                    _require_the_norm_limit(run, step)
                    _require_every_weight(step)
                if previous and run.is_exact:
                    _require_unchanged_between_steps(previous, step)
        with within(seen, run):
            if run.is_exact:
                _require_the_schedule(run)
                _require_adam(run)
    options = seen.exact.options
    unjudged = {}
    if options.learning_rate is None or options.schedule is None:
        lacking = "its schedule" if options.schedule is None else "its size, so only its schedule was judged"
        unjudged["the learning rate"] = f"no option that the oracle knows gives {lacking}"
    if not all(map(_adams_settings, seen.exact.steps)):
        unjudged["the optimizer's update"] = "the oracle knows only plain AdamW"
    if seen.exact.critic_passes:
        unjudged["the critic's update"] = "only the gradient at its values is seen, and not its step or its checkpoint"
    if options.max_grad_norm is None:
        unjudged["the norm limit"] = "no option gives it"
    return Remark(0, "every step is the sum of its backward passes", unjudged=unjudged)
