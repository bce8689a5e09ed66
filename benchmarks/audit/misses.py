"""Counts the faults that the suite misses, by judging each mutant of a trainer. A survivor is a mutant that passes.

Usage: `python -m benchmarks.audit.misses [TRAINER]`. The reference trainer's survivors must be those explained in
survivors.txt. A real trainer is copied from $TRAINCONFORM_CHECKOUTS, and its survivors are printed to be read.
"""

import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from benchmarks.audit.mutants import mutants
from benchmarks.audit.targets import TARGETS
from tests.forks import examine, with_outcome, write_fork
from trainconform.conformance import all_laws
from trainconform.fixtures.hosting.host import Host
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Options
from trainconform.fixtures.sweeps.watcher import Watcher

_HUNG_AFTER = 20
_MEMORY_LIMIT = 8 * 2**30
_FATES = ["survived", "failed", "gave no answer", "warned"]


class _ExitAtFirstFailure(Watcher):
    """Ends the mutant's process with its index in `_FATES` as the status. Shrinking would only cost time."""

    def __init__(self, known_outcomes):
        self._known_outcomes = known_outcomes
        self.has_a_new_warning = False

    def alive(self, *, importing=False):
        signal.alarm(_HUNG_AFTER)

    def update(self, sweep):
        for law_result in sweep.law_results:
            if law_result.finding and self._known_outcomes.get(law_result.law) != "failed":
                if not law_result.finding.witness.only_warns:
                    os._exit(_FATES.index("failed"))
                self.has_a_new_warning |= law_result.law not in self._known_outcomes
        if sweep.error or any(law_result.error for law_result in sweep.law_results):
            os._exit(_FATES.index("gave no answer"))


def _judge(adapter, contracts, known_outcomes, launches):
    os.setsid()
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    laws = [law for law in all_laws().values() if law.contract in contracts and known_outcomes.get(law.id) != "failed"]
    options = Options(effort="quick", may_fork=True, timeout=10, launches=launches)
    watcher = _ExitAtFirstFailure(known_outcomes)
    examination = Examination(adapter, options, selected=[law.id for law in laws], watcher=watcher)
    for law in sorted(laws, key=lambda law: contracts.index(law.contract)):
        if examination.check(law).outcome == "error":
            os._exit(_FATES.index("gave no answer"))
    os._exit(_FATES.index("warned" if watcher.has_a_new_warning else "survived"))


def _judge_in_a_fork(adapter, contracts, known_outcomes, launches):
    process = multiprocessing.get_context("fork").Process(
        target=_judge, args=(adapter, contracts, known_outcomes, launches)
    )
    process.start()
    process.join()
    # The mutant's ranks would outlive its process.
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return _FATES[process.exitcode] if process.exitcode >= 0 else "gave no answer"


def _import_launch_libraries(adapter):
    with Host(adapter).active():
        libraries = adapter.launcher().libraries
    for library in libraries:
        import_module(library)


def audit(name, scratch):
    """Prints each mutant that would not block a merge, and returns the survivors."""
    target = TARGETS[name]
    if target.checkout is None:
        write_fork(scratch)
    elif "-" not in target.checkout:
        shutil.copytree(Path(find_spec(target.checkout).origin).parent, scratch / target.checkout)
    else:
        checkout = Path(os.environ["TRAINCONFORM_CHECKOUTS"], target.checkout)
        shutil.copytree(checkout, scratch, ignore=shutil.ignore_patterns(".git"), dirs_exist_ok=True, symlinks=True)
    # This run also fills the oracle's caches, which every mutant's process inherits.
    contracts = {name for part in target.parts for name in part.contracts.split()}
    baseline = examine(target.adapter(scratch), *contracts, launches=target.launches)
    if target.launches:
        _import_launch_libraries(target.adapter(scratch))
    assert not with_outcome(baseline, "error"), {check.message for check in baseline.values()}
    # These laws are broken before any mutation. A must-law that only warns stays in, since it can still fail.
    known_outcomes = {
        law: baseline[law].outcome if baseline[law].level == "must" else "failed"
        for law in with_outcome(baseline, "failed", "warned")
    }
    fates, survivors = Counter(), []
    left_out = ", ".join(sorted(law for law in known_outcomes if known_outcomes[law] == "failed")) or "none"
    print(f"{name}: left out, since the unchanged trainer breaks them: {left_out}", flush=True)
    for part in target.parts:
        file = scratch / part.file
        original = file.read_text(encoding="utf-8")
        for mutant in islice(mutants(original, part.functions, part.unreached, part.span), 0, None, target.one_in):
            file.write_text(mutant.source, encoding="utf-8")
            fate = _judge_in_a_fork(target.adapter(scratch), part.contracts.split(), known_outcomes, target.launches)
            fates[fate] += 1
            description = f"{file.stem}.{mutant.function}: {mutant.change}"
            if fate in ("survived", "warned"):
                print(f"{fate:10}{description}  (line {mutant.line})", flush=True)
            if fate == "survived":
                survivors.append(description)
        file.write_text(original, encoding="utf-8")
    print(f"{name}: {fates.total()} mutants; " + ", ".join(f"{fates[fate]} {fate}" for fate in _FATES), flush=True)
    return survivors


def main(names):
    status = 0
    for name in names or ["reference"]:
        with tempfile.TemporaryDirectory() as scratch:
            survivors = audit(name, Path(scratch))
        if name == "reference":
            lines = Path(__file__).with_name("survivors.txt").read_text(encoding="utf-8").splitlines()
            explained = Counter(line for line in lines if line and not line.startswith("#"))
            for survivor in Counter(survivors) - explained:
                print(f"NOT EXPLAINED  {survivor}")
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
