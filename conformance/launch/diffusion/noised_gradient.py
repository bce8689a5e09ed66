"""The gradient of a job that trains on finished samples under fresh noise, as NFT, AWM and DPO do."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from trainconform.conformance.judging import tolerance
from trainconform.conformance.launch.declaring import MOVES_NOTHING, with_how_to_declare
from trainconform.conformance.launch.diffusion.gradient import LEAST_EFFECT
from trainconform.conformance.launch.diffusion.own_sampler import samplers_weights
from trainconform.conformance.launch.diffusion.rounds import rounds, within
from trainconform.conformance.launch.diffusion.rows import Row, count_of_strange_rows, rows_of
from trainconform.conformance.launch.diffusion.scores import with_advantages
from trainconform.contract.data import Rollout
from trainconform.contract.formulas import POLICY
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Step, Weights
from trainconform.contract.recipe import Recipe
from trainconform.fixtures import oracle
from trainconform.fixtures.sweeps.trial import NotCovered, NotReached, Remark, Violation, part
from trainconform.objective import NoisedSample
from trainconform.reference.gradient import Scorer
from trainconform.reference.objectives import noised
from trainconform.reference.update import clipped_by_norm

# What each setting is when it is switched off.
_SWITCHED_OFF = {"kl_beta": 0.0, "ema_kl_beta": 0.0, "clip_range": math.inf, "max_grad_norm": math.inf}
# How far a row may be from its sample under noise, as a share of its norm.
_ROUNDING = 1e-3


class _Oracle:
    """The rows of one step, with the velocities of each model that a term may ask for, in one dtype."""

    def __init__(self, run: RunSeen, rollout: Round, step: Step, rows: Sequence[Row], dtype: torch.dtype) -> None:
        self._run, self._rollout, self._step, self._rows, self._dtype = run, rollout, step, rows, dtype
        self._scorer = self._scorer_on(step.weights)
        time_of_a_timestep = self._scorer.family.time(1.0, self._scorer.dynamics)
        self._timesteps = [row.time / time_of_a_timestep for row in rows]

    def _scorer_on(self, weights: Weights) -> Scorer:
        run = self._run
        return oracle.scorer(run.recipe, run.declared, weights, self._dtype, self._rollout.seen.device, run.checkpoint)

    def _velocities(self, scorer: Scorer, *, of_the_base: bool = False) -> list[torch.Tensor]:
        model, found = scorer.base_model() if of_the_base else scorer.model, dict[int, torch.Tensor]()
        alike: dict[object, dict[int, tuple[Rollout, int]]] = {}
        for number, (row, timestep) in enumerate(zip(self._rows, self._timesteps, strict=True)):
            sample = replace(row.sample, latents=row.latent[None], timesteps=torch.tensor([timestep]).double())
            kind = scorer.network(sample, 0), sample.positive.length, sample.negative and sample.negative.length
            alike.setdefault(kind, {})[number] = sample, 0
        for batch in alike.values():
            found |= zip(batch, scorer.velocities(model, list(batch.values())), strict=True)
        return [found[number] for number in range(len(self._rows))]

    @cached_property
    def _samples(self) -> list[NoisedSample]:
        recipe, advantaged = self._run.recipe, with_advantages(self._run, self._rollout).samples
        now = self._velocities(self._scorer)
        with torch.no_grad():
            base = self._velocities(self._scorer, of_the_base=True)
            old = [velocity.detach() for velocity in now]
            if recipe.samples_with_ema or not recipe.recomputes_old_log_probs:
                old = self._velocities(self._scorer_on(samplers_weights(self._run, self._rollout)))
        return [
            NoisedSample(
                velocity=velocity,
                old_velocity=of_old,
                base_velocity=of_base,
                ema_velocity=of_old,
                latent=row.latent.to(velocity),
                clean=row.sample.latents[-1].to(velocity),
                noise=_noise_of(row).to(velocity),
                timestep=velocity.new_tensor(timestep),
                sigma=velocity.new_tensor(timestep / recipe.num_train_timesteps),
                advantage=velocity.new_tensor(advantaged[row.source.sample].advantage),
                options=recipe,
            )
            for row, timestep, velocity, of_old, of_base in zip(
                self._rows, self._timesteps, now, old, base, strict=True
            )
        ]

    def require_flow_mixtures(self) -> None:
        for row, sample in zip(self._rows, self._samples, strict=True):
            mixture = (1 - sample.sigma) * sample.clean + sample.sigma * sample.noise
            if (sample.latent - mixture).norm() > _ROUNDING * mixture.norm():
                raise Violation(
                    "a sample is not noised as far as the model is told",
                    kind="noising",
                    expected=f"{float(sample.sigma):.3g} of noise and {1 - float(sample.sigma):.3g} of the sample",
                    got=f"{row.source.noise_share:.3g} of noise, in {row}",
                    line=row.forward.line,
                )

    def gradient(self, recipe: Recipe, ema: Weights | None, eps: float = 1e-6) -> torch.Tensor:
        samples = [sample._replace(options=recipe) for sample in self._samples]
        if ema is not None:
            with torch.no_grad():
                averaged = self._velocities(self._scorer_on(ema))
            samples = [one._replace(ema_velocity=velocity) for one, velocity in zip(samples, averaged, strict=True)]
        partners = (None if other is None else samples[other] for other in _partners(self._rows))
        formulas = self._run.declared.objective_file.of_noised_samples
        losses = [
            noised.loss(sample._replace(partner=partner), recipe, formulas)
            for sample, partner in zip(samples, partners, strict=True)
        ]
        return clipped_by_norm(self._scorer.model.gradient(torch.stack(losses).mean()), recipe.max_grad_norm, eps)


def _noise_of(row: Row) -> torch.Tensor:
    assert row.source.noise is not None
    return row.source.noise


def _noising_of(row: Row) -> object:
    return row.sample.prompt, row.time, _noise_of(row).numpy().tobytes()


def _partners(rows: Sequence[Row]) -> Iterator[int | None]:
    """For each row, the one that has the same prompt, time and noise, and another sample."""
    alike: dict[object, list[int]] = {}
    keys = list(map(_noising_of, rows))
    for number, key in enumerate(keys):
        alike.setdefault(key, []).append(number)
    for row, key in zip(rows, keys, strict=True):
        yield next((other for other in alike[key] if rows[other].source.sample != row.source.sample), None)


def _possible_emas(run: RunSeen, rollout: Round, step: Step) -> list[Weights | None]:
    """The EMA is one of the sets of weights that the trainer has put into its model. launch.update judges those."""
    if not run.recipe.ema_kl_beta:
        return [None]
    held = [*filter(None, [rollout.sampled_on]), *rollout.swapped_in]
    swapped = (Weights({**step.weights.tensors, **one.weights}, step.weights.trainable) for one in held)
    if step is rollout.seen.steps[0]:
        # Before the job's first step nothing is recorded, and the EMA is the model itself.
        return list(dict.fromkeys(swapped)) if rollout.number else [step.weights]
    # An EMA that is updated once a rollout at most cannot have followed this rollout's steps.
    lags = (run.recipe.ema_steps or 0) >= run.recipe.steps
    return [weights for weights in dict.fromkeys(swapped) if not (lags and weights == step.weights)]


def _trained_rows(run: RunSeen, rollout: Round, step: Step) -> list[Row]:
    rows = [row for row in rows_of(run, rollout, step.forwards) if row.has_a_prompt]
    if count_of_strange_rows(step) or any(row.source.noise is None for row in rows):
        raise NotCovered({"the gradient": "not every trained row is a finished sample under noise that torch drew"})
    if not all(row.source.is_certain for row in rows):
        raise NotCovered({"the gradient": "it trains on pure noise, which does not tell what sample is meant"})
    if run.recipe.algorithm == "dpo" and min(Counter(map(_noising_of, rows)).values(), default=2) < 2:
        raise NotCovered({"the gradient": "the two samples of a pair do not share their noise, which would pair them"})
    return rows


def _has_a_tie(run: RunSeen, rows: Sequence[Row]) -> bool:
    """Under DPO either of two samples with one reward may be taken for the winner."""
    pairs = ((row, rows[other]) for row, other in zip(rows, _partners(rows), strict=True) if other is not None)
    return run.recipe.algorithm == "dpo" and any(one.sample.reward == other.sample.reward for one, other in pairs)


def has_an_oracle(run: RunSeen) -> bool:
    return run.recipe.algorithm in noised.POLICY_TERMS or POLICY in run.declared.objective_file.of_noised_samples.terms


def require_gradients(seen: LaunchSeen) -> Remark:
    recipe, comparisons, unjudged = seen.exact.recipe, [], dict[str, str]()
    if recipe.algorithm == "nft" and recipe.advantage_limit == math.inf:
        raise NotCovered({"the gradient": "NFT scales by the limit on advantages, and the launcher gives none"})
    idle = {name: replace(recipe, **{name: off}) for name, off in _SWITCHED_OFF.items() if getattr(recipe, name) != off}  # type: ignore[arg-type]
    for run, rollout in (one for one in rounds(seen) if one[0] is seen.exact):
        for number, step in enumerate(rollout.seen.steps):
            if not (rows := _trained_rows(run, rollout, step)):
                continue
            if not (emas := _possible_emas(run, rollout, step)):
                unjudged["some steps"] = "the EMA that their KL term is measured against was not seen"
                continue
            if _has_a_tie(run, rows):
                continue
            exactly, rounding = (_Oracle(run, rollout, step, rows, dtype) for dtype in (torch.float64, torch.float32))
            with within(seen, run, rollout, "steps"), part(number):
                exactly.require_flow_mixtures()
                expected = {ema: (exactly.gradient(recipe, ema), rounding.gradient(recipe, ema, eps=0)) for ema in emas}
                by_ema = {
                    ema: tolerance.compare(step.gradients[0], *both, least_scale=1e-6) for ema, both in expected.items()
                }
                ema = min(by_ema, key=lambda ema: by_ema[ema].share)
                comparisons.append(comparison := by_ema[ema])
                without = {name: exactly.gradient(other, ema) for name, other in idle.items()}
                if not comparison.holds:
                    raise _violation(seen, rollout, number, comparison, expected[ema], without)
                idle = {
                    name: idle[name]
                    for name, gradient in without.items()
                    if tolerance.compare(gradient, *expected[ema], least_scale=1e-6).share <= LEAST_EFFECT
                }
    if not comparisons:
        raise NotCovered(unjudged) if unjudged else NotReached
    unjudged |= {seen.option(name): MOVES_NOTHING for name in idle}
    if (precision := seen.native.recipe.precision) != "fp32":
        unjudged[f"the gradient in {precision}"] = "this objective's formula is held against the run in fp32 only"
    return tolerance.worst(comparisons).remark()._replace(unjudged=unjudged)


def _violation(
    seen: LaunchSeen,
    rollout: Round,
    number: int,
    comparison: tolerance.Comparison,
    expected: tuple[torch.Tensor, torch.Tensor],
    without: dict[str, torch.Tensor],
) -> Violation:
    got, exact = rollout.seen.steps[number].gradients[0], expected[0]
    causes = [
        f"it is the gradient without {seen.option(name)}"
        for name, gradient in without.items()
        if tolerance.compare(got, *expected, against=gradient).holds
    ]
    factor = float(got @ exact / exact.square().sum())
    if tolerance.compare(got, *expected, against=factor * exact).holds:
        causes.append(f"it is {factor:.3g} times the right one")
    blame = with_how_to_declare(next(iter(causes), ""), seen.exact.declared.objective_file)
    summary = f"the gradient is not the oracle's, in step {number}"
    violation = comparison.violation(summary, blame, drift=tolerance.DRIFTS["fp32"])
    violation.line = rollout.updates[number].line
    return violation
