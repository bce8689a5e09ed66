"""Words the short answers with which every report begins and ends: may I merge, and what do I do next?

Many readers see only these lines, so "you may merge" comes with any reservation, such as a gradient that was not
judged.
"""

from collections import Counter
from collections.abc import Iterator

from trainconform.reports import law_ids, scope, wording
from trainconform.reports.base import first_few
from trainconform.reports.model import Report
from trainconform.reports.problems import faults, obstacles

_LAWS_OF_THE_GRADIENT = ("gradient.", "tokens.", "objective.", "ranks.gradient", law_ids.GRADIENT)
_NOUNS = {
    "failed": "problem",
    "error": "error",
    "known-failure": "known problem",
    "inherited": "inherited problem",
    "accepted": "accepted change",
    "warned": "warning",
}


def _count_problems(report: Report) -> Counter[str]:
    """Counts problems by their key in `_NOUNS`. A fault counts once, however many laws it breaks."""
    counts = Counter(wording.label(fault.root) for fault in faults(report))
    counts["error"] += sum(obstacle.outcome == "error" for obstacle in obstacles(report))
    counts["failed" if report.strict else "warned"] += sum(is_warning for _, is_warning in wording.scenarios(report))
    return counts


def _unjudged_gradients(report: Report) -> str:
    """Returns a clause that says which gradients were not judged, or "" if there is no need for one."""
    if unjudged := sum(launch.has_an_unjudged_gradient for launch in report.launches):
        return f"the gradient of {wording.plural(unjudged, 'launch', 'launches')} was not judged"
    is_any_judged = any(check.cases and check.id.startswith(_LAWS_OF_THE_GRADIENT) for check in report.checks)
    return "" if is_any_judged else "no gradient was judged"


def _reservations(report: Report) -> Iterator[str]:
    """Yields what a reader must know before they trust a green verdict."""
    if gradients := _unjudged_gradients(report):
        yield gradients
    if any(check.outcome == "not-selected" for check in report.checks):
        yield "only the selected laws ran"
    if uncovered := sum(launch.outcome == "not-covered" for launch in report.launches):
        yield f"{wording.plural(uncovered, 'launch', 'launches')} could not be judged"
    if uncovered_laws := [obstacle.subject for obstacle in obstacles(report) if obstacle.outcome == "not-covered"]:
        yield f"{first_few(uncovered_laws, 3)} could not be judged"
    if report.since and report.since.untried:
        yield f"{wording.plural(report.since.untried, 'changed line')} never ran"


def answer(report: Report) -> str:
    """Says whether the change may be merged, and how many problems were found."""
    counts = _count_problems(report)
    subject = f"{wording.subject(report)} on {wording.devices(report) or 'cpu'}"
    problems = [wording.plural(counts[label], noun) for label, noun in _NOUNS.items() if counts[label]]
    if report.interrupted and not report.is_green:
        advice = "do not merge yet, since the run was interrupted"
    elif report.is_green and report.trainer.is_reference:
        advice = "the suite works here, and has not seen your code"
    elif report.is_green and report.stage:
        advice = f"{report.stage} does not block a merge"
    elif report.is_green:
        reservations = ", and ".join(_reservations(report))
        advice = f"you may merge, but {reservations}" if reservations else "you may merge"
    elif report.verdict == "error":
        advice = "do not merge yet, since the check could not finish"
    else:
        advice = "do not merge"
        if not counts["failed"]:
            problems.insert(0, "gaps that --strict forbids")
    return f"{advice}. Found {', '.join(problems) or 'no problem'} in {subject}"


def headline(report: Report) -> str:
    return f"{report.verdict}: {answer(report)}"


def next_steps(report: Report, init: str = "trainconform init") -> list[str]:
    """Returns advice on what to do next. `init` is the command that would write this run's settings."""
    if report.interrupted and not report.is_green:
        return ["Run it again, to its end."]
    steps = []
    counts = _count_problems(report)
    failed = [fault.root for fault in faults(report) if fault.root.outcome == "failed" and fault.root.failure]
    if any(fault.root.outcome == "failed" and not fault.root.failure for fault in faults(report)):
        steps.append("Take the known failures that no longer fail out of the settings.")
    if failed:
        steps.append("Mend each FAILED, and try the fix with its replay command.")
    if counts["error"]:
        steps.append("Remove the cause of each ERROR, and run again. docs/errors.md lists the remedies.")
    if report.strict and scope.not_covered(report):
        steps.append("Leave out what cannot be judged, with --launch or --select, or run without --strict.")
    if report.verdict == "non-conformant" and not steps:
        steps.append("Mend the scenarios that warn and the changed lines that never ran, or run without --strict.")
    if report.trainer.is_reference:
        return steps or ["Judge your own job: trainconform run --source DIR --launch 'train.py ARGS'"]
    is_compared = report.since and report.since.is_compared
    if failed and not is_compared:
        steps.append("To block only what your change breaks, add --against origin/main.")
        steps.append(f"To accept today's failures and block new ones, run: {init} --pin")
    elif counts["error"] and not is_compared:
        steps.append(f"If a fault then shows that is not yours, add --against origin/main, or run: {init} --pin")
    elif report.is_green and not (report.settings_file or report.stage):
        steps.append(f"To guard pull requests, run `{init}`, and then write the workflow with `trainconform ci`.")
    return steps
