"""Defines the CI stages, each a set of laws that runs as one job, and resolves the names that --select takes.

The built-in stages are split by what they need: no model, a model on the CPU, or a GPU. CI can then run the first two
side by side on every pull request, and the third only on request.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from trainconform.conformance import all_laws
from trainconform.contract.errors import UsageError, unknown
from trainconform.contract.laws import Law
from trainconform.contract.policies import CONTRACTS
from trainconform.reports.model import Device, Effort
from trainconform.runner.settings import Settings

_START_SECONDS = 10
_EFFORT_FACTOR = {"quick": 0.5, None: 1, "standard": 1, "thorough": 8}


@dataclass(frozen=True)
class Stage:
    name: str
    laws: tuple[Law, ...]
    device: Device
    labels: tuple[str, ...]
    effort: Effort | None = None
    declared_seconds: int | None = None
    """The duration that the settings give for the stage, which replaces the estimate."""

    def seconds(self, contracts: Collection[str] = CONTRACTS) -> int:
        """Estimates the stage's time on one core, for a trainer that claims `contracts`."""
        probes = {probe for law in self.laws if law.contract in contracts for probe in law.probes}
        estimate = _START_SECONDS + _EFFORT_FACTOR[self.effort] * sum(probe.seconds for probe in probes)
        return self.declared_seconds or math.ceil(estimate)


def home_stage(law: Law, device: Device) -> str:
    """Returns the built-in stage that runs a law on this device."""
    if device == "cuda":
        return "stage-c-cuda"
    return "stage-b-cpu" if law.uses_model else "stage-a-cpu"


def select(names: Iterable[str]) -> tuple[Law, ...]:
    """Returns the laws that these contracts and ids name."""
    laws = all_laws()
    selected_names = list(names)
    for name in selected_names:
        if name not in laws and name not in CONTRACTS:
            raise UsageError(unknown("law", name, laws) if "." in name else unknown("contract", name, CONTRACTS))
    return tuple(law for law in laws.values() if law.id in selected_names or law.contract in selected_names)


def stages(settings: Settings) -> dict[str, Stage]:
    """Returns the built-in stages and those of the settings, by name."""
    laws = tuple(all_laws().values())
    model_laws = tuple(law for law in laws if law.uses_model)
    all_stages = [
        Stage("stage-a-cpu", tuple(law for law in laws if not law.uses_model), "cpu", ("no-model",)),
        Stage("stage-b-cpu", model_laws, "cpu", ("model", "ranks")),
        Stage("stage-c-cuda", model_laws, "cuda", ("model", "ranks", "gpu")),
    ]
    for name, stage_settings in settings.stages.items():
        if any(stage.name == name for stage in all_stages):
            raise UsageError(f"the settings define the stage {name}, which is built in; choose another name")
        try:
            selected_laws = select(stage_settings.select) if stage_settings.select else laws
        except UsageError as error:
            raise UsageError(f"stages.{name}.select: {error}") from None
        labels = tuple(stage_settings.labels)
        stage = Stage(name, selected_laws, stage_settings.device, labels, stage_settings.effort, stage_settings.seconds)
        all_stages.append(stage)
    return {stage.name: stage for stage in all_stages}
