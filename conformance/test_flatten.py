"""The laws of the `flatten` contract, in which a trainer turns diffusion rollouts into train pairs.

A pair is one denoising step of one sample, with all that the loss needs for it. A field that is taken from another step
or sample still has the right shape, so training would go on without an error. The probe therefore encodes the sample
and the step in the values themselves, and the laws read them back.
"""

from __future__ import annotations

from collections.abc import Iterator

from trainconform.conformance.judging.tolerance import identical
from trainconform.contract.cases.pairs import FlattenCase
from trainconform.contract.data import Pair, Payload, Rollout
from trainconform.contract.lazy import torch
from trainconform.contract.policies import Flatten, Sigmas
from trainconform.fixtures.probes.flatten import PAIRS, identify, origin, rollouts
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.trial import Irrelevant, Trial, Violation, flag, relevant
from trainconform.reference import flatten as oracle
from trainconform.reference import sigmas

Flattening = Trial[FlattenCase, Payload[Pair]]


def _is_valid(trial: Flattening) -> bool:
    batch = trial.case.selections, trial.case.timesteps
    return not (oracle.malformed(*batch) or oracle.forbidden(*batch, trial.policy(Flatten)))


def _rollouts(trial: Flattening) -> list[Rollout]:
    return rollouts(trial.case)


def _identities(trial: Flattening) -> list[tuple[int, int]]:
    """Returns the sample and step of each pair, which the probe has encoded in its values."""
    return [identify(pair) for pair in trial.answer.pairs]


def _pairs_on_a_shared_schedule(trial: Flattening) -> list[tuple[int, int]]:
    """Returns `_identities`. A case is irrelevant unless it is valid and all its samples have one schedule."""
    relevant(trial.once(_is_valid) and trial.case.differs == "nothing")
    if not trial.case.stored_sigmas and trial.policy(Sigmas).absent == "refuse":
        relevant(not trial.declined())
    return trial.once(_identities)


def _with_sources(trial: Flattening) -> Iterator[tuple[Pair, Rollout, int, str]]:
    """Yields each pair with the rollout and the step that it comes from, and a name for it in messages."""
    relevant(trial.answer.pairs)
    for pair, (sample, step) in zip(trial.answer.pairs, trial.once(_identities), strict=True):
        if not (0 <= sample < len(trial.case.selections) and 0 <= step < trial.case.timesteps):
            flag(Violation("a pair holds values that belong to no step of any sample", kind="strange-values"))
            continue
        yield pair, trial.once(_rollouts)[sample], step, f"the pair of sample {sample}, step {step}"


@law("flatten.complete", PAIRS)
def test_every_selected_step_gives_one_pair(trial: Flattening) -> None:
    """There is one pair for each selected step, the first and the last included.

    A lost step is never trained, and a repeated one counts twice.

    Usually a slice is off by one, or all samples are assumed to select the same steps.
    """
    got = _pairs_on_a_shared_schedule(trial)
    expected = oracle.pairs(trial.case.selections, trial.case.timesteps)
    if sorted(got) != sorted(expected):
        summary = "the pairs are not the selected steps"
        raise Violation(summary, kind="steps", expected=f"(sample, step) {expected}", got=got)


@law("flatten.order", PAIRS)
def test_pairs_are_sample_major(trial: Flattening) -> None:
    """All of sample 0's pairs come first, then sample 1's, and so on.

    The order decides which pairs share a rank and an optimizer step, and so what each update sees.

    Usually the loops over samples and steps are swapped, or the pairs are sorted by sample index.
    """
    samples = [sample for sample, _ in _pairs_on_a_shared_schedule(trial)]
    relevant(len(set(samples)) > 1)
    if samples != sorted(samples):
        raise Violation(
            "the pairs are not sample-major", kind="order", expected=f"samples {sorted(samples)}", got=samples
        )


@law("flatten.alignment", PAIRS)
def test_a_pair_holds_its_own_step(trial: Flattening) -> None:
    """The pair of step i holds latent i, latent i+1, timestep i, log-prob i and its own conditioning.

    The ratio then compares two different transitions, and the gradient points elsewhere.

    Usually one field is indexed by the place in the selection and not by the step, or is cast down.
    """
    _pairs_on_a_shared_schedule(trial)
    for pair, rollout, step, name in _with_sources(trial):
        fields: list[tuple[str, str, torch.Tensor | float | None, torch.Tensor | None]] = [
            ("latent", "latent", pair.latent, rollout.latents[step]),
            ("next-latent", "next latent", pair.next_latent, rollout.latents[step + 1]),
            ("log-prob", "old log-prob", pair.log_prob, rollout.log_probs[step]),
            ("timestep", "timestep", pair.timestep, rollout.timesteps[step]),
            ("positive", "positive conditioning", pair.positive, rollout.positive.embeds),
            ("negative", "negative conditioning", pair.negative, rollout.negative.embeds if rollout.negative else None),
        ]
        for kind, field, got, expected in fields:
            if not identical(got, expected):
                summary = f"{name} has a wrong {field}"
                right, seen = _described(field, expected), _described(field, got)
                flag(Violation(summary, kind=kind, expected=right, got=seen, evidence=(step, got)))


def _described(field: str, value: torch.Tensor | float | None) -> str:
    """Gives a field's first values, and the sample and step that they belong to."""
    if value is None:
        return "none"
    numbers = ", ".join(f"{number:.8g}" for number in torch.as_tensor(value).flatten()[:2].tolist())
    sample, step = origin(value)
    if field == "timestep":
        return numbers
    if field.endswith("conditioning"):
        return f"{numbers}, as of sample {sample}"
    return f"{numbers}, as of sample {sample} at {step}"


@law("flatten.advantage", PAIRS)
def test_a_pair_carries_the_advantage_of_its_sample(trial: Flattening) -> None:
    """Every pair carries its sample's advantage, and the raw reward is kept apart.

    With raw rewards in place of advantages every sample is reinforced, good or bad.

    Usually two lists of floats are swapped in a call.
    """
    _pairs_on_a_shared_schedule(trial)
    for pair, rollout, _, name in _with_sources(trial):
        got, expected = (float(pair.advantage), float(pair.reward)), (rollout.advantage, rollout.reward)
        if got != expected:
            described = "advantage {:g}, raw reward {:g}".format
            summary = f"{name} has a wrong advantage or reward"
            flag(Violation(summary, kind="advantage", expected=described(*expected), got=described(*got), evidence=got))


@law("flatten.scheduler", PAIRS)
def test_the_payload_carries_the_shared_schedule(trial: Flattening) -> None:
    """The payload's timesteps and sigmas are the first sample's, and absent sigmas stay absent or are refused.

    Training then scores each step with another σ than sampling used, so the first ratio is not 1.

    Usually the sigmas are dropped, or rebuilt from the timesteps.
    """
    _pairs_on_a_shared_schedule(trial)
    first = trial.once(_rollouts)[0]
    for table in ("timesteps", "sigmas") if trial.policy(Sigmas).source == "stored" else ("timesteps",):
        got, expected = getattr(trial.answer, table), getattr(first, table)
        if not identical(got, expected):
            flag(Violation(f"the payload's {table} are not the samples'", kind=table, expected=expected, got=got))


def _sigmas(trial: Flattening, timesteps: torch.Tensor, stored: torch.Tensor | None) -> list[float]:
    return sigmas.table(timesteps.tolist(), None if stored is None else stored.tolist(), 1000, trial.policy(Sigmas))


@law("flatten.mixed-schedules", PAIRS)
def test_mixed_schedules_are_right_or_refused(trial: Flattening) -> None:
    """Samples with different schedules are refused, or each pair's own σ and σ′ can be recovered.

    Otherwise a pair is scored with another sample's σ, as happens when resolutions are mixed.

    Usually the table of sample 0 is sent for the whole batch, and the others are never compared with it.
    """
    relevant(trial.once(_is_valid) and trial.case.differs != "nothing")
    if trial.declined():
        return
    payload = trial.answer
    pairs = trial.once(_identities)
    selected = oracle.pairs(trial.case.selections, trial.case.timesteps)
    if sorted(pairs) != sorted(selected):
        summary = "mixed schedules were accepted, and the pairs are not the selected steps"
        flag(Violation(summary, kind="steps", expected=f"a refusal, or (sample, step) {selected}", got=pairs))
    for pair, rollout, step, name in _with_sources(trial):
        got = None if pair.sigmas is None else [float(sigma) for sigma in pair.sigmas]
        if got is None and payload.timesteps is not None and pair.timestep in payload.timesteps.tolist():
            index = payload.timesteps.tolist().index(pair.timestep)
            got = _sigmas(trial, payload.timesteps, payload.sigmas)[index : index + 2]
        right = _sigmas(trial, rollout.timesteps, rollout.sigmas)[step : step + 2]
        if got is None or not torch.allclose(torch.tensor(got), torch.tensor(right), rtol=1e-6):
            described = "σ {:.4g}, σ′ {:.4g}".format
            summary = f"mixed schedules were accepted, and {name} has lost its own σ and σ′"
            expected = f"a refusal, or {described(*right)}"
            seen = described(*got) if got else "a timestep that is not in the payload's table"
            flag(Violation(summary, kind="lost-sigmas", expected=expected, got=seen, evidence=(right, got)))


@law("flatten.guards", PAIRS)
def test_a_batch_without_pairs_is_refused(trial: Flattening) -> None:
    """A batch that yields no pair is refused, and so is a missing step selection under `refuse`.

    A run that trains on nothing looks healthy and learns nothing.

    Usually the guard went when the converter was rewritten.
    """
    batch = trial.case.selections, trial.case.timesteps
    objection = oracle.forbidden(*batch, trial.policy(Flatten))
    if not objection or oracle.malformed(*batch):
        raise Irrelevant
    trial.must_refuse(objection)


@law("flatten.clear-errors", PAIRS, should=True)
def test_malformed_batches_are_refused_clearly(trial: Flattening) -> None:
    """No samples, or a step out of range, is refused and not crashed on.

    An IndexError from deep in the converter costs an hour where a sentence would do.

    Usually `samples[0]` or `latents[steps]` is read before anything is checked.
    """
    if not (objection := oracle.malformed(trial.case.selections, trial.case.timesteps)):
        raise Irrelevant
    trial.must_refuse(objection)
