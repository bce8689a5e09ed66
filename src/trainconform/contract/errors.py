"""Defines the exceptions that say why a check could not be carried out, and helpers that word their messages.

The type decides what the user is told: that the usage is wrong, that a check is an `error`, that a launch is
`not-covered`, or that the launch itself is broken. Only `not-covered` leaves a run green, so the wrong type can hide a
fault.
"""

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


class UnreadableScript(NotSupported):
    """The launch script cannot be understood by reading it. Only running it would show which job it starts."""


class BrokenLaunch(CannotRun):
    """The job would not start on a cluster either, because of its own code, options or script. `launch.runs` fails."""

    def __init__(self, raised: Raised) -> None:
        super().__init__(raised)
        self.raised = raised


class NoAnswer(CannotRun):
    """The trainer was called, and then hung or its process died."""


class SeamMoved(CannotRun):
    """A function or class of the trainer that the adapter calls is gone, or takes other arguments."""

    method = ""
    """The name of the adapter's method that ran into the change."""


class BadFormula(Exception):
    """The user's file of formulas is wrong. The laws that need it are an `error`, and the trainer is not blamed."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Returns a message about a mistyped name, which suggests the nearest known name."""
    names = list(known)
    nearest = difflib.get_close_matches(name[:200], names, n=1)
    if nearest:
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}" + (f"; choose from {', '.join(names)}" if 0 < len(names) <= 16 else "")


def shortened(text: str, most: int) -> str:
    """Cuts the text to at most `most` characters and an ellipsis.

    The cut falls between words, since half of a secret would not be recognised and removed from the report.
    """
    return text if len(text) <= most else re.sub(r"\S*\Z", "", text[: most + 1]) + "…"
