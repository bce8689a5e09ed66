"""Checks, for `launch.update`, that a diffusion job makes its images with the trained weights or an EMA of them.

The suite does not know the EMA's decay, so it cannot compute the EMA. But any average of the weights so far can be
written as the first weights plus a share of each optimizer step's move, where the shares fall from at most 1 to at
least 0. This module fits those shares, and accepts any average that does not stay at the first weights.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import Held, RunSeen
from trainconform.contract.lazy import torch
from trainconform.fixtures.sweeps.trial import Violation

# The error that rounding may cause in a fitted share, or in the weights as a share of the largest step's move.
_ROUNDING = 0.01


def _vector(tensors: Mapping[str, torch.Tensor], names: Sequence[str]) -> torch.Tensor:
    return torch.cat([tensors[name].flatten() for name in names]).double()


def _shares_of_steps(run: RunSeen, held: Held) -> list[float] | None:
    """Returns the share of each optimizer step's move that the `held` weights contain, or None if they are no average.

    The current weights give [1, 1, ...], and the untrained weights give [0, 0, ...]. Steps that hardly moved the
    weights are left out, since their shares cannot be told from rounding.
    """
    names = list(held.weights)
    first_weights = run.rounds[0].seen.weights.tensors
    updates = [update for rollout in run.rounds for update in rollout.updates]
    after_steps = [update.after.tensors for update in updates[: held.steps_before]]
    history = torch.stack([_vector(tensors, names) for tensors in (first_weights, *after_steps)])
    offset = _vector(held.weights, names) - history[0]
    moves = history.diff(dim=0)
    move_sizes = moves.norm(dim=1)
    moves = moves[move_sizes > _ROUNDING * move_sizes.max()]
    if not offset.isfinite().all():
        return None
    shares = torch.linalg.lstsq(moves.T, offset[:, None], driver="gelsd").solution[:, 0] if len(moves) else offset[:0]
    # An average holds all of the first weights, and of each step at most as much as of the step before.
    never_rises = torch.cat([torch.ones(1), shares, torch.zeros(1)]).diff().max() < _ROUNDING
    residual = (offset - shares @ moves).norm()
    is_explained = residual <= 2 * _ROUNDING * move_sizes.max() + 1e-6 * history[0].norm()
    return shares.tolist() if never_rises and is_explained else None


def require_averages(run: RunSeen) -> bool:
    """Requires that all weights that made images, or that a KL term is measured against, average the trained ones.

    Returns whether any image was made with an EMA after that EMA's first update was due. If none was, the run shows
    nothing about the EMA.
    """
    has_seen_the_ema = False
    kl_references = [held for rollout in run.rounds for held in rollout.swapped_in] if run.recipe.ema_kl_beta else []
    for number, held in enumerate([*run.decodings, *kl_references]):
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
        ema_is_due = made_images and run.recipe.ema_steps is not None and held.steps_before >= run.recipe.ema_steps
        if ema_is_due and shares and shares[0] < 1e-5:
            raise Violation(
                f"{when}, its EMA still has the first weights",
                kind="idle-average",
                expected="an average that follows the trained weights",
                got="the first weights",
                blame="the EMA is never stepped, or is stepped on a copy",
                line=held.line,
            )
        # If all shares are 1, these are the current weights, as in ordinary sampling. They show nothing of the EMA.
        has_seen_the_ema |= ema_is_due and min(shares, default=1) < 1 - _ROUNDING
    return has_seen_the_ema
