"""Implements `--against REF`: it copies that commit, runs the job there, and excuses the failures that it shares."""
