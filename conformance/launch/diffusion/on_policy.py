"""Checks that a trainer's first forwards on a rollout give the log-probs that the sampler had."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainconform.conformance.judging import tolerance
from trainconform.conformance.launch.diffusion.rows import other_image
from trainconform.conformance.launch.diffusion.scores import scores
from trainconform.contract.data import Rollout
from trainconform.contract.launches import Round, RunSeen, TextLength
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Forward, pairs_of
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.checkpoints.families.base import dtype_of
from trainconform.fixtures.sweeps.trial import Violation, flag
from trainconform.reference import sde
from trainconform.reference.gradient import Scorer


class Row(NamedTuple):
    forward: Forward
    place: int

    @property
    def velocity(self) -> torch.Tensor:
        return self.forward.output[self.place].double()


def _rows(forwards: list[Forward], *, negative: bool) -> dict[int, Row]:
    """Gives the first row of each pair, on the positive or the negative side of guidance."""
    found: dict[int, Row] = {}
    for forward in forwards:
        for place, pair in enumerate(forward.rows):
            if pair is not None and (place in forward.negative_rows) == negative:
                found.setdefault(pair, Row(forward, place))
    return found


def text_lengths(run: RunSeen, rollout: Round) -> Iterator[TextLength]:
    """Gives the text length of each pair in every step, since the one long prompt need not be in the first step."""
    family, pairs = diffusion(run.recipe.family), pairs_of(rollout.seen.samples)
    for step in rollout.seen.steps:
        for number, (forward, place) in _rows(list(step.forwards), negative=False).items():
            embeds, mask, _ = family.texts_in(forward.inputs)
            tokens = embeds.shape[1] if mask is None else int(mask[place].bool().sum())
            yield TextLength(pairs[number][0].positive.length, tokens, forward.line)


def require_whole_texts(texts: Iterable[TextLength]) -> None:
    for tokens, tokens_seen, line in texts:
        if tokens_seen < tokens:
            summary = "the model is given less of a text than the sampler"
            evidence, expected = (tokens, tokens_seen), f"{tokens} tokens"
            flag(Violation(summary, kind="cut-text", expected=expected, got=tokens_seen, evidence=evidence, line=line))


class FirstForwards:
    def __init__(self, run: RunSeen, rollout: Round, step_number: int = 0) -> None:
        """A later step than the first is off policy, so there only the differences in the inputs mean anything."""
        seen, step = rollout.seen, rollout.seen.steps[step_number]
        self._family, self._pairs = diffusion(run.recipe.family), pairs_of(seen.samples)
        self._positives = _rows(list(step.forwards), negative=False)
        self._negatives = _rows([*step.forwards, *step.other_forwards], negative=True)
        self.numbers = sorted(self._positives)
        scorers = [
            oracle.scorer(run.recipe, run.declared, step.weights, dtype, seen.device)
            for dtype in (torch.float64, dtype_of(run.recipe.precision))
        ]
        self._scorer: Scorer = scorers[0]
        with torch.no_grad():
            exact, rounded = (
                torch.tensor([by_pair[number].log_prob.item() for number in self.numbers], dtype=torch.float64)
                for by_pair in (scores(scorer, seen, self.numbers) for scorer in scorers)
            )
        sampled = [
            log_probs[at]
            for sample, log_probs in zip(seen.samples, rollout.sampled_log_probs, strict=True)
            for at in sample.steps or ()
        ]
        self.sampled = torch.stack([sampled[number] for number in self.numbers])
        self.got = torch.stack([self._log_prob(number) for number in self.numbers])
        margin = tolerance.MARGINS[run.recipe.precision]
        self.comparison = tolerance.compare(self.got, exact, rounded, margin, against=self.sampled, least_scale=1)

    def violation(self, drift: float) -> Violation:
        pair, row, ratio = self._furthest()
        cause = "; ".join(self.differences(pair)) or "its inputs are the sampler's, so the weights or settings differ"
        blame = f"pair {pair} on rank {row.forward.rank} has the ratio {ratio:.6g}: {cause}"
        violation = self.comparison.violation("the first ratios are not 1", blame, kind="first-ratios")
        violation.line = row.forward.line
        if deviation := self.comparison.evidence(drift):
            # Sorted, since the pairs' numbers follow the order in which requests arrive.
            violation.evidence = deviation._replace(values=torch.as_tensor(deviation.values).sort().values)
        return violation

    def _log_prob(self, number: int) -> torch.Tensor:
        (sample, step), negative = self._pairs[number], self._negatives.get(number)
        network, positive = self._scorer.network(sample, step), self._positives[number].velocity
        v = self._scorer.guided(positive, negative.velocity if negative else None, network)
        mean, std, _ = self._scorer.transition(sample, step, v)
        return sde.log_prob(sample.latents[step + 1].double(), mean, std, self._scorer.sde)

    def _furthest(self) -> tuple[int, Row, float]:
        """The pair whose ratio is furthest from 1, its row, and that ratio."""
        difference = (self.got - self.sampled).nan_to_num(torch.inf)
        place = int(difference.abs().argmax())
        return self.numbers[place], self._positives[self.numbers[place]], difference[place].exp().item()

    def first_difference(self) -> str:
        differences = (
            f"pair {number}: {difference}" for number in self.numbers for difference in self.differences(number)
        )
        return next(differences, "") or next(self._cut_off(), "")

    def _cut_off(self) -> Iterator[str]:
        for number, (forward, place) in self._positives.items():
            negative, guides = self._negatives.get(number), self._scorer.guides(forward.network)
            if (
                guides
                and negative
                and place in forward.reached_rows
                and negative.place not in negative.forward.reached_rows
            ):
                yield f"pair {number}: no gradient reaches the negative side of guidance, as after a detach()"

    def differences(self, number: int) -> Iterator[str]:
        """Describes each way in which the model's input for a pair differs from the sampler's."""
        (sample, step), row = self._pairs[number], self._positives[number]
        network, negative = self._scorer.network(sample, step), self._negatives.get(number)
        if row.forward.network != network:
            yield f"it went through {row.forward.network}, and was sampled by {network}"
        time = self._scorer.family.time(sample.timesteps[step].item(), self._scorer.dynamics)
        rounding = max(1e-4, torch.finfo(row.forward.output.dtype).eps) if sample.exact_times else 1e-4
        if abs((given := self._family.times_in(row.forward.inputs)[row.place]) - time) > rounding * time:
            yield f"the model was given the time {given:g}, and the sampler gave it {time:g}"
        yield from filter(None, [other_image(self._family, row.forward, row.place, sample)])
        yield from self._text_differences(row, sample, negative=False)
        if negative:
            yield from self._text_differences(negative, sample, negative=True)
        elif sample.negative and self._scorer.guides(network):
            yield "the sampler guided it, and the model was never given its negative text"

    def _text_differences(self, row: Row, sample: Rollout, *, negative: bool) -> Iterator[str]:
        text, which = (sample.negative, "negative text") if negative else (sample.positive, "text")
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
