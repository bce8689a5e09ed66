"""Decides a report's verdict, which sets the exit status, from the outcomes of all laws that should have run.

A law is checked either by calling one of the trainer's functions directly, or by running a whole launch. Where a direct
call proves nothing, a launch can make up for it, so those laws get their final outcome here too.
"""

from trainconform.reports import law_ids, scope
from trainconform.reports.model import Check, Report, Verdict

_FORMULAS_NOT_CHECKED = (
    "this seam lacks the change that the `objective` file declares, and no launch was held to it either"
)


def apply_strictness(check: Check, strict: bool) -> None:
    """Turns a warning into a failure under --strict."""
    if strict and check.outcome == "warned":
        check.outcome = "failed"


def _mark_unchecked_formulas(report: Report) -> None:
    """Withdraws the pass of each law that ignored the user's own formulas, unless a launch's gradient was checked.

    A user can declare their own loss or advantages. If the function that a law calls does not implement them, the law
    falls back on the built-in formulas. Only a launch can then show that the job trains what the user declared.
    """
    # The report of one CI stage is left alone, since another stage may run the launch. Merging the reports decides.
    if report.stage:
        return
    if any(check.id == law_ids.GRADIENT and check.cases for check in report.checks):
        return
    for check in report.checks:
        if check.needs_a_launch:
            check.outcome, check.message = "not-covered", _FORMULAS_NOT_CHECKED


def _launches_show_correct_training(report: Report) -> bool:
    """Returns whether some launch ran in full with the right gradient, while no launch has a new failure."""
    if any(check.contract == "launch" and check.outcome == "failed" for check in report.checks):
        return False
    complete_launches = (launch for launch in report.launches if launch.part is None and launch.outcome != "error")
    return any(launch.has_a_right_gradient for launch in complete_launches)


def _mark_moved_seams(report: Report) -> None:
    """Sets the outcome of each law that could not run because the trainer's function has moved or changed.

    Forks often refactor, so this is only `not-covered` if the launches show that training is right. Otherwise it is an
    error. A merge calls this again with the launches of all stages, so either outcome can replace the other.
    """
    moved_seam_messages = {seam.message for seam in report.moved}
    is_excused = _launches_show_correct_training(report)
    for check in report.checks:
        if check.outcome in ("error", "not-covered") and check.message in moved_seam_messages:
            check.outcome = "not-covered" if is_excused else "error"


def _verdict(report: Report) -> Verdict:
    """Returns the worst verdict that applies. `partial` means that nothing new failed, but the pass has gaps."""
    outcomes: set[str] = {check.outcome for check in report.checks}
    has_uncovered_laws_or_launches = bool(scope.not_covered(report))
    # Under --since, the report counts the lines that changed since that commit and that no check ran.
    has_untested_changes = bool(report.since and report.since.untried)
    # A scenario tries the batch sizes of a real launch. It warns if they fail, or if too many samples are dropped.
    has_a_scenario_warning = any(scenario.warning for scenario in report.scenarios)
    a_scenario_timed_out = any(scenario.would == "take too long" for scenario in report.scenarios)

    # Untested changes do not fail a single CI stage, since another stage may run those lines.
    fails_if_strict = (
        has_a_scenario_warning or (has_untested_changes and report.stage is None) or has_uncovered_laws_or_launches
    )
    if "failed" in outcomes or (report.strict and fails_if_strict):
        return "non-conformant"
    if "error" in outcomes:
        return "error"
    nothing_passed = outcomes.isdisjoint({"passed", "warned"})
    has_skipped_or_excused_laws = not outcomes.isdisjoint({"not-selected", "known-failure"})
    is_partial = (
        nothing_passed
        or has_skipped_or_excused_laws
        or has_uncovered_laws_or_launches
        or has_untested_changes
        or a_scenario_timed_out
    )
    return "partial" if is_partial else "conformant"


def settle(report: Report) -> None:
    """Sets the outcomes that depend on the launches, and then the verdict."""
    _mark_unchecked_formulas(report)
    _mark_moved_seams(report)
    report.verdict = _verdict(report)
