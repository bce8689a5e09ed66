"""Wan 2.1: one network, which is given the scheduler's timestep and the text."""

from trainconform.reference.families.base import Family

FAMILY = Family()
