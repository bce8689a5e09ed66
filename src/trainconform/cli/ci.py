"""`trainconform ci`"""

import json
import os
import re
import sys
from argparse import Namespace
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from trainconform.cli import miles_runner
from trainconform.cli.scaffold import render, write_files
from trainconform.contract.errors import UsageError
from trainconform.contract.version import VERSION
from trainconform.reports.terminal import Terminal
from trainconform.runner.identity import libraries
from trainconform.runner.journal import Order
from trainconform.runner.settings import Settings, SettingsFile, settings_above
from trainconform.runner.stages import stages
from trainconform.runner.supervisor import load_in_child
from trainconform.runner.target import Target, choose_target, existing_folder

_SET_UP_MINUTES = 20


@dataclass(frozen=True)
class _Job:
    name: str
    job: str
    """The name as an identifier."""
    device: str
    labels: tuple[str, ...]
    seconds: int
    command: list[str]
    out: str

    @property
    def minutes(self) -> int:
        return _SET_UP_MINUTES + self.seconds // 6


def _trainer_options(target: Target, settings: Settings, fork: Path) -> list[str]:
    """Always explicit: were the settings deleted, a bare run would certify the reference trainer and pass."""
    if target.adapter == "reference" and settings.adapter is None:
        raise UsageError(f"{fork} is no known trainer and has no settings; run `trainconform init` there first")
    if target.source is None:
        return [f"--adapter={settings.adapter}"]
    return [f"--source={os.path.relpath(target.source, fork)}"]


def _jobs(fork: Path, file: SettingsFile | None) -> list[_Job]:
    settings = file.load() if file else Settings()
    target = choose_target(None, None, settings, fork)
    options = _trainer_options(target, settings, fork)
    loaded = load_in_child(Order(target=target, laws=[], stand_ins=settings.stand_ins))
    if loaded.error:
        raise UsageError(loaded.error)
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


def _origin() -> str | None:
    """The public git URL that this installation came from, without credentials."""
    for distribution in metadata.distributions(name="trainconform"):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        url = urlsplit(origin.get("url", ""))
        if "vcs_info" in origin and url.scheme == "https":
            public = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
            return f"trainconform @ git+{public}@{origin['vcs_info']['commit_id']}"
    return None


def _install_command(requirement: str) -> list[str]:
    """With the versions that are here, since a verdict holds for those."""
    here = libraries()
    pins = [f"{name}=={here[name].partition('+')[0]}" for name in ("torch", "diffusers") if name in here]
    return ["python", "-m", "pip", "install", *pins, requirement]


def _miles_files(fork: Path, jobs: list[_Job]) -> dict[str, str]:
    return {
        f"tests/{'fast' if job.device == 'cpu' else 'fast-gpu'}/test_conformance_{job.job}.py": render(
            "miles",
            stage=job,
            suite=miles_runner.suite_for(fork, job.name, job.device),
            labels=miles_runner.labels_for(fork, job.labels, job.device),
        )
        for job in jobs
    }


def main(args: Namespace) -> int:
    folder = existing_folder(args.source, Path.cwd())
    file = settings_above(folder)
    fork = file.path.parent if file else folder
    jobs, requirement = _jobs(fork, file), args.install or _origin()
    advice = []
    if args.system == "miles":
        files = _miles_files(fork, jobs)
        advice.append("Add trainconform to what the fork's CI installs.")
    else:
        install = _install_command(requirement or f"trainconform=={VERSION}")
        # No quoting keeps GitHub from expanding "${{", or a line break from starting a command.
        for word in (*install, *jobs[0].command):
            if "${{" in word or not word.isprintable():
                raise UsageError(f"{word!r} cannot be written into a CI file as plain text")
        text = render(args.system, stages=jobs, install=install, python="{}.{}".format(*sys.version_info))
        if args.system == "github":
            files = {".github/workflows/conformance.yml": text}
        elif (
            main_file := fork / ".gitlab-ci.yml"
        ).exists() and b"`trainconform ci gitlab`" not in main_file.read_bytes():
            files = {".gitlab/conformance.yml": text}
            advice.append("Add to .gitlab-ci.yml:  include: [{local: .gitlab/conformance.yml}]")
        else:
            files = {".gitlab-ci.yml": text}
        if requirement is None:
            advice.append(
                f"It installs trainconform=={VERSION} by name. Unless your package index serves that, "
                "write it again with --force --install 'trainconform @ git+https://…'."
            )
    write_files(fork, files, force=args.force)
    for line in advice:
        Terminal().say(line)
    return 0
