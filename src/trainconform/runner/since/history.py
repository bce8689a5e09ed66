"""Which files of a checkout differ from a commit, uncommitted work included."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trainconform.contract.errors import UsageError
from trainconform.runner.git import GitError, answer, git

_DEEPEN = (
    "this clone is shallow, and lacks the history since {ref}; run `git fetch --unshallow`, "
    "or in CI set `fetch-depth: 0` (GitHub) or `GIT_DEPTH: 0` (GitLab)"
)


class Base(NamedTuple):
    folder: Path
    ref: str
    commit: str

    def _names(self, command: str, *arguments: str) -> list[str]:
        return os.fsdecode(git(self.folder, command, "-z", *arguments)).split("\0")[:-1]

    def files(self) -> list[Path]:
        """All that git does not ignore."""
        return [self.folder / name for name in self._names("ls-files", "--cached", "--others", "--exclude-standard")]

    def changes(self) -> Iterator[tuple[str, str | None]]:
        """Each file's name, and the one that it had at the commit."""
        words = iter(self._names("diff", "--name-status", "--relative", "--find-renames", self.commit, "--"))
        for status in words:
            before = next(words)
            yield next(words) if status[0] in "RC" else before, None if status == "A" else before
        yield from ((name, None) for name in self._names("ls-files", "--others", "--exclude-standard"))

    def contents(self, name: str) -> bytes:
        return git(self.folder, "cat-file", "blob", f"{self.commit}:./{name}")


def base_of(folder: Path, ref: str) -> Base:
    """Where the checkout's history left `ref`, so that what `ref` has gained since is no change."""
    try:
        is_shallow = git(folder, "rev-parse", "--is-shallow-repository").strip() == b"true"
    except GitError as error:
        raise UsageError(f"--since needs a git checkout, and {folder} is none ({error})") from None
    named = answer(folder, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    if commit := named and answer(folder, "merge-base", named, "HEAD"):
        return Base(folder, ref, commit)
    if is_shallow:
        raise UsageError("--since: " + _DEEPEN.format(ref=ref))
    why = "shares no history with this checkout" if named else f"is no commit of {folder}"
    raise UsageError(f"--since: {ref!r} {why}; name a branch, tag or commit such as origin/main, or `git fetch` it")
