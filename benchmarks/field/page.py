"""Writes the record of real bugs into the tables of docs/field.md. Usage: `python -m benchmarks.field.page`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.field.record import Bug, Fix, Record, Trainer, load
from trainconform.conformance import all_laws

PAGE = Path(__file__).parents[2] / "docs" / "field.md"
_KINDS = {
    "caught": "Public bugs caught before the fix and gone after it",
    "unfixed": "Public bugs caught, with no fix to compare",
    "missed": "Public bugs missed",
    "ours": "Findings of our own, which no upstream has confirmed",
}
_RESULTS = {
    "caught": "Caught as the suite stood",
    "mended": "Caught once its kind was mended",
    "missed": "Missed",
    "gpu": "Needs a GPU, or the real sampler's insides",
    "none": "Bears on no gradient: logs, memory, debugging, another trainer",
}


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _laws_cell(bug: Bug) -> str:
    laws = ", ".join(_code([law]) + (" (warns)" if law in bug.warns else "") for law in bug.laws)
    return laws + (f" in {_code(bug.modes)}" if bug.modes else "") + (f" with {_code(bug.set)}" if bug.set else "")


def _bug_table(bugs: list[Bug]) -> str:
    columns = {
        "Row": [f"[{bug.id}]({bug.link})" if bug.link else bug.id for bug in bugs],
        "Fault": [f"{bug.fault} {bug.note}".strip() for bug in bugs],
        "Law": [_laws_cell(bug) for bug in bugs],
        "Faulty": [_code(version.split()[0] for version in bug.faulty) or "not run" for bug in bugs],
        "Mended": [_code(version.split()[0] for version in bug.mended) for bug in bugs],
    }
    filled = {head: cells for head, cells in columns.items() if any(cells)}
    return _table(list(filled), zip(*filled.values(), strict=True))


def _verdict_row(row: Trainer) -> list[str]:
    fails, warns = ([law for law in row.broken if all_laws()[law].level == level] for level in ("must", "should"))
    scope = " with ".join(filter(None, [_code(row.select) or "all", _code(row.set)]))
    if row.launch:
        scope += f" on {_code([row.launch])}"
    return [
        _code([row.version]),
        scope,
        "cannot run" if row.cannot_run else _code(fails) or "none",
        _code([*warns, *row.warns]),
    ]


def _drawn_fixes_row(result: str, fixes: list[Fix]) -> list[str]:
    return [result, str(len(fixes)), "<br>".join(f"{fix.trainer} `{fix.commit}`: {fix.what}" for fix in fixes)]


def render(page: str, record: Record) -> str:
    """Fills what lies between `<!-- NAME -->` and `<!-- end -->`."""
    bugs = {status: [bug for bug in record.bug if bug.status == status] for status in _KINDS}
    tables = {status: _bug_table(rows) for status, rows in bugs.items()}
    tables["counts"] = _table(["Kind", "Count"], [(_KINDS[status], str(len(rows))) for status, rows in bugs.items()])
    tables["verdicts"] = _table(["Version", "Laws", "Fails", "Warns"], map(_verdict_row, record.trainer))
    drawn = [[fix for fix in record.fix if fix.result == result] for result in _RESULTS]
    tables["drawn"] = _table(["Result", "Count", "Fixes"], map(_drawn_fixes_row, _RESULTS.values(), drawn))
    for name, table in tables.items():
        before, _, after = re.split(rf"(?s)<!-- {name} -->\n(.*?)<!-- end -->", page)
        page = f"{before}<!-- {name} -->\n\n{table}\n<!-- end -->{after}"
    return page


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text(encoding="utf-8"), load()), encoding="utf-8")
