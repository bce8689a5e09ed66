"""A process that runs the launches as they were at the other commit, whenever the workers ask for a recording.

It shares no module with the workers, so nothing of today's code can reach it by an import that was made earlier.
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
from trainconform.fixtures.probes.launch.sweeping import LAUNCHES
from trainconform.fixtures.sweeps.probe import Setup
from trainconform.runner.journal import Order
from trainconform.runner.moved import Moved
from trainconform.runner.supervisor import child, new_journal


def _as_it_was(setup: Setup, name: str, earlier_launches: Mapping[str, str]) -> LaunchSpec:
    def named(text: str) -> LaunchSpec:
        return finding.named([text], setup.host.code.roots[0][0])[0]

    launch = named(name)
    return next((named(was) for now, was in earlier_launches.items() if named(now).name == launch.name), launch)


def _recording(setup: Setup, launch: LaunchSpec, conditions: Conditions, secrets: set[str]) -> Answer:
    if (launch.file.suffix == ".py" or not launch.is_a_command) and not launch.file.exists():
        return f"there is no file {launch.file}"
    setup = replace(setup, probe_policy=setup.probe_policy.model_copy(update={"mode": launch.mode}))
    case = LaunchCase(launch.name, setup.options.effort == "thorough", setup.seed)
    try:
        runs = runs_of(setup, command_of(setup, launch, secrets), case, secrets)
        return runs.record(conditions)
    except BrokenLaunch as broken:
        return f"the job does not start: {broken}"
    except CannotRun as trouble:
        return f"the job gives no answer: {trouble}"
    except Exception as error:
        # The other launches still get their recordings.
        return f"the launcher cannot make sense of the job: {error!r}"


def _serve(setup: Setup, exchange: Exchange, moved: Moved, earlier_launches: Mapping[str, str]) -> None:
    with where_the_jobs_are(setup) as there:
        for question in exchange.questions(setup.watcher.alive):
            launch, secrets = _as_it_was(there, moved.text(question.launch), earlier_launches), set[str]()
            answer = _recording(there, launch, question.conditions, secrets)
            answer = answer.replace(f"{moved.copy}/", "") if isinstance(answer, str) else answer
            exchange.answer(question, answer, secrets)


def serve() -> None:
    """In the child. It returns only if something has gone wrong."""
    from trainconform.runner.worker import assignment, examination

    journal, order = assignment()
    assert order.against is not None and order.target.moved is not None
    exchange, moved = Exchange(Path(order.against)), order.target.moved
    if (trainer := examination()) is None:
        loaded = journal.loaded()
        exchange.close(f"the trainer does not load: {loaded and loaded.error}")
        return
    probe = replace(LAUNCHES, custom_sweep=lambda setup, *_: _serve(setup, exchange, moved, order.earlier_launches))
    exchange.close(f"the job gives no answer: {trainer.sweep(probe, order.device).error}")


@contextmanager
def recorder(order: Order) -> Iterator[None]:
    assert order.against is not None
    exchange, script = Exchange(Path(order.against)), f"from {__name__} import serve; serve()"
    with new_journal(order) as journal:
        with child(journal, order, ["-c", script]) as process:

            def note_its_end() -> None:
                process.wait()
                exchange.close("the process that ran the job hung or died")

            (watch := threading.Thread(target=note_its_end, daemon=True)).start()
            yield
        watch.join()
