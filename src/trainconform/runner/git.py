"""Runs git commands that read a checkout, in such a way that they change nothing in it."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

# Git may fetch what a partial clone lacks. No load on the machine makes it take this long.
_LONGEST_WAIT = 600


class GitError(Exception):
    pass


def git(folder: Path, *arguments: str, index: Path | None = None, stdin: bytes = b"") -> bytes:
    """Returns a git command's output. `index` replaces the checkout's own, for a command that may write to it."""
    # Without optional locks, `git status` does not rewrite the index.
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    environment |= {"GIT_LFS_SKIP_SMUDGE": "1"} | ({"GIT_INDEX_FILE": str(index)} if index else {})
    try:
        process = subprocess.run(command, input=stdin, capture_output=True, timeout=_LONGEST_WAIT, env=environment)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise GitError(f"git cannot be run: {error}") from None
    if process.returncode:
        raise GitError(os.fsdecode(process.stderr).partition("\n")[0])
    return process.stdout


def answer(folder: Path, *arguments: str) -> str | None:
    """Returns a git command's output as text, or None if the command fails."""
    try:
        return os.fsdecode(git(folder, *arguments)).strip()
    except GitError:
        return None


def listing(folder: Path, command: str, *arguments: str) -> list[str]:
    """Returns the entries that a git command lists. It runs on a copy of the index, which `git diff` would rewrite."""
    with tempfile.TemporaryDirectory(prefix="trainconform-") as scratch:
        copy = Path(scratch, "index")
        with suppress(FileNotFoundError):
            shutil.copy2(folder / (answer(folder, "rev-parse", "--git-path", "index") or ""), copy)
        return os.fsdecode(git(folder, command, "-z", *arguments, index=copy)).split("\0")[:-1]
