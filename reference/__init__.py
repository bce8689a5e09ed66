"""The oracle: slow and obvious, written from the mathematics.

It has a file for each contract, for each model family in `families/`, and for each loss term in
`objectives/`. `trainer/` is a whole small trainer that the oracle judges like any other. They share no logic.
"""
