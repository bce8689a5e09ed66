"""Lets torchrun start the suite, so that the checks of FSDP can use the processes and devices that torchrun gives.

Rank 0 runs the checks and writes the report. The other ranks only serve as its FSDP ranks, and exit with its status.
"""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainconform.fixtures.probes.ranks import FSDP
from trainconform.runner.journal import JOURNAL_VARIABLE, Journal, Order
from trainconform.runner.supervisor import child, new_journal

_EXIT_NO_ANSWER = 3
_EXIT_WRONG_USAGE = 2
_SECONDS_TO_SHARE_THE_STATUS = 10


def _stores(torchrun_variables: Mapping[str, str]) -> tuple[Any, Any]:
    """Returns torch's rendezvous store and the suite's client of it. The first may be the server, so keep it alive."""
    import torch.distributed as dist

    from trainconform.fixtures.ranks.rank import torchrun_store

    return next(dist.rendezvous("env://"))[0], torchrun_store(torchrun_variables)


def _wait_until_all_have_the_status(store: Any, torchrun_variables: Mapping[str, str]) -> None:
    """Waits until every rank has read the exit status, since torchrun kills them all when one exits with failure."""
    deadline = time.monotonic() + _SECONDS_TO_SHARE_THE_STATUS
    with suppress(RuntimeError):
        store.add("told", 1)
        while store.add("told", 0) < int(torchrun_variables["WORLD_SIZE"]) and time.monotonic() < deadline:
            time.sleep(0.05)


def lead(torchrun_variables: Mapping[str, str], certify: Callable[[], int]) -> int:
    """Calls `certify` on rank 0, and shares its exit status with the other ranks."""
    _server, store = _stores(torchrun_variables)
    status = _EXIT_WRONG_USAGE
    try:
        status = certify()
    finally:
        store.set("status", str(status))
        _wait_until_all_have_the_status(store, torchrun_variables)
    return status


def follow(torchrun_variables: Mapping[str, str], order: Order) -> int:
    """Serves as one of the other ranks until the report is written, and returns rank 0's exit status."""
    _server, store = _stores(torchrun_variables)
    with new_journal(order) as journal:
        try:
            with child(journal, order, ["-m", __name__]):
                while not store.check(["status"]):
                    time.sleep(0.1)
            status = int(store.get("status"))
        except RuntimeError:
            return _EXIT_NO_ANSWER
    _wait_until_all_have_the_status(store, torchrun_variables)
    return status


def _serve_as_rank() -> None:
    """Loads the trainer and runs what rank 0 asks for. This runs in the child process that `follow` starts."""
    import torch.distributed as dist

    from trainconform.fixtures.ranks.rank import ATTEMPTS, Meeting, serve
    from trainconform.fixtures.sweeps.examination import Examination
    from trainconform.runner.target import load_adapter

    order = Journal(Path(os.environ[JOURNAL_VARIABLE])).order()
    variables = order.options.torchrun
    assert variables is not None
    examination = Examination(load_adapter(order.target), order.options, cwd=order.target.base)
    with examination.hosting(FSDP, order.device):
        for attempt in range(ATTEMPTS):
            meeting = Meeting(int(variables["WORLD_SIZE"]), order.device, torchrun=variables, attempt=attempt)
            # `serve` raises when rank 0 is gone. After a crash rank 0 is started again, so this waits for it anew.
            with suppress(RuntimeError):
                serve(examination.host, meeting, int(variables["RANK"]), None)
            dist.destroy_process_group()


if __name__ == "__main__":
    _serve_as_rank()
