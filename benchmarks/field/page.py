"""`python -m benchmarks.field.page` writes the record's tables into docs/field.md."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.field.record import Bug, Record, Trainer, load
from trainconform.conformance import all_laws

PAGE = Path(__file__).parents[2] / "docs" / "field.md"
_KINDS = {
    "caught": "Public bugs caught before the fix and gone after it",
    "unfixed": "Public bugs caught, with no fix to compare",
    "missed": "Public bugs missed",
    "ours": "Findings of our own, which no upstream has confirmed",
}


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _bugs(bugs: list[Bug]) -> str:
    columns = {
        "Row": [f"[{bug.id}]({bug.link})" if bug.link else bug.id for bug in bugs],
        "Fault": [f"{bug.fault} {bug.note}".strip() for bug in bugs],
        "Law": [_code(bug.laws) + (f" in {_code(bug.modes)}" if bug.modes else "") for bug in bugs],
        "Faulty": [_code(version.split()[0] for version in bug.faulty) or "not run" for bug in bugs],
        "Mended": [_code(version.split()[0] for version in bug.mended) for bug in bugs],
    }
    filled = {head: cells for head, cells in columns.items() if any(cells)}
    return _table(list(filled), zip(*filled.values(), strict=True))


def _verdict(row: Trainer) -> list[str]:
    fails, warns = ([law for law in row.broken if all_laws()[law].level == level] for level in ("must", "should"))
    scope = " with ".join(filter(None, [_code(row.select) or "all", _code(row.set)]))
    return [
        _code([row.version]),
        scope,
        "cannot run" if row.cannot_run else _code(fails) or "none",
        _code([*warns, *row.crashes]),
    ]


def render(page: str, record: Record) -> str:
    """Fills what lies between `<!-- NAME -->` and `<!-- end -->`."""
    bugs = {status: [bug for bug in record.bug if bug.status == status] for status in _KINDS}
    tables = {status: _bugs(own) for status, own in bugs.items()}
    tables["counts"] = _table(["Kind", "Count"], [(_KINDS[status], str(len(own))) for status, own in bugs.items()])
    tables["verdicts"] = _table(["Version", "Laws", "Fails", "Warns"], map(_verdict, record.trainer))
    for name, table in tables.items():
        before, _, after = re.split(rf"(?s)<!-- {name} -->\n(.*?)<!-- end -->", page)
        page = f"{before}<!-- {name} -->\n\n{table}\n<!-- end -->{after}"
    return page


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text(encoding="utf-8"), load()), encoding="utf-8")
