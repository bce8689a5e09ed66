"""The loss terms of diffusion GRPO. Each gives one loss for one pair, which is one denoising step of a sample.

The oracle's gradient of an optimizer step is that of the mean of these losses over the step's pairs. `edges.py` is no
term: it finds the pairs for which rounding may decide whether they are clipped.
"""

from __future__ import annotations

from collections.abc import Collection

from trainconform.contract.formulas import KL, Formula
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.contract.recipe import LossOptions
from trainconform.objective import ScoredPair
from trainconform.reference.objectives import combining
from trainconform.reference.objectives.pairs import clipped, kl

BUILT_IN_TERMS = {term.terms[0]: term for term in (clipped.loss, kl.loss)}


def _switched_on(options: LossOptions) -> dict[str, Formula]:
    return {name: term for name, term in BUILT_IN_TERMS.items() if name != KL or options.kl_beta}


def names(options: LossOptions, formulas: Formulas) -> list[str]:
    """Returns the names of the terms that are switched on or declared."""
    return list(_switched_on(options) | formulas.terms)


def loss(pair: ScoredPair, formulas: Formulas, only: Collection[str] | None = None) -> torch.Tensor:
    """Returns the sum of those terms, or of `only` some of them."""
    first, *rest = combining.losses(pair, _switched_on(pair.options), formulas, only).values()
    return sum(rest, first)
