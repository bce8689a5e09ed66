"""The sentences that the terminal, the HTML, JUnit and CI summaries share."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainconform.reports.figures import Layout
from trainconform.reports.model import Check, Displaced, LaunchResult, Outcome, Report
from trainconform.reports.since import Since, spans

# In the order in which a reader needs them.
OUTCOME_WORDS = {
    "failed": "failed",
    "error": "without an answer",
    "known-failure": "known to fail",
    "inherited": "inherited",
    "accepted": "accepted",
    "warned": "warned",
    "passed": "passed",
    "not-applicable": "not applicable",
    "not-covered": "not covered",
    "not-selected": "not selected",
}
_MOST_FILES_NAMED = 8
FAULT_MARKS = {"repeated": "×", "split": "÷", "invalid": "?", "over-cap": "!"}


def label(check: Check) -> str:
    return check.excuse or check.outcome


def counts(checks: Iterable[Check]) -> str:
    tally = Counter(map(label, checks))
    return ", ".join(f"{tally[outcome]} {words}" for outcome, words in OUTCOME_WORDS.items() if tally[outcome])


def subject(report: Report) -> str:
    trainer = report.trainer
    if trainer.is_reference:
        return "the built-in reference trainer"
    version = trainer.commit[:7] if trainer.commit else trainer.version
    return trainer.name + (f" {version}" if version else "") + (" with local changes" if trainer.dirty else "")


def devices(report: Report) -> str:
    ran = {check.device for check in report.checks if check.outcome not in ("not-claimed", "not-selected")}
    return " and ".join(sorted(ran))


def _lines(count: int) -> str:
    return f"{count:,} changed line{'s' * (count != 1)}"


def since(changes: Since) -> str:
    ran, never = changes.count(ran=True), changes.count(ran=False)
    return f"Since {changes.ref}: {_lines(ran)} ran on the way to a judged result, and {never:,} did not"


def changed_lines(changes: Since, *, ran: bool) -> Iterator[str]:
    for own in changes.files:
        if numbers := own.numbers(ran=ran):
            outside = "" if own.in_package else " (outside the package)"
            yield f"{own.file}:{', '.join(map(str, spans(numbers)))}{outside}"


def since_rows(changes: Since) -> Iterator[tuple[str, str]]:
    yield from (("ran", place) for place in changed_lines(changes, ran=True))
    yield from (("never ran", place) for place in changed_lines(changes, ran=False))
    if changes.untraced:
        more = len(changes.untraced) - _MOST_FILES_NAMED
        yield "not traced", ", ".join(changes.untraced[:_MOST_FILES_NAMED]) + (f" and {more} more" if more > 0 else "")


def changes_that_may_bear(changes: Since) -> Iterator[str]:
    """Where to look for the cause of a difference. Without a line that ran, it lies in a constant or another file."""
    ran = list(changed_lines(changes, ran=True))
    others = [own.file for own in changes.files if not own.numbers(ran=True)] + changes.untraced
    yield from ran or (f"{name} (no line of it was followed)" for name in others[:_MOST_FILES_NAMED])


def displaced(earlier: Displaced) -> str:
    return f"An earlier run into this folder failed {', '.join(earlier.failures)}. Its report is in {earlier.folder}"


def headline(report: Report) -> str:
    untried = f"; {_lines(report.since.untried)} never ran" if report.since and report.since.untried else ""
    return f"{report.verdict}: {subject(report)} on {devices(report)}; {counts(report.checks)}{untried}"


def name(check: Check) -> str:
    return check.id + (" on cuda" if check.device == "cuda" else "")


class Trouble(NamedTuple):
    """Why some checks were not judged."""

    outcome: Outcome
    checks: list[Check]
    message: str
    remedy: list[str]

    @property
    def lines(self) -> list[str]:
        head = f"{self.outcome.upper()} {affected(self.checks)}: {self.message}"
        return [head, *(f"  {line}" for line in self.remedy)]


def troubles(report: Report) -> list[Trouble]:
    """By message: one broken import is one problem, however many checks it stops. Launches tell their own."""
    remedies = {seam.message: seam.remedy for seam in report.moved}
    grouped: dict[tuple[Outcome, str], list[Check]] = {}
    for check in report.checks:
        is_told_by_a_launch = check.contract == "launch" and check.id != "launch.unchanged"
        if check.outcome == "error" or (check.outcome == "not-covered" and not is_told_by_a_launch):
            grouped.setdefault((check.outcome, check.message), []).append(check)
    return [Trouble(outcome, checks, text, remedies.get(text, [])) for (outcome, text), checks in grouped.items()]


def affected(checks: list[Check]) -> str:
    if len(checks) <= 2:
        return ", ".join(map(name, checks))
    contracts = dict.fromkeys(check.contract for check in checks)
    return f"{len(checks)} checks of {', '.join(contracts) if len(contracts) <= 4 else f'{len(contracts)} contracts'}"


def details(check: Check) -> Iterator[tuple[str, str]]:
    witness = check.failure
    rows = [("law", check.statement), ("cost", check.cost)] if witness else []
    if witness:
        mode = "" if witness.mode == "default" else f" (mode {witness.mode})"
        rows += [
            ("smallest case", witness.case + mode),
            ("expected", witness.expected),
            ("got", witness.got),
            ("blame", witness.blame),
            ("where", f"{witness.where} {witness.where.function}".strip() if witness.where else ""),
            *(("changed", place) for place in witness.changed),
            ("declared", witness.declared),
            ("would hold with", witness.would_hold),
            ("usual cause", check.cause.removeprefix("Usually ")),
        ]
    rows += [("in modes", ", ".join(check.broken_modes))] if len(check.broken_modes) > 1 else []
    rows += [("also", other) for other in check.also]
    rows += [(f"{check.excuse or 'known'} because", check.known_reason or ""), ("replay", check.replay or "")]
    return ((heading, text) for heading, text in rows if text)


def _layout_rows(layout: Layout) -> Iterator[tuple[str, str]]:
    yield "layout", layout.title
    for number, row in enumerate(layout.rows):
        batches = (", ".join(cell.label + FAULT_MARKS.get(cell.fault or "", "") for cell in batch) for batch in row)
        yield f"  {layout.row_label} {number}", " ".join(f"[{batch}]" for batch in batches) or "nothing"
    if layout.dropped:
        yield "  dropped", ", ".join(layout.dropped)
    if legend := layout_legend(layout):
        yield "  marks", legend


def layout_legend(layout: Layout) -> str:
    faults = {cell.fault for row in layout.rows for batch in row for cell in batch}
    marks = [f"{mark} {fault.replace('-', ' ')}" for fault, mark in FAULT_MARKS.items() if fault in faults]
    return ", ".join(marks + ["only the first part is shown"] * layout.cut)


def failure_lines(check: Check, followers: Iterable[Check] = ()) -> list[str]:
    rows = [*details(check), *(("so also", f"{name(other)}: {other.message}") for other in followers)]
    for figure in check.failure.figures if check.failure else ():
        if isinstance(figure, Layout):
            after_got = next((at + 1 for at, (heading, _) in enumerate(rows) if heading == "got"), len(rows))
            rows[after_got:after_got] = _layout_rows(figure)
    return [f"{label(check).upper()} {name(check)}: {check.message}", *(f"  {k:<15} {text}" for k, text in rows)]


def failure_text(check: Check, followers: Iterable[Check] = ()) -> str:
    return "\n".join(failure_lines(check, followers))


def selected_launches(report: Report) -> list[LaunchResult]:
    return [result for result in report.launches if result.outcome != "not-selected"]


def launch(result: LaunchResult) -> str:
    on_cuda = " on cuda" if result.device == "cuda" else ""
    reason = (f" {result.part}" if result.part else "") + ("" if result.outcome == "passed" else f": {result.reason}")
    unjudged = f"; unjudged: {', '.join(result.unjudged)}" if result.unjudged else ""
    outcome = {"error": "gave no answer", "not-covered": "is not covered"}.get(result.outcome, result.outcome)
    return f"{result.name}{on_cuda} {outcome}{reason}{unjudged}"


def scenarios(report: Report) -> list[tuple[str, bool]]:
    """A sentence for each fate of a scenario, and whether it is a warning. Modes with one fate share one."""
    modes: dict[tuple[str, str, str, bool], list[str]] = {}
    for own in report.scenarios:
        fate = f"run and drop {own.dropped:.1%} of the samples" if own.would == "run" else own.would
        fate += f": {own.message}" if own.message else ""
        modes.setdefault((own.name, own.contract, fate, own.warning), []).append(own.mode)
    told = []
    for (scenario, contract, fate, warning), names in modes.items():
        where = ", ".join(name for name in [contract, *names] if name not in ("", "default"))
        told.append((f"{scenario}{f' ({where})' if where else ''} would {fate}", warning))
    return told
