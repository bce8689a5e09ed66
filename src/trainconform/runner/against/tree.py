"""Writes the files of a commit into a scratch folder, so that --against can run that commit's job.

`git worktree` would write into the user's repository, and would lack the ignored data and built extensions that a job
may need. Here the user's working tree, index and refs are only read.
"""

import os
import tempfile
from pathlib import Path

from trainconform.runner.git import answer, git, listing

# An unchanged file above this size is linked from the working tree. It may be a data set, which is slow to copy and of
# which the commit may hold only a Git LFS pointer.
_LARGEST_COPIED = 2**20
# These are git's file modes.
_SUBMODULE, _LINK = "160000", "120000"


def _link(original: Path, place: Path) -> None:
    """Links `place` to a file of the working tree, unless something is in the way."""
    if not os.path.lexists(place) and not any(folder.is_symlink() or folder.is_file() for folder in place.parents):
        place.parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(original)


def _mend_link(place: Path, original: Path, top: Path, copy: Path) -> None:
    """Redirects a copied link: into the copy if it led into the repository, and otherwise to where it led before."""
    target = Path(os.path.normpath(original.parent / place.readlink()))
    place.unlink()
    place.symlink_to(copy / target.relative_to(top) if target.is_relative_to(top) else target)


def _is_large(file: Path) -> bool:
    return file.is_file() and file.suffix != ".py" and file.stat().st_size > _LARGEST_COPIED


def _check_out(top: Path, commit: str, copy: Path, files: list[str]) -> None:
    """Writes these files of the commit into `copy`, through a temporary index that leaves the user's own untouched."""
    with tempfile.TemporaryDirectory(prefix="trainconform-") as scratch:
        index = Path(scratch, "index")
        listed = b"".join(os.fsencode(name) + b"\0" for name in files)
        full_checkout = "-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false"
        git(top, *full_checkout, "read-tree", commit, index=index)
        git(top, *full_checkout, "checkout-index", "-z", "--stdin", f"--prefix={copy}/", index=index, stdin=listed)


def lay_out(top: Path, commit: str, copy: Path) -> None:
    """Writes a commit of the repository at `top` into `copy`, with its submodules.

    Files that git ignores, such as data and built extensions, are in no commit, so they are linked as they are today.
    """
    copy.mkdir(parents=True, exist_ok=True)
    changed = set(listing(top, "diff", "--name-only", "--no-renames", commit, "--"))
    copied = []
    links = []
    for entry in listing(top, "ls-tree", "-r", "--long", commit):
        attributes, _, name = entry.partition("\t")
        mode, _, object_id, size = attributes.split()
        if mode == _SUBMODULE:
            if (top / name / ".git").exists():
                lay_out(top / name, object_id, copy / name)
        elif name not in changed and mode != _LINK and _is_large(top / name):
            _link(top / name, copy / name)
        elif size.isdecimal():
            # A file whose content a partial clone lacks has no size, and is skipped. A job that needs it will name it.
            copied.append(name)
            if mode == _LINK:
                links.append(name)
    _check_out(top, commit, copy, copied)
    for name in links:
        if (copy / name).is_symlink():
            _mend_link(copy / name, top / name, top, copy)
    for name in listing(top, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory"):
        if "__pycache__" not in name and not name.endswith(".pyc"):
            _link(top / name, copy / name)


def top_of(folder: Path) -> Path:
    return Path(answer(folder, "rev-parse", "--show-toplevel") or folder).resolve()
