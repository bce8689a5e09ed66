"""The base class of launchers. A launcher tells the suite how to read and shrink a diffusion trainer's launches.

A real job is far too large to run here, and each trainer has its own names for its options. The launcher translates
those options into a `Recipe` that the oracle understands, and a shrunk recipe back into options.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainconform.contract.recipe import Recipe

CHECKPOINTS = "checkpoints"
"""The name of the folder in which a run keeps its checkpoints."""
ENTRY_POINT = "entry point"
"""The key, among the options that a launcher is given, of the file or module that the launch starts."""


@dataclass(frozen=True)
class Run:
    """One shrunk run of a launch."""

    recipe: Recipe
    """What the run is to do, at its shrunk sizes."""
    given: Mapping[str, Any]
    """The user's options by flag, over the defaults of the trainer's parser."""
    prompts: Sequence[str]
    """The whole prompt set."""
    folder: Path
    """A scratch folder. The trainer may write nowhere else."""
    device: str
    saves_after: int | None = None
    """The number of rollouts after which the trainer is to save a checkpoint in `checkpoints`."""
    resumes: bool = False
    """Whether the trainer is to go on from `checkpoints`."""
    evaluates: bool = True
    """Whether a trainer that samples by itself is to run its evaluation.

    This is switched off once the evaluation has raised, so that the training is still judged.
    """

    @property
    def checkpoints(self) -> Path:
        return self.folder / CHECKPOINTS


class Launcher:
    """Says where a trainer's launches are, and what their options mean. It never starts anything itself."""

    entry_points: Sequence[str] = ()
    """The Python files (relative to the source) or modules that train. Each parses with argparse or absl."""

    reads_yaml: bool = False
    """Whether the first entry point takes one YAML file instead. Its keys are then flags, as in `--train.lr`."""

    scripts: Sequence[str] = ()
    """Patterns of the launch scripts that the trainer ships, such as "scripts/*.sh"."""

    options: Mapping[str, str] = {}
    """For each field of the `Recipe` that is simply the value of one option, that option's first long flag."""

    inert: Sequence[str] = ()
    """Patterns of flags that cannot affect the gradient, such as "--wandb-*"."""

    libraries: Sequence[str] = ()
    """The modules that a launch really needs, so that no stub will do. They are imported once for all runs."""

    extra: str = ""
    """The pip extra of trainconform that installs the `libraries`, if there is one."""

    uses_ray: bool = False
    """Whether the entry point starts its own ranks, as ray actors. Ray must then be installed."""

    samples_itself: bool = False
    """Whether each rank samples with its own model and decodes with the checkpoint's VAE, and has no `Engine`."""

    guides_as_its_pipeline: bool = False
    """Whether the trainer guides each family as diffusers' pipeline does. If not, its `guidance` policy says how."""

    in_place_of_rewards: Callable[..., Any] | None = None
    """A static method that replaces each reward function. With None, `planned_rewards` does."""

    @property
    def needs(self) -> list[str]:
        """The `libraries`, with ray if that is used."""
        return [*self.libraries, "ray"] if self.uses_ray else list(self.libraries)

    def defaults(self) -> Mapping[str, Any]:
        """Returns the trainer's default for each flag that a YAML file may leave out. Only `reads_yaml` needs this."""
        return {}

    def settings(self, given: Mapping[str, Any], processes: int | None) -> Mapping[str, Any]:
        """Returns the fields of the `Recipe` that `options` does not give, and policies such as "advantages.std".

        `checkpoint` may stand for `family`. `processes` is the count that torchrun or its like is given.
        An option counts as judged once it has been read from `given`.
        """
        return {}

    def dataset_size(self, given: Mapping[str, Any], source: Path) -> int | None:
        """Returns how many prompts the launch draws from, if its data is at hand. Paths count from `source`."""
        return None

    def arguments(self, run: Run) -> Mapping[str, Any]:
        """Returns the flags to override besides `options`. True adds a bare flag, and None removes matching flags."""
        return {}

    def reward_functions(self, entry_point: str) -> Sequence[str]:
        """Returns the reward functions of a trainer that samples by itself, each as MODULE:FUNCTION.

        The user's setting `job.rewards` overrides them.
        """
        return ()

    def prepare(self, folder: Path) -> None:
        """Patches the trainer with `Adapter.patch`.

        The suite calls this in the job's process, before the entry point.
        """
