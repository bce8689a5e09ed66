"""Renders `report.html`, which shows every failure in full, with the figures that a terminal cannot draw.

It is a single file that needs no network and runs no script, so that it can be opened straight from a CI artifact.
"""

import math
from functools import partial

from jinja2 import Environment, PackageLoader, StrictUndefined

from trainconform.reports import scope, summary, wording
from trainconform.reports.figures import Accuracy
from trainconform.reports.model import Check, Report
from trainconform.reports.problems import faults, obstacles

# Every outcome has a sign and a word, so that nothing is told by colour alone.
_SIGNS = {
    "passed": "✓",
    "conformant": "✓",
    "failed": "✗",
    "non-conformant": "✗",
    "warned": "!",
    "known-failure": "≈",
    "partial": "◐",
    "not-covered": "◐",
    "error": "?",
    "held": "✓",
    "broken": "✗",
    "not covered": "○",
}


def _decades(figure: Accuracy) -> tuple[range, dict[str, float]]:
    """Lays out a logarithmic axis. Returns its powers of ten, and each value's position on it from 0 to 1."""
    values = {"noise": figure.noise, "tolerance": figure.tolerance, "error": figure.error}
    logs = {name: math.log10(max(value, 1e-12)) for name, value in values.items() if value is not None}
    low = math.floor(min(logs.values())) - 1
    # The axis ends at a million, and spans at least two powers of ten.
    high = max(min(math.ceil(max(logs.values())), 6), low + 2)
    positions = {name: min(1.0, (log - low) / (high - low)) for name, log in logs.items()}
    # An error that is not finite has no value, and is drawn at the right end.
    return range(low, high + 1), {"error": 1.0} | positions


def _anchor(check: Check) -> str:
    return f"{check.id}-{check.device}"


def render_html(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("trainconform.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"wording": wording, "signs": _SIGNS, "decades": _decades, "anchor": _anchor}
    return environment.get_template("report.html").render(
        report=report,
        answer=summary.answer(report),
        next_steps=summary.next_steps(report),
        faults=faults(report),
        obstacles=obstacles(report),
        path=scope.data_path(report),
        gaps=scope.gaps(report),
        reasons_for=partial(scope.reasons_for, report),
        contracts=scope.claimed_contracts(report),
    )
