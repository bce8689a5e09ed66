"""Compares the log-probs that a GRPO trainer's forwards give with the sampler's, and finds which input differs.

In a rollout's first optimizer step the model still has the weights that were sampled with. So each pair (one denoising
step of one sample) must get the sampler's log-prob, and its importance ratio must be 1. `launch.on-policy` checks that.
`launch.gradient` also uses the comparison of the inputs, to explain a wrong gradient.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainconform.conformance.judging import tolerance
from trainconform.conformance.launch.diffusion.rows import wrong_input_image
from trainconform.conformance.launch.diffusion.scores import log_probs
from trainconform.contract.data import Rollout
from trainconform.contract.launches import Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Forward, pairs_of
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.sweeps.trial import Violation


class PairRow(NamedTuple):
    """The row of a forward that holds a pair."""

    forward: Forward
    place: int
    """The row's index in the forward's batch."""

    @property
    def velocity(self) -> torch.Tensor:
        return self.forward.output[self.place].double()


class _WorstRatio(NamedTuple):
    """The pair whose importance ratio is furthest from 1."""

    pair_number: int
    row: PairRow
    ratio: float


def rows_by_pair(forwards: Iterable[Forward], *, negative: bool) -> dict[int, PairRow]:
    """Returns the first row of each pair, by the pair's number. `negative` chooses the side of guidance."""
    rows: dict[int, PairRow] = {}
    for forward in forwards:
        for place, pair in enumerate(forward.rows):
            if pair is not None and (place in forward.negative_rows) == negative:
                rows.setdefault(pair, PairRow(forward, place))
    return rows


class FirstForwards:
    """The trainer's first forward of each pair in one optimizer step, beside the sampler's forward of that pair."""

    def __init__(self, run: RunSeen, rollout: Round, step_number: int = 0) -> None:
        """Compares the log-probs, and leaves the result in `comparison`.

        After step 0 the weights have moved, so the log-probs should differ. For a later step, use only
        `first_difference`, which compares the inputs.
        """
        observation = rollout.seen
        step = observation.steps[step_number]
        self._family = diffusion(run.recipe.family)
        self._pairs = pairs_of(observation.samples)
        self._positive_rows = rows_by_pair(step.forwards, negative=False)
        self._negative_rows = rows_by_pair([*step.forwards, *step.other_forwards], negative=True)
        self._pair_numbers = sorted(self._positive_rows)
        scorers = oracle.exact_and_rounded_scorers(run.recipe, run.declared, step.weights, observation.device)
        self._scorer = scorers[0]
        exact, rounded = (log_probs(scorer, observation, self._pair_numbers) for scorer in scorers)
        sampled = [
            by_step[denoising_step]
            for sample, by_step in zip(observation.samples, rollout.sampled_log_probs, strict=True)
            for denoising_step in sample.steps or ()
        ]
        self._samplers_log_probs = torch.stack([sampled[pair_number] for pair_number in self._pair_numbers])
        self._trainers_log_probs = torch.stack(
            [self._trainers_log_prob(pair_number) for pair_number in self._pair_numbers]
        )
        margin = tolerance.MARGINS[run.recipe.precision]
        self.comparison = tolerance.compare(
            self._trainers_log_probs, exact, rounded, margin, against=self._samplers_log_probs, least_scale=1
        )

    def _trainers_log_prob(self, pair_number: int) -> torch.Tensor:
        """Returns the log-prob that follows from the trainer's outputs for a pair, by the oracle's formula."""
        sample, denoising_step = self._pairs[pair_number]
        negative = self._negative_rows[pair_number].velocity if pair_number in self._negative_rows else None
        return self._scorer.log_prob(sample, denoising_step, self._positive_rows[pair_number].velocity, negative)

    def violation(self, drift: float) -> Violation:
        """Describes a failed `comparison`. `drift` is the share by which its error may differ on another machine."""
        worst = self._worst_ratio()
        differences = "; ".join(self._differences(worst.pair_number))
        cause = differences or "its inputs are the sampler's, so the weights or settings differ"
        blame = f"pair {worst.pair_number} on rank {worst.row.forward.rank} has the ratio {worst.ratio:.6g}: {cause}"
        violation = self.comparison.violation("the first ratios are not 1", blame, kind="first-ratios")
        violation.line = worst.row.forward.line
        if deviation := self.comparison.evidence(drift):
            # The errors are sorted so that a pin still matches when requests arrive, and number their pairs, in
            # another order.
            violation.evidence = deviation._replace(values=torch.as_tensor(deviation.values).sort().values)
        return violation

    def _worst_ratio(self) -> _WorstRatio:
        log_ratios = (self._trainers_log_probs - self._samplers_log_probs).nan_to_num(torch.inf)
        index = int(log_ratios.abs().argmax())
        pair_number = self._pair_numbers[index]
        return _WorstRatio(pair_number, self._positive_rows[pair_number], ratio=log_ratios[index].exp().item())

    def first_difference(self) -> str:
        """Describes the first way in which the trainer calls the model otherwise than the sampler, if there is one."""
        for pair_number in self._pair_numbers:
            for difference in self._differences(pair_number):
                return f"pair {pair_number}: {difference}"
        for pair_number in self._positive_rows:
            if self._has_detached_negative(pair_number):
                return f"pair {pair_number}: no gradient reaches the negative side of guidance, as after a detach()"
        return ""

    def _has_detached_negative(self, pair_number: int) -> bool:
        """Whether the gradient reaches a guided pair's positive row, but not its negative row."""
        positive, negative = self._positive_rows[pair_number], self._negative_rows.get(pair_number)
        if negative is None or not self._scorer.guides(positive.forward.network):
            return False
        return positive.place in positive.forward.reached_rows and negative.place not in negative.forward.reached_rows

    def _differences(self, pair_number: int) -> Iterator[str]:
        """Describes each way in which the model's input for a pair differs from the sampler's."""
        sample, denoising_step = self._pairs[pair_number]
        row, negative = self._positive_rows[pair_number], self._negative_rows.get(pair_number)
        network = self._scorer.network(sample, denoising_step)
        if row.forward.network != network:
            yield f"it went through {row.forward.network}, and was sampled by {network}"
        samplers_time = self._scorer.family.time(sample.timesteps[denoising_step].item(), self._scorer.dynamics)
        rounding = max(1e-4, torch.finfo(row.forward.output.dtype).eps) if sample.exact_times else 1e-4
        trainers_time = self._family.times_in(row.forward.inputs)[row.place]
        if abs(trainers_time - samplers_time) > rounding * samplers_time:
            yield f"the model was given the time {trainers_time:g}, and the sampler gave it {samplers_time:g}"
        if image_difference := wrong_input_image(self._family, row.forward, row.place, sample):
            yield image_difference
        yield from self._text_differences(row, sample, negative=False)
        if negative:
            yield from self._text_differences(negative, sample, negative=True)
        elif sample.negative and self._scorer.guides(network):
            yield "the sampler guided it, and the model was never given its negative text"

    def _text_differences(self, row: PairRow, sample: Rollout, *, negative: bool) -> Iterator[str]:
        text = sample.negative if negative else sample.positive
        text_name = "negative text" if negative else "text"
        assert text is not None
        embeds, mask, pooled = self._family.texts_in(row.forward.inputs)
        tokens = embeds[row.place] if mask is None else embeds[row.place][mask[row.place].bool()]
        if len(tokens) != text.length:
            yield f"the model saw {len(tokens)} tokens of a {text_name} that has {text.length}"
        elif not torch.allclose(tokens.float(), text.embeds, rtol=0.01, atol=1e-4):
            yield f"the model saw another {text_name} than the sampler"
        elif (
            pooled is not None
            and text.pooled is not None
            and not torch.allclose(pooled[row.place].float(), text.pooled, rtol=0.01, atol=1e-4)
        ):
            yield f"the model saw another pooled embedding of its {text_name} than the sampler"
