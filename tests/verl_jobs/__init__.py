"""Whole jobs of verl, as its users launch them."""
