"""Lists a trainer's launches with their real sizes, without training. `init` writes them into the settings.

A run that selects no launch law needs those sizes too, for `guards.py`. Reading a launch runs the trainer's parser, so
it is done in a child process.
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

_RESULT_FILE = "launches.json"


class DiscoveredLaunch(BaseModel):
    name: str
    obstacle: str = ""
    """Why the launch cannot be run, if it cannot."""
    is_supported: bool = True
    """Whether the launch could get a verdict if the obstacle were removed."""
    scenario: Scenario | None = None
    """The launch's real sizes, if they are known."""
    is_only_offered: bool = False
    """Whether the command was only found in the trainer's documents. It may be out of date, so it is not read."""
    is_one_of_too_many: bool = False
    """Whether the trainer ships more slow launches than a run has time for. By default a run then judges only a few."""


_LAUNCH_LIST = TypeAdapter(list[DiscoveredLaunch])


def _read_launch(setup: Setup, launch: LaunchSpec) -> DiscoveredLaunch:
    secrets = secrets_in(os.environ)
    try:
        runs = runs_of(setup, command_of(setup, launch, secrets), LaunchCase(launch.name), secrets)
    except CannotRun as error:
        is_supported = not isinstance(error, NotSupported)
        return DiscoveredLaunch(name=launch.name, is_supported=is_supported, obstacle=hidden(str(error), secrets))
    return DiscoveredLaunch(name=launch.name, scenario=runs.sizes(launch.mode))


def _read_all_launches(setup: Setup) -> list[DiscoveredLaunch]:
    launcher = launcher_of(setup)
    if setup.options.launches:
        with where_the_jobs_are(setup) as job_setup:
            root = job_setup.host.code.roots[0][0]
            return [_read_launch(job_setup, launch) for launch in named(setup.options.launches, root)]
    scripts = shipped(launcher, setup.host.code.roots[0][0])
    launches = [_read_launch(setup, launch) for launch in scripts.launches]
    are_slow = isinstance(launcher, JobLauncher | ServedLauncher)
    if are_slow and sum(launch.is_supported for launch in launches) > MOST_LAUNCHES:
        for launch in launches:
            launch.is_one_of_too_many = launch.is_supported
    return launches + [DiscoveredLaunch(name=command, is_only_offered=True) for command in scripts.documented]


def main() -> None:
    """Runs in the child process, and writes the launches into the journal's folder."""
    from trainconform.runner.worker import journal_and_order, load_trainer

    launches: list[DiscoveredLaunch] = []
    if (examination := load_trainer()) and LAUNCHES.contract in examination.host.adapter.contracts:
        # Reading needs the trainer set up as for a launch, so this runs the launch probe with its sweep replaced.
        probe = replace(LAUNCHES, custom_sweep=lambda setup, *_: launches.extend(_read_all_launches(setup)))
        if error := examination.sweep(probe, "cpu").error:
            launches.append(DiscoveredLaunch(name="Every launch", is_supported=False, obstacle=error))
    journal, _ = journal_and_order()
    (journal.folder / _RESULT_FILE).write_bytes(_LAUNCH_LIST.dump_json(launches, by_alias=True, exclude_unset=True))


def discover_launches(order: Order) -> list[DiscoveredLaunch]:
    """Returns the launches that the order names, or else those that the trainer ships."""
    with new_journal(order) as journal:
        with child(journal, order, ["-c", f"from {__name__} import main; main()"]) as process:
            process.wait()
        if not (file := journal.folder / _RESULT_FILE).exists():
            obstacle = "the process that read them hung or died"
            return [DiscoveredLaunch(name="Every launch", is_supported=False, obstacle=obstacle)]
        return _LAUNCH_LIST.validate_json(file.read_bytes())
