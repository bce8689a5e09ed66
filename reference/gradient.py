"""From a model and a train pair to what the loss terms need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from trainconform.contract.data import Rollout
from trainconform.contract.lazy import torch
from trainconform.contract.observation import MAIN_NETWORK
from trainconform.contract.policies import Guidance, Sde, Sigmas
from trainconform.contract.recipe import Dynamics, LossOptions
from trainconform.objective import ScoredPair
from trainconform.reference import guidance, sde, sigmas
from trainconform.reference.families.base import Family
from trainconform.reference.model import Model


class Score(NamedTuple):
    """What the model and the schedule say of a pair. `ScoredPair` explains the fields."""

    log_prob: torch.Tensor
    mean: torch.Tensor
    base_mean: Callable[[], torch.Tensor]
    step: int
    steps: int
    timestep: float
    sigma: float
    next_sigma: float
    std: float
    velocity_slope: float

    def pair(self, old_log_prob: float, advantage: float, options: LossOptions) -> ScoredPair:
        numbers = [old_log_prob, advantage, self.timestep, self.sigma, self.next_sigma, self.std, self.velocity_slope]
        old, advantage_tensor, timestep, sigma, next_sigma, std, slope = self.log_prob.new_tensor(numbers).unbind()
        return ScoredPair(
            log_prob=self.log_prob,
            old_log_prob=old,
            advantage=advantage_tensor,
            timestep=timestep,
            sigma=sigma,
            next_sigma=next_sigma,
            std=std,
            velocity_slope=slope,
            mean=self.mean,
            base_mean=self.base_mean,
            step=self.step,
            steps=self.steps,
            options=options,
        )


@dataclass(frozen=True)
class Scorer:
    """The forward runs in the model's dtype, and the SDE step in no less than fp32."""

    family: Family
    model: Model
    dynamics: Dynamics
    guidance: Guidance
    sde: Sde
    sigmas: Sigmas
    base: Model | None = None
    """The model that the job began with. None is `model` without its LoRA."""

    def base_model(self) -> Model:
        return self.base or self.model.base()

    def network(self, rollout: Rollout, step: int) -> str:
        return self.family.network(rollout.timesteps[step].item(), self.dynamics)

    def _scales(self, network: str) -> tuple[float, float | None]:
        first, second = self.dynamics.guidance_scale, self.dynamics.second_guidance_scale
        return first if network == MAIN_NETWORK or second is None else second, self.dynamics.true_cfg_scale

    def guides(self, network: str = MAIN_NETWORK) -> bool:
        above = self.guidance.guides_above
        return above != "never" and guidance.scale(*self._scales(network)) > above

    def guided(self, positive: torch.Tensor, negative: torch.Tensor | None, network: str) -> torch.Tensor:
        v = positive
        if negative is not None:
            v = guidance.combine(positive, negative, *self._scales(network), self.guidance)
        return v.to(torch.promote_types(v.dtype, torch.float32))

    def velocities(self, model: Model, pairs: Sequence[tuple[Rollout, int]]) -> torch.Tensor:
        """The pairs have one network and one length of text, so they go through side by side with no padding."""
        network = self.network(*pairs[0])
        latents = torch.stack([rollout.latents[step] for rollout, step in pairs])
        times = [self.family.time(rollout.timesteps[step].item(), self.dynamics) for rollout, step in pairs]
        model = model.with_wide_time() if pairs[0][0].exact_times else model
        forward = partial(self.family.velocity, model, latents, times, network=network, dynamics=self.dynamics)
        negatives = [rollout.negative for rollout, _ in pairs if rollout.negative and self.guides(network)]
        positive = forward([rollout.positive for rollout, _ in pairs])
        return self.guided(positive, forward(negatives) if negatives else None, network)

    def _table(self, rollout: Rollout) -> list[float]:
        stored = None if rollout.sigmas is None else rollout.sigmas.tolist()
        return sigmas.table(rollout.timesteps.tolist(), stored, self.dynamics.num_train_timesteps, self.sigmas)

    def transition(self, rollout: Rollout, step: int, v: torch.Tensor) -> tuple[torch.Tensor, float, float]:
        """The mean and standard deviation of the next latent, and how far sigma falls."""
        table = self._table(rollout)
        mean, std = sde.transition(rollout.latents[step].to(v), v, table, step, self.dynamics.noise_level, self.sde)
        return mean, std, table[step] - table[step + 1]

    def score(self, pairs: Sequence[tuple[Rollout, int]]) -> list[Score]:
        @cache
        def base_means() -> list[torch.Tensor]:
            with torch.no_grad():
                velocities = self.velocities(self.base_model(), pairs)
            return [self.transition(*pair, v)[0] for pair, v in zip(pairs, velocities, strict=True)]

        def base_mean(row: int) -> Callable[[], torch.Tensor]:
            return lambda: base_means()[row]

        scores = []
        for row, ((rollout, step), v) in enumerate(zip(pairs, self.velocities(self.model, pairs), strict=True)):
            (mean, std, _), table = self.transition(rollout, step, v), self._table(rollout)
            log_prob = sde.log_prob(rollout.latents[step + 1].to(v), mean, std, self.sde)
            slope, _ = sde.transition(0.0, 1.0, table, step, self.dynamics.noise_level, self.sde)
            schedule = step, len(rollout.timesteps), rollout.timesteps[step].item(), table[step], table[step + 1]
            scores.append(Score(log_prob, mean, base_mean(row), *schedule, std, slope))
        return scores
