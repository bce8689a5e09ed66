"""A process that runs the launches as they were at the other commit, whenever the workers ask for a recording.

`launch.unchanged` compares those recordings with today's runs. The workers cannot make them, since they have imported
today's trainer and would compare it with itself. So this process starts afresh, and imports from the commit's copy.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from trainconform.contract.cases.launch import LaunchCase
from trainconform.contract.errors import BrokenLaunch, CannotRun
from trainconform.fixtures.comparisons.exchange import Answer, Exchange
from trainconform.fixtures.comparisons.runs import Conditions
from trainconform.fixtures.jobs import finding
from trainconform.fixtures.jobs.finding import LaunchSpec
from trainconform.fixtures.probes.launch.preparing import command_of, runs_of, where_the_jobs_are
from trainconform.fixtures.probes.launch.state import in_mode
from trainconform.fixtures.probes.launch.sweeping import LAUNCHES
from trainconform.fixtures.sweeps.probe import Setup
from trainconform.runner.commit_copy import CommitCopy
from trainconform.runner.journal import Order
from trainconform.runner.supervisor import child, new_journal


def _earlier_form(setup: Setup, text: str, earlier_launches: Mapping[str, str]) -> LaunchSpec:
    """Returns a launch as the other commit's settings had it, if it has been edited since, and otherwise as it is."""

    def parse(launch_text: str) -> LaunchSpec:
        return finding.named([launch_text], setup.host.code.roots[0][0])[0]

    launch = parse(text)
    for current_text, earlier_text in earlier_launches.items():
        if parse(current_text).name == launch.name:
            return parse(earlier_text)
    return launch


def _recording(setup: Setup, launch: LaunchSpec, conditions: Conditions, secrets: set[str]) -> Answer:
    """Runs a launch and returns its recording, or else a sentence on why there is none."""
    if (launch.file.suffix == ".py" or not launch.is_a_command) and not launch.file.exists():
        return f"there is no file {launch.file}"
    setup = in_mode(setup, launch)
    case = LaunchCase(launch.name, setup.options.effort == "thorough", setup.seed)
    try:
        runs = runs_of(setup, command_of(setup, launch, secrets), case, secrets)
        return runs.record(conditions)
    except BrokenLaunch as broken:
        return f"the job does not start: {broken}"
    except CannotRun as trouble:
        return f"the job gives no answer: {trouble}"
    except Exception as error:
        # The error becomes this launch's answer, so that the other launches still get their recordings.
        return f"the launcher cannot make sense of the job: {error!r}"


def _answer_questions(setup: Setup, exchange: Exchange, copy: CommitCopy, earlier_launches: Mapping[str, str]) -> None:
    with where_the_jobs_are(setup) as job_setup:
        for question in exchange.questions(setup.watcher.alive):
            launch = _earlier_form(job_setup, copy.text(question.launch), earlier_launches)
            secrets: set[str] = set()
            answer = _recording(job_setup, launch, question.conditions, secrets)
            if isinstance(answer, str):
                answer = answer.replace(f"{copy.folder}/", "")
            exchange.answer(question, answer, secrets)


def main() -> None:
    """Runs in the child process until that is killed. It returns only if something has gone wrong."""
    from trainconform.runner.worker import journal_and_order, load_trainer

    journal, order = journal_and_order()
    copy = order.target.commit_copy
    assert order.options.against is not None and copy is not None
    exchange = Exchange(Path(order.options.against))
    if (trainer := load_trainer()) is None:
        loaded = journal.loaded()
        exchange.close(f"the trainer does not load: {loaded and loaded.error}")
        return
    # Recording needs the trainer set up as for a launch, so this runs the launch probe with its sweep replaced.
    probe = replace(
        LAUNCHES, custom_sweep=lambda setup, *_: _answer_questions(setup, exchange, copy, order.earlier_launches)
    )
    exchange.close(f"the job gives no answer: {trainer.sweep(probe, order.device).error}")


@contextmanager
def recorder(order: Order) -> Iterator[None]:
    """Runs the recorder for the length of the block. If it dies, the workers that wait for it are told so."""
    assert order.options.against is not None
    exchange = Exchange(Path(order.options.against))
    with new_journal(order) as journal:
        with child(journal, order, ["-c", f"from {__name__} import main; main()"]) as process:

            def close_when_it_ends() -> None:
                process.wait()
                exchange.close("the process that ran the job hung or died")

            thread = threading.Thread(target=close_when_it_ends, daemon=True)
            thread.start()
            yield
        thread.join()
