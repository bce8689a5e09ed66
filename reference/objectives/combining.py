"""Puts the suite's terms together with the terms and weights that a user declares."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from trainconform.contract.formulas import Formula
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.reference.objectives.calling import Sample, declared_term, declared_weight


def weighted(values: torch.Tensor, term: str, sample: Sample, formulas: Formulas) -> torch.Tensor:
    for formula in formulas.weights_of(term):
        values = values * declared_weight(formula, sample)
    return values


def losses(
    sample: Sample, ours: Mapping[str, Formula], formulas: Formulas, only: Collection[str] | None = None
) -> dict[str, torch.Tensor]:
    """Gives each term's loss by its name. A declared term counts whether or not an option switches ours on."""
    declared = formulas.terms
    return {
        name: weighted(declared_term(term, sample) if name in declared else term(sample), name, sample, formulas)
        for name, term in {**ours, **declared}.items()
        if only is None or name in only
    }
