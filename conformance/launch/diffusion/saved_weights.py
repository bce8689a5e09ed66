"""Judges the resuming of a diffusion job whose checkpoints hold only weights, and no optimizer or data position."""

from __future__ import annotations

import math
from collections.abc import Mapping

from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import RunSeen
from trainconform.contract.lazy import torch
from trainconform.fixtures.sweeps.trial import NotCovered, Violation

# A checkpoint may be written in bf16, which moves a weight by at most this share of itself.
_ROUNDING = 2**-8


def _distance(got: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor]) -> float:
    """Returns how far the furthest weight is off, in units of a checkpoint's rounding."""
    if got.keys() != saved.keys():
        return math.inf
    errors = ((got[name] - weight).abs() / (_ROUNDING * weight.abs() + 1e-6) for name, weight in saved.items())
    return max(float(error.nan_to_num(math.inf).max()) for error in errors)


def require_saved_weights(resumed: RunSeen, stopped: RunSeen) -> None:
    """Requires that the job starts from weights that it had after a rollout, or from an EMA that it evaluated."""
    first = stopped.rounds[0].seen.weights.tensors
    got = resumed.rounds[0].seen.weights.tensors
    trained = [rollout.updates[-1].after.tensors for rollout in stopped.rounds if rollout.updates]
    averages = [{**first, **decoding.weights} for decoding in stopped.decodings]
    # Weights within two roundings of the untrained ones could not be told from them.
    moved = [weights for weights in (*trained, *averages) if _distance(weights, first) > 2]
    nearest = min((_distance(got, weights) for weights in moved), default=math.inf)
    if nearest <= 1:
        return
    has_shown_its_ema = any(
        _distance(average, first) > 2 and all(_distance(average, weights) for weights in trained)
        for average in averages
    )
    if not moved:
        raise NotCovered({"resuming": "its steps move the weights by less than a checkpoint's rounding"})
    if stopped.recipe.ema_steps is not None and not has_shown_its_ema:
        raise NotCovered({"resuming": "its checkpoints may hold its EMA, on which it was not seen to evaluate"})
    is_untrained = _distance(got, first) <= 1
    raise Violation(
        "it does not go on from the weights that it had when it saved",
        kind="other-weights",
        expected=f"the weights after one of its {plural(len(trained), 'rollout')}, or their EMA",
        got="the untrained weights" if is_untrained else "weights that it never had",
        evidence=is_untrained,
        blame="the checkpoint lacks them, or is not loaded" if is_untrained else "",
        line=resumed.rounds[0].updates[0].line,
    )
