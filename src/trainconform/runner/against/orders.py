"""Derives from this run's order those for the other commit: one to record its job, and one to judge its laws.

Today's order cannot be used as it is. Its paths must lead into the copy, and the change may also have edited the
settings or the adapter. So this module decides which commit each setting is taken from.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from trainconform.contract.errors import UsageError
from trainconform.contract.job import JobSettings
from trainconform.runner.commit_copy import CommitCopy
from trainconform.runner.journal import Order
from trainconform.runner.settings import Settings, SettingsFile, settings_in
from trainconform.runner.target import Target, located


def _target_in(copy: CommitCopy, target: Target) -> Target:
    """Returns the target with its paths moved into the copy.

    The other commit's own adapter is used, since it fits that commit's code. If there is none, today's is copied there.
    """
    adapter = target.adapter
    base = copy.path(target.base.resolve())
    source = copy.path(target.source) if target.source else None
    for folder in filter(None, (base, source)):
        folder.mkdir(parents=True, exist_ok=True)
    file, _, member = adapter.rpartition(":")
    if file.endswith(".py"):
        if not (earlier_file := copy.path(Path(file))).exists():
            earlier_file.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, earlier_file)
        adapter = f"{earlier_file}:{member}"
    return Target(adapter=adapter, source=source, base=base, commit_copy=copy)


def settings_at(file: SettingsFile | None, copy: CommitCopy) -> Settings | None:
    """Returns the other commit's version of the settings, or None if it has none that load."""
    if file is None:
        return None
    with suppress(UsageError):
        if earlier := settings_in(copy.path(file.path.parent.resolve())):
            settings = earlier.load()
            settings.launches = [copy.text(located(launch, earlier.path.parent)) for launch in settings.launches]
            return settings
    return None


def _order_in(copy: CommitCopy, order: Order) -> Order:
    """Returns the order with its paths moved into the copy, and without the options that only today's run needs."""
    moved = order.model_copy(update={"target": _target_in(copy, order.target), "replay": None})
    launches = list(map(copy.text, order.options.launches))
    return moved.with_options(launches=launches, against=None, notes_lines=False, torchrun=None)


def _with_earlier_names(job: JobSettings, earlier: JobSettings) -> JobSettings:
    """Returns today's job settings with the names of functions and flags that the other commit's code has."""
    changes = {key: getattr(earlier, key) or getattr(job, key) for key in ("rewards", "entry_points", "save", "resume")}
    flags = {key: flag for key, flag in earlier.options.items() if key in job.options and str(flag).startswith("--")}
    changes["options"] = job.options | flags
    changes["reward_weights"] = earlier.reward_weights | job.reward_weights
    changes["skip_rewards"] = [*job.skip_rewards, *earlier.skip_rewards]
    return job.model_copy(update=changes)


def _earlier_launches(order: Order, earlier: Settings | None) -> list[str]:
    """Returns the launches in the other commit's settings, unless this run's were named on the command line."""
    return earlier.launches if earlier and order.options.lists_other_launches else []


def order_to_record(order: Order, copy: CommitCopy, earlier: Settings | None) -> Order:
    """Returns the order for the recorder. It keeps today's settings, since those shape the runs that are compared."""
    order_in_copy = _order_in(copy, order)
    earlier_launches = _earlier_launches(order, earlier)
    # A launch whose ARGs were edited in the settings must be compared with its earlier form, and not with itself.
    launches = order_in_copy.options.launches
    added = [launch for launch in launches if launch not in earlier_launches]
    removed = [launch for launch in earlier_launches if launch not in launches]
    changes = {"laws": [], "earlier_launches": dict(zip(added, removed, strict=False))}
    job = _with_earlier_names(order.options.job, earlier.job) if earlier else order.options.job
    return order_in_copy.model_copy(update=changes).with_options(
        surveyed=[], job=job, objective=None, against=order.options.against
    )


def order_to_judge(order: Order, copy: CommitCopy, laws: list[str], today: Settings, earlier: Settings | None) -> Order:
    """Returns the order that judges these laws at the other commit, under that commit's own declarations.

    Under today's declarations, a new policy that the code does not follow would fail at both commits. That failure
    would count as inherited, and would not block the change that caused it.
    """
    order_in_copy = _order_in(copy, order).model_copy(update={"laws": laws})
    if earlier is None:
        return order_in_copy
    options = order_in_copy.options
    from_the_command_line = {key: value for key, value in options.overrides.items() if today.policies.get(key) != value}
    return order_in_copy.with_options(
        overrides=earlier.policies | from_the_command_line,
        objective=earlier.objective,
        job=earlier.job.model_copy(update={"data": options.job.data, "checkpoint": options.job.checkpoint}),
        launches=_earlier_launches(order, earlier) or options.launches,
    )
