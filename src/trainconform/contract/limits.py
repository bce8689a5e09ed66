"""Sets upper limits on the sizes in users' settings and files.

Each is above real use. A larger input, such as a mistyped size, is refused before it can exhaust the memory.
"""

MAX_RANKS = 4096
MAX_SAMPLES = 1_000_000
MAX_FILE_BYTES = 64 * 2**20
