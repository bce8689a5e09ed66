"""In the folder above: `python -m pytest`. The checks then run among the fork's own tests."""

from pathlib import Path

import pytest
from toy_adapter import Toy

from trainconform.suite import *  # noqa: F403


@pytest.fixture(scope="session")
def trainer():
    return Toy(source=Path(__file__).parents[1])
