"""The loss terms of a language model. Each gives one loss for each trained token of one sequence.

The `tokens` and `objective` laws and `launch.gradient` take the right gradient from these. They are not yet averaged:
`reference/token_weights.py` says what each sequence's losses are divided by.
"""

from __future__ import annotations

from trainconform.contract.formulas import ENTROPY, KL, POLICY
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.objective import ScoredTokens
from trainconform.reference.objectives import combining
from trainconform.reference.objectives.tokens import entropy, kl, surrogate

BUILT_IN_TERMS = {term.terms[0]: term for term in (surrogate.loss, kl.loss, entropy.loss)}


def losses(tokens: ScoredTokens, formulas: Formulas) -> dict[str, torch.Tensor]:
    """Returns the token losses of each term that is switched on or declared, by the term's name."""
    is_on = {POLICY: True, KL: tokens.options.kl_beta, ENTROPY: tokens.options.entropy_bonus}
    return combining.losses(tokens, {name: term for name, term in BUILT_IN_TERMS.items() if is_on[name]}, formulas)
