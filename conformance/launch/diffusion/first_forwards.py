"""Compares the log-probs that a GRPO trainer's forwards give with the sampler's, and finds which input differs.

Before a rollout's first step the weights are the sampler's, so the two must agree.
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
    """The row of a forward that holds a pair. `place` is its index there."""

    forward: Forward
    place: int

    @property
    def velocity(self) -> torch.Tensor:
        return self.forward.output[self.place].double()


def rows_by_pair(forwards: Iterable[Forward], *, negative: bool) -> dict[int, PairRow]:
    """Returns the first row of each pair, on the positive or the negative side of guidance."""
    rows: dict[int, PairRow] = {}
    for forward in forwards:
        for place, pair in enumerate(forward.rows):
            if pair is not None and (place in forward.negative_rows) == negative:
                rows.setdefault(pair, PairRow(forward, place))
    return rows


class FirstForwards:
    def __init__(self, run: RunSeen, rollout: Round, step_number: int = 0) -> None:
        """A later step than the first is off policy, so there only the differences in the inputs mean anything."""
        seen = rollout.seen
        step = seen.steps[step_number]
        self._family = diffusion(run.recipe.family)
        self._pairs = pairs_of(seen.samples)
        self._positives = rows_by_pair(step.forwards, negative=False)
        self._negatives = rows_by_pair([*step.forwards, *step.other_forwards], negative=True)
        self._numbers = sorted(self._positives)
        scorers = oracle.exact_and_rounded_scorers(run.recipe, run.declared, step.weights, seen.device)
        self._scorer = scorers[0]
        exact, rounded = (log_probs(scorer, seen, self._numbers) for scorer in scorers)
        sampled = [
            by_step[denoising_step]
            for sample, by_step in zip(seen.samples, rollout.sampled_log_probs, strict=True)
            for denoising_step in sample.steps or ()
        ]
        self._sampled = torch.stack([sampled[number] for number in self._numbers])
        self._got = torch.stack([self._trainers_log_prob(number) for number in self._numbers])
        margin = tolerance.MARGINS[run.recipe.precision]
        self.comparison = tolerance.compare(self._got, exact, rounded, margin, against=self._sampled, least_scale=1)

    def _trainers_log_prob(self, number: int) -> torch.Tensor:
        """Returns the log-prob that follows from the trainer's outputs for a pair, by the oracle's formula."""
        sample, step = self._pairs[number]
        negative = self._negatives[number].velocity if number in self._negatives else None
        return self._scorer.log_prob(sample, step, self._positives[number].velocity, negative)

    def violation(self, drift: float) -> Violation:
        pair, row, ratio = self._furthest()
        cause = "; ".join(self._differences(pair)) or "its inputs are the sampler's, so the weights or settings differ"
        blame = f"pair {pair} on rank {row.forward.rank} has the ratio {ratio:.6g}: {cause}"
        violation = self.comparison.violation("the first ratios are not 1", blame, kind="first-ratios")
        violation.line = row.forward.line
        if deviation := self.comparison.evidence(drift):
            # Sorted, since the pairs' numbers follow the order in which requests arrive.
            violation.evidence = deviation._replace(values=torch.as_tensor(deviation.values).sort().values)
        return violation

    def _furthest(self) -> tuple[int, PairRow, float]:
        """Returns the pair whose ratio is furthest from 1, its row, and that ratio."""
        log_ratios = (self._got - self._sampled).nan_to_num(torch.inf)
        index = int(log_ratios.abs().argmax())
        number = self._numbers[index]
        return number, self._positives[number], log_ratios[index].exp().item()

    def first_difference(self) -> str:
        """Describes the first way in which the trainer calls the model otherwise than the sampler, if there is one."""
        for number in self._numbers:
            for difference in self._differences(number):
                return f"pair {number}: {difference}"
        for number in self._positives:
            if self._has_detached_negative(number):
                return f"pair {number}: no gradient reaches the negative side of guidance, as after a detach()"
        return ""

    def _has_detached_negative(self, number: int) -> bool:
        positive, negative = self._positives[number], self._negatives.get(number)
        if negative is None or not self._scorer.guides(positive.forward.network):
            return False
        return positive.place in positive.forward.reached_rows and negative.place not in negative.forward.reached_rows

    def _differences(self, number: int) -> Iterator[str]:
        """Describes each way in which the model's input for a pair differs from the sampler's."""
        sample, step = self._pairs[number]
        row, negative = self._positives[number], self._negatives.get(number)
        network = self._scorer.network(sample, step)
        if row.forward.network != network:
            yield f"it went through {row.forward.network}, and was sampled by {network}"
        time = self._scorer.family.time(sample.timesteps[step].item(), self._scorer.dynamics)
        rounding = max(1e-4, torch.finfo(row.forward.output.dtype).eps) if sample.exact_times else 1e-4
        given = self._family.times_in(row.forward.inputs)[row.place]
        if abs(given - time) > rounding * time:
            yield f"the model was given the time {given:g}, and the sampler gave it {time:g}"
        if image_difference := wrong_input_image(self._family, row.forward, row.place, sample):
            yield image_difference
        yield from self._text_differences(row, sample, negative=False)
        if negative:
            yield from self._text_differences(negative, sample, negative=True)
        elif sample.negative and self._scorer.guides(network):
            yield "the sampler guided it, and the model was never given its negative text"

    def _text_differences(self, row: PairRow, sample: Rollout, *, negative: bool) -> Iterator[str]:
        text = sample.negative if negative else sample.positive
        which = "negative text" if negative else "text"
        assert text is not None
        embeds, mask, pooled = self._family.texts_in(row.forward.inputs)
        tokens = embeds[row.place] if mask is None else embeds[row.place][mask[row.place].bool()]
        if len(tokens) != text.length:
            yield f"the model saw {len(tokens)} tokens of a {which} that has {text.length}"
        elif not torch.allclose(tokens.float(), text.embeds, rtol=0.01, atol=1e-4):
            yield f"the model saw another {which} than the sampler"
        elif (
            pooled is not None
            and text.pooled is not None
            and not torch.allclose(pooled[row.place].float(), text.pooled, rtol=0.01, atol=1e-4)
        ):
            yield f"the model saw another pooled embedding of its {which} than the sampler"
