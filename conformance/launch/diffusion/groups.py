"""Judges `launch.groups` for a diffusion job: each prompt gets its turn, and a whole group of samples that differ."""

from __future__ import annotations

import math
from collections import Counter

from trainconform.conformance.launch.diffusion.rounds import rounds, within
from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.policies import Launch
from trainconform.contract.recipe import ANOTHER_NETWORK
from trainconform.fixtures.sweeps.trial import Remark, Violation, flag

# Two draws differ by √2 for each element, and two roundings of one draw by far less than this.
_SAME_NOISE = 0.3


def _require_whole_groups(seen: LaunchSeen, run: RunSeen, rollout: Round) -> None:
    recipe = run.recipe
    size = recipe.group_size
    counts = Counter(sample.prompt for sample in rollout.seen.samples)
    most_prompts = recipe.prompts
    if run.declared.policy(Launch).rollout_size == "rounded-up":
        # The trainer rounds its prompts up to a multiple of this, so that every step gets whole micro-batches.
        multiple = recipe.ranks * recipe.micro_batch_size * max(1, recipe.steps // recipe.passes)
        most_prompts = math.ceil(recipe.prompts / multiple) * multiple
    has_its_size = recipe.prompts * size <= counts.total() <= most_prompts * size
    if not has_its_size or any(count % size for count in counts.values()):
        raise Violation(
            "the groups are not whole",
            kind="group-sizes",
            expected=f"{plural(recipe.prompts, 'group')} of {size} ({seen.option('group_size')})",
            got=runs(tuple(counts.values())),
            evidence=sorted(counts.values()),
            line=rollout.line,
        )


def _require_distinct_seeds(run: RunSeen, rollout: Round) -> None:
    """Judges a job that samples through an engine, whose noise follows from the seeds of its requests."""
    so_far = run.rounds[: rollout.number + 1]
    seeds = tuple(seed for earlier in so_far for served in earlier.served for seed in served.request.seeds)
    if len(set(seeds)) < len(seeds):
        raise Violation(
            "samples share their noise",
            kind="shared-noise",
            expected="a seed of its own for each",
            got=f"seeds {runs(seeds)}",
            evidence=sorted(Counter(seeds).values()),
            line=rollout.line,
        )


def _require_distinct_noise(run: RunSeen, rollout: Round) -> None:
    """Judges a job that samples by itself. Its samples may start from one latent if their first noisy step differs."""
    earlier = [drawn for before in run.rounds[: rollout.number] for drawn in before.drawn]
    draws = [*rollout.drawn, *earlier]
    # Nothing says how the sampler of a job that trains another network takes its steps.
    has_steps = run.recipe.algorithm != ANOTHER_NETWORK
    first_noises = torch.stack(
        [(drawn.noise if has_steps and len(drawn.noise) else drawn.latents)[0].flatten().double() for drawn in draws]
    )
    distances = torch.cdist(first_noises[: len(rollout.drawn)], first_noises).fill_diagonal_(math.inf)
    if alike := (distances / math.sqrt(first_noises.shape[1]) < _SAME_NOISE).nonzero().tolist():
        number, twin = alike[0]
        when = "" if twin < len(rollout.drawn) else " in an earlier rollout"
        raise Violation(
            "samples share their noise",
            kind="shared-noise",
            expected="noise of its own for each",
            got=f"sample {number} on rank {draws[number].rank} has the noise of one on rank {draws[twin].rank}{when}",
            evidence=alike,
            line=rollout.line,
        )


def _require_rewarded_with_prompts(rollout: Round) -> None:
    for number, (sample, drawn) in enumerate(zip(rollout.seen.samples, rollout.drawn, strict=True)):
        if drawn.rewarded_as != sample.prompt:
            violation = Violation(
                f"sample {number} is not given to the reward model with its prompt",
                kind="reward-prompt",
                expected=repr(sample.prompt),
                got=repr(drawn.rewarded_as),
                evidence=(number, drawn.rewarded_as),
                line=rollout.line,
            )
            flag(violation)


def _require_right_input_images(rollout: Round) -> None:
    for number, (sample, drawn) in enumerate(zip(rollout.seen.samples, rollout.drawn, strict=True)):
        if other_prompts := sorted(drawn.images_of - {sample.prompt}, key=str):
            violation = Violation(
                f"sample {number} is not drawn from its own input image",
                kind="input-image",
                expected=f"the image of {sample.prompt!r}",
                got=f"that of {other_prompts[0]!r}" if other_prompts[0] else "none, or one whose values were changed",
                evidence=(number, other_prompts[0]),
                line=drawn.line,
            )
            flag(violation)


def _require_turns(seen: LaunchSeen, run: RunSeen, rollout: Round) -> None:
    """Requires that the prompts are those of the set, and that none comes again earlier than its order allows."""
    drawn = Counter(sample.prompt for earlier in run.rounds[: rollout.number + 1] for sample in earlier.seen.samples)
    if strange := drawn.keys() - set(seen.prompts):
        summary = "a prompt is none of the set's"
        expected, got = "a prompt as it was given", repr(min(strange))
        flag(Violation(summary, kind="strange-prompt", expected=expected, got=got, evidence=strange, line=rollout.line))
    uses = {prompt: drawn[prompt] // run.recipe.group_size for prompt in seen.prompts}
    current = {sample.prompt for sample in rollout.seen.samples}
    order = run.declared.policy(Launch).prompt_order
    repeats_early = {
        "wrap": max(uses.values()) - min(uses.values()) > 1,
        "drop-last": max(uses.values()) > 1 and sum(uses.values()) <= len(uses),
        "once": max(uses.values()) > 1,
        # A loader that fetches ahead repeats its first batches, which may fill the second rollout.
        "random": rollout.number > 1 and len(current) > 1 and all(uses[prompt] > rollout.number for prompt in current),
    }
    if repeats_early[order]:
        summary = "prompts come again before the others have had their turn"
        got = f"uses by prompt {runs(tuple(uses.values()))}"
        raise Violation(summary, kind="turns", expected=f"the order {order}", got=got, evidence=uses, line=rollout.line)


def require_groups(seen: LaunchSeen) -> Remark | None:
    for run, rollout in rounds(seen):
        with within(seen, run, rollout, "groups"):
            _require_whole_groups(seen, run, rollout)
        if rollout.drawn:
            with within(seen, run, rollout, "groups"):
                _require_distinct_noise(run, rollout)
            with within(seen, run, rollout, "groups"):
                _require_rewarded_with_prompts(rollout)
                _require_right_input_images(rollout)
        else:
            with within(seen, run, rollout, "groups"):
                _require_distinct_seeds(run, rollout)
        with within(seen, run, rollout, "prompts"):
            _require_turns(seen, run, rollout)
    if surplus := max((rollout.surplus for rollout in seen.exact.rounds), default=0):
        why = f"up to {surplus} beside a rollout are never trained on, and were taken for an evaluation"
        return Remark(0, "the groups that are trained on are whole", unjudged={"further samples": why})
    return None
