"""Records a launch in this process, as `--against` does at each commit."""

from dataclasses import replace

from trainconform.contract.cases.launch import LaunchCase
from trainconform.fixtures.comparisons.runs import Conditions
from trainconform.fixtures.jobs import finding
from trainconform.fixtures.probes.launch.preparing import command_of, runs_of
from trainconform.fixtures.probes.launch.sweeping import LAUNCHES
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Options


def recordings(adapter, launch, edits, conditions=Conditions(0), **options):  # noqa: B008
    """Records the unedited job, and then the job under each edit (file, old, new). Each edit is undone afterwards."""
    found = []

    def record(setup):
        (named,) = finding.named([launch], adapter.source)
        found.append(runs_of(setup, command_of(setup, named, set()), LaunchCase(launch), set()).record(conditions))

    def sweep(setup, *_):
        record(setup)
        for name, old, new in edits:
            text = (file := adapter.source / name).read_text(encoding="utf-8")
            assert old in text, old
            file.write_text(text.replace(old, new), encoding="utf-8")
            record(setup)
            file.write_text(text, encoding="utf-8")

    examination = Examination(adapter, Options(may_fork=True, timeout=400, **options))
    error = examination.sweep(replace(LAUNCHES, custom_sweep=sweep), "cpu").error
    assert not error, error
    return found
