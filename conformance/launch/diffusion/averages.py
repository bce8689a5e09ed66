"""Checks the weights on which a diffusion job samples and evaluates: they are the trained ones, or an EMA of them.

The EMA's decay is not known, so any average of the weights so far passes, as long as it does follow them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import Held, RunSeen
from trainconform.contract.lazy import torch
from trainconform.fixtures.sweeps.trial import Violation

# How far an average may be from a mixture of the weights, as a share of how far the weights have moved.
_ROUNDING = 0.01


def _vector(tensors: Mapping[str, torch.Tensor], names: Sequence[str]) -> torch.Tensor:
    return torch.cat([tensors[name].flatten() for name in names]).double()


def _shares_of_steps(run: RunSeen, held: Held) -> list[float] | None:
    """Returns how much of each optimizer step so far these weights contain, or None if they are no average."""
    names = list(held.weights)
    first = run.rounds[0].seen.weights.tensors
    after_steps = [update.after.tensors for rollout in run.rounds for update in rollout.updates][: held.steps_before]
    history = torch.stack([_vector(tensors, names) for tensors in (first, *after_steps)])
    offset = _vector(held.weights, names) - history[0]
    moves = history.diff(dim=0)
    sizes = moves.norm(dim=1)
    moves = moves[sizes > _ROUNDING * sizes.max()]
    if not offset.isfinite().all():
        return None
    shares = torch.linalg.lstsq(moves.T, offset[:, None], driver="gelsd").solution[:, 0] if len(moves) else offset[:0]
    # An average holds all of the first weights, and of each step at most as much as of the step before.
    never_rises = torch.cat([torch.ones(1), shares, torch.zeros(1)]).diff().max() < _ROUNDING
    is_explained = (offset - shares @ moves).norm() <= 2 * _ROUNDING * sizes.max() + 1e-6 * history[0].norm()
    return shares.tolist() if never_rises and is_explained else None


def require_averages(run: RunSeen) -> bool:
    """Returns whether images were seen to be made on an EMA, after it was due to move."""
    has_seen_the_ema = False
    kl_anchors = [held for rollout in run.rounds for held in rollout.swapped_in] if run.recipe.ema_kl_beta else []
    for number, held in enumerate([*run.decodings, *kl_anchors]):
        when = f"after {plural(held.steps_before, 'step')}"
        shares = _shares_of_steps(run, held)
        if shares is None:
            raise Violation(
                f"{when}, it runs its model on weights that are no average of those it has trained",
                kind="no-average",
                expected="the weights as they are, or an average of those so far",
                got="others",
                blame="the update of its EMA is wrong",
                line=held.line,
            )
        made_images = number < len(run.decodings)
        is_due = made_images and run.recipe.ema_steps is not None and held.steps_before >= run.recipe.ema_steps
        if is_due and shares and shares[0] < 1e-5:
            raise Violation(
                f"{when}, its EMA still has the first weights",
                kind="idle-average",
                expected="an average that follows the trained weights",
                got="the first weights",
                blame="the EMA is never stepped, or is stepped on a copy",
                line=held.line,
            )
        # A rollout's own samples are made on the weights as they are, and show nothing of the EMA.
        has_seen_the_ema |= is_due and min(shares, default=1) < 1 - _ROUNDING
    return has_seen_the_ema
