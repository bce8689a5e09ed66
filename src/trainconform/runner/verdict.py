"""The verdict, from the list of checks that should have run."""

from trainconform.reports import scope
from trainconform.reports.model import Check, Report, Verdict

_FORMULAS_UNSEEN = "this seam lacks the change that the `objective` file declares, and no launch was held to it either"


def apply_strictness(check: Check, strict: bool) -> None:
    if strict and check.outcome == "warned":
        check.outcome = "failed"


def _a_launch_holds(report: Report) -> bool:
    """It ran whole, its gradient was judged and is right, and whatever else it breaks is a known failure."""
    if any(check.contract == "launch" and check.outcome == "failed" for check in report.checks):
        return False
    whole = (launch for launch in report.launches if launch.part is None and launch.outcome != "error")
    return any("launch.gradient" in launch.held for launch in whole)


def _verdict(report: Report) -> Verdict:
    outcomes: set[str] = {check.outcome for check in report.checks}
    untried = bool(report.since and report.since.untried)
    warned = any(own.warning for own in report.scenarios) or (untried and report.stage is None)
    if "failed" in outcomes or (report.strict and (warned or scope.not_covered(report))):
        return "non-conformant"
    if "error" in outcomes:
        return "error"
    is_partial = (
        untried
        or not outcomes & {"passed", "warned"}
        or outcomes & {"not-selected", "known-failure"}
        or scope.not_covered(report)
        or any(own.would == "take too long" for own in report.scenarios)
    )
    return "partial" if is_partial else "conformant"


def settle(report: Report) -> None:
    """Decides what a moved seam counts as, and one that lacks a declared change, and then the verdict."""
    judges_a_gradient = any(check.id == "launch.gradient" and check.cases for check in report.checks)
    for check in report.checks:
        # Another stage may have the launch, so the merge decides.
        if check.needs_a_launch and not (judges_a_gradient or report.stage):
            check.outcome, check.message = "not-covered", _FORMULAS_UNSEEN
    moved, excused = {seam.message for seam in report.moved}, _a_launch_holds(report)
    for check in report.checks:
        if check.outcome in ("error", "not-covered") and check.message in moved:
            check.outcome = "not-covered" if excused else "error"
    report.verdict = _verdict(report)
