"""Runs the suite's laws among the fork's own tests. Start `python -m pytest` in the folder above."""

from pathlib import Path

import pytest
from toy_adapter import Toy

from trainconform.suite import *  # noqa: F403


@pytest.fixture(scope="session")
def trainer():
    return Toy(source=Path(__file__).parents[1])
