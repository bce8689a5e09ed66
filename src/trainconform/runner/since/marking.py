"""Builds the diff since a commit for the report, and marks each changed line as having run under a law or not.

Deleting a line can break training as well as adding one, so a removal is marked too, by the lines around it.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

from trainconform.contract.errors import UsageError
from trainconform.reports.since import ChangedFile, Line, Since
from trainconform.runner.journal import LoadedAdapter
from trainconform.runner.since.history import BaseCommit
from trainconform.runner.since.source import Source, Status
from trainconform.runner.since.unseen import JudgedUpTo

_TESTS = re.compile(r"(^|/)(tests?/|test_[^/]*$|conftest\.py$)")
_NO_PYTHON = (SyntaxError, ValueError, OSError)


def _package_folders(loaded: LoadedAdapter) -> list[Path]:
    return loaded.package_paths or [root for root, _ in loaded.roots]


def require_the_trainer_in(base: BaseCommit, loaded: LoadedAdapter) -> None:
    """Raises unless git knows a file of the trainer. Otherwise none of its lines would seem to have changed."""
    if not loaded.error and not any(
        file.is_relative_to(folder) for file in base.files() for folder in _package_folders(loaded)
    ):
        raise UsageError(
            f"{base.option}: git knows no file of the trainer in {base.folder}; name its checkout with --source"
        )


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _status_of_a_removal(removed: str, following: int, new: Source, statuses: Mapping[int, Status]) -> Status:
    """Guesses whether a removed line would have run, from the nearest remaining line of the same block."""
    after = [line for line in sorted(statuses) if line >= following][:1]
    before = [line for line in sorted(statuses, reverse=True) if line < following]
    neighbours = [line for line in after if _indent(new.lines[line - 1]) == _indent(removed)]
    neighbours += [line for line in before if _indent(new.lines[line - 1]) <= _indent(removed)]
    return statuses[neighbours[0]] if neighbours and neighbours[0] in new.in_functions else None


def _replacement(
    old: Source, new: Source, old_numbers: range, new_numbers: range, statuses: Mapping[int, Status]
) -> list[Line]:
    """Returns the removed and the added lines of one edit, with their statuses."""
    added = [
        Line(sign="+", number=number, text=new.lines[number - 1], ran=statuses.get(number)) for number in new_numbers
    ]
    removed = {number: Line(sign="-", number=new_numbers.start, text=old.lines[number - 1]) for number in old_numbers}
    removed_code = removed.keys() & old.code_lines
    # If no added line has a status, the first removed line of code stands for the edit.
    first = min(removed_code, default=0)
    if first in old.in_functions and all(line.ran is None for line in added):
        removed[first].ran = _status_of_a_removal(old.lines[first - 1], new_numbers.start, new, statuses)
    # If no law saw a removed line's effect, none can notice that it is gone. So the edit counts as not having run.
    first_unseen = min(removed_code & old.in_functions & old.unseen, default=0)
    if first_unseen and old.code != new.code and all(line.ran is not False for line in added):
        removed[first_unseen].ran = False
    return [*removed.values(), *added]


def _hunks(old: Source, new: Source, names_in_use: Collection[str]) -> Iterator[list[Line]]:
    statuses = {} if old.code == new.code else new.statuses(names_in_use)
    for edits in SequenceMatcher(None, old.lines, new.lines).get_grouped_opcodes():
        hunk: list[Line] = []
        for kind, old_start, old_end, new_start, new_end in edits:
            old_numbers, new_numbers = range(old_start + 1, old_end + 1), range(new_start + 1, new_end + 1)
            if kind == "equal":
                hunk += [Line(sign=" ", number=number, text=new.lines[number - 1]) for number in new_numbers]
            else:
                hunk += _replacement(old, new, old_numbers, new_numbers, statuses)
        yield hunk


def _old_source(data: bytes, judged_up_to: JudgedUpTo) -> Source:
    """Parses a file as it was at the commit. If it was no valid Python then, it counts as empty."""
    try:
        return Source(data, judged_up_to=judged_up_to)
    except _NO_PYTHON:
        return Source(b"")


def since(
    base: BaseCommit,
    loaded: LoadedAdapter,
    ran: Mapping[Path, set[int]],
    judged_up_to: JudgedUpTo = JudgedUpTo.GRADIENT,
) -> Since:
    """Returns the marked diff. `ran` holds the numbers of the lines that ran in each file."""
    source = partial(Source, judged_up_to=judged_up_to)
    names_in_use: set[str] = set()
    for file, lines in ran.items():
        with suppress(*_NO_PYTHON):
            names_in_use |= source(file.read_bytes(), lines).names_read()
    result = Since(ref=base.ref, commit=base.commit)
    for name, old_name in sorted(dict(base.changes()).items()):
        file = base.folder / name
        in_package = any(map(file.is_relative_to, _package_folders(loaded)))
        is_trainer_code = ran.get(file) or (in_package and not _TESTS.search(name))
        if not (is_trainer_code and file.suffix == ".py" and file.is_file()) or file in loaded.adapter_files:
            result.untraced.append(name)
            continue
        old = _old_source(base.contents(old_name) if old_name else b"", judged_up_to)
        try:
            hunks = list(_hunks(old, source(file.read_bytes(), ran.get(file, ())), names_in_use))
        except _NO_PYTHON as error:
            hunks = [[Line(sign="+", number=getattr(error, "lineno", None) or 1, text=f"({error})", ran=False)]]
        if hunks:
            result.files.append(ChangedFile(file=name, in_package=in_package, hunks=hunks))
    return result
