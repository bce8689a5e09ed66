"""Work in a fork of the observer fails and is timed as it would be in the observer itself."""

import time
from dataclasses import dataclass, field
from unittest.mock import Mock

import pytest

from trainconform.fixtures.jobs.forking import in_a_fork


@dataclass
class Setup:
    shared: object = None
    watcher: object = field(default_factory=Mock)


def test_a_crash_in_the_fork_arrives_with_its_cause_and_the_next_job_still_runs():
    with in_a_fork(Setup(), [lambda setup: 1 / 0, lambda setup: "done"]) as next_result:
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            next_result()
        assert next_result() == "done"


def test_the_supervisor_hears_only_the_forks_own_signs_of_life():
    def job(forked):
        forked.watcher.alive(importing=True)
        time.sleep(1.2)

    with in_a_fork(setup := Setup(), [job]) as next_result:
        next_result()
    setup.watcher.alive.assert_called_once_with(importing=True)
