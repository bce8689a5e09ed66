"""Runs git commands that read a checkout, in such a way that they change nothing in it.

--since, --against and the report's commit all need git. Some commands that seem only to read, such as `git status` and
`git diff`, rewrite the index, which could collide with the user's own use of git during a run.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

# The limit is generous, because git may have to fetch the objects that a partial clone lacks.
_TIMEOUT_SECONDS = 600


class GitError(Exception):
    """Git could not be started, timed out, or exited with an error."""


def git(folder: Path, *arguments: str, index: Path | None = None, stdin: bytes = b"") -> bytes:
    """Returns a git command's output. `index` replaces the checkout's own, for a command that may write to it."""
    # Without optional locks, `git status` does not rewrite the index.
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    environment["GIT_LFS_SKIP_SMUDGE"] = "1"
    if index:
        environment["GIT_INDEX_FILE"] = str(index)
    try:
        process = subprocess.run(command, input=stdin, capture_output=True, timeout=_TIMEOUT_SECONDS, env=environment)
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
        index_copy = Path(scratch, "index")
        with suppress(FileNotFoundError):
            shutil.copy2(folder / (answer(folder, "rev-parse", "--git-path", "index") or ""), index_copy)
        return os.fsdecode(git(folder, command, "-z", *arguments, index=index_copy)).split("\0")[:-1]
