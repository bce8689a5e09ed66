"""The loss terms. Each is a plain function of one sample, they add up, and autograd gives the gradient."""

from __future__ import annotations

from collections.abc import Callable

from trainconform.contract.lazy import torch
from trainconform.contract.recipe import Objective
from trainconform.reference.objectives import clipped, kl
from trainconform.reference.objectives.scored import Scored

Term = Callable[[Scored, Objective], "torch.Tensor"]
POLICY = "policy"


def terms(objective: Objective) -> dict[str, Term]:
    """Those that are switched on, by the name that blame gives them."""
    on: dict[str, Term] = {POLICY: clipped.loss}
    if objective.kl_beta:
        on["KL"] = kl.loss
    return on


def loss(sample: Scored, objective: Objective, only: str | None = None) -> torch.Tensor:
    first, *rest = (term(sample, objective) for name, term in terms(objective).items() if only in (None, name))
    return sum(rest, first)
