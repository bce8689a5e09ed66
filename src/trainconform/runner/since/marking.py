"""The diff since a commit, with each changed line marked as having run or not."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

from trainconform.contract.errors import UsageError
from trainconform.reports.since import ChangedFile, Line, Since
from trainconform.runner.journal import Loaded
from trainconform.runner.since.history import Base
from trainconform.runner.since.source import Source, Status
from trainconform.runner.since.unseen import Seen

_TESTS = re.compile(r"(^|/)(tests?/|test_[^/]*$|conftest\.py$)")
_NO_PYTHON = (SyntaxError, ValueError, OSError)


def _homes(loaded: Loaded) -> list[Path]:
    return loaded.package_paths or [root for root, _ in loaded.roots]


def require_the_trainer_in(base: Base, loaded: Loaded) -> None:
    """Else no line of it would seem to have changed."""
    if not loaded.error and not any(file.is_relative_to(home) for file in base.files() for home in _homes(loaded)):
        raise UsageError(
            f"{base.option}: git knows no file of the trainer in {base.folder}; name its checkout with --source"
        )


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _of_a_removal(removed: str, following: int, new: Source, statuses: Mapping[int, Status]) -> Status:
    """It would have run if its neighbour in the same block did."""
    after = [line for line in sorted(statuses) if line >= following][:1]
    before = [line for line in sorted(statuses, reverse=True) if line < following]
    neighbours = [line for line in after if _indent(new.lines[line - 1]) == _indent(removed)]
    neighbours += [line for line in before if _indent(new.lines[line - 1]) <= _indent(removed)]
    return statuses[neighbours[0]] if neighbours and neighbours[0] in new.in_functions else None


def _hunks(old: Source, new: Source, in_use: Collection[str]) -> Iterator[list[Line]]:
    is_same_code = ast.dump(old.tree) == ast.dump(new.tree)
    statuses = {} if is_same_code else new.statuses(in_use)
    for group in SequenceMatcher(None, old.lines, new.lines).get_grouped_opcodes():
        hunk: list[Line] = []
        for kind, old_start, old_end, start, end in group:
            now = [Line(sign=" ", number=at + 1, text=new.lines[at]) for at in range(start, end)]
            if kind != "equal":
                for line in now:
                    line.sign, line.ran = "+", statuses.get(line.number)
                gone = {
                    at + 1: Line(sign="-", number=start + 1, text=old.lines[at]) for at in range(old_start, old_end)
                }
                first = min(gone.keys() & old.code_lines, default=0)
                if first in old.in_functions and all(line.ran is None for line in now):
                    gone[first].ran = _of_a_removal(old.lines[first - 1], start + 1, new, statuses)
                # Whatever took its place, no law would notice that such a line is gone.
                lost = min(gone.keys() & old.code_lines & old.in_functions & old.unseen, default=0)
                if lost and not is_same_code and all(line.ran is not False for line in now):
                    gone[lost].ran = False
                hunk += gone.values()
            hunk += now
        yield hunk


def _readable(data: bytes, seen: Seen) -> Source:
    """What a file was before it was Python is as good as nothing."""
    try:
        return Source(data, seen=seen)
    except _NO_PYTHON:
        return Source(b"")


def since(base: Base, loaded: Loaded, ran: Mapping[Path, set[int]], seen: Seen = Seen.GRADIENT) -> Since:
    source = partial(Source, seen=seen)
    in_use: set[str] = set()
    for file, lines in ran.items():
        with suppress(*_NO_PYTHON):
            in_use |= source(file.read_bytes(), lines).names_read()
    result = Since(ref=base.ref, commit=base.commit)
    for name, before in sorted(dict(base.changes()).items()):
        file = base.folder / name
        in_package = any(map(file.is_relative_to, _homes(loaded)))
        is_the_trainers = ran.get(file) or (in_package and not _TESTS.search(name))
        if not (is_the_trainers and file.suffix == ".py" and file.is_file()) or file in loaded.adapter_files:
            result.untraced.append(name)
            continue
        old = _readable(base.contents(before) if before else b"", seen)
        try:
            hunks = list(_hunks(old, source(file.read_bytes(), ran.get(file, ())), in_use))
        except _NO_PYTHON as error:
            hunks = [[Line(sign="+", number=getattr(error, "lineno", None) or 1, text=f"({error})", ran=False)]]
        if hunks:
            result.files.append(ChangedFile(file=name, in_package=in_package, hunks=hunks))
    return result
