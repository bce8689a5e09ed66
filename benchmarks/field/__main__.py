"""Replays the real bugs in record.toml, before and after their fixes.

Exits with 0 if every run came out as recorded.
"""

import argparse
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

from benchmarks.field.certify import NoReport, certify, differences
from benchmarks.field.record import Record, Run, load


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("nox -s field --", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ID", help="only these rows")
    parser.add_argument("--pypi", action="store_true", help="only the sides that need no checkout")
    parser.add_argument("--folder", type=Path, required=True, help="for the installed releases and the reports")
    return parser


def _recorded_result(run: Run) -> str:
    if run.cannot_run:
        return "cannot run"
    broken = dict.fromkeys([*run.broken, *run.warns])
    return "breaks " + ", ".join(broken) if broken else "holds " + (", ".join(run.select) or "every law")


def _checkout_folder(run: Run) -> Path | None:
    checkouts = os.environ.get("TRAINCONFORM_CHECKOUTS")
    folder = Path(checkouts, run.checkout).resolve() if checkouts and run.checkout else None
    return folder if folder and folder.is_dir() else None


def _compare(run: Run, folder: Path) -> tuple[list[str], float]:
    """Returns how the run differs from the record, and the seconds that it took."""
    start = time.monotonic()
    out = folder / "reports" / run.row.id / re.sub(r"[^\w.]+", "-", f"{run.side} {run.version}")
    try:
        mismatches = differences(run, certify(run, _checkout_folder(run), folder / "packages", out))
    except NoReport as error:
        mismatches = [str(error)]
    if mismatches:
        mismatches.append(f"see {out}")
    return mismatches, time.monotonic() - start


def main(arguments: Sequence[str], record: Record) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if unknown := set(options.rows) - {row.id for row in record.rows}:
        parser.error(f"no row has the id {min(unknown)!r}")
    folder = options.folder.resolve()
    runs = [run for row in record.rows if not options.rows or row.id in options.rows for run in row.runs()]
    left_out = [run for run in runs if run.checkout and (options.pypi or not _checkout_folder(run))]
    ran = [run for run in runs if run not in left_out]
    confirmed_sides: dict[str, set[str]] = defaultdict(set)
    differing_rows = set()
    with ThreadPool(2) as pool:
        for run, (mismatches, seconds) in zip(ran, pool.imap(partial(_compare, folder=folder), ran), strict=True):
            line = f"{run.row.id:28} {run.side:7} {run.version.split()[0]:24} {_recorded_result(run)}"
            print(f"{'DIFFERS' if mismatches else 'ok':8}{line} ({seconds:.0f} s)", flush=True)
            if mismatches:
                print(*(f"        {text}" for text in mismatches), sep="\n", flush=True)
                differing_rows.add(run.row.id)
            else:
                confirmed_sides[run.row.id].add(run.side)
    for run in left_out:
        print(f"not run {run.row.id:28} {run.side:7} needs $TRAINCONFORM_CHECKOUTS/{run.checkout}")
    caught = [bug for bug in record.bug if bug.status == "caught"]
    confirmed = sum(bug.id not in differing_rows and confirmed_sides[bug.id] == {"faulty", "mended"} for bug in caught)
    print(f"{len(ran)} runs, {len(left_out)} not run, {len(differing_rows)} rows differ from the record")
    print(f"{confirmed} of {len(caught)} recorded bugs were caught before the fix and gone after it")
    return 1 if differing_rows or not ran else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], load()))
