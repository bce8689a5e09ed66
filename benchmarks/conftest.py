"""Sets up the benchmarks. Every figure is a ratio to F, the time of a fresh import of torch and the QwenImage model.

F is timed in the same run.
"""

import statistics
import subprocess
import sys
import time

import pytest

import tests.conftest  # noqa: F401  (one thread, so that ranks can be forked)

_ROWS = []


@pytest.fixture(scope="session")
def f():
    def once():
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", "import torch; from diffusers import QwenImageTransformer2DModel"], check=True
        )
        return time.perf_counter() - started

    once()
    seconds = statistics.median(once() for _ in range(3))
    _ROWS.append(f"{'F':<58} {seconds:6.2f} s")
    return seconds


@pytest.fixture
def figure():
    """Gives a function that records a figure for the closing table, and asserts that it meets its target."""

    def note(name, value, unit, *, at_most=None, at_least=None):
        target = f"at most {at_most}" if at_least is None else f"at least {at_least}"
        _ROWS.append(f"{name:<58} {value:6.2f} {unit:<3} ({target})")
        assert (at_least or 0) <= value <= (at_most or value), _ROWS[-1]

    return note


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures")
    for row in _ROWS:
        terminalreporter.line(row)
