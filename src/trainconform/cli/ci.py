"""`trainconform ci` writes the files with which GitHub, GitLab or miles's own runner runs each stage in a fork.

Each stage, which is a part of the laws, becomes one CI job. The files are generated because they depend on the project:
on the stages that apply to its trainer, and on the library versions with which it is judged here.
"""

import os
import re
import sys
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from trainconform.cli import miles_runner, requirements
from trainconform.cli.scaffold import render, write_files
from trainconform.contract.errors import UsageError
from trainconform.fixtures.sweeps.probe import Options
from trainconform.reports.terminal import Terminal
from trainconform.runner.journal import LoadedAdapter, Order
from trainconform.runner.settings import Settings, settings_above
from trainconform.runner.stages import stages
from trainconform.runner.supervisor import load_in_child
from trainconform.runner.target import Target, choose_target, existing_folder

_SET_UP_MINUTES = 20
_INCLUDED = ".gitlab/conformance.yml"


@dataclass(frozen=True)
class _Job:
    """The CI job of one stage, as the templates need it."""

    name: str
    job: str
    """The stage's name as an identifier."""
    device: str
    labels: tuple[str, ...]
    seconds: int
    command: list[str]
    out: str

    @property
    def minutes(self) -> int:
        """The job's time limit, which allows ten times the estimate."""
        return _SET_UP_MINUTES + self.seconds // 6


def _trainer_options(target: Target, settings: Settings, fork: Path) -> list[str]:
    """Returns the option that names the trainer in a CI job's command.

    A bare `trainconform run` would not do: if a change deleted the settings, it would judge the built-in reference
    trainer, and pass.
    """
    if target.source is None:
        return [f"--adapter={settings.adapter}"]
    return [f"--source={os.path.relpath(target.source, fork)}"]


def _jobs(fork: Path, settings: Settings, target: Target, loaded: LoadedAdapter) -> list[_Job]:
    options = _trainer_options(target, settings, fork)
    jobs: dict[str, _Job] = {}
    # A stage of which the trainer claims nothing would be an empty selection, which is an error.
    for stage in stages(settings).values():
        if any(law.contract in loaded.contracts for law in stage.laws):
            job = "stage_" + re.sub(r"\W", "_", stage.name.removeprefix("stage-")).lower()
            if job in jobs:
                raise UsageError(f"the stages {jobs[job].name} and {stage.name} have names that are too alike")
            out = f"conformance-parts/{job}"
            command = ["trainconform", "run", *options, "--stage", stage.name, "--out", out]
            jobs[job] = _Job(stage.name, job, stage.device, stage.labels, stage.seconds(loaded.contracts), command, out)
    return list(jobs.values())


def _miles_files(fork: Path, jobs: list[_Job]) -> dict[str, str]:
    """Returns a test file for each stage, by its path, in the form that the CI runner of miles collects."""
    return {
        f"tests/{'fast' if job.device == 'cpu' else 'fast-gpu'}/test_conformance_{job.job}.py": render(
            "miles",
            stage=job,
            suite=miles_runner.suite_for(fork, job.name, job.device),
            labels=miles_runner.labels_for(fork, job.labels, job.device),
        )
        for job in jobs
    }


def _file_for(system: str, fork: Path) -> str:
    """Returns the name of the file to write. A fork's own .gitlab-ci.yml is kept, and has to include our file."""
    if system == "github":
        return ".github/workflows/conformance.yml"
    main_file = fork / ".gitlab-ci.yml"
    # Only a file that starts with our heading is ours. The fork's own file may mention the command further down, or
    # hold a copy of our jobs there.
    heading = b"# Written by `trainconform ci gitlab`"
    is_ours = main_file.is_file() and not main_file.is_symlink() and main_file.read_bytes().startswith(heading)
    return main_file.name if is_ours or not os.path.lexists(main_file) else _INCLUDED


def _pipeline_file(
    system: str, fork: Path, jobs: list[_Job], requirement: str | None, extras: list[str], *, against: bool
) -> tuple[dict[str, str], list[str]]:
    """Returns the file for GitHub or GitLab by its name, and lines of advice to print."""
    if requirement is None:
        # The name is not ours on PyPI, so to write it would run a stranger's package in the fork's CI.
        raise UsageError("say where CI gets trainconform, as in --install 'trainconform @ git+https://…'")
    # However a word is quoted, GitHub would expand "${{" in it, and a line break in it could start a command.
    for word in (requirement, *jobs[0].command):
        if "${{" in word or not word.isprintable():
            raise UsageError(f"{word!r} cannot be written into a CI file as plain text")
    name = _file_for(system, fork)
    versions = requirements.versions_here(extras)
    pins = {library: requirements.pin(library, version) for library, version in versions.items()}
    text = render(
        system,
        stages=jobs,
        against=against,
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        included=name == _INCLUDED,
        requirement=requirements.with_extras(requirement, extras),
        pins=pins,
        extras=extras,
    )
    advice = [f"Add to .gitlab-ci.yml:  include: [{{local: {_INCLUDED}}}]"] if name == _INCLUDED else []
    if system == "github":
        advice.append(
            "Commit it with trainconform.toml, and require the check `certificate` in your branch protection."
        )
    for library, version in versions.items():
        if version.is_prerelease:
            advice.append(f"{library} {version} is no release, so CI installs {pins[library]}.")
    return {name: text}, advice


def main(args: Namespace) -> int:
    folder = existing_folder(args.source, Path.cwd())
    file = settings_above(folder)
    fork = file.path.parent if file else folder
    settings = file.load() if file else Settings()
    target = choose_target(None, None, settings, fork)
    loaded = load_in_child(Order(target=target, laws=[], options=Options(stand_ins=settings.stand_ins)))
    if loaded.error:
        raise UsageError(loaded.error)
    jobs = _jobs(fork, settings, target, loaded)
    requirement = args.install or requirements.origin()
    extras = requirements.extras_for(loaded.adapter_files)
    if args.system == "miles":
        files = _miles_files(fork, jobs)
        advice = [f"Add {requirements.for_advice(requirement, extras)} to what the fork's CI installs."]
    else:
        # --against is of use only if the fork's history holds the trainer, or the launches of an installed trainer.
        holds_the_trainer = all(
            root.is_relative_to(fork) and "site-packages" not in root.parts for root, _ in loaded.roots
        )
        against = holds_the_trainer or bool(target.source is None and settings.launches)
        files, advice = _pipeline_file(args.system, fork, jobs, requirement, extras, against=against)
    write_files(fork, files, force=args.force)
    for line in advice:
        Terminal().say(line)
    return 0
