"""Compares what a trainer did with what the oracle expects: tolerances, expected gradients, and blame for a mismatch.

This code is given observations and policies, and can reach no live trainer.
"""
