"""How a third party says how its trainer is launched."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainconform.contract.recipe import Recipe

CHECKPOINTS = "checkpoints"
ENTRY_POINT = "entry point"
"""Among the options that a launcher is given: the file or module that the launch starts."""


@dataclass(frozen=True)
class Run:
    """One shrunk run of a launch."""

    recipe: Recipe
    """What it is to do."""
    given: Mapping[str, Any]
    """The user's options by flag, over the defaults of the trainer's parser."""
    prompts: Sequence[str]
    """The whole prompt set."""
    folder: Path
    """Scratch. The trainer may write nowhere else."""
    device: str
    saves_after: int | None = None
    """A checkpoint is due in `checkpoints` after so many rollouts."""
    resumes: bool = False
    """Whether the trainer is to go on from `checkpoints`."""
    evaluates: bool = True
    """With `samples_itself`: off once the evaluation has raised, so that the training is still judged."""

    @property
    def checkpoints(self) -> Path:
        return self.folder / CHECKPOINTS


class Launcher:
    """Says where a trainer's launches are, and what their options mean. It never starts anything itself."""

    entry_points: Sequence[str] = ()
    """Python files that count from the source, or names of modules. Each parses with argparse or absl."""

    reads_yaml: bool = False
    """Whether the first entry point takes one YAML file instead. Its keys are then flags, as in `--train.lr`."""

    scripts: Sequence[str] = ()
    """Patterns of the launch scripts that the trainer ships, such as "scripts/*.sh"."""

    options: Mapping[str, str] = {}
    """For each field of the `Recipe` that one option gives as it is, that option's first long flag."""

    inert: Sequence[str] = ()
    """Patterns of flags that cannot bear on the gradient, such as "--wandb-*"."""

    libraries: Sequence[str] = ()
    """Modules that a launch needs for real. They are imported once for all runs."""

    extra: str = ""
    """The pip extra of trainconform that brings them, if there is one."""

    uses_ray: bool = False
    """Whether the entry point starts its own ranks, as ray actors. Ray must then be installed."""

    samples_itself: bool = False
    """Whether each rank samples with its own model and decodes with the checkpoint's VAE, and has no `Engine`."""

    guides_as_its_pipeline: bool = False
    """Whether it guides each model family as diffusers' pipeline does. If not, its `guidance` policy says how."""

    in_place_of_rewards: Callable[..., Any] | None = None
    """A static method that stands in for each reward function. None is `planned_rewards`."""

    @property
    def needs(self) -> list[str]:
        """The `libraries`, with ray if that is used."""
        return [*self.libraries, *["ray"] * self.uses_ray]

    def defaults(self) -> Mapping[str, Any]:
        """With `reads_yaml`: the trainer's value for each flag that a file may leave out."""
        return {}

    def settings(self, given: Mapping[str, Any], processes: int | None) -> Mapping[str, Any]:
        """Fields of the `Recipe` that `options` does not give, and policies, as in {"advantages.std": "none"}.

        `checkpoint` may stand for `family`. `processes` is the count that torchrun or its like is given.
        An option counts as judged once it has been read from `given`.
        """
        return {}

    def dataset_size(self, given: Mapping[str, Any], source: Path) -> int | None:
        """Returns how many prompts the launch draws from, if its data is at hand. Paths count from `source`."""
        return None

    def arguments(self, run: Run) -> Mapping[str, Any]:
        """What to override besides `options`, by flag. True is a bare flag, and None removes those that match."""
        return {}

    def reward_functions(self, entry_point: str) -> Sequence[str]:
        """With `samples_itself`: each as MODULE:FUNCTION. The user's `job.rewards` takes their place."""
        return ()

    def prepare(self, folder: Path) -> None:
        """Called in the launch's process before the entry point, to put stand-ins in place with `Adapter.patch`."""
