"""The oracle: one file for each contract, slow and obvious, written from the mathematics.

`trainer/` is a whole small trainer that the oracle judges like any other. They share no logic.
"""
