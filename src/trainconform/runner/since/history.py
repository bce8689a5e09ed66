"""Which files of a checkout differ from a commit, uncommitted work included."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from trainconform.contract.errors import UsageError
from trainconform.runner.git import GitError, answer, git

_DEEPEN = (
    "this clone is shallow, and lacks the history since {ref}; run `git fetch --unshallow`, "
    "or in CI set `fetch-depth: 0` (GitHub) or `GIT_DEPTH: 0` (GitLab)"
)


def names(folder: Path, command: str, *arguments: str) -> list[str]:
    """What a git command lists. It gets a copy of the index, since `git diff` rewrites that even without locks."""
    with tempfile.TemporaryDirectory(prefix="trainconform-") as scratch:
        copy = Path(scratch, "index")
        with suppress(FileNotFoundError):
            shutil.copy2(folder / (answer(folder, "rev-parse", "--git-path", "index") or ""), copy)
        return os.fsdecode(git(folder, command, "-z", *arguments, index=copy)).split("\0")[:-1]


class Base(NamedTuple):
    folder: Path
    ref: str
    commit: str
    option: str = "--since"
    """By which the user named it."""

    def files(self) -> list[Path]:
        """All that git does not ignore."""
        listed = names(self.folder, "ls-files", "--cached", "--others", "--exclude-standard")
        return [self.folder / name for name in listed]

    def changes(self) -> Iterator[tuple[str, str | None]]:
        """Each file's name, and the one that it had at the commit."""
        diff = partial(names, self.folder, "diff", "--name-status", "--relative")
        try:
            words = iter(diff("--find-renames", self.commit, "--"))
        except GitError:
            # To find renames, git reads every deleted file, and a partial clone may lack one.
            words = iter(diff("--no-renames", self.commit, "--"))
        for status in words:
            before = next(words)
            yield next(words) if status[0] in "RC" else before, None if status == "A" else before
        yield from ((name, None) for name in names(self.folder, "ls-files", "--others", "--exclude-standard"))

    def contents(self, name: str) -> bytes:
        return git(self.folder, "cat-file", "blob", f"{self.commit}:./{name}")

    def trailers(self, key: str) -> list[str]:
        """The values of that trailer in the commits since, each with its commit, the oldest first."""
        layout = f"--format=%h%n%(trailers:key={key},valueonly,unfold)"
        entries = map(
            str.splitlines,
            names(self.folder, "log", "--reverse", "--no-show-signature", layout, f"{self.commit}..HEAD", "--"),
        )
        return [f"{value.strip()} ({commit})" for commit, *values in entries for value in values if value.strip()]


def base_of(folder: Path, ref: str, option: str = "--since") -> Base:
    """Where the checkout's history left `ref`, so that what `ref` has gained since is no change."""
    try:
        is_shallow = git(folder, "rev-parse", "--is-shallow-repository").strip() == b"true"
    except GitError as error:
        raise UsageError(f"{option} needs a git checkout, and {folder} is none ({error})") from None
    named = answer(folder, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    if commit := named and answer(folder, "merge-base", named, "HEAD"):
        return Base(folder, ref, commit, option)
    if is_shallow:
        raise UsageError(f"{option}: " + _DEEPEN.format(ref=ref))
    why = "shares no history with this checkout" if named else f"is no commit of {folder}"
    raise UsageError(f"{option}: {ref!r} {why}; name a branch, tag or commit such as origin/main, or `git fetch` it")
