"""A job summary in Markdown, and annotations as GitHub workflow commands."""

import re
from collections.abc import Iterator

from trainconform.reports import scope, wording
from trainconform.reports.folding import findings
from trainconform.reports.model import Place, Report
from trainconform.reports.since import Since, spans


def _markdown(text: str) -> str:
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", text)


def _code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def render_markdown(report: Report) -> str:
    gaps = (f"- {kind}: {_markdown(names)}" for kind, names in scope.gaps(report).items())
    parts = [f"## {_markdown(wording.headline(report))}", "Not covered:", "\n".join(gaps)]
    parts += [_code_block("\n".join(trouble.lines)) for trouble in wording.troubles(report)]
    parts += [_code_block(wording.failure_text(*finding)) for finding in findings(report)]
    if report.since:
        rows = (f"- {label}: {_markdown(text)}" for label, text in wording.since_rows(report.since))
        parts += [_markdown(wording.since(report.since)), "\n".join(rows)]
    parts += [f"- Launch {_markdown(wording.launch(result))}" for result in wording.selected_launches(report)]
    parts += [f"- {'Warning: ' * warning}scenario {_markdown(text)}" for text, warning in wording.scenarios(report)]
    return "\n\n".join(parts)


def _escaped(text: str, special: str = "%\r\n") -> str:
    return "".join(f"%{ord(character):02X}" if character in special else character for character in text)


def _command(level: str, title: str, message: str, where: Place | None = None, last: int | None = None) -> str:
    fields = {"file": where.file, "line": str(where.line)} if where else {}
    fields |= ({"endLine": str(last)} if last else {}) | {"title": title}
    special = "%\r\n:,"
    listed = ",".join(f"{name}={_escaped(value, special)}" for name, value in fields.items())
    return f"::{level} {listed}::{_escaped(message)}"


def _of_changes(changes: Since, *, strict: bool) -> Iterator[str]:
    for own in changes.files:
        level = "notice" if not own.in_package else "error" if strict else "warning"
        for first, last in spans(own.numbers(ran=False)):
            message = f"This changed since {changes.ref}. It never ran, or no law sees what it does."
            yield _command(level, "never ran", message, Place(file=own.file, line=first), last)


def annotations(report: Report) -> Iterator[str]:
    for check, followers in findings(report):
        level, where = (
            "error" if check.outcome == "failed" else "warning",
            check.failure.where if check.failure else None,
        )
        yield _command(level, wording.name(check), wording.failure_text(check, followers), where)
    for outcome, checks, message, remedy in wording.troubles(report):
        level = "error" if outcome == "error" else "warning"
        yield _command(level, wording.affected(checks), "\n".join([message, *remedy]))
    if report.since:
        yield from _of_changes(report.since, strict=report.strict)
    for text, warning in wording.scenarios(report):
        if warning:
            yield _command("error" if report.strict else "warning", "scenario", text)
    for result in report.launches:
        if result.outcome == "not-covered" or result.unjudged:
            level = "error" if report.strict and result.name in scope.not_covered(report) else "warning"
            yield _command(level, "launch", wording.launch(result))
    yield _command("notice", "trainconform", wording.headline(report))
