"""Implements `--since REF`, which reports the changed lines that no law has seen run."""
