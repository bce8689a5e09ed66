"""Lists a trainer's launches with their real sizes, without training. `init` writes them into the settings.

Reading a launch runs the trainer's parser, so it is done in a child process.
"""

import os
from dataclasses import replace

from pydantic import BaseModel, TypeAdapter

from trainconform.contract.cases.launch import LaunchCase
from trainconform.contract.errors import CannotRun, NotSupported
from trainconform.contract.scenario import Scenario
from trainconform.fixtures.jobs.choosing import MOST_LAUNCHES
from trainconform.fixtures.jobs.finding import LaunchSpec, named, shipped
from trainconform.fixtures.jobs.launcher import JobLauncher
from trainconform.fixtures.jobs.served.launcher import ServedLauncher
from trainconform.fixtures.probes.launch.preparing import command_of, launcher_of, runs_of, where_the_jobs_are
from trainconform.fixtures.probes.launch.sweeping import LAUNCHES
from trainconform.fixtures.sweeps.probe import Setup
from trainconform.reports.secrets import hidden, secrets_in
from trainconform.runner.journal import Order
from trainconform.runner.supervisor import child, new_journal

_FILE = "launches.json"


class DiscoveredLaunch(BaseModel):
    name: str
    obstacle: str = ""
    """Why the launch cannot be run, if it cannot."""
    is_supported: bool = True
    """Whether it can get a verdict, once the obstacle is mended."""
    scenario: Scenario | None = None
    """The launch's real sizes, if they are known."""
    is_only_offered: bool = False
    """Whether it is a command from a document, which may be out of date."""
    is_one_of_too_many: bool = False
    """Whether the trainer ships more slow launches than a run has time for. Unless they are named, it chooses a few."""


_LAUNCH_LIST = TypeAdapter(list[DiscoveredLaunch])


def _read(setup: Setup, launch: LaunchSpec) -> DiscoveredLaunch:
    secrets = secrets_in(os.environ)
    try:
        runs = runs_of(setup, command_of(setup, launch, secrets), LaunchCase(launch.name), secrets)
    except CannotRun as trouble:
        is_supported = not isinstance(trouble, NotSupported)
        return DiscoveredLaunch(name=launch.name, is_supported=is_supported, obstacle=hidden(str(trouble), secrets))
    return DiscoveredLaunch(name=launch.name, scenario=runs.sizes(launch.mode))


def _read_all(setup: Setup) -> list[DiscoveredLaunch]:
    launcher = launcher_of(setup)
    if setup.options.launches:
        with where_the_jobs_are(setup) as job_setup:
            root = job_setup.host.code.roots[0][0]
            return [_read(job_setup, launch) for launch in named(setup.options.launches, root)]
    scripts = shipped(launcher, setup.host.code.roots[0][0])
    launches = [_read(setup, launch) for launch in scripts.launches]
    are_slow = isinstance(launcher, JobLauncher | ServedLauncher)
    if are_slow and sum(launch.is_supported for launch in launches) > MOST_LAUNCHES:
        for launch in launches:
            launch.is_one_of_too_many = launch.is_supported
    return launches + [DiscoveredLaunch(name=command, is_only_offered=True) for command in scripts.documented]


def main() -> None:
    """Runs in the child process, and writes the launches into the journal's folder."""
    from trainconform.runner.worker import journal_and_order, load_trainer

    launches: list[DiscoveredLaunch] = []
    if (trainer := load_trainer()) and LAUNCHES.contract in trainer.host.adapter.contracts:
        # A sweep of the launch probe sets the trainer up as reading needs it.
        probe = replace(LAUNCHES, custom_sweep=lambda setup, *_: launches.extend(_read_all(setup)))
        if error := trainer.sweep(probe, "cpu").error:
            launches.append(DiscoveredLaunch(name="Every launch", is_supported=False, obstacle=error))
    journal, _ = journal_and_order()
    (journal.folder / _FILE).write_bytes(_LAUNCH_LIST.dump_json(launches, by_alias=True, exclude_unset=True))


def discover_launches(order: Order) -> list[DiscoveredLaunch]:
    """Returns the launches that the order names, or else those that the trainer ships."""
    with new_journal(order) as journal:
        with child(journal, order, ["-c", f"from {__name__} import main; main()"]) as process:
            process.wait()
        if not (file := journal.folder / _FILE).exists():
            why = "the process that read them hung or died"
            return [DiscoveredLaunch(name="Every launch", is_supported=False, obstacle=why)]
        return _LAUNCH_LIST.validate_json(file.read_bytes())
