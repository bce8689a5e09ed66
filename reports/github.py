"""A job summary in Markdown, and annotations as GitHub workflow commands."""

import re
from collections.abc import Iterator

from trainconform.reports import wording
from trainconform.reports.model import Place, Report


def _markdown(text: str) -> str:
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", text)


def _code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def render_markdown(report: Report) -> str:
    parts = [f"## {_markdown(wording.headline(report))}"]
    parts += [
        _code_block(f"ERROR {wording.affected(checks)}: {message}")
        for message, checks in wording.errors(report).items()
    ]
    parts += [_code_block(wording.failure_text(check)) for check in wording.findings(report)]
    parts += [f"- {'Warning: ' * warning}scenario {_markdown(text)}" for text, warning in wording.scenarios(report)]
    return "\n\n".join(parts)


def _escaped(text: str, special: str = "%\r\n") -> str:
    return "".join(f"%{ord(character):02X}" if character in special else character for character in text)


def _command(level: str, title: str, message: str, where: Place | None = None) -> str:
    fields = ({"file": where.file, "line": str(where.line)} if where else {}) | {"title": title}
    special = "%\r\n:,"
    listed = ",".join(f"{name}={_escaped(value, special)}" for name, value in fields.items())
    return f"::{level} {listed}::{_escaped(message)}"


def annotations(report: Report) -> Iterator[str]:
    for check in wording.findings(report):
        level, where = (
            "error" if check.outcome == "failed" else "warning",
            check.failure.where if check.failure else None,
        )
        yield _command(level, wording.name(check), wording.failure_text(check), where)
    for message, checks in wording.errors(report).items():
        yield _command("error", wording.affected(checks), message)
    for text, warning in wording.scenarios(report):
        if warning:
            yield _command("error" if report.strict else "warning", "scenario", text)
    yield _command("notice", "trainconform", wording.headline(report))
