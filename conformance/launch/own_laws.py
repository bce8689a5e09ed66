"""Judges `launch.own-laws`, by calling each law that the user has written on the recorded training.

A team may rely on something that no built-in law checks, and can assert it in a function under `@law`. Only a failed
assertion counts against the job. A law that breaks in any other way is reported as an error in that law.
"""

from __future__ import annotations

import inspect
import linecache
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from trainconform.contract.errors import CannotRun
from trainconform.contract.training import Training
from trainconform.fixtures.sweeps.trial import NotReached, Remark, Violation, flag

OwnLaw = Callable[[Training], object]


def _place(law: OwnLaw, error: BaseException) -> tuple[str, int]:
    """Returns the law's own file, and the innermost line of it that the error passed through."""
    file = inspect.unwrap(law).__code__.co_filename
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
    return file, lines[-1] if lines else inspect.unwrap(law).__code__.co_firstlineno


def _violation_of(law: OwnLaw, training: Training) -> Violation | None:
    """Calls one law. A failed assertion is a violation, and any other exception is the law's own fault."""
    try:
        answer = law(training)
    except AssertionError as error:
        file, line = _place(law, error)
        got = str(error) or f"`{linecache.getline(file, line).strip()}` fails"
        expected = " ".join((inspect.getdoc(law) or "that each of its assertions holds").split())
        where = Path(file).name, line
        summary = f"{law.__name__} is broken"
        return Violation(summary, kind=law.__name__, expected=expected, got=got, evidence=got, line=where)
    except (Exception, SystemExit) as error:
        file, line = _place(law, error)
        raise CannotRun(f"the law {law.__name__} raises at {Path(file).name}:{line}: {error!r}") from None
    if answer is not None:
        # A law that returns False, or a generator that has not run, must not pass.
        raise CannotRun(f"the law {law.__name__} returns a {type(answer).__name__}; let it `assert` what must hold")
    return None


def require_own_laws(laws: Sequence[OwnLaw], training: Training) -> Remark:
    if training.trouble or not training.steps:
        raise NotReached
    violations = list(filter(None, (_violation_of(law, training) for law in laws)))
    for violation in violations:
        if other_laws := [broken.kind for broken in violations if broken is not violation]:
            violation.blame = f"also broken: {', '.join(other_laws)}"
        flag(violation)
    return Remark(0, f"these hold: {', '.join(law.__name__ for law in laws)}")
