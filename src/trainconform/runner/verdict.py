"""Decides a report's verdict from the outcomes of all laws that should have run."""

from trainconform.reports import law_ids, scope
from trainconform.reports.model import Check, Report, Verdict

_FORMULAS_UNSEEN = "this seam lacks the change that the `objective` file declares, and no launch was held to it either"


def apply_strictness(check: Check, strict: bool) -> None:
    if strict and check.outcome == "warned":
        check.outcome = "failed"


def _a_launch_holds(report: Report) -> bool:
    """Returns whether some launch ran whole with a right gradient, while no launch has a new failure."""
    if any(check.contract == "launch" and check.outcome == "failed" for check in report.checks):
        return False
    whole = (launch for launch in report.launches if launch.part is None and launch.outcome != "error")
    return any(launch.has_a_right_gradient for launch in whole)


def _verdict(report: Report) -> Verdict:
    outcomes: set[str] = {check.outcome for check in report.checks}
    has_lines_that_never_ran = bool(report.since and report.since.untried)
    warned = any(scenario.warning for scenario in report.scenarios) or (
        has_lines_that_never_ran and report.stage is None
    )
    if "failed" in outcomes or (report.strict and (warned or scope.not_covered(report))):
        return "non-conformant"
    if "error" in outcomes:
        return "error"
    is_partial = (
        has_lines_that_never_ran
        or not outcomes & {"passed", "warned"}
        or outcomes & {"not-selected", "known-failure"}
        or scope.not_covered(report)
        or any(scenario.would == "take too long" for scenario in report.scenarios)
    )
    return "partial" if is_partial else "conformant"


def settle(report: Report) -> None:
    """Sets the verdict, after deciding the outcomes that depend on the launches.

    A law that held only without the user's formulas needs a launch that was judged by them. A seam is a function of the
    trainer that the adapter calls, and one that has moved is an error unless a whole launch holds.
    """
    judges_a_gradient = any(check.id == law_ids.GRADIENT and check.cases for check in report.checks)
    for check in report.checks:
        # Another stage may have the launch, so the merge decides.
        if check.needs_a_launch and not (judges_a_gradient or report.stage):
            check.outcome, check.message = "not-covered", _FORMULAS_UNSEEN
    moved_seam_messages = {seam.message for seam in report.moved}
    excused = _a_launch_holds(report)
    for check in report.checks:
        if check.outcome in ("error", "not-covered") and check.message in moved_seam_messages:
            check.outcome = "not-covered" if excused else "error"
    report.verdict = _verdict(report)
