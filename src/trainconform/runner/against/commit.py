"""The commit that --against names, for the length of a run."""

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
from trainconform.runner.against import orders, tree
from trainconform.runner.against.recorder import recorder
from trainconform.runner.git import GitError
from trainconform.runner.janitor import clearing_away
from trainconform.runner.journal import ORDER_VARIABLE, Order
from trainconform.runner.moved import Moved
from trainconform.runner.settings import Settings, SettingsFile
from trainconform.runner.since.history import Base
from trainconform.runner.target import Target

UNCHANGED = "launch.unchanged"
TRAILER = "Changes-training"
_MANIFESTS = re.compile(r"(requirements|constraints).*\.(txt|in)$|\.(toml|lock|cfg|ya?ml)$|setup\.py$")
# As pip, Poetry and a lock file write it.
_A_RELEASE = r"""(?i)(?<![\w-])LIBRARY((\[.*?\])? ?([<>~@!]|==)[^"'\r\n]*|\s*=\s*["'{].*|"\s+version.*)"""


class OtherCommit(NamedTuple):
    base: Base
    moved: Moved
    exchange: Path
    file: SettingsFile | None
    """Today's settings."""

    @contextmanager
    def recording(self, order: Order) -> Iterator[None]:
        with ExitStack() as stack:
            if UNCHANGED in order.laws:
                earlier = orders.settings_at(self.file, self.moved)
                stack.enter_context(recorder(orders.order_to_record(order, self.moved, earlier)))
            yield

    def order_to_judge(self, order: Order, laws: list[str]) -> Order:
        today, earlier = self.file.load() if self.file else Settings(), orders.settings_at(self.file, self.moved)
        return orders.order_to_judge(order, self.moved, laws, today, earlier)

    def secrets(self) -> set[str]:
        return Exchange(self.exchange).secrets()

    def other_release(self, target: Target) -> str:
        """Both commits run on the installed trainer. If the change asks for another release of it, this says so."""
        is_installed = target.adapter in SHIPPED and (target.source is None or target.adapter == "job")
        if not (library := is_installed and SHIPPED[target.adapter].extra):
            return ""
        pattern = _A_RELEASE.replace("LIBRARY", library)
        whole = self.base._replace(folder=self.moved.top)
        for name, before in whole.changes():
            if before and _MANIFESTS.search(name) and (file := whole.folder / name).is_file():
                texts = whole.contents(before), file.read_bytes()
                old, new = ({found[0] for found in re.finditer(pattern.encode(), text)} for text in texts)
                if old != new:
                    return f"{name} asks for another release of {library}, and both commits ran on the installed one"
        return ""


@contextmanager
def laid_out(base: Base, file: SettingsFile | None) -> Iterator[OtherCommit]:
    with scratch_for_a_run() as name, clearing_away(ORDER_VARIABLE, Path(name)):
        scratch, top = Path(name).resolve(), tree.top_of(base.folder)
        # The folder keeps its name, which a job may know itself by.
        moved, exchange = Moved(top, scratch / "commit" / top.name), scratch / "exchange"
        exchange.mkdir()
        try:
            tree.lay_out(top, base.commit, moved.copy)
        except (GitError, OSError) as error:
            raise UsageError(f"--against: the files of {base.ref} cannot be read: {error}") from None
        yield OtherCommit(base, moved, exchange, file)
