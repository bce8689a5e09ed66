"""A run under torchrun: rank 0 certifies and reports, and the others lend their ranks to the ranks checks."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainconform.fixtures.probes.ranks import FSDP
from trainconform.runner.journal import ORDER_VARIABLE, Journal, Order
from trainconform.runner.supervisor import child, new_journal

_NO_ANSWER = 3
_FAREWELL_SECONDS = 10


def _stores(launch: Mapping[str, str]) -> tuple[Any, Any]:
    """The server, which must stay referenced where this process is the one to keep it, and our client."""
    import torch.distributed as dist

    from trainconform.fixtures.ranks.rank import launch_store

    return next(dist.rendezvous("env://"))[0], launch_store(launch)


def _wait_until_all_know(store: Any, launch: Mapping[str, str]) -> None:
    """torchrun kills the other ranks, and closes the store, as soon as one exits with a failure."""
    deadline = time.monotonic() + _FAREWELL_SECONDS
    with suppress(RuntimeError):
        store.add("told", 1)
        while store.add("told", 0) < int(launch["WORLD_SIZE"]) and time.monotonic() < deadline:
            time.sleep(0.05)


def lead(launch: Mapping[str, str], certify: Callable[[], int]) -> int:
    _server, store = _stores(launch)
    status = 2
    try:
        status = certify()
    finally:
        store.set("status", str(status))
        _wait_until_all_know(store, launch)
    return status


def follow(launch: Mapping[str, str], order: Order) -> int:
    """Ends with rank 0's exit status, once the report is written."""
    _server, store = _stores(launch)
    with new_journal(order) as journal:
        try:
            with child(journal, order, ["-m", __name__]):
                while not store.check(["status"]):
                    time.sleep(0.1)
            status = int(store.get("status"))
        except RuntimeError:
            return _NO_ANSWER
    _wait_until_all_know(store, launch)
    return status


def _serve_as_rank() -> None:
    from trainconform.fixtures.engine.examination import Examination
    from trainconform.fixtures.ranks.rank import Meeting, serve
    from trainconform.runner.target import load_adapter
    from trainconform.runner.worker import die_with_the_supervisor

    die_with_the_supervisor()
    order = Journal(Path(os.environ[ORDER_VARIABLE])).order()
    assert order.launch is not None
    examination = Examination(load_adapter(order.target), order.options(), cwd=order.target.base)
    meeting = Meeting(int(order.launch["WORLD_SIZE"]), order.device, launch=order.launch)
    with examination.hosting(FSDP, order.device):
        serve(examination.host, meeting, int(order.launch["RANK"]), None)


if __name__ == "__main__":
    _serve_as_rank()
