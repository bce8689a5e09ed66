"""Lists the methods that an adapter implements for each contract that it claims.

A contract is one step of a trainer's data path, with its laws. Each method hands the suite's input to the trainer's
real code for that step, and returns the result in the suite's types. Inheriting from these protocols is optional, and
lets a type checker verify the adapter. `trainconform checks ID` prints the methods' docstrings.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor, dtype
    from torch.distributed.device_mesh import DeviceMesh
    from torch.nn import Module

    from trainconform.contract import data
    from trainconform.contract.cases.samples import PackingCase, PromptsCase
    from trainconform.contract.launcher import Launcher


class Flatten(Protocol):
    def flatten(self, rollouts: list[data.Rollout]) -> data.Payload[data.Pair]:
        """The trainer's train pairs for these rollouts, in its order."""


class Sigmas(Protocol):
    def sigmas(
        self, timesteps: Tensor | None, sigmas: Tensor | None, num_train_timesteps: int
    ) -> tuple[Tensor, Tensor]:
        """The timesteps and sigmas that training uses, given those stored in a payload."""


class Split(Protocol):
    def split(self, payload: data.Payload[data.PairId], ranks: int) -> Sequence[data.Payload[data.PairId]]:
        """One shard for each rank."""


class Schedule(Protocol):
    def schedule(self, pairs_per_step: int, steps: int, micro_batch_size: int) -> Iterable[Iterable[Iterable[int]]]:
        """For each optimizer step, for each micro-batch, its pairs' indices in the shard."""


class Conditioning(Protocol):
    def collate(self, texts: list[data.Text]) -> Mapping[str, Any]:
        """The conditioning keyword arguments of the mode's model family, for one micro-batch."""


class Expand(Protocol):
    """Optional in the conditioning contract."""

    def expand(self, text: data.Text, copies: int) -> Mapping[str, Any]:
        """As `collate`, by the trainer's cheaper path for a micro-batch of one sample."""


class Guidance(Protocol):
    def combine(
        self, positive: Tensor, negative: Tensor, guidance_scale: float, true_cfg_scale: float | None
    ) -> Tensor:
        """The guided velocity."""


class Sde(Protocol):
    def log_prob(self, step: data.SdeStep, next_latent: Tensor) -> Tensor:
        """One log-probability for each row."""


class Sample(Protocol):
    """Optional in the sde contract."""

    def sample(self, step: data.SdeStep) -> tuple[Tensor, Tensor]:
        """A next latent as the trainer would store it, and its log-probability."""


class Gradient(Protocol):
    def dispatch(self, rollouts: list[data.Rollout], ranks: int) -> Sequence[Any]:
        """Flatten and split: one shard for each rank, in the trainer's own types."""

    def train(self, job: data.Job, shard: Any) -> None:
        """Run the trainer's whole loop on one rank's shard."""


class Ranks(Gradient, Protocol):
    def fully_shard(self, model: Module, mesh: DeviceMesh, forward_dtype: dtype) -> Module:
        """Wrap the model in FSDP2, as the trainer does."""


class Packing(Protocol):
    """For the policy `planner="central"`."""

    def pack(self, case: PackingCase) -> Sequence[data.PlannedStep]:
        """The plan of every step for all ranks."""


class RankPacking(Protocol):
    """For the policy `planner="per-rank"`. Runs once on each rank, inside a process group."""

    def pack_rank(self, case: PackingCase, lengths: list[int]) -> Iterable[Iterable[int]]:
        """This rank's micro-batches, as indices into `lengths`."""


class Prompts(Protocol):
    def sampler(self, case: PromptsCase, rank: int) -> Iterable[Sequence[Any]]:
        """A batch sampler. A batch holds prompt indices, or (epoch, index) tuples.

        Its `set_epoch` is used if it has one. Otherwise epoch e is the e-th pass over it.
        """


class Advantages(Protocol):
    def advantages(self, rewards: list[float | None], groups: list[int], group_size: int) -> Iterable[float]:
        """One advantage for each reward. `groups` labels the rows; `group_size` is the nominal size."""


class Tokens(Protocol):
    """Runs once on each rank, inside a process group. The suite averages the ranks' gradients, as DDP does."""

    def train_tokens(self, job: data.TokenJob, completions: list[data.Completion]) -> None:
        """Run the trainer's whole loop on this rank's share of one generation batch, without KL or entropy terms.

        The loop may reorder the completions: the model sees which of them each step trains on.
        """


class Objective(Protocol):
    """Runs on each rank, as `Tokens` does."""

    def offers(self, options: frozenset[str], /) -> bool:
        """Whether the trainer can train with these options together. False for a name that you do not know."""

    def train_objective(self, job: data.ObjectiveJob, completions: list[data.Completion]) -> None:
        """Run the trainer from this rank's rewards to its last optimizer step, under `job.recipe`.

        Over the ranks in order, each `job.recipe.group_size` rollouts answer one prompt.
        """


class Launch(Protocol):
    def launcher(self) -> Launcher:
        """Where the trainer's launches are, and what their options mean."""
