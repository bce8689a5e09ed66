"""Holds the data for testing whole jobs of verl, as its users launch them."""
