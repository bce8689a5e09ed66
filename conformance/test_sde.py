"""The laws of the `sde` contract, in which a trainer scores and samples one stochastic denoising step.

The step draws the next latent from a Gaussian, whose formula is called the kernel. GRPO's ratio is made of that
Gaussian's log-probs, so the laws require that scoring and sampling both follow the kernel that the trainer declares.
"""

from __future__ import annotations

import math

from trainconform.conformance.judging import tolerance
from trainconform.contract.cases.diffusion import SdeCase
from trainconform.contract.data import SdeStep
from trainconform.contract.lazy import torch
from trainconform.contract.policies import Declared, Sde, Sigmas
from trainconform.fixtures.checkpoints.families.inputs import NUM_TRAIN_TIMESTEPS
from trainconform.fixtures.probes.sde import MANY_TOKENS, STEPS, Scores, step_of
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.trial import Remark, Trial, Violation, relevant
from trainconform.reference import sde as oracle
from trainconform.reference import sigmas

Scoring = Trial[SdeCase, Scores]
# Chance exceeds this many standard errors less than once in 10¹¹ times.
_BEYOND_CHANCE = 7


def _table(trial: Scoring, step: SdeStep) -> list[float]:
    return sigmas.table(step.timesteps.tolist(), step.sigmas.tolist(), NUM_TRAIN_TIMESTEPS, trial.policy(Sigmas))


def _as_rounded(table: list[float], step: int, policy: Sigmas) -> list[float]:
    """Returns the sigmas with the worst error that fp32 can make in dividing them out of the timesteps.

    That error moves this step's σ up and its σ′ down, and a narrow step magnifies it.
    """
    if policy.source == "stored":
        return table
    rounding = tolerance.FP32_EPS / 2
    factors = [1 + rounding if index == step else 1 - rounding for index in range(len(table))]
    return [sigma if sigma == 1 else sigma * factor for sigma, factor in zip(table, factors, strict=True)]


def _expected(trial: Scoring) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Returns the oracle's log-probs in fp64 and in fp32, and the smallest standard deviation among their steps."""
    batch, next_latent = step_of(trial.case)
    policy = trial.policy(Sde)
    exact_table = _table(trial, batch)
    log_probs = []
    narrowest = 1.0
    for dtype in (torch.float64, torch.float32):
        for row, step in enumerate(batch.steps):
            latent, velocity = batch.latent[row].to(dtype), batch.velocity[row].to(dtype)
            table = exact_table if dtype == torch.float64 else _as_rounded(exact_table, step, trial.policy(Sigmas))
            mean, std = oracle.transition(latent, velocity, table, step, batch.noise_level, policy)
            log_probs.append(oracle.log_prob(next_latent[row].to(dtype), mean, std, policy).double())
            if policy.kernel != "cps":
                narrowest = min(narrowest, std)
    exact, rounded = torch.stack(log_probs).chunk(2)
    return exact, rounded, narrowest


def _require_log_probs(trial: Scoring, got: torch.Tensor, against: torch.Tensor | None, summary: str) -> Remark:
    """Requires that the log-probs `got` are the oracle's, or else those in `against`."""
    exact, rounded, _ = trial.once(_expected)
    comparisons = [tolerance.compare(got, exact, rounded, against=against, least_scale=1)]
    if got.shape == exact.shape and (against is None or against.shape == exact.shape):
        # Each row is also compared alone, since one row's large log-prob would hide another's error.
        comparisons += [
            tolerance.compare(
                got[row], exact[row], rounded[row], against=None if against is None else against[row], least_scale=1
            )
            for row in range(len(exact))
        ]
    comparison = tolerance.worst(comparisons)
    # A pin holds every row, each in units of its own size, and not only the worst.
    rows = [row.deviation for row in comparisons[1:] if row.deviation]
    if comparison.deviation and len(rows) == len(exact):
        errors = torch.stack([torch.as_tensor(row.values) for row in rows])
        rounding = math.hypot(*(row.tolerance for row in rows))
        comparison = comparison._replace(deviation=comparison.deviation._replace(values=errors, tolerance=rounding))
    return _require(comparison, summary, exact if against is None else against, got)


def _require(comparison: tolerance.Comparison, summary: str, expected: torch.Tensor, got: torch.Tensor) -> Remark:
    """Raises unless the comparison holds. The violation shows the first values of both sides."""
    if not comparison.holds:
        violation = comparison.violation(summary)
        violation.expected, violation.got = (
            ", ".join(f"{value:.7g}" for value in values.flatten()[:8].tolist()) + f" of shape {tuple(values.shape)}"
            for values in (expected, got)
        )
        raise violation
    return comparison.remark()


@law("sde.log-prob", STEPS)
def test_the_log_prob_is_the_declared_kernel(trial: Scoring) -> Remark:
    """The log-probability equals the declared kernel at every step, σ = 1 included, and in fp32 from inputs in bf16.

    The ratio compares two different densities, and the gradient is scaled wrongly from step to step.

    Usually a factor of the drift is lost, the sum is taken for the mean, or σ = 1 divides by zero.
    """
    summary = f"the log-prob is not the {trial.policy(Sde).kernel} kernel's"
    if trial.case.bf16:
        summary += "; if the loop casts its inputs up, declare sde.inputs=fp32"
    return _require_log_probs(trial, trial.answer.batch, None, summary)


@law("sde.batched", STEPS, narrows="sde.log-prob")
def test_a_batch_equals_its_rows(trial: Scoring) -> Remark:
    """A batch at different steps equals its rows one by one.

    Flat micro-batches mix steps, so most pairs are scored with another pair's σ.

    Usually the step is looked up for the first row only.
    """
    relevant(len(trial.case.steps) > 1)
    return _require_log_probs(
        trial, trial.answer.batch, trial.answer.rows, "a row's log-prob changes when it is batched"
    )


def _no_sampling(declared: Declared) -> str | None:
    return None if declared.has("sample") else "the trainer does not sample"


@law("sde.on-policy", STEPS, unless=_no_sampling)
def test_scoring_a_sample_gives_its_log_prob_back(trial: Scoring) -> Remark:
    """Scoring the stored latent gives the sampled log-prob back, so that the first ratio is 1.

    With a narrow clip range, pairs are clipped before any update has been made.

    Usually the latent is cast down after its log-prob was taken, or the two sides use different formulas.
    """
    sampled, rescored = trial.answer.sampled, trial.answer.rescored
    assert sampled is not None and rescored is not None
    # Rounding moves the stored latent by about one ulp, which counts for more the narrower the Gaussian is.
    _, _, narrowest = trial.once(_expected)
    margin = tolerance.FP32._replace(floor=max(tolerance.FP32.floor, tolerance.FP32_EPS / narrowest))
    comparison = tolerance.compare(rescored, sampled.double(), sampled, margin, least_scale=1)
    return _require(comparison, "the stored latent scores differently than when it was sampled", sampled, rescored)


@law("sde.sampling", STEPS, unless=_no_sampling)
def test_samples_follow_the_kernel(trial: Scoring) -> None:
    """Sampled latents have the declared kernel's mean and standard deviation.

    The policy gradient assumes samples from the density that it scores, and is biased otherwise.

    Usually the noise is scaled by g and not by g·√h, or is added to the ODE's mean.
    """
    relevant(len(trial.case.steps) == 1)
    step, _ = step_of(trial.case, tokens=MANY_TOKENS)
    drawn = trial.answer.drawn
    assert drawn is not None
    kernel = _table(trial, step), step.steps[0], step.noise_level, trial.policy(Sde)
    mean, std = oracle.transition(step.latent.double(), step.velocity.double(), *kernel)
    relevant(std > 0)
    standardized = (drawn - mean) / std
    bias = standardized.mean().item()
    spread = standardized.square().mean().sqrt().item()
    room = _BEYOND_CHANCE / standardized.numel() ** 0.5
    if not (abs(bias) <= room and abs(spread - 1) <= room / 2**0.5):
        got = f"mean {bias:.2f}, root mean square {spread:.2f}"
        summary = "the samples do not follow the kernel"
        expected = "(y − μ)/d of mean 0, root mean square 1"
        evidence = Deviation([bias, spread - 1], room / 2) if math.isfinite(spread) else None
        raise Violation(summary, kind="spread", expected=expected, got=got, evidence=evidence)
