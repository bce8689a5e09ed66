"""`--since`: which changed lines ran under a law."""
