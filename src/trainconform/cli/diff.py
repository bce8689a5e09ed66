"""`trainconform diff` prints what has changed between two reports, and exits with 1 if anything got worse.

It needs only the two `report.json` files, so it can compare runs that --against cannot, such as those before and after
a library's upgrade.
"""

from argparse import Namespace

from trainconform.reports import wording
from trainconform.reports.changes import changes
from trainconform.reports.terminal import Terminal
from trainconform.runner.files import read_report


def main(args: Namespace) -> int:
    old, new = read_report(args.old), read_report(args.new)
    terminal = Terminal()
    terminal.say(f"From {wording.subject(old)} ({old.verdict}) to {wording.subject(new)} ({new.verdict})")
    all_changes = changes(old, new)
    for change in all_changes:
        terminal.say(f"  {change.kind:<17} {change.text}", "bold red" if change.is_regression else "")
    regressions = sum(change.is_regression for change in all_changes)
    terminal.say(f"{regressions or 'No'} regression{'' if regressions < 2 else 's'}")
    return 1 if regressions else 0
