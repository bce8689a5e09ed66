"""Checks which prompts a rollout drew, and with which noise."""

from __future__ import annotations

import math
from collections import Counter

from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.policies import Launch
from trainconform.fixtures.sweeps.trial import Violation, flag


def require_whole_groups(seen: LaunchSeen, run: RunSeen, rollout: Round) -> None:
    size, counts = run.recipe.group_size, Counter(sample.prompt for sample in rollout.seen.samples)
    recipe = run.recipe
    # A trainer may round its prompts up to a multiple of this, so that every step gets whole micro-batches.
    multiple = recipe.ranks * recipe.micro_batch_size * max(1, recipe.steps // recipe.passes)
    rounds_up = run.declared.policy(Launch).rollout_size == "rounded-up"
    most = math.ceil(recipe.prompts / multiple) * multiple if rounds_up else recipe.prompts
    if not recipe.prompts * size <= counts.total() <= most * size or any(count % size for count in counts.values()):
        expected = f"{plural(run.recipe.prompts, 'group')} of {size} ({seen.option('group_size')})"
        summary, got, sizes = "the groups are not whole", runs(tuple(counts.values())), sorted(counts.values())
        raise Violation(summary, kind="group-sizes", expected=expected, got=got, evidence=sizes, line=rollout.line)


def require_distinct_noise(run: RunSeen, rollout: Round) -> None:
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


def require_turns(seen: LaunchSeen, run: RunSeen, rollout: Round) -> None:
    """Requires that the prompts are those of the set, and that none comes again earlier than its order allows."""
    drawn = Counter(sample.prompt for earlier in run.rounds[: rollout.number + 1] for sample in earlier.seen.samples)
    if strange := drawn.keys() - set(seen.prompts):
        summary, expected, got = "a prompt is none of the set's", "a prompt as it was given", repr(min(strange))
        flag(Violation(summary, kind="strange-prompt", expected=expected, got=got, evidence=strange, line=rollout.line))
    uses = {prompt: drawn[prompt] // run.recipe.group_size for prompt in seen.prompts}
    now, order = {sample.prompt for sample in rollout.seen.samples}, run.declared.policy(Launch).prompt_order
    repeats_early = {
        "wrap": max(uses.values()) - min(uses.values()) > 1,
        "drop-last": max(uses.values()) > 1 and sum(uses.values()) <= len(uses),
        "once": max(uses.values()) > 1,
        # A loader that fetches ahead repeats its first batches, which may fill the second rollout.
        "random": rollout.number > 1 and len(now) > 1 and all(uses[prompt] > rollout.number for prompt in now),
    }
    if repeats_early[order]:
        summary = "prompts come again before the others have had their turn"
        got = f"uses by prompt {runs(tuple(uses.values()))}"
        raise Violation(summary, kind="turns", expected=f"the order {order}", got=got, evidence=uses, line=rollout.line)
