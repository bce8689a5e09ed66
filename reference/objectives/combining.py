"""Puts the suite's terms together with the terms and weights that a user declares.

A user whose trainer changes the loss on purpose declares only the change, and the oracle keeps its other terms. All
three kinds of training combine their terms here, so a declaration means the same in each.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from trainconform.contract.formulas import Formula
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.reference.objectives.calling import Sample, declared_term, declared_weight


def weighted(values: torch.Tensor, term: str, sample: Sample, formulas: Formulas) -> torch.Tensor:
    """Multiplies the values by each weight that the user has declared for this term."""
    for formula in formulas.weights_of(term):
        values = values * declared_weight(formula, sample)
    return values


def losses(
    sample: Sample, built_in: Mapping[str, Formula], formulas: Formulas, only: Collection[str] | None = None
) -> dict[str, torch.Tensor]:
    """Returns each term's weighted loss by its name, for all terms or `only` some.

    A declared term replaces the built-in term of its name, and counts even if the options switch that one off.
    """
    declared = formulas.terms
    by_name = {}
    for name, term in {**built_in, **declared}.items():
        if only is None or name in only:
            loss = declared_term(term, sample) if name in declared else term(sample)
            by_name[name] = weighted(loss, name, sample, formulas)
    return by_name
