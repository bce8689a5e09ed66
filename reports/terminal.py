"""What a run prints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.text import Text

from trainconform.reports import wording
from trainconform.reports.base import plain
from trainconform.reports.model import Check, Report

_STYLES = {
    "failed": "bold red",
    "non-conformant": "bold red",
    "error": "bold magenta",
    "warned": "yellow",
    "known-failure": "yellow",
    "partial": "bold yellow",
    "conformant": "bold green",
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has left, as `head` does, changes neither the report nor the exit status."""
        self.quiet = True


class Terminal:
    def __init__(self) -> None:
        # No wrapping: a line then never starts with a trainer's text, and a command can be copied.
        self._console = _Console(soft_wrap=True, highlight=False)

    def say(self, line: str, style: str = "") -> None:
        self._console.print(Text(plain(line), style))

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
        found = wording.findings(report)
        for check in sorted(found, key=lambda check: check.outcome == "failed"):
            head, *rest = wording.failure_lines(check)
            self.say("")
            self.say(head, _STYLES[check.outcome])
            for line in rest:
                self.say(line)
        for message, checks in wording.errors(report).items():
            self.say("")
            self.say(f"ERROR {wording.affected(checks)}: {message}", _STYLES["error"])
        self.say("")

    def conclude(self, report: Report, folder: Path) -> None:
        self.findings(report)
        self.say(f"Report: {folder / 'report.html'}")
        self.say(f"{wording.headline(report)} ({report.seconds:.0f} s)", _STYLES[report.verdict])
