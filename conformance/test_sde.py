"""The log-probability of one denoising step."""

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
# In standard errors: chance exceeds it less than once in 10¹¹.
_BEYOND_CHANCE = 7


def _table(trial: Scoring, step: SdeStep) -> list[float]:
    return sigmas.table(step.timesteps.tolist(), step.sigmas.tolist(), NUM_TRAIN_TIMESTEPS, trial.policy(Sigmas))


def _as_rounded(table: list[float], at: int, policy: Sigmas) -> list[float]:
    """A σ that is divided out in fp32 is off by a rounding, which a narrow step magnifies. This is the worst one."""
    if policy.source == "stored":
        return table
    off = tolerance.FP32_EPS / 2
    return [own if own == 1 else own * (1 + off if place == at else 1 - off) for place, own in enumerate(table)]


def _oracle(trial: Scoring) -> tuple[torch.Tensor, torch.Tensor, float]:
    """The log-probs in fp64 and in fp32, and the narrowest Gaussian among them."""
    (step, y), policy = step_of(trial.case), trial.policy(Sde)
    log_probs, narrowest, whole = [], 1.0, _table(trial, step)
    for dtype in (torch.float64, torch.float32):
        for row, at in enumerate(step.steps):
            x, v = step.latent[row].to(dtype), step.velocity[row].to(dtype)
            table = whole if dtype == torch.float64 else _as_rounded(whole, at, trial.policy(Sigmas))
            mean, d = oracle.transition(x, v, table, at, step.noise_level, policy)
            log_probs.append(oracle.log_prob(y[row].to(dtype), mean, d, policy).double())
            narrowest = narrowest if policy.kernel == "cps" else min(narrowest, d)
    exact, rounded = torch.stack(log_probs).chunk(2)
    return exact, rounded, narrowest


def _judge(trial: Scoring, got: torch.Tensor, against: torch.Tensor | None, summary: str) -> Remark:
    exact, rounded, _ = trial.once(_oracle)
    comparisons = [tolerance.compare(got, exact, rounded, against=against, least_scale=1)]
    if got.shape == exact.shape and (against is None or against.shape == exact.shape):
        # Row by row too: one row's large log-prob would hide another's error.
        comparisons += [
            tolerance.compare(
                got[r], exact[r], rounded[r], against=None if against is None else against[r], least_scale=1
            )
            for r in range(len(exact))
        ]
    comparison = tolerance.worst(comparisons)
    # A pin holds every row, each in units of its own size, and not only the worst.
    rows = [row.deviation for row in comparisons[1:] if row.deviation]
    if comparison.deviation and len(rows) == len(exact):
        errors = torch.stack([torch.as_tensor(row.values) for row in rows])
        rounding = math.hypot(*(row.tolerance for row in rows))
        comparison = comparison._replace(deviation=comparison.deviation._replace(values=errors, tolerance=rounding))
    return _conclude(comparison, summary, exact if against is None else against, got)


def _conclude(comparison: tolerance.Comparison, summary: str, expected: torch.Tensor, got: torch.Tensor) -> Remark:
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
    summary += "; if the loop casts its inputs up, declare sde.inputs=fp32" if trial.case.bf16 else ""
    return _judge(trial, trial.answer.batch, None, summary)


@law("sde.batched", STEPS, narrows="sde.log-prob")
def test_a_batch_equals_its_rows(trial: Scoring) -> Remark:
    """A batch at different steps equals its rows one by one.

    Flat micro-batches mix steps, so most pairs are scored with another pair's σ.

    Usually the step is looked up for the first row only.
    """
    relevant(len(trial.case.steps) > 1)
    return _judge(trial, trial.answer.batch, trial.answer.rows, "a row's log-prob changes when it is batched")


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
    # Rounding the stored latent moves y − μ by about one ulp, against a spread of d.
    margin = tolerance.FP32._replace(floor=max(tolerance.FP32.floor, tolerance.FP32_EPS / trial.once(_oracle)[2]))
    comparison = tolerance.compare(rescored, sampled.double(), sampled, margin, least_scale=1)
    return _conclude(comparison, "the stored latent scores differently than when it was sampled", sampled, rescored)


@law("sde.sampling", STEPS, unless=_no_sampling)
def test_samples_follow_the_kernel(trial: Scoring) -> None:
    """Sampled latents have the declared kernel's mean and standard deviation.

    The policy gradient assumes samples from the density that it scores, and is biased otherwise.

    Usually the noise is scaled by g and not by g·√h, or is added to the ODE's mean.
    """
    relevant(len(trial.case.steps) == 1)
    step, drawn = step_of(trial.case, tokens=MANY_TOKENS)[0], trial.answer.drawn
    assert drawn is not None
    kernel = _table(trial, step), step.steps[0], step.noise_level, trial.policy(Sde)
    mean, d = oracle.transition(step.latent.double(), step.velocity.double(), *kernel)
    relevant(d > 0)
    z = (drawn - mean) / d
    bias, spread, room = z.mean().item(), z.square().mean().sqrt().item(), _BEYOND_CHANCE / z.numel() ** 0.5
    if not (abs(bias) <= room and abs(spread - 1) <= room / 2**0.5):
        got = f"mean {bias:.2f}, root mean square {spread:.2f}"
        summary, expected = "the samples do not follow the kernel", "(y − μ)/d of mean 0, root mean square 1"
        evidence = Deviation([bias, spread - 1], room / 2) if math.isfinite(spread) else None
        raise Violation(summary, kind="spread", expected=expected, got=got, evidence=evidence)
