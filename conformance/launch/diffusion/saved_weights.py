"""Judges `launch.resume` for a diffusion job whose checkpoints hold only weights, and no optimizer or data position.

Such a job cannot repeat a rollout exactly, so the only question is whether it loads what it saved. The suite does not
know after which rollout it saved, or whether it saved its EMA, so any of those weights pass.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import RunSeen
from trainconform.contract.lazy import torch
from trainconform.fixtures.sweeps.trial import NotCovered, Violation

# A checkpoint may be written in bf16, which moves a weight by at most this share of itself.
_ROUNDING = 2**-8


def _distance_in_roundings(got: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor]) -> float:
    """Returns how far the furthest weight is off, in units of a checkpoint's rounding."""
    if got.keys() != saved.keys():
        return math.inf
    errors = ((got[name] - weight).abs() / (_ROUNDING * weight.abs() + 1e-6) for name, weight in saved.items())
    return max(float(error.nan_to_num(math.inf).max()) for error in errors)


def require_saved_weights(resumed: RunSeen, original: RunSeen) -> None:
    """Requires that `resumed` starts from weights that `original` had after a rollout, or made images with."""
    untrained = original.rounds[0].seen.weights.tensors
    loaded = resumed.rounds[0].seen.weights.tensors
    after_rollouts = [rollout.updates[-1].after.tensors for rollout in original.rounds if rollout.updates]
    # A job shows its EMA only by making images with it, as in an evaluation.
    image_weights = [{**untrained, **decoding.weights} for decoding in original.decodings]
    # Weights within two roundings of the untrained ones could not be told from them.
    candidates = [
        weights for weights in (*after_rollouts, *image_weights) if _distance_in_roundings(weights, untrained) > 2
    ]
    nearest = min((_distance_in_roundings(loaded, weights) for weights in candidates), default=math.inf)
    if nearest <= 1:
        return
    # Weights that have moved, and equal none that the optimizer left after a rollout, are taken for the EMA.
    has_shown_its_ema = any(
        _distance_in_roundings(possible_ema, untrained) > 2
        and all(_distance_in_roundings(possible_ema, trained) != 0 for trained in after_rollouts)
        for possible_ema in image_weights
    )
    if not candidates:
        raise NotCovered({"resuming": "its steps move the weights by less than a checkpoint's rounding"})
    if original.recipe.ema_steps is not None and not has_shown_its_ema:
        raise NotCovered({"resuming": "its checkpoints may hold its EMA, on which it was not seen to evaluate"})
    is_untrained = _distance_in_roundings(loaded, untrained) <= 1
    raise Violation(
        "it does not go on from the weights that it had when it saved",
        kind="other-weights",
        expected=f"the weights after one of its {plural(len(after_rollouts), 'rollout')}, or their EMA",
        got="the untrained weights" if is_untrained else "weights that it never had",
        evidence=is_untrained,
        blame="the checkpoint lacks them, or is not loaded" if is_untrained else "",
        line=resumed.rounds[0].updates[0].line,
    )
