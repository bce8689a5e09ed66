"""The oracle: what a correct trainer computes, written from the mathematics to be obvious rather than fast.

There is a file for each contract, for each model family in `families/`, and for each loss term in `objectives/`.
`trainer/` is a whole small trainer that is judged like any other, and shares no logic with the oracle.
"""
