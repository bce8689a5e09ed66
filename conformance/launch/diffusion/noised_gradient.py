"""Judges `launch.gradient` for a job that trains on finished samples under fresh noise, as NFT, AWM and DPO do.

Such a loss is a function of the model's velocities, and not of a denoising step's log-prob as GRPO's is. The trainer
picks the noise and the times itself, so the oracle takes them from the rows of the recorded forwards, and computes the
gradient of the mean loss over those rows.

Only the fp32 run is judged. A wrong gradient is not traced to single rows as it is for GRPO, since a row's loss may
depend on that of its partner, the other sample that DPO compares it with.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from trainconform.conformance.judging import tolerance
from trainconform.conformance.launch.declaring import MOVES_NOTHING, with_how_to_declare
from trainconform.conformance.launch.diffusion.advantages import with_advantages
from trainconform.conformance.launch.diffusion.clipped_gradient import ClippedGradient, switched_on, with_option_off
from trainconform.conformance.launch.diffusion.rounds import finished_rollouts, locating_violations
from trainconform.conformance.launch.diffusion.rows import TrainedRow, has_strange_rows, trained_rows
from trainconform.conformance.launch.diffusion.scores import batches_without_padding
from trainconform.conformance.launch.diffusion.weights import samplers_weights
from trainconform.contract.formulas import POLICY
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Step, Weights
from trainconform.contract.recipe import Recipe
from trainconform.fixtures import oracle
from trainconform.fixtures.sweeps.trial import NotCovered, NotReached, Remark, Violation, part
from trainconform.objective import NoisedSample
from trainconform.reference.gradient import Scorer
from trainconform.reference.model import Model
from trainconform.reference.objectives import noised
from trainconform.reference.update import clipped_by_norm

# The settings that bear on the gradient, and that an option can switch off.
_SWITCHABLE_SETTINGS = ("kl_beta", "ema_kl_beta", "clip_range", "max_grad_norm")
# How far a row's latent may be from the right mixture of sample and noise, as a share of that mixture's norm.
_ROUNDING = 1e-3


def _noise_of(row: TrainedRow) -> torch.Tensor:
    assert row.source.noise is not None
    return row.source.noise


def _pairing_key(row: TrainedRow) -> object:
    """Returns what the two rows of a DPO pair share: the prompt, the time and the noise."""
    return row.sample.prompt, row.time, _noise_of(row).numpy().tobytes()


def _partner_indices(rows: Sequence[TrainedRow]) -> Iterator[int | None]:
    """Yields the index of each row's DPO partner, a row with the same key from another sample, or else None."""
    keys = list(map(_pairing_key, rows))
    by_key = defaultdict(list)
    for index, key in enumerate(keys):
        by_key[key].append(index)
    for row, key in zip(rows, keys, strict=True):
        yield next((index for index in by_key[key] if rows[index].source.sample != row.source.sample), None)


class _RowOracle:
    """The oracle for the rows of one step, in one dtype. It runs each model whose velocity a term may ask for."""

    def __init__(
        self, run: RunSeen, rollout: Round, step: Step, rows: Sequence[TrainedRow], dtype: torch.dtype
    ) -> None:
        self._run = run
        self._rollout = rollout
        self._rows = rows
        self._dtype = dtype
        self._scorer = self._scorer_on(step.weights)
        time_per_timestep = self._scorer.family.time(1.0, self._scorer.dynamics)
        self._timesteps = [row.time / time_per_timestep for row in rows]

    def _scorer_on(self, weights: Weights) -> Scorer:
        run = self._run
        return oracle.scorer(run.recipe, run.declared, weights, self._dtype, self._rollout.seen.device, run.checkpoint)

    def _velocities(self, model: Model) -> list[torch.Tensor]:
        """Returns the model's guided velocity for each row."""
        # The scorer takes pairs of a sample and a denoising step, so each row poses as step 0 of a one-step sample.
        pairs = [
            (replace(row.sample, latents=row.latent[None], timesteps=torch.tensor([timestep]).double()), 0)
            for row, timestep in zip(self._rows, self._timesteps, strict=True)
        ]
        velocities: dict[int, torch.Tensor] = {}
        for batch in batches_without_padding(self._scorer, pairs, range(len(pairs))):
            velocities |= zip(batch, self._scorer.velocities(model, [pairs[index] for index in batch]), strict=True)
        return [velocities[index] for index in range(len(pairs))]

    @cached_property
    def _noised_samples(self) -> list[NoisedSample]:
        """Each row as a loss term takes it, with the velocities of the current, the old and the base model.

        `ema_velocity` is a placeholder here, which `step_gradient` replaces if the loss has an EMA term.
        """
        recipe = self._run.recipe
        samples = with_advantages(self._run, self._rollout).samples
        velocities = self._velocities(self._scorer.model)
        with torch.no_grad():
            base_velocities = self._velocities(self._scorer.base_model())
            old_velocities = [velocity.detach() for velocity in velocities]
            if recipe.samples_with_ema or not recipe.recomputes_old_log_probs:
                old_velocities = self._velocities(self._scorer_on(samplers_weights(self._run, self._rollout)).model)
        return [
            NoisedSample(
                velocity=velocity,
                old_velocity=old_velocity,
                base_velocity=base_velocity,
                ema_velocity=old_velocity,
                latent=row.latent.to(velocity),
                clean=row.sample.latents[-1].to(velocity),
                noise=_noise_of(row).to(velocity),
                timestep=velocity.new_tensor(timestep),
                sigma=velocity.new_tensor(timestep / recipe.num_train_timesteps),
                advantage=velocity.new_tensor(samples[row.source.sample].advantage),
                options=recipe,
            )
            for row, timestep, velocity, old_velocity, base_velocity in zip(
                self._rows, self._timesteps, velocities, old_velocities, base_velocities, strict=True
            )
        ]

    def require_flow_mixtures(self) -> None:
        """Requires that each row is (1 − σ)·sample + σ·noise, for the σ of the time that the model is given."""
        for row, sample in zip(self._rows, self._noised_samples, strict=True):
            mixture = (1 - sample.sigma) * sample.clean + sample.sigma * sample.noise
            if (sample.latent - mixture).norm() > _ROUNDING * mixture.norm():
                raise Violation(
                    "a sample is not noised as far as the model is told",
                    kind="noising",
                    expected=f"{float(sample.sigma):.3g} of noise and {1 - float(sample.sigma):.3g} of the sample",
                    got=f"{row.source.noise_share:.3g} of noise, in {row}",
                    line=row.forward.line,
                )

    def step_gradient(self, recipe: Recipe, ema: Weights | None) -> torch.Tensor:
        """Returns the gradient of the mean loss over the rows, before its norm is clipped."""
        samples = [sample._replace(options=recipe) for sample in self._noised_samples]
        if ema is not None:
            with torch.no_grad():
                velocities = self._velocities(self._scorer_on(ema).model)
            samples = [
                sample._replace(ema_velocity=velocity) for sample, velocity in zip(samples, velocities, strict=True)
            ]
        partners = (None if index is None else samples[index] for index in _partner_indices(self._rows))
        formulas = self._run.declared.objective_file.of_noised_samples
        losses = [
            noised.loss(sample._replace(partner=partner), recipe, formulas)
            for sample, partner in zip(samples, partners, strict=True)
        ]
        return self._scorer.model.gradient(torch.stack(losses).mean())

    def without_setting(self, setting: str, ema: Weights | None) -> torch.Tensor:
        """Returns the clipped gradient as it would be with this setting's option switched off."""
        recipe = with_option_off(self._run.recipe, setting)
        return clipped_by_norm(self.step_gradient(recipe, ema), recipe.max_grad_norm)


def _possible_emas(run: RunSeen, rollout: Round, step: Step) -> list[Weights | None]:
    """Returns the weights that the EMA may have in this step, or [None] if the loss needs no EMA.

    The suite cannot compute the EMA, since it does not know the decay. The candidates are therefore the sets of weights
    that the trainer has put into its model, and `launch.update` checks that those are averages. An empty list means
    that no candidate was seen.
    """
    if not run.recipe.ema_kl_beta:
        return [None]
    all_held = filter(None, [rollout.sampled_on, *rollout.swapped_in])
    candidates = (Weights({**step.weights.tensors, **held.weights}, step.weights.trainable) for held in all_held)
    if step is rollout.seen.steps[0]:
        # Before the job's first step nothing is recorded, and the EMA is the model itself.
        return list(dict.fromkeys(candidates)) if rollout.number else [step.weights]
    # An EMA that is updated at most once a rollout has not followed this rollout's steps, so it cannot equal the
    # current weights.
    ema_lags = (run.recipe.ema_steps or 0) >= run.recipe.steps
    return [weights for weights in dict.fromkeys(candidates) if not (ema_lags and weights == step.weights)]


def _has_an_unpaired_row(rows: Sequence[TrainedRow]) -> bool:
    rows_per_key = Counter(map(_pairing_key, rows))
    return 1 in rows_per_key.values()


def _rows_to_judge(run: RunSeen, rollout: Round, step: Step) -> list[TrainedRow]:
    """Returns the step's rows with a prompt. Raises `NotCovered` if the oracle cannot tell what each one is."""
    rows = [row for row in trained_rows(run, rollout, step.forwards) if row.has_a_prompt]
    if has_strange_rows([step]) or any(row.source.noise is None for row in rows):
        raise NotCovered({"the gradient": "not every trained row is a finished sample under noise that torch drew"})
    if not all(row.source.is_certain for row in rows):
        raise NotCovered({"the gradient": "it trains on pure noise, which does not tell what sample is meant"})
    if run.recipe.algorithm == "dpo" and _has_an_unpaired_row(rows):
        raise NotCovered({"the gradient": "the two samples of a pair do not share their noise, which would pair them"})
    return rows


def _has_a_tie(run: RunSeen, rows: Sequence[TrainedRow]) -> bool:
    """Whether the two samples of some DPO pair have equal rewards.

    The trainer may then take either for the winner, so the step has no single right gradient.
    """
    return run.recipe.algorithm == "dpo" and any(
        partner is not None and row.sample.reward == rows[partner].sample.reward
        for row, partner in zip(rows, _partner_indices(rows), strict=True)
    )


def _wrong_gradient(
    launch: LaunchSeen,
    rollout: Round,
    step_number: int,
    expected: ClippedGradient,
    gradients_without: Mapping[str, torch.Tensor],
) -> Violation:
    """Describes a wrong gradient, and blames it on an ignored option or a wrong factor if either explains it.

    `gradients_without` has, for some settings, the gradient as it would be with that setting switched off.
    """
    got = rollout.seen.steps[step_number].gradients[0]
    by_option = ((launch.option(setting), gradient) for setting, gradient in gradients_without.items())
    cause = expected.blame_omission(got, by_option)
    factor = tolerance.best_factor(got, expected.exact)
    if not cause and expected.compare(got, against=factor * expected.exact).holds:
        cause = f"it is {factor:.3g} times the right one"
    summary = f"the gradient is not the oracle's, in step {step_number}"
    blame = with_how_to_declare(cause, launch.exact.declared.objective_file)
    violation = expected.compare(got).violation(summary, blame, drift=tolerance.DRIFTS["fp32"])
    violation.line = rollout.updates[step_number].loss_line
    return violation


def _nearest_expectation(
    got: torch.Tensor,
    recipe: Recipe,
    emas: Sequence[Weights | None],
    exact_oracle: _RowOracle,
    rounded_oracle: _RowOracle,
) -> tuple[Weights | None, ClippedGradient]:
    """Returns the EMA with which the oracle comes nearest to the gradient `got`, and the oracle's gradient with it."""
    by_ema = {
        ema: ClippedGradient(
            exact_oracle.step_gradient(recipe, ema),
            rounded_oracle.step_gradient(recipe, ema),
            recipe.max_grad_norm,
            least_scale=1e-6,
        )
        for ema in emas
    }
    nearest = min(by_ema, key=lambda ema: by_ema[ema].compare(got).share)
    return nearest, by_ema[nearest]


def has_an_oracle(run: RunSeen) -> bool:
    """Whether the suite knows the job's loss, either as a built-in objective or by a formula that the user declares."""
    return run.recipe.algorithm in noised.POLICY_TERMS or POLICY in run.declared.objective_file.of_noised_samples.terms


def require_gradients(launch: LaunchSeen) -> Remark:
    """Compares the gradient of each step of the fp32 run with the oracle's."""
    recipe = launch.exact.recipe
    if recipe.algorithm == "nft" and recipe.advantage_limit == math.inf:
        raise NotCovered({"the gradient": "NFT scales by the limit on advantages, and the launcher gives none"})
    comparisons = []
    unjudged = {}
    # These are the settings that have not moved the gradient of any step so far.
    idle_settings = switched_on(recipe, _SWITCHABLE_SETTINGS)
    for run, rollout in finished_rollouts(launch):
        if run is not launch.exact:
            continue
        for step_number, step in enumerate(rollout.seen.steps):
            if not (rows := _rows_to_judge(run, rollout, step)):
                continue
            if not (emas := _possible_emas(run, rollout, step)):
                unjudged["some steps"] = "the EMA that their KL term is measured against was not seen"
                continue
            if _has_a_tie(run, rows):
                continue
            exact_oracle, rounded_oracle = (
                _RowOracle(run, rollout, step, rows, dtype) for dtype in (torch.float64, torch.float32)
            )
            with locating_violations(launch, run, rollout, stage="steps"), part(step_number):
                exact_oracle.require_flow_mixtures()
                ema, expected = _nearest_expectation(step.gradients[0], recipe, emas, exact_oracle, rounded_oracle)
                comparison = expected.compare(step.gradients[0])
                comparisons.append(comparison)
                gradients_without = {setting: exact_oracle.without_setting(setting, ema) for setting in idle_settings}
                if not comparison.holds:
                    raise _wrong_gradient(launch, rollout, step_number, expected, gradients_without)
                idle_settings = [
                    setting for setting in idle_settings if not expected.is_far_from(gradients_without[setting])
                ]
    if not comparisons:
        raise NotCovered(unjudged) if unjudged else NotReached
    unjudged |= dict.fromkeys(map(launch.option, idle_settings), MOVES_NOTHING)
    if (precision := launch.native.recipe.precision) != "fp32":
        unjudged[f"the gradient in {precision}"] = "this objective's formula is held against the run in fp32 only"
    return tolerance.worst(comparisons).remark()._replace(unjudged=unjudged)
