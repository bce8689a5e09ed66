"""Renders `junit.xml`, in which CI systems show each law as a test case."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from trainconform.reports import scope, wording
from trainconform.reports.model import Report

# The element inside a test case, by the check's outcome. Any other outcome is "skipped".
_ELEMENTS = {"failed": "failure", "error": "error", "passed": None, "warned": "system-out"}


def render_junit(report: Report) -> str:
    root = Element("testsuites", name="trainconform")
    suite = SubElement(root, "testsuite", name=wording.subject(report), time=str(report.seconds))

    def add(group: str, name: str, tag: str | None, message: str, text: str) -> None:
        case = SubElement(suite, "testcase", classname=group, name=name)
        if tag:
            SubElement(case, tag, {} if tag == "system-out" else {"message": message}).text = text

    for check in report.checks:
        tag = _ELEMENTS.get(check.outcome, "skipped")
        message = f"{wording.label(check)}: {check.message}" if tag == "skipped" else check.message
        add(check.contract, check.name, tag, message, wording.failure_text(check))
    for sentence, is_warning in wording.scenarios(report):
        tag = "failure" if is_warning and report.strict else "system-out"
        add("scenarios", sentence.partition(" would ")[0], tag, sentence, sentence)

    if report.since:
        fails = report.strict and report.since.untried and not report.stage
        rows = "\n".join(f"{label}: {text}" for label, text in wording.since_rows(report.since))
        add("changes", "changed lines", "failure" if fails else "system-out", wording.since(report.since), rows)

    if report.strict and (gaps := scope.not_covered(report)):
        add("coverage", "not covered", "failure", "--strict fails on what is not covered", "\n".join(gaps))

    totals = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for element in (root, suite):
        element.attrib |= {total: str(len(suite.findall(path))) for total, path in totals.items()}
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode")
