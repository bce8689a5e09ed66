"""Reads a trainer's launches in a child process, and runs none of them beyond its parser."""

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

_FILE = "survey.json"


class Surveyed(BaseModel):
    name: str
    obstacle: str = ""
    """Why it cannot be driven."""
    is_supported: bool = True
    """Whether it can get a verdict, once the obstacle is mended."""
    scenario: Scenario | None = None
    is_only_offered: bool = False
    """Whether it is a command from a document, which may be out of date."""

    @property
    def was_read(self) -> bool:
        return not (self.obstacle or self.is_only_offered)


_SURVEY = TypeAdapter(list[Surveyed])


def _surveyed(setup: Setup, launch: LaunchSpec) -> Surveyed:
    secrets = secrets_in(os.environ)
    try:
        runs = runs_of(setup, command_of(setup, launch, secrets), LaunchCase(launch.name), secrets)
    except CannotRun as trouble:
        is_supported = not isinstance(trouble, NotSupported)
        return Surveyed(name=launch.name, is_supported=is_supported, obstacle=hidden(str(trouble), secrets))
    return Surveyed(name=launch.name, scenario=runs.sizes(launch.mode))


def write_survey() -> None:
    """In the child."""
    from trainconform.runner.worker import assignment, examination

    found: list[Surveyed] = []
    if (own := examination()) and LAUNCHES.contract in own.host.adapter.contracts:
        probe = replace(LAUNCHES, custom_sweep=lambda setup, *_: found.extend(_survey(setup)))
        if error := own.sweep(probe, "cpu").error:
            found.append(Surveyed(name="Every launch", is_supported=False, obstacle=error))
    (assignment()[0].folder / _FILE).write_bytes(_SURVEY.dump_json(found, by_alias=True, exclude_unset=True))


def _survey(setup: Setup) -> list[Surveyed]:
    launcher = launcher_of(setup)
    if setup.options.launches:
        with where_the_jobs_are(setup) as there:
            return [_surveyed(there, launch) for launch in named(setup.options.launches, there.host.code.roots[0][0])]
    scripts = shipped(launcher, setup.host.code.roots[0][0])
    found = [_surveyed(setup, launch) for launch in scripts.launches]
    # Every launch that the settings name is run, and a run that names none chooses a few of these.
    if (
        isinstance(launcher, JobLauncher | ServedLauncher)
        and sum(launch.is_supported for launch in found) > MOST_LAUNCHES
    ):
        found = [launch for launch in found if not launch.is_supported]
    return found + [Surveyed(name=command, is_only_offered=True) for command in scripts.documented]


def survey_in_child(order: Order) -> list[Surveyed]:
    with new_journal(order) as journal:
        with child(journal, order, ["-c", f"from {__name__} import write_survey; write_survey()"]) as process:
            process.wait()
        if not (file := journal.folder / _FILE).exists():
            why = "the process that read them hung or died"
            return [Surveyed(name="Every launch", is_supported=False, obstacle=why)]
        return _SURVEY.validate_json(file.read_bytes())
