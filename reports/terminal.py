"""Prints a run's progress and its result: whether you may merge, what is wrong and where, and what to do next.

A pass is kept to a few lines, and only the faults that block a merge are told in detail, so that those stand out in a
CI log. --verbose and `report.html` have the rest.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from trainconform.reports import scope, summary, wording
from trainconform.reports.base import first_few, plain
from trainconform.reports.model import LaunchResult, Report
from trainconform.reports.problems import Fault, faults, obstacles
from trainconform.reports.secrets import hidden

_STYLES = {
    "failed": "bold red",
    "non-conformant": "bold red",
    "error": "bold magenta",
    "warned": "yellow",
    "known-failure": "yellow",
    "not-covered": "yellow",
    "partial": "bold yellow",
    "conformant": "bold green",
}
# With the opening line, two lines of progress, the verdict and the report's path, a pass then takes 15 lines.
_LINES_ABOUT_A_PASS = 10
_MOST_FAULTS_IN_DETAIL = 5
_MOST_LAUNCHES_BY_THEMSELVES = 2
_MOST_NAMES = 3
# These gaps are the same in every run on a trainer, so only the report and --verbose list them.
_STANDING_GAPS = ("off in launches", "off in other laws", "devices")
_SECONDS_UNTIL_PROGRESS = 30.0
_MOST_SECONDS_BETWEEN_PROGRESS = 300.0


class _Line(NamedTuple):
    text: str
    style: str = ""


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Stops printing when the reader has gone, as `head` does, so that the report is still written."""
        self.quiet = True


def _block(lines: list[str], style: str) -> list[_Line]:
    return [_Line(""), _Line(lines[0], style), *map(_Line, lines[1:])]


def _table(title: str, rows: Iterable[tuple[str, str]]) -> list[_Line]:
    return [_Line(title, "bold"), *(_Line(f"  {heading:<17} {text}") for heading, text in rows)]


def _one_line(fault: Fault) -> _Line:
    text = wording.failure_lines(fault.root)[0]
    if fault.root.failure and fault.root.failure.where:
        text += f" (at {fault.root.failure.where})"
    if fault.followers:
        text += f" (so also {first_few((check.name for check in fault.followers), _MOST_NAMES)})"
    if fault.root.excuse == "accepted":
        text += f" ({fault.root.known_reason})"
    return _Line(text, _STYLES[fault.root.outcome])


def _shortened(sections: list[list[_Line]], most_lines: int) -> list[list[_Line]]:
    """Cuts the ends off the longest sections until all fit, and says in each how much is missing."""
    lengths = [len(section) for section in sections]
    while sum(lengths) > most_lines and max(lengths) > 2:
        lengths[lengths.index(max(lengths))] -= 1
    shortened = []
    for section, length in zip(sections, lengths, strict=True):
        if length < len(section):
            kept, cut = section[: length - 1], section[length - 1 :]
            shortened.append([*kept, _Line(f"  and {len(cut)} more lines, which --verbose shows")])
        else:
            shortened.append(section)
    return shortened


class Terminal:
    def __init__(self, *, verbose: bool = False, asked: Collection[str] = ()) -> None:
        """A fault is printed in full with `verbose`, or if one of its laws is among those `asked` for by id."""
        self._verbose = verbose
        self._asked = asked
        # Nothing is wrapped, so that no line starts with a trainer's text, and a command can be copied.
        self._console = _Console(soft_wrap=True, highlight=False)

    def say(self, line: str, style: str = "") -> None:
        """Prints one line, without secrets or control characters."""
        self._console.print(Text(plain(hidden(line)), style))

    def _say_all(self, lines: Iterable[_Line]) -> None:
        for line in lines:
            self.say(*line)

    @contextmanager
    def progress(self) -> Iterator[Callable[[str], None]]:
        """Yields a function that shows the current activity: beside a spinner, or in a log as an occasional line."""
        started = time.monotonic()
        next_line_at = _SECONDS_UNTIL_PROGRESS

        def show(activity: str) -> None:
            nonlocal next_line_at
            seconds = time.monotonic() - started
            if self._console.is_terminal:
                status.update(Text(f"{activity} ({seconds:.0f} s)"))
            elif seconds >= next_line_at:
                self.say(f"  {activity} ({seconds:.0f} s)")
                next_line_at = seconds + min(2 * seconds, _MOST_SECONDS_BETWEEN_PROGRESS)

        with self._console.status("starting") as status:
            yield show

    def _is_wanted_in_full(self, fault: Fault) -> bool:
        return self._verbose or any(check.id in self._asked for check in (fault.root, *fault.followers))

    def _problems(self, report: Report) -> tuple[list[_Line], list[_Line]]:
        """Returns the blocks about what blocks the merge or was asked for, and a line for each other problem."""
        blocks: list[_Line] = []
        lines: list[_Line] = []
        for number, fault in enumerate(faults(report)):
            in_full = self._is_wanted_in_full(fault)
            if in_full or (fault.root.outcome == "failed" and number < _MOST_FAULTS_IN_DETAIL):
                blocks += _block(wording.failure_lines(*fault, in_full=in_full), _STYLES[fault.root.outcome])
            else:
                lines.append(_one_line(fault))
        for obstacle in obstacles(report):
            if obstacle.outcome == "error" or self._verbose:
                blocks += _block(wording.obstacle_lines(obstacle), _STYLES[obstacle.outcome])
            else:
                remedy = " (--verbose shows the remedy)" if obstacle.remedy else ""
                lines.append(_Line(wording.obstacle_lines(obstacle)[0] + remedy, _STYLES[obstacle.outcome]))
        for text, is_warning in wording.scenarios(report):
            if is_warning:
                lines.append(_Line(f"WARNED scenario {text}", _STYLES["warned"]))
            elif self._verbose:
                lines.append(_Line(f"Scenario {text}"))
        return blocks, lines

    def _launches(self, report: Report) -> Iterator[_Line]:
        # In a red run, a launch without an answer has been printed as an error.
        launches = [launch for launch in report.selected_launches if report.is_green or launch.outcome != "error"]
        if self._verbose or len(launches) <= _MOST_LAUNCHES_BY_THEMSELVES:
            for launch in launches:
                yield _Line(f"Launch {wording.launch_sentence(launch, report)}", _STYLES.get(launch.outcome, ""))
                if launch.objective and not launch.same_as:
                    yield _Line(f"  {'trains':<15} {launch.objective}")
                yield from (_Line(f"  {'stood in':<15} {note}") for note in launch.notes)
            return
        by_outcome: dict[str, list[LaunchResult]] = {}
        for launch in sorted(launches, key=lambda launch: launch.has_a_right_gradient):
            # A launch that is not covered is listed with the gaps.
            if launch.outcome != "not-covered":
                by_outcome.setdefault(wording.launch_outcome(launch, report), []).append(launch)
        for outcome, group in by_outcome.items():
            names = first_few((launch.name for launch in group), _MOST_NAMES)
            subject = "Launch" if len(group) == 1 else f"Each of {len(group)} launches"
            yield _Line(f"{subject} {outcome}: {names}", _STYLES.get(group[0].outcome, ""))

    def _gaps(self, report: Report) -> list[_Line]:
        gaps = scope.gaps(report)
        if self._verbose:
            rows = [(kind, ", ".join(names)) for kind, names in gaps.items()]
        else:
            rows = [(kind, first_few(gaps[kind], _MOST_NAMES)) for kind in gaps if kind not in _STANDING_GAPS]
        return _table("Not covered:", rows) if rows else []

    def problems(self, report: Report) -> None:
        blocks, lines = self._problems(report)
        self._say_all([*blocks, *lines])

    def conclude(self, report: Report, folder: Path, init: str = "trainconform init") -> None:
        """Prints the result of a run. `init` is the command that would write this run's settings."""
        self.say(f"{summary.headline(report)} ({report.seconds:.0f} s)", _STYLES[report.verdict])
        blocks, lesser_problems = self._problems(report)
        self._say_all([*blocks, _Line("")] if blocks else [])
        in_stage = " in this stage" if report.stage else ""
        since = report.since
        changes = _table(wording.since(since) + in_stage, wording.since_rows(since)) if since else []
        ending = [_Line(wording.displaced(report.displaced), _STYLES["failed"])] if report.displaced else []
        for number, step in enumerate(summary.next_steps(report, init)):
            heading = "Next:" if number == 0 else ""
            ending.append(_Line(f"{heading:<6}{step}", "bold"))
        sections = [lesser_problems, list(self._launches(report)), changes, self._gaps(report)]
        if report.is_green and not self._verbose:
            sections = _shortened(sections, _LINES_ABOUT_A_PASS - len(ending))
        self._say_all(line for section in [*sections, ending] for line in section)
        self.say(f"The full report on {wording.subject(report)}: {folder / 'report.html'}")
