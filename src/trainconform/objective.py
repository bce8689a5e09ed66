"""What a file of your own formulas imports. docs/own-objective.md shows how to write one."""

from trainconform.contract.formulas import advantages, law, term, weight
from trainconform.contract.scored import NoisedSample, ScoredPair, ScoredTokens

__all__ = ["NoisedSample", "ScoredPair", "ScoredTokens", "advantages", "law", "term", "weight"]
