"""Renders a report for GitHub Actions: a job summary in Markdown, and annotations as workflow commands.

The generated workflow prints both with `trainconform report --format`, so that the author of a pull request sees each
failure at its line of the diff without downloading the report.
"""

import re
from collections.abc import Iterable, Iterator

from trainconform.reports import scope, summary, wording
from trainconform.reports.base import first_few
from trainconform.reports.model import Check, Place, Report
from trainconform.reports.problems import faults, obstacles
from trainconform.reports.since import Since, spans

_MOST_NAMES = 6


def _markdown(text: str) -> str:
    """Escapes all ASCII punctuation, so that a trainer's text cannot become a link or markup."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", text)


def _code_block(text: str) -> str:
    """Fences a text with more backticks than any run of them that it holds."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _bullets(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- {heading}: {_markdown(text)}" for heading, text in rows)


def render_markdown(report: Report) -> str:
    parts = [f"## {_markdown(summary.headline(report))}"]
    parts += [_code_block(wording.failure_text(*fault)) for fault in faults(report)]
    parts += [_code_block("\n".join(wording.obstacle_lines(obstacle))) for obstacle in obstacles(report)]
    parts += [_markdown(step) for step in summary.next_steps(report)]
    parts += [f"- Launch {_markdown(wording.launch_sentence(launch, report))}" for launch in report.selected_launches]
    for text, is_warning in wording.scenarios(report):
        parts.append(f"- {'Warning: scenario' if is_warning else 'Scenario'} {_markdown(text)}")
    if report.since:
        parts += [_markdown(wording.since(report.since)), _bullets(wording.since_rows(report.since))]
    gaps = [(kind, first_few(names, _MOST_NAMES)) for kind, names in scope.gaps(report).items()]
    return "\n\n".join([*parts, "Not covered:", _bullets(gaps)] if gaps else parts)


def _escaped(text: str, special: str = "%\r\n") -> str:
    return "".join(f"%{ord(character):02X}" if character in special else character for character in text)


def _command(level: str, title: str, message: str, where: Place | None = None, last_line: int | None = None) -> str:
    """Returns a workflow command, such as `::error file=a.py,line=3,title=T::message`."""
    fields = {"file": where.file, "line": str(where.line)} if where else {}
    if last_line:
        fields["endLine"] = str(last_line)
    fields["title"] = title
    special = "%\r\n:,"
    listed = ",".join(f"{name}={_escaped(value, special)}" for name, value in fields.items())
    return f"::{level} {listed}::{_escaped(message)}"


def _lines_that_never_ran(changes: Since, *, strict: bool) -> Iterator[str]:
    """Yields an annotation for each range of changed lines that no law saw run."""
    level_in_package = "error" if strict else "warning"
    for changed in changes.files:
        level = level_in_package if changed.in_package else "notice"
        for first, last in spans(changed.numbers(ran=False)):
            message = f"This changed since {changes.ref}. It never ran, or no law sees what it does."
            yield _command(level, "never ran", message, Place(file=changed.file, line=first), last)


def _place_to_annotate(check: Check, changes: Since | None) -> Place | None:
    """Returns the line at which GitHub is to show a failure.

    A pull request may not show an unchanged line, so for a new failure the nearest changed line that ran is preferred.
    """
    if not check.failure:
        return None
    where = check.failure.where
    files = changes.files if changes and check.failure.changed else []
    places = [Place(file=changed.file, line=number) for changed in files for number in changed.numbers(ran=True)]
    if where and (in_the_same_file := [place for place in places if place.file == where.file]):
        return min(in_the_same_file, key=lambda place: abs(place.line - where.line))
    return places[0] if places else where


def _is_a_warning_about_unchanged_code(check: Check, changes: Since | None) -> bool:
    """Returns whether a check only warns, about a file that this change leaves alone.

    Such a warning would be repeated on every pull request, so it gets no annotation. The summary still lists it.
    """
    if check.outcome != "warned" or not (changes and changes.is_compared and check.failure and check.failure.where):
        return False
    return not any(changed.file == check.failure.where.file for changed in changes.files)


def annotations(report: Report) -> Iterator[str]:
    for check, followers in faults(report):
        if _is_a_warning_about_unchanged_code(check, report.since):
            continue
        level = "error" if check.outcome == "failed" else "warning"
        where = _place_to_annotate(check, report.since)
        yield _command(level, check.name, wording.failure_text(check, followers), where)
    for outcome, subject, message, remedy in obstacles(report):
        yield _command("error" if outcome == "error" else "warning", subject, "\n".join([message, *remedy]))
    if report.since:
        yield from _lines_that_never_ran(report.since, strict=report.strict)
    for text, is_warning in wording.scenarios(report):
        if is_warning:
            yield _command("error" if report.strict else "warning", "scenario", text)
    for launch in report.launches:
        if launch.outcome == "not-covered" or launch.unjudged:
            level = "error" if report.strict and launch.name in scope.not_covered(report) else "warning"
            unjudged = f"; not judged: {', '.join(launch.unjudged)}" if launch.unjudged else ""
            yield _command(level, "launch", wording.launch_sentence(launch, report) + unjudged)
    yield _command("notice", "trainconform", summary.headline(report))
