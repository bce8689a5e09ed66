"""The pytest plugin of a supervised run. It is the only place where the runner meets trainer code."""

from __future__ import annotations

import gc
import os
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pytest

from trainconform.contract.errors import CannotRun
from trainconform.fixtures.hosting.host import adapter_files
from trainconform.fixtures.sweeps.checks import SUPERVISED
from trainconform.fixtures.sweeps.examination import Examination, device_of
from trainconform.fixtures.sweeps.shrink import codec
from trainconform.runner.journal import ORDER_VARIABLE, Journal, Loaded, Order
from trainconform.runner.supervisor import LOADING
from trainconform.runner.target import load_adapter
from trainconform.runner.watchdog import Announcer


@cache
def assignment() -> tuple[Journal, Order]:
    journal = Journal(Path(os.environ[ORDER_VARIABLE]))
    return journal, journal.order()


@cache
def examination() -> Examination | None:
    journal, order = assignment()
    announcer = Announcer(journal, order.timeout)
    announcer.watch(LOADING)
    try:
        if order.device == "cuda":
            from trainconform.fixtures.hosting.numerics import require

            require("cuda")
        announcer.alive(importing=True)
        adapter = load_adapter(order.target)
        result = Examination(adapter, order.options(), selected=order.laws, watcher=announcer, cwd=order.target.base)
        result.host.build_adapter = partial(load_adapter, order.target)
        loaded = Loaded(
            name=adapter.name or type(adapter).__name__,
            contracts=list(adapter.contracts),
            packages=list(adapter.packages),
            roots=list(result.host.code.roots),
            package_paths=result.host.packages,
            source=adapter.source,
            forced_off=list(adapter.forced_off),
            adapter_files=adapter_files(adapter),
            stand_ins=result.host.stand_ins,
        )
    except Exception as error:
        message = str(error) if isinstance(error, CannotRun) else f"the adapter does not load: {error!r}"
        result, loaded = None, Loaded(error=message)
    announcer.watch(LOADING)
    journal.write_loaded(loaded)
    return result


def _run(request: pytest.FixtureRequest) -> None:
    (journal, order), probe = assignment(), request.getfixturevalue("conformance_probe")
    # A sweep that another worker began may be the one that killed it.
    if (own := examination()) and probe.contract in own.host.adapter.contracts and not journal.sweep(probe.name):
        saved = order.replay
        replay = None if saved is None else (saved.mode, codec(probe.case_type).validate_python(saved.case))
        # Some trainers take another path when they see that they run under pytest.
        with patch.dict(os.environ):
            for name in [name for name in os.environ if name.startswith("PYTEST_")]:
                del os.environ[name]
            own.sweep(probe, order.device, replay)


@pytest.fixture
def trainer() -> None:
    """The checks ask for it, but here the adapter comes from the order."""


@pytest.fixture(autouse=True)
def conformance_probe(request: pytest.FixtureRequest) -> Any:
    return request.param


def pytest_configure(config: pytest.Config) -> None:
    config.stash[SUPERVISED] = _run
    config.option.loadscopereorder = False
    # Importing torch makes a million objects that all stay, and the default collector walks them again and again.
    gc.set_threshold(100_000)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """One test for each law and probe. A probe's tests stay on one worker, where they share its trials."""
    probes = [
        pytest.param(probe, id=probe.name, marks=pytest.mark.xdist_group(probe.name))
        for probe in vars(metafunc.function)["law"].probes
    ]
    metafunc.parametrize("conformance_probe", probes, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[Any]) -> None:
    order = assignment()[1]

    def wanted(item: Any) -> bool:
        law, given = item.function.law, item.callspec.params
        return (
            law.id in order.laws
            and given["conformance_device"] == device_of(law, order.device)
            and (order.replay is None or given["conformance_probe"].name == order.replay.probe)
        )

    # Longest first, so that no worker is left alone with a long probe at the end.
    items[:] = sorted(filter(wanted, items), key=lambda item: -item.callspec.params["conformance_probe"].seconds)
