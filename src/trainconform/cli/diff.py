"""`trainconform diff`"""

from argparse import Namespace

from trainconform.reports import wording
from trainconform.reports.changes import changes
from trainconform.reports.terminal import Terminal
from trainconform.runner.files import read_report


def main(args: Namespace) -> int:
    old, new, terminal = read_report(args.old), read_report(args.new), Terminal()
    terminal.say(f"From {wording.subject(old)} ({old.verdict}) to {wording.subject(new)} ({new.verdict})")
    found = changes(old, new)
    for change in found:
        terminal.say(f"  {change.kind:<17} {change.text}", "bold red" * change.is_regression)
    regressions = sum(change.is_regression for change in found)
    terminal.say(f"{regressions or 'No'} regression{'' if regressions < 2 else 's'}")
    return 1 if regressions else 0
