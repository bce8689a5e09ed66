"""The laws that need no formula, for a job whose objective is not GRPO's."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator

from trainconform.conformance.judging import drops, tolerance
from trainconform.conformance.launch.diffusion.rows import (
    Row,
    count_of_strange_rows,
    negative_outputs,
    oracles_outputs,
    other_image,
    rows_of,
)
from trainconform.conformance.launch.diffusion.scores import groups, with_advantages
from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Step, digest
from trainconform.contract.policies import Launch
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.diffusion.labels import prompt_in
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.checkpoints.families.base import dtype_of
from trainconform.fixtures.sweeps.trial import Violation, flag
from trainconform.reference.gradient import Scorer

STRANGE_ROWS = "some trained rows", "they are neither latents of a rollout nor its samples under noise that torch drew"
# The cosine between a sample's gradient and its error, below which neither direction is believed.
_LEAST_COSINE = 0.3
# These objectives push the model away from a bad sample.
_CONTRASTIVE = ("nft", "awm", "dpo", "GRPO-Guard")


def has_strange_rows(rollout: Round) -> bool:
    return any(map(count_of_strange_rows, rollout.seen.steps))


def require_equal_shares(run: RunSeen, rollout: Round) -> bool:
    """Requires that each sample is in as many rows as the options say, or else in as many as any other.

    Gives False if the rows could not be counted.
    """
    recipe, steps = run.recipe, rollout.seen.steps
    rows = [row for step in steps for row in rows_of(run, rollout, step.forwards) if row.has_a_prompt]
    if has_strange_rows(rollout) or not rows:
        return False
    if not recipe.trains_every_sample:
        return True
    # A row of pure noise could be that of any sample of its prompt, so a whole group is counted together.
    by_sample = all(row.source.is_certain for row in rows)
    keys = [number if by_sample else sample.prompt for number, sample in enumerate(rollout.seen.samples)]
    sizes, counts = Counter(keys), Counter(keys[row.source.sample] for row in rows)
    shares = {key: counts[key] / size for key, size in sizes.items()}
    if by_sample and run.declared.policy(Launch).zero_advantages == "left-out":
        advantaged = with_advantages(run, rollout).samples
        shares = {key: share for key, share in shares.items() if share or advantaged[int(key)].advantage}
    owed = recipe.trained_steps * recipe.passes if recipe.trained_steps else statistics.mode(shares.values())
    wrong = [key for key in shares if shares[key] != owed]
    lost = sum(sizes[key] * (owed - shares[key]) for key in wrong) / recipe.passes
    heard = drops.announcements(rollout.warnings, usual=())
    is_a_drop = all(shares[key] == 0 for key in wrong)
    if wrong and not (is_a_drop and drops.is_announced(int(lost), heard, remainder=0, pairs_per_sample=int(owed))):
        who = f"sample {wrong[0]}" if by_sample else f"a sample of {wrong[0]!r}"
        raise Violation(
            f"{who} is not trained on its share of timesteps",
            kind="share-of-steps",
            expected=plural(int(owed), "row"),
            got=f"{shares[wrong[0]]:g}",
            evidence=sorted(shares[key] for key in wrong),
            line=rows[0].forward.line,
        )
    return True


def require_one_gradient(rollout: Round) -> None:
    """For a network whose forwards are not seen. Its ranks must agree on a gradient that is finite and not zero."""
    for number, (step, update) in enumerate(zip(rollout.seen.steps, rollout.updates, strict=True)):
        first, *others = step.gradients
        if not (first.isfinite().all() and first.any()):
            got = "zeros" if first.isfinite().all() else "NaN or infinity"
            summary, expected = f"step {number} has no gradient to learn from", "a finite one that is not zero"
            raise Violation(summary, kind="no-gradient", expected=expected, got=got, line=update.line)
        if (apart := max(((other - first).norm() / first.norm() for other in others), default=0.0)) > 1e-4:
            raise Violation(
                f"the ranks hold different gradients in step {number}",
                kind="ranks-differ",
                expected="one gradient, reduced over the ranks",
                got=f"a relative difference of {apart:.2g}",
                evidence="unreduced",
                blame="the forward bypasses the wrapper that reduces it, as through `.module`",
                line=update.line,
            )


def _other_prompt(run: RunSeen, row: Row) -> str:
    embeds = diffusion(run.recipe.family).texts_in(row.forward.inputs).embeds[row.place]
    given = prompt_in(embeds)
    return f"it has the text of {given!r}, and was drawn for {row.sample.prompt!r}" * (
        given not in (None, row.sample.prompt)
    )


def compare_outputs(run: RunSeen, rollout: Round, step: Step) -> tolerance.Comparison | None:
    """Flags rows whose outputs are not those of their own sample's conditioning, on the weights of that moment."""
    rows = [row for row in rows_of(run, rollout, step.forwards) if row.text]
    if not rows:
        return None
    texts, precision = [row.text for row in rows if row.text], run.recipe.precision
    with torch.no_grad():
        exact, rounded = (
            oracles_outputs(
                oracle.scorer(run.recipe, run.declared, step.weights, dtype, rollout.seen.device), rows, texts
            )
            for dtype in (torch.float64, dtype_of(precision))
        )
    got = torch.stack([row.output for row in rows])
    comparison = tolerance.compare(got, exact, rounded, tolerance.MARGINS[precision])
    if not comparison.holds:
        worst = rows[int((got - exact.cpu()).flatten(1).norm(dim=1).nan_to_num(torch.inf).argmax())]
        cause = (
            _other_prompt(run, worst)
            or other_image(diffusion(run.recipe.family), worst.forward, worst.place, worst.sample)
            or "its conditioning, or the model's weights or settings, are not the sampler's"
        )
        summary = "a trained row's output is not that of its own sample"
        violation = comparison.violation(
            summary, f"{worst}: {cause}", kind="outputs", drift=tolerance.DRIFTS[precision]
        )
        violation.line = worst.forward.line
        flag(violation)
    return comparison


def _error_of(scorer: Scorer, row: Row, negative: torch.Tensor | None) -> torch.Tensor:
    """The direction in which the velocity would have to move for the model to draw this sample less often."""
    velocity = scorer.guided(row.output, negative, row.forward.network)
    if (step := row.source.step) is None:
        assert row.source.noise is not None
        return velocity - (row.source.noise - row.sample.latents[-1])
    mean, moved = (scorer.transition(row.sample, step, velocity + shift)[0] for shift in (0, 1))
    return (mean - row.sample.latents[step + 1]) * (moved - mean)


def _directions(run: RunSeen, rollout: Round) -> dict[int, tuple[float, Row]]:
    """For each sample of the first step: near 1 if the model is pulled towards it, and near -1 if pushed away."""
    step = rollout.seen.steps[0]
    scorer = oracle.scorer(run.recipe, run.declared, step.weights, torch.float64, "cpu")
    found: dict[int, list[tuple[float, Row]]] = {}
    negatives = negative_outputs(run, step)
    for row in rows_of(run, rollout, step.forwards):
        is_random = row.source.step is None or row.source.step in (row.sample.steps or ())
        if row.has_a_prompt and row.source.is_certain and is_random and row.gradient.any():
            error, gradient = (
                _error_of(scorer, row, negatives.get(digest([row.latent]))).flatten(),
                row.gradient.flatten(),
            )
            found.setdefault(row.source.sample, []).append(
                (float(error @ gradient / error.norm() / gradient.norm()), row)
            )
    return {number: (statistics.fmean(cosine for cosine, _ in rows), rows[0][1]) for number, rows in found.items()}


def _extremes(run: RunSeen, rollout: Round) -> Iterator[tuple[int, int]]:
    """Each sample that is its group's best or worst, and on that side of the rollout's mean too, with 1 or -1."""
    rewards = [sample.reward for sample in rollout.seen.samples]
    for group in groups(run, rollout.seen.samples):
        for side in (1, -1):
            first, *others = sorted(group, key=lambda number: -side * rewards[number])
            if others and side * rewards[first] > max(side * statistics.fmean(rewards), side * rewards[others[0]]):
                yield first, side


def require_directions(run: RunSeen, rollout: Round) -> int:
    """Judges the job's first step, which no KL term and no clip has a part in. Gives how many samples told anything."""
    directions = {number: one for number, one in _directions(run, rollout).items() if abs(one[0]) > _LEAST_COSINE}
    judged = [(number, side) for number, side in _extremes(run, rollout) if number in directions]
    pushes_away = run.recipe.algorithm in _CONTRASTIVE or any(cosine < 0 for cosine, _ in directions.values())
    # An objective that imitates every sample by a weight pulls towards the worst too, so its directions tell nothing.
    if not pushes_away and len({side for _, side in judged}) > 1:
        return 0
    if wrong := [(number, side) for number, side in judged if side * directions[number][0] < 0]:
        number, side = wrong[0]
        violation = Violation(
            f"the {'best' if side > 0 else 'worst'} sample of a group is pushed {'down' if side > 0 else 'up'}",
            kind="direction",
            expected="a step towards a group's best sample, and away from its worst",
            got=f"the opposite for sample {number}, whose reward is {rollout.seen.samples[number].reward:.3g}",
            evidence=sorted(wrong),
            blame="the loss has the wrong sign" if len(wrong) == len(judged) else "it has another sample's reward",
            line=rollout.updates[0].line,
        )
        flag(violation)
    return len(judged)
