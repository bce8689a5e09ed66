"""What a file of your own formulas imports. docs/own-objective.md shows how to write one."""

from trainconform.contract.formulas import advantages, law, term, weight
from trainconform.contract.scored import ScoredPair, ScoredTokens

__all__ = ["ScoredPair", "ScoredTokens", "advantages", "law", "term", "weight"]
