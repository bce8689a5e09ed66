"""Runs a diffusion model on train pairs, and gives the log-probs and means that the loss terms are functions of.

The oracle's gradient for diffusion GRPO is that of the terms in `objectives/pairs/` on these scores. To score a pair is
to predict its guided velocity, form the Gaussian of the SDE step from it, and take the log-prob of the latent that was
really sampled.
"""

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
    """What the model and the schedule give for one pair. `ScoredPair` explains the fields."""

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
        """Adds what the rollout and the options give, which completes the argument of a loss term."""
        tensor = self.log_prob.new_tensor
        return ScoredPair(
            log_prob=self.log_prob,
            old_log_prob=tensor(old_log_prob),
            advantage=tensor(advantage),
            timestep=tensor(self.timestep),
            sigma=tensor(self.sigma),
            next_sigma=tensor(self.next_sigma),
            std=tensor(self.std),
            velocity_slope=tensor(self.velocity_slope),
            mean=self.mean,
            base_mean=self.base_mean,
            step=self.step,
            steps=self.steps,
            options=options,
        )


@dataclass(frozen=True)
class Scorer:
    """Scores pairs under one model. The forward runs in the model's dtype, and the SDE step in fp32 or wider."""

    family: Family
    model: Model
    dynamics: Dynamics
    guidance: Guidance
    sde: Sde
    sigmas: Sigmas
    base: Model | None = None
    """The model that the job began with. None stands for `model` without its LoRA."""

    def base_model(self) -> Model:
        return self.base or self.model.base()

    def network(self, rollout: Rollout, step: int) -> str:
        return self.family.network(rollout.timesteps[step].item(), self.dynamics)

    def _scales(self, network: str) -> tuple[float, float | None]:
        """Returns the guidance scale of this network, and the true CFG scale."""
        dynamics = self.dynamics
        if network == MAIN_NETWORK or dynamics.second_guidance_scale is None:
            return dynamics.guidance_scale, dynamics.true_cfg_scale
        return dynamics.second_guidance_scale, dynamics.true_cfg_scale

    def guides(self, network: str = MAIN_NETWORK) -> bool:
        """Whether the network is also run on the negative text."""
        above = self.guidance.guides_above
        return above != "never" and guidance.scale(*self._scales(network)) > above

    def guided(self, positive: torch.Tensor, negative: torch.Tensor | None, network: str) -> torch.Tensor:
        """Combines the outputs for the two texts into one velocity, in fp32 or wider."""
        velocity = positive
        if negative is not None:
            velocity = guidance.combine(positive, negative, *self._scales(network), self.guidance)
        return velocity.to(torch.promote_types(velocity.dtype, torch.float32))

    def velocities(self, model: Model, pairs: Sequence[tuple[Rollout, int]]) -> torch.Tensor:
        """Returns the guided velocities. The pairs must share a network and text lengths, so that none is padded."""
        network = self.network(*pairs[0])
        latents = torch.stack([rollout.latents[step] for rollout, step in pairs])
        times = [self.family.time(rollout.timesteps[step].item(), self.dynamics) for rollout, step in pairs]
        model = model.with_wide_time() if pairs[0][0].exact_times else model
        forward = partial(self.family.velocity, model, latents, times, network=network, dynamics=self.dynamics)
        negatives = [rollout.negative for rollout, _ in pairs if rollout.negative and self.guides(network)]
        positive = forward([rollout.positive for rollout, _ in pairs])
        return self.guided(positive, forward(negatives) if negatives else None, network)

    def _sigmas(self, rollout: Rollout) -> list[float]:
        stored = None if rollout.sigmas is None else rollout.sigmas.tolist()
        return sigmas.table(rollout.timesteps.tolist(), stored, self.dynamics.num_train_timesteps, self.sigmas)

    def transition(self, rollout: Rollout, step: int, velocity: torch.Tensor) -> tuple[torch.Tensor, float, float]:
        """Returns the mean and the standard deviation of the next latent, and how far sigma falls."""
        table = self._sigmas(rollout)
        mean, std = sde.transition(
            rollout.latents[step].to(velocity), velocity, table, step, self.dynamics.noise_level, self.sde
        )
        return mean, std, table[step] - table[step + 1]

    def log_prob(
        self, rollout: Rollout, step: int, positive: torch.Tensor, negative: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns the log-prob of a step, from outputs of the model that are already known."""
        velocity = self.guided(positive, negative, self.network(rollout, step))
        mean, std, _ = self.transition(rollout, step, velocity)
        return sde.log_prob(rollout.latents[step + 1].to(velocity), mean, std, self.sde)

    def score(self, pairs: Sequence[tuple[Rollout, int]]) -> list[Score]:
        """Scores pairs that can share a forward. The base model runs only if a loss term asks for its mean."""

        @cache
        def base_means() -> list[torch.Tensor]:
            with torch.no_grad():
                velocities = self.velocities(self.base_model(), pairs)
            return [self.transition(*pair, velocity)[0] for pair, velocity in zip(pairs, velocities, strict=True)]

        def base_mean(row: int) -> Callable[[], torch.Tensor]:
            return lambda: base_means()[row]

        scores = []
        for row, ((rollout, step), velocity) in enumerate(zip(pairs, self.velocities(self.model, pairs), strict=True)):
            mean, std, _ = self.transition(rollout, step, velocity)
            table = self._sigmas(rollout)
            # The mean is linear in the latent and the velocity, so at 0 and 1 it equals its slope by the velocity.
            slope, _ = sde.transition(0.0, 1.0, table, step, self.dynamics.noise_level, self.sde)
            score = Score(
                log_prob=sde.log_prob(rollout.latents[step + 1].to(velocity), mean, std, self.sde),
                mean=mean,
                base_mean=base_mean(row),
                step=step,
                steps=len(rollout.timesteps),
                timestep=rollout.timesteps[step].item(),
                sigma=table[step],
                next_sigma=table[step + 1],
                std=std,
                velocity_slope=slope,
            )
            scores.append(score)
        return scores
