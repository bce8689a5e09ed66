"""`trainconform report` merges the reports of CI stages into one, and renders it again.

Each stage is a CI job that runs only some of the laws. This command is the last job, whose exit status decides whether
a pull request may be merged.
"""

from argparse import Namespace
from pathlib import Path

from trainconform.reports.github import annotations, render_markdown
from trainconform.reports.model import EXIT_STATUS, Report, SavedCase
from trainconform.reports.terminal import Terminal
from trainconform.runner import output
from trainconform.runner.files import read_case, read_report, report_file
from trainconform.runner.merge import merge


def _saved_cases(merged: Report, reports: dict[Path, Report]) -> dict[str, SavedCase]:
    """Reads the case files beside the reports. A check whose file is missing loses its replay command."""
    folder_of = {id(check): path.parent for path, report in reports.items() for check in report.checks}
    cases = {}
    for check in merged.checks:
        if check.case_file and (file := folder_of[id(check)] / check.case_file).is_file():
            cases[check.case_file] = read_case(file)
        else:
            check.case_file = check.replay = None
    return cases


def main(args: Namespace) -> int:
    files = [report_file(path) for path in args.reports]
    if args.out.resolve() not in [file.parent.resolve() for file in files]:
        output.set_aside(args.out)
    reports = {file: read_report(file) for file in files}
    merged = merge(reports)
    cases = _saved_cases(merged, reports)
    with output.claimed(args.out):
        output.write(args.out, merged, cases)
    if args.format == "text":
        Terminal(verbose=args.verbose).conclude(merged, args.out)
    else:
        print(render_markdown(merged) if args.format == "markdown" else "\n".join(annotations(merged)))
    return EXIT_STATUS[merged.verdict]
