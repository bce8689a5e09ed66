"""What the workers are told to do at the other commit."""

import shutil
from contextlib import suppress
from pathlib import Path

from trainconform.contract.errors import UsageError
from trainconform.contract.job import JobSettings
from trainconform.runner.journal import Order
from trainconform.runner.moved import Moved
from trainconform.runner.settings import Settings, SettingsFile, settings_in
from trainconform.runner.target import Target, located


def _target(target: Target, moved: Moved) -> Target:
    """The adapter is that of the commit, since it follows the trainer's code. A new one is copied there."""
    file, _, member = target.adapter.rpartition(":")
    adapter, base = target.adapter, moved.path(target.base.resolve())
    source = target.source and moved.path(target.source)
    for folder in filter(None, (base, source)):
        folder.mkdir(parents=True, exist_ok=True)
    if file.endswith(".py"):
        if not (earlier := moved.path(Path(file))).exists():
            earlier.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, earlier)
        adapter = f"{earlier}:{member}"
    return Target(adapter=adapter, source=source, base=base, moved=moved)


def settings_at(file: SettingsFile | None, moved: Moved) -> Settings | None:
    """None where the commit has none that load. Today's then serve."""
    with suppress(UsageError):
        if earlier := file and settings_in(moved.path(file.path.parent.resolve())):
            settings = earlier.load()
            settings.launches = [moved.text(located(launch, earlier.path.parent)) for launch in settings.launches]
            return settings
    return None


def _at_the_commit(order: Order, moved: Moved) -> Order:
    changes = {"target": _target(order.target, moved), "launches": list(map(moved.text, order.launches))}
    return order.model_copy(update=changes | {"against": None, "notes_lines": False, "torchrun": None, "replay": None})


def _with_its_own_names(job: JobSettings, earlier: JobSettings) -> JobSettings:
    """Today's settings, but for the names of functions and flags, which are those that the commit's code has."""
    names = {key: getattr(earlier, key) or getattr(job, key) for key in ("rewards", "entry_points", "save", "resume")}
    flags = {key: flag for key, flag in earlier.options.items() if key in job.options and str(flag).startswith("--")}
    names |= {"options": job.options | flags, "reward_weights": earlier.reward_weights | job.reward_weights}
    return job.model_copy(update=names | {"skip_rewards": [*job.skip_rewards, *earlier.skip_rewards]})


def _its_launches(order: Order, earlier: Settings | None) -> list[str]:
    """Those of the commit's settings, unless today's were named on the command line."""
    return earlier.launches if earlier and order.lists_other_launches else []


def order_to_record(order: Order, moved: Moved, earlier: Settings | None) -> Order:
    """The settings shape the runs, so both commits must run under the same."""
    job = _with_its_own_names(order.job, earlier.job) if earlier else order.job
    at_the_commit, theirs = _at_the_commit(order, moved), _its_launches(order, earlier)
    # A launch whose ARGs were edited in the settings must be held against what stood there, and not against itself.
    new = [launch for launch in at_the_commit.launches if launch not in theirs]
    gone = [launch for launch in theirs if launch not in at_the_commit.launches]
    changes = {"laws": [], "surveyed": [], "job": job, "objective": None, "against": order.against}
    return at_the_commit.model_copy(update=changes | {"earlier_launches": dict(zip(new, gone, strict=False))})


def order_to_judge(order: Order, moved: Moved, laws: list[str], today: Settings, earlier: Settings | None) -> Order:
    """A commit is judged by what it declared itself. Else a declaration that the code does not follow would pass."""
    at_the_commit = _at_the_commit(order, moved).model_copy(update={"laws": laws})
    if earlier is None:
        return at_the_commit
    by_option = {key: value for key, value in order.overrides.items() if today.policies.get(key) != value}
    job = earlier.job.model_copy(update={"data": order.job.data, "checkpoint": order.job.checkpoint})
    changes = {"overrides": earlier.policies | by_option, "objective": earlier.objective, "job": job}
    return at_the_commit.model_copy(
        update=changes | {"launches": _its_launches(order, earlier) or at_the_commit.launches}
    )
