"""`report.html`: one file that needs no network and runs no script."""

import math
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined

from trainconform.reports import scope, wording
from trainconform.reports.figures import Accuracy
from trainconform.reports.folding import findings
from trainconform.reports.model import Check, Report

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
_MEANINGS = {
    "conformant": "Every must law of every claimed contract held.",
    "partial": "All that was selected held, but something was left out or is a known failure. This is no certificate.",
    "non-conformant": "At least one law is broken, or --strict counts a warning or a gap as a failure.",
    "error": "No violation was found, but a selected check gave no answer. This is no certificate.",
}


def _decades(figure: Accuracy) -> tuple[range, dict[str, float]]:
    """The powers of ten on the axis, and where each value stands on it, from 0 to 1."""
    values = {"noise": figure.noise, "tolerance": figure.tolerance, "error": figure.error}
    logs = {name: math.log10(max(value, 1e-12)) for name, value in values.items() if value is not None}
    low, high = math.floor(min(logs.values())) - 1, min(math.ceil(max(logs.values())), 6)
    high = max(high, low + 2)
    places = {name: min(1.0, (log - low) / (high - low)) for name, log in logs.items()}
    return range(low, high + 1), {"error": 1.0} | places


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
    contracts = {name: list(checks) for name, checks in groupby(report.checks, lambda check: check.contract)}
    unclaimed = [name for name, checks in contracts.items() if all(c.outcome == "not-claimed" for c in checks)]
    return environment.get_template("report.html").render(
        report=report,
        findings=findings(report),
        troubles=wording.troubles(report),
        path=scope.data_path(report),
        gaps=scope.gaps(report),
        meaning=_MEANINGS[report.verdict],
        contracts={name: checks for name, checks in contracts.items() if name not in unclaimed},
        unclaimed=unclaimed,
    )
