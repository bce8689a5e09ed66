"""Builds the sentences that the terminal, the HTML, JUnit and CI summaries share, so that all say the same."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from trainconform.reports.base import first_few
from trainconform.reports.figures import Layout
from trainconform.reports.model import Check, Displaced, LaunchResult, Report
from trainconform.reports.problems import Obstacle
from trainconform.reports.since import Since, spans

# The outcomes are listed with the most urgent first.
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
# The rows with these headings are not needed to find the fault, so a failure that is told briefly leaves them out.
_BACKGROUND = ("law", "cost", "declared", "also")
# For a launch law, "usual cause" is background too, since the failure's message names the cause that was seen. "also"
# is not, since it may tell of a different fault in another launch.
_BACKGROUND_OF_A_LAUNCH = ("law", "cost", "in modes", "usual cause")
_MORE_OF_THIS_LAUNCH = "also", "further failures of this launch, which --verbose lists"
THE_GRADIENT = "the gradient"
"""The key in a launch's `unjudged` that says why its gradient was not judged."""
FAULT_MARKS = {"repeated": "×", "split": "÷", "invalid": "?", "over-cap": "!"}


def label(check: Check) -> str:
    """Returns the word that a report shows for a check: "inherited" or "accepted" if it is, or else its outcome."""
    return check.excuse or check.outcome


def counts(checks: Iterable[Check]) -> str:
    """Counts checks by outcome, as in "1 failed, 7 passed"."""
    by_label = Counter(map(label, checks))
    return ", ".join(f"{by_label[outcome]} {words}" for outcome, words in OUTCOME_WORDS.items() if by_label[outcome])


def subject(report: Report) -> str:
    """Names the trainer that was judged, with its commit or version."""
    trainer = report.trainer
    if trainer.is_reference:
        return "the built-in reference trainer"
    version = trainer.commit[:7] if trainer.commit else trainer.version
    return trainer.name + (f" {version}" if version else "") + (" with local changes" if trainer.dirty else "")


def devices(report: Report) -> str:
    ran = {check.device for check in report.checks if check.outcome not in ("not-claimed", "not-selected")}
    return " and ".join(sorted(ran))


def plural(count: int, noun: str, several: str = "") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {several or noun + 's'}"


def since(changes: Since) -> str:
    ran, never = changes.count(ran=True), changes.count(ran=False)
    return (
        f"Since {changes.ref}: {plural(ran, 'changed line')} ran on the way to a judged result, and {never:,} did not"
    )


def changed_lines(changes: Since, *, ran: bool) -> Iterator[str]:
    for changed in changes.files:
        if numbers := changed.numbers(ran=ran):
            # Being outside the package only matters for a line that never ran, which then does not count as a gap.
            outside = "" if ran or changed.in_package else " (outside the package)"
            yield f"{changed.file}:{', '.join(map(str, spans(numbers)))}{outside}"


def since_rows(changes: Since) -> Iterator[tuple[str, str]]:
    yield from (("ran", place) for place in changed_lines(changes, ran=True))
    yield from (("never ran", place) for place in changed_lines(changes, ran=False))
    if changes.untraced:
        yield "not traced", first_few(changes.untraced, _MOST_FILES_NAMED)


def changes_that_may_bear(changes: Since) -> Iterator[str]:
    """Yields where to look for the cause of a difference: the changed lines that ran, or else the changed files."""
    ran = list(changed_lines(changes, ran=True))
    other_files = [changed.file for changed in changes.files if not changed.numbers(ran=True)] + changes.untraced
    yield from ran or (f"{name} (no line of it was followed)" for name in other_files[:_MOST_FILES_NAMED])


def displaced(earlier: Displaced) -> str:
    return f"An earlier run into this folder failed {', '.join(earlier.failures)}. Its report is in {earlier.folder}"


def details(check: Check) -> Iterator[tuple[str, str]]:
    """Yields a heading and a text for each thing that is known of a broken law, with the place first."""
    rows = []
    if witness := check.failure:
        if check.contract == "launch":
            case = "launch", witness.case
        else:
            case = "smallest case", witness.case + ("" if witness.mode == "default" else f" (mode {witness.mode})")
        rows += [
            ("where", f"{witness.where} {witness.where.function}".strip() if witness.where else ""),
            *(("changed", place) for place in witness.changed),
            case,
            ("expected", witness.expected),
            ("got", witness.got),
            ("blame", witness.blame),
            ("usual cause", check.cause.removeprefix("Usually ")),
            ("would hold with", witness.would_hold),
            ("law", check.statement),
            ("cost", check.cost),
            # A launch's policies are not listed, since most are about other kinds of job. If one of them matters, the
            # row "would hold with" names it.
            ("declared", "" if check.contract == "launch" else witness.declared),
        ]
    if len(check.broken_modes) > 1:
        rows.append(("in modes", ", ".join(check.broken_modes)))
    rows += [("also", other_failure) for other_failure in check.also]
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
    if layout.cut:
        marks.append("only the first part is shown")
    return ", ".join(marks)


def failure_lines(check: Check, followers: Sequence[Check] = (), *, in_full: bool = True) -> list[str]:
    """Describes a broken law. Unless `in_full`, the lines hold only what it takes to find and mend the fault."""
    background = _BACKGROUND_OF_A_LAUNCH if check.contract == "launch" else _BACKGROUND
    rows = [(heading, text) for heading, text in details(check) if in_full or heading not in background]
    if check.failure and not in_full:
        # Further failures of the same launch are mostly the same fault in a later step, so they share one line.
        same_launch = [row for row in rows if row[0] == "also" and row[1].endswith(f": {check.failure.case}")]
        rows = list(dict.fromkeys(_MORE_OF_THIS_LAUNCH if row in same_launch else row for row in rows))
    if in_full:
        rows += [("so also", f"{follower.name}: {follower.message}") for follower in followers]
    elif followers:
        rows.append(("so also", ", ".join(follower.name for follower in followers)))
    for figure in check.failure.figures if check.failure else ():
        if isinstance(figure, Layout):
            after_got = next((index + 1 for index, (heading, _) in enumerate(rows) if heading == "got"), len(rows))
            rows[after_got:after_got] = _layout_rows(figure)
    head = f"{label(check).upper()} {check.name}: {check.message}"
    return [head, *(f"  {heading:<15} {text}" for heading, text in rows)]


def failure_text(check: Check, followers: Sequence[Check] = ()) -> str:
    return "\n".join(failure_lines(check, followers))


def obstacle_lines(obstacle: Obstacle) -> list[str]:
    head = f"{obstacle.outcome.upper()} {obstacle.subject}: {obstacle.message}"
    return [head, *(f"  {line}" for line in obstacle.remedy)]


def launch_outcome(launch: LaunchResult, report: Report) -> str:
    """Says what became of a launch, as the predicate of a sentence about it."""
    if launch.outcome == "passed":
        passed = f"passed {launch.part}" if launch.part else "passed"
        return passed if launch.has_a_right_gradient else f"{passed}, but its gradient was not judged"
    if launch.outcome == "failed":
        blocks = any(
            check.contract == "launch" and check.outcome == "failed" and launch.mode in check.broken_modes
            for check in report.checks
        )
        if blocks:
            return "failed"
        known = "has only known problems"
        return f"{known}, but its gradient was not judged" if launch.has_an_unjudged_gradient else known
    return "gave no answer" if launch.outcome == "error" else "is not covered"


def launch_sentence(launch: LaunchResult, report: Report) -> str:
    name = f"{launch.name} on cuda" if launch.device == "cuda" else launch.name
    reason = {"passed": launch.unjudged.get(THE_GRADIENT), "failed": None}.get(launch.outcome, launch.reason)
    return f"{name} {launch_outcome(launch, report)}" + (f": {reason}" if reason else "")


def scenarios(report: Report) -> list[tuple[str, bool]]:
    """Returns a sentence for each result of a scenario, and whether it is a warning. Modes that agree share one."""
    modes: dict[tuple[str, str, str, bool], list[str]] = {}
    for scenario in report.scenarios:
        result = f"run and drop {scenario.dropped:.1%} of the samples" if scenario.would == "run" else scenario.would
        result += f": {scenario.message}" if scenario.message else ""
        modes.setdefault((scenario.name, scenario.contract, result, scenario.warning), []).append(scenario.mode)
    sentences = []
    for (name, contract, result, is_warning), mode_names in modes.items():
        where = ", ".join(part for part in [contract, *mode_names] if part not in ("", "default"))
        scenario_name = f"{name} ({where})" if where else name
        sentences.append((f"{scenario_name} would {result}", is_warning))
    return sentences
