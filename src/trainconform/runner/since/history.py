"""Asks git what has changed in a checkout since a commit, uncommitted work included.

--since needs the changed files and their old contents. --against also needs the trailers of the commits since then.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from trainconform.contract.errors import UsageError
from trainconform.runner.git import GitError, answer, git, listing

_DEEPEN = (
    "this clone is shallow, and lacks the history since {ref}; run `git fetch --unshallow`, "
    "or in CI set `fetch-depth: 0` (GitHub) or `GIT_DEPTH: 0` (GitLab)"
)


class BaseCommit(NamedTuple):
    """The commit with which a checkout is compared."""

    folder: Path
    ref: str
    """The name that the user gave, such as origin/main."""
    commit: str
    option: str = "--since"
    """The option that named it, for error messages."""

    def files(self) -> list[Path]:
        """Returns all current files that git does not ignore."""
        names = listing(self.folder, "ls-files", "--cached", "--others", "--exclude-standard")
        return [self.folder / name for name in names]

    def changes(self) -> Iterator[tuple[str, str | None]]:
        """Yields each changed file's name, with the name that it had at the commit, or None if it is new."""
        diff = partial(listing, self.folder, "diff", "--name-status", "--relative")
        try:
            words = iter(diff("--find-renames", self.commit, "--"))
        except GitError:
            # To find renames, git reads every deleted file, and a partial clone may lack one.
            words = iter(diff("--no-renames", self.commit, "--"))
        for status in words:
            # A rename or a copy is followed by the old name and the new one, and any other status by one name.
            old_name = next(words)
            name = next(words) if status[0] in "RC" else old_name
            yield name, None if status == "A" else old_name
        yield from ((name, None) for name in listing(self.folder, "ls-files", "--others", "--exclude-standard"))

    def contents(self, name: str) -> bytes:
        """Returns a file as it was at the commit."""
        return git(self.folder, "cat-file", "blob", f"{self.commit}:./{name}")

    def trailers(self, key: str) -> list[str]:
        """Returns the values of that trailer in the later commits, each with its commit, and the oldest first."""
        log_format = f"--format=%h%n%(trailers:key={key},valueonly,unfold)"
        entries = listing(
            self.folder, "log", "--reverse", "--no-show-signature", log_format, f"{self.commit}..HEAD", "--"
        )
        trailers = []
        for commit, *values in map(str.splitlines, entries):
            trailers += [f"{value.strip()} ({commit})" for value in values if value.strip()]
        return trailers


def base_of(folder: Path, ref: str, option: str = "--since") -> BaseCommit:
    """Returns the merge base of `ref` and the checkout, so that later commits on `ref` do not count as changes."""
    try:
        is_shallow = git(folder, "rev-parse", "--is-shallow-repository").strip() == b"true"
    except GitError as error:
        raise UsageError(f"{option} needs a git checkout, and {folder} is none ({error})") from None
    ref_commit = answer(folder, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    if commit := ref_commit and answer(folder, "merge-base", ref_commit, "HEAD"):
        return BaseCommit(folder, ref, commit, option)
    if is_shallow:
        raise UsageError(f"{option}: " + _DEEPEN.format(ref=ref))
    why = "shares no history with this checkout" if ref_commit else f"is no commit of {folder}"
    raise UsageError(f"{option}: {ref!r} {why}; name a branch, tag or commit such as origin/main, or `git fetch` it")
