"""Provides the commit that --against names during a run: a copy of its files, and a process that runs its job.

The rest of the runner reaches that commit through `OtherCommit`. Its code runs from the copy, so the user's checkout,
which may hold uncommitted work, is never switched.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from trainconform.contract.errors import UsageError
from trainconform.fixtures.adapters import SHIPPED
from trainconform.fixtures.comparisons.exchange import Exchange
from trainconform.fixtures.hosting.scratch import scratch_for_a_run
from trainconform.reports import law_ids
from trainconform.runner.against import orders, tree
from trainconform.runner.against.recorder import recorder
from trainconform.runner.commit_copy import CommitCopy
from trainconform.runner.git import GitError
from trainconform.runner.janitor import cleaning_up
from trainconform.runner.journal import JOURNAL_VARIABLE, Order
from trainconform.runner.settings import Settings, SettingsFile
from trainconform.runner.since.history import BaseCommit
from trainconform.runner.target import Target

TRAILER = "Changes-training"
"""A commit's message with this trailer announces that the commit is meant to change training."""
_MANIFESTS = re.compile(r"(requirements|constraints).*\.(txt|in)$|\.(toml|lock|cfg|ya?ml)$|setup\.py$")
# This matches a requirement on LIBRARY's version, as pip, Poetry and a lock file write it.
_A_RELEASE = r"""(?i)(?<![\w-])LIBRARY((\[.*?\])? ?([<>~@!]|==)[^"'\r\n]*|\s*=\s*["'{].*|"\s+version.*)"""


class OtherCommit(NamedTuple):
    base: BaseCommit
    copy: CommitCopy
    exchange: Path
    """The folder through which the workers ask for recordings of the job at this commit."""
    settings_file: SettingsFile | None
    """The settings of the working tree."""

    @contextmanager
    def recording(self, order: Order) -> Iterator[None]:
        """Keeps a process running that records the job at this commit, if the order compares with it."""
        with ExitStack() as stack:
            if law_ids.UNCHANGED in order.laws:
                earlier = orders.settings_at(self.settings_file, self.copy)
                stack.enter_context(recorder(orders.order_to_record(order, self.copy, earlier)))
            yield

    def order_to_judge(self, order: Order, laws: list[str]) -> Order:
        """Returns the order that judges these laws at this commit, with the settings that it had."""
        today = self.settings_file.load() if self.settings_file else Settings()
        earlier = orders.settings_at(self.settings_file, self.copy)
        return orders.order_to_judge(order, self.copy, laws, today, earlier)

    def secrets(self) -> set[str]:
        """Returns the secrets in this commit's launches, which the report must hide as well as today's."""
        return Exchange(self.exchange).secrets()

    def other_release(self, target: Target) -> str:
        """Returns a message if the change asks for another release of an installed trainer, and otherwise "".

        Both commits run on the installed release, so the comparison cannot see such a change.
        """
        is_installed = target.adapter in SHIPPED and (target.source is None or target.adapter == "job")
        library = SHIPPED[target.adapter].extra if is_installed else None
        if not library:
            return ""
        pattern = _A_RELEASE.replace("LIBRARY", library).encode()
        repository = self.base._replace(folder=self.copy.repository)
        for name, old_name in repository.changes():
            if old_name and _MANIFESTS.search(name) and (file := repository.folder / name).is_file():
                texts = repository.contents(old_name), file.read_bytes()
                old, new = ({match[0] for match in re.finditer(pattern, text)} for text in texts)
                if old != new:
                    return f"{name} asks for another release of {library}, and both commits ran on the installed one"
        return ""


@contextmanager
def copy_of_commit(base: BaseCommit, settings_file: SettingsFile | None) -> Iterator[OtherCommit]:
    """Writes the commit's files into a scratch folder, which is removed after the block."""
    with scratch_for_a_run() as name, cleaning_up(JOURNAL_VARIABLE, Path(name)):
        scratch = Path(name).resolve()
        repository = tree.top_of(base.folder)
        # The copy keeps the name of the repository's folder, since a job may depend on it.
        copy = CommitCopy(repository, scratch / "commit" / repository.name)
        exchange = scratch / "exchange"
        exchange.mkdir()
        try:
            tree.lay_out(repository, base.commit, copy.folder)
        except (GitError, OSError) as error:
            raise UsageError(f"--against: the files of {base.ref} cannot be read: {error}") from None
        yield OtherCommit(base, copy, exchange, settings_file)
