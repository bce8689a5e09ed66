"""Compares a trainer's gradient with the oracle's, after clipping the oracle's to the launch's norm limit.

The checks of GRPO and of the other objectives share this last step. They also ask what the gradient would be with one
option switched off. If that is the trainer's gradient, the trainer ignores the option. If it is nearly the right
gradient, the tiny model cannot show whether the option works, and the option is reported as unjudged.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from trainconform.conformance.judging import tolerance
from trainconform.contract.lazy import torch
from trainconform.contract.recipe import Recipe
from trainconform.reference.update import clipped_by_norm

_VALUE_WHEN_OFF: dict[str, Any] = {
    "clip_range": math.inf,
    "advantage_limit": math.inf,
    "kl_beta": 0.0,
    "ema_kl_beta": 0.0,
    "max_grad_norm": math.inf,
    "recomputes_old_log_probs": False,
}
# An option counts as judged only if switching it off moves the gradient by more than this many tolerances.
_LEAST_EFFECT_IN_TOLERANCES = 10


def switched_on(recipe: Recipe, settings: Sequence[str]) -> list[str]:
    return [setting for setting in settings if getattr(recipe, setting) != _VALUE_WHEN_OFF[setting]]


def with_option_off(recipe: Recipe, setting: str) -> Recipe:
    return replace(recipe, **{setting: _VALUE_WHEN_OFF[setting]})


class ClippedGradient:
    """The oracle's gradient for one optimizer step after norm clipping, and the tolerance around it."""

    def __init__(
        self,
        exact_sum: torch.Tensor,
        rounded_sum: torch.Tensor,
        max_norm: float,
        *,
        least_scale: float,
        margin: tolerance.Margin = tolerance.FP32,
    ) -> None:
        """`exact_sum` and `rounded_sum` are the oracle's gradients before clipping, in fp64 and in the trainer's dtype.

        `least_scale` and `margin` are passed on to `tolerance.compare`.
        """
        self.exact = clipped_by_norm(exact_sum, max_norm)
        # This one is clipped without torch's epsilon, so that the tolerance covers a trainer with or without it.
        self._rounded = clipped_by_norm(rounded_sum, max_norm, eps=0)
        self.is_clipped = float(exact_sum.norm()) > max_norm
        self.factor = float(self.exact.norm() / exact_sum.norm()) if self.is_clipped else 1.0
        """What clipping has multiplied the gradient by."""
        self._least_scale = least_scale
        self._margin = margin

    def compare(self, gradient: torch.Tensor, against: torch.Tensor | None = None) -> tolerance.Comparison:
        """Measures how far `gradient` is from the oracle's, or from `against` with the same tolerance."""
        return tolerance.compare(
            gradient, self.exact, self._rounded, self._margin, against=against, least_scale=self._least_scale
        )

    def is_far_from(self, gradient: torch.Tensor) -> bool:
        """Whether a trainer with this gradient would fail by a wide margin."""
        return self.compare(gradient).share > _LEAST_EFFECT_IN_TOLERANCES

    def blame_omission(self, got: torch.Tensor, gradients_without: Iterable[tuple[str, torch.Tensor]]) -> str:
        """Names the first option or formula without which the oracle's gradient would be `got`, if there is one."""
        for name, gradient in gradients_without:
            if self.compare(got, against=gradient).holds:
                return f"it is the gradient without {name}"
        return ""
