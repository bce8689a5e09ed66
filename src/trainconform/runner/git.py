"""Asks git about a checkout, and changes nothing in it."""

import os
import subprocess
from pathlib import Path

# Git may fetch what a partial clone lacks. No load on the machine makes it take this long.
_LONGEST_WAIT = 600


class GitError(Exception):
    pass


def git(folder: Path, *arguments: str, index: Path | None = None, given: bytes = b"") -> bytes:
    """`index` takes the place of the checkout's own, for a command that may write to it. `given` is its input."""
    # Without optional locks, `git status` does not rewrite the index.
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    environment |= {"GIT_LFS_SKIP_SMUDGE": "1"} | ({"GIT_INDEX_FILE": str(index)} if index else {})
    try:
        done = subprocess.run(command, input=given, capture_output=True, timeout=_LONGEST_WAIT, env=environment)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise GitError(f"git cannot be run: {error}") from None
    if done.returncode:
        raise GitError(os.fsdecode(done.stderr).partition("\n")[0])
    return done.stdout


def answer(folder: Path, *arguments: str) -> str | None:
    """None where git has none."""
    try:
        return os.fsdecode(git(folder, *arguments)).strip()
    except GitError:
        return None
