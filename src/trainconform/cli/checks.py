"""`trainconform checks` lists the laws and the CI stages, or explains one law or contract.

A user who meets a law's id in a report can look up its cost and usual cause here, and the author of an adapter can see
which methods and policies it involves.
"""

import inspect
from argparse import Namespace
from collections.abc import Iterable

from trainconform import protocols
from trainconform.conformance import all_laws
from trainconform.contract.laws import Law
from trainconform.contract.policies import CONTRACTS, choices
from trainconform.reports.terminal import Terminal
from trainconform.runner.settings import Settings, find_settings
from trainconform.runner.stages import Stage, home_stage, select, stages


def _list(terminal: Terminal, laws: Iterable[Law]) -> None:
    for law in laws:
        terminal.say(f"{law.id:<28} {law.level:<6} {home_stage(law, 'cpu')}  {law.statement}")


def _describe_method(name: str) -> str:
    """Returns the signature and the docstring of an adapter's method, from the protocol that defines it."""
    method = next(
        vars(protocol)[name] for protocol in vars(protocols).values() if name in getattr(protocol, "__dict__", ())
    )
    parameters = ", ".join(list(inspect.signature(method).parameters)[1:])
    return f"{name}({parameters}): {' '.join(method.__doc__.split())}"


def _explain(terminal: Terminal, law: Law, all_stages: Iterable[Stage]) -> None:
    terminal.say(f"{law.id} ({law.level})", "bold")
    stage_names = ", ".join(stage.name for stage in all_stages if law in stage.laws)
    for label, text in [("law", law.statement), ("cost", law.cost), ("cause", law.cause), ("stages", stage_names)]:
        terminal.say(f"  {label:<10}{text}")


def main(args: Namespace) -> int:
    file = find_settings(None)
    terminal = Terminal()
    all_stages = stages(file.load() if file else Settings()).values()
    if args.id is None:
        _list(terminal, all_laws().values())
        terminal.say("")
        for stage in all_stages:
            terminal.say(
                f"{stage.name:<28} {stage.device:<6} {len(stage.laws):>2} laws, about {stage.seconds()} s, "
                f"labels: {', '.join(stage.labels) or 'none'}"
            )
        return 0
    laws = select([args.id])
    if args.id in CONTRACTS:
        _list(terminal, laws)
    else:
        _explain(terminal, laws[0], all_stages)
    for method in dict.fromkeys(name for law in laws for probe in law.probes for name in probe.methods):
        terminal.say(f"  {'method':<10}{_describe_method(method)}")
    for name, values in choices(laws[0].contract).items():
        terminal.say(f"  {'policy':<10}{laws[0].contract}.{name} = {values}")
    return 0
