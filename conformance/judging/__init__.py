"""Compares what a trainer did with what the oracle expects: tolerances, expected gradients, and blame for a mismatch.

The laws of several contracts share this code. It is given recordings and declared policies, and can reach no live
trainer. `tolerance.py` and `expected.py` are the places to start. These terms recur:

- `seen` is the recording of a trainer's loop on one case.
- A step's members are the pairs or sequences that it trains on.
- `exact` is the oracle's result in fp64, and `rounded` is its result in the trainer's dtype.
- A share of a gradient is what one sample or one loss term adds to it.
- Blame is the explanation that a violation gives of its likely cause.
- An edge is a point at which a loss's slope jumps, such as the end of PPO's clip range. Rounding may put a sample on
  either side of it, and both are then right.
- To hold a pair at a log-ratio is to make the oracle use that value, so as to fix the pair's side of an edge.
"""
