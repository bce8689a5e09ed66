"""What a run prints."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.text import Text

from trainconform.reports import scope, wording
from trainconform.reports.base import plain
from trainconform.reports.folding import Finding, findings
from trainconform.reports.model import Check, Report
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


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has left, as `head` does, changes neither the report nor the exit status."""
        self.quiet = True


class Terminal:
    def __init__(self, *, verbose: bool = False, asked: Collection[str] = ()) -> None:
        """A warning or a known failure is one line, unless all are wanted or its law is among the `asked`."""
        self._verbose, self._asked = verbose, asked
        # No wrapping: a line then never starts with a trainer's text, and a command can be copied.
        self._console = _Console(soft_wrap=True, highlight=False)

    def say(self, line: str, style: str = "") -> None:
        self._console.print(Text(plain(hidden(line)), style))

    @contextmanager
    def progress(self) -> Iterator[Callable[[int, int], None]]:
        with self._console.status("loading the adapter") as status:
            yield lambda done, total: status.update(f"checking: {done} of {total} probes done")

    def contract(self, checks: list[Check]) -> None:
        gravest = next((outcome for outcome in _STYLES if any(c.outcome == outcome for c in checks)), "")
        cases = max(check.cases for check in checks)
        self.say(f"  {checks[0].contract:<13} {wording.counts(checks)} ({cases:,} cases)", _STYLES.get(gravest, ""))

    def findings(self, report: Report) -> None:
        """The gravest come last, next to the verdict, where a terminal is read."""
        for text, warning in wording.scenarios(report):
            self.say(f"{'WARNED scenario' if warning else 'Scenario'} {text}", _STYLES["warned"] * warning)
        in_full: list[Finding] = []
        in_brief: list[Finding] = []
        for finding in sorted(findings(report), key=lambda finding: finding.root.outcome == "failed"):
            is_asked_for = self._verbose or any(own.id in self._asked for own in (finding.root, *finding.followers))
            (in_full if is_asked_for or finding.root.outcome == "failed" else in_brief).append(finding)
        for check, followers in in_brief:
            also = f" (so also {', '.join(map(wording.name, followers))})" if followers else ""
            also += f" ({check.known_reason})" * (check.excuse == "accepted")
            self.say(wording.failure_lines(check)[0] + also, _STYLES[check.outcome])
        if in_brief:
            self.say("With --verbose, and in the report, these are told in full.", "dim")
        for check, followers in in_full:
            self._block(wording.failure_lines(check, followers), _STYLES[check.outcome])
        for trouble in wording.troubles(report):
            self._block(trouble.lines, _STYLES[trouble.outcome])
        self.say("")

    def _block(self, lines: list[str], style: str) -> None:
        self.say("")
        self.say(lines[0], style)
        for line in lines[1:]:
            self.say(line)

    def _table(self, title: str, rows: Iterable[tuple[str, str]]) -> None:
        self.say(title, "bold")
        for label, text in rows:
            self.say(f"  {label:<17} {text}")

    def conclude(self, report: Report, folder: Path) -> None:
        self.findings(report)
        for result in wording.selected_launches(report):
            self.say(f"Launch {wording.launch(result)}", _STYLES.get(result.outcome, ""))
            for label, text in [("trains", result.objective), *(("stood in", note) for note in result.notes)]:
                if text and not (result.same_as or result.part):
                    self.say(f"  {label:<15} {text}")
        if report.since:
            self._table(wording.since(report.since), wording.since_rows(report.since))
        self._table("Not covered:", scope.gaps(report).items())
        if report.displaced:
            self.say(wording.displaced(report.displaced), _STYLES["failed"])
        self.say(f"Report: {folder / 'report.html'}")
        self.say(f"{wording.headline(report)} ({report.seconds:.0f} s)", _STYLES[report.verdict])
