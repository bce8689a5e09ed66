"""Lays out the files of a commit in a scratch folder. The user's working tree, index and refs are only read."""

import os
import tempfile
from pathlib import Path

from trainconform.runner.git import answer, git
from trainconform.runner.since.history import names

# A larger file that has not changed is linked, since it may be a data set or stand for one in Git LFS.
_LARGEST_COPIED = 2**20
_SUBMODULE, _LINK = "160000", "120000"


def _link(original: Path, place: Path) -> None:
    if not os.path.lexists(place) and not any(folder.is_symlink() or folder.is_file() for folder in place.parents):
        place.parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(original)


def _mend_link(place: Path, original: Path, top: Path, copy: Path) -> None:
    """A link that leads into the repository must lead into the copy, and any other to where it did."""
    target = Path(os.path.normpath(original.parent / place.readlink()))
    place.unlink()
    place.symlink_to(copy / target.relative_to(top) if target.is_relative_to(top) else target)


def _is_large(file: Path) -> bool:
    return file.is_file() and file.suffix != ".py" and file.stat().st_size > _LARGEST_COPIED


def _check_out(top: Path, commit: str, copy: Path, files: list[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="trainconform-") as scratch:
        index, listed = Path(scratch, "index"), b"".join(os.fsencode(name) + b"\0" for name in files)
        whole = "-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false"
        git(top, *whole, "read-tree", commit, index=index)
        git(top, *whole, "checkout-index", "-z", "--stdin", f"--prefix={copy}/", index=index, given=listed)


def lay_out(top: Path, commit: str, copy: Path) -> None:
    """What git ignores, such as data and built extensions, is in no commit, and is linked as it is today."""
    copy.mkdir(parents=True, exist_ok=True)
    changed, copied, links = set(names(top, "diff", "--name-only", "--no-renames", commit, "--")), [], []
    for entry in names(top, "ls-tree", "-r", "--long", commit):
        about, _, name = entry.partition("\t")
        mode, _, content, size = about.split()
        if mode == _SUBMODULE:
            if (top / name / ".git").exists():
                lay_out(top / name, content, copy / name)
        elif name not in changed and mode != _LINK and _is_large(top / name):
            _link(top / name, copy / name)
        elif size.isdecimal():
            # A file whose content this clone lacks has no size. A job that needs it says so by its name.
            copied.append(name)
            links += [name] * (mode == _LINK)
    _check_out(top, commit, copy, copied)
    for name in filter(lambda name: (copy / name).is_symlink(), links):
        _mend_link(copy / name, top / name, top, copy)
    for name in names(top, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory"):
        if "__pycache__" not in name and not name.endswith(".pyc"):
            _link(top / name, copy / name)


def top_of(folder: Path) -> Path:
    return Path(answer(folder, "rev-parse", "--show-toplevel") or folder).resolve()
