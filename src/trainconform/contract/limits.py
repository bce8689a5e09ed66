"""Limits on what users hand in. Each is above real use, and an input past it is refused at once."""

MAX_RANKS = 4096
MAX_SAMPLES = 1_000_000
MAX_FILE_BYTES = 64 * 2**20
