"""Exports the decorators and argument types with which users declare their own loss, advantages and laws.

The oracle knows only the usual objectives, so without such a declaration it cannot confirm the gradient of a new loss.
docs/own-objective.md shows how to write the file.
"""

from trainconform.contract.formulas import advantages, law, term, weight
from trainconform.contract.scored import NoisedSample, ScoredPair, ScoredTokens

__all__ = ["NoisedSample", "ScoredPair", "ScoredTokens", "advantages", "law", "term", "weight"]
