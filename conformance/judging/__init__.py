"""Comparison, tolerance and blame. It is given observations and policies, and can reach no trainer."""
