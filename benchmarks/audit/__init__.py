"""Measures how often the suite misses a fault, and how often it raises a false alarm."""
