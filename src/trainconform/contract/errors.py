"""The ways in which a run ends without judging the trainer."""

import difflib
import re
from collections.abc import Iterable

from trainconform.contract.raised import Raised


class UsageError(Exception):
    """The command line, the settings or an input file is wrong. Exit status 2."""


class CannotRun(Exception):
    """The adapter cannot drive this trainer here. Reported as `error`: neither a pass nor a violation."""


class NotSupported(CannotRun):
    """The launch asks for something that the suite is known not to support, such as a model of an unknown family.

    Only this makes a launch `not-covered`. It must never stand for something that the trainer may have done wrong.
    """


class Unread(NotSupported):
    """Only running the script could tell which job it starts."""


class BrokenLaunch(CannotRun):
    """The job would not start on a cluster either, because of its own code, options or script. `launch.runs` fails."""

    def __init__(self, raised: Raised) -> None:
        super().__init__(raised)
        self.raised = raised


class NoAnswer(CannotRun):
    """The trainer could be driven, and then it hung or its process died."""


class SeamMoved(CannotRun):
    """What the adapter calls is no longer there, or no longer takes what it is given."""

    method = ""
    """The adapter's, in which it showed."""


class BadFormula(Exception):
    """The user's file of formulas is wrong. The laws that need it are an `error`, and the trainer is not blamed."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """A message about a mistyped name, with the nearest right one."""
    names = list(known)
    nearest = difflib.get_close_matches(name[:200], names, n=1)
    if nearest:
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}" + (f"; choose from {', '.join(names)}" if 0 < len(names) <= 16 else "")


def shortened(text: str, most: int) -> str:
    """It is cut between words, since half of a secret would no longer be found and taken out of the report."""
    return text if len(text) <= most else re.sub(r"\S*\Z", "", text[: most + 1]) + "…"
