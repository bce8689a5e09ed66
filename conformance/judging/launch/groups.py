"""Which prompts a rollout drew, and with which noise."""

from __future__ import annotations

import math
from collections import Counter

from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.policies import Launch
from trainconform.fixtures.engine.trial import Violation


def require_whole_groups(seen: LaunchSeen, run: RunSeen, own: Round) -> None:
    size, counts = run.recipe.group_size, Counter(sample.prompt for sample in own.seen.samples)
    recipe = run.recipe
    multiple = recipe.ranks * recipe.micro_batch_size * max(1, recipe.steps // recipe.passes)
    rounds_up = run.declared.policy(Launch).rollout_size == "rounded-up"
    most = math.ceil(recipe.prompts / multiple) * multiple if rounds_up else recipe.prompts
    if not recipe.prompts * size <= counts.total() <= most * size or any(count % size for count in counts.values()):
        expected = f"{plural(run.recipe.prompts, 'group')} of {size} ({seen.option('group_size')})"
        raise Violation("the groups are not whole", expected=expected, got=runs(tuple(counts.values())), line=own.line)


def require_distinct_noise(run: RunSeen, own: Round) -> None:
    so_far = run.rounds[: own.number + 1]
    seeds = tuple(seed for earlier in so_far for served in earlier.served for seed in served.request.seeds)
    if len(set(seeds)) < len(seeds):
        expected = "a seed of its own for each"
        raise Violation("samples share their noise", expected=expected, got=f"seeds {runs(seeds)}", line=own.line)


def require_turns(seen: LaunchSeen, run: RunSeen, own: Round) -> None:
    drawn = Counter(sample.prompt for earlier in run.rounds[: own.number + 1] for sample in earlier.seen.samples)
    if strange := drawn.keys() - set(seen.prompts):
        expected = "a prompt as it was given"
        raise Violation("a prompt is none of the set's", expected=expected, got=repr(min(strange)), line=own.line)
    uses = {prompt: drawn[prompt] // run.recipe.group_size for prompt in seen.prompts}
    now, order = {sample.prompt for sample in own.seen.samples}, run.declared.policy(Launch).prompt_order
    repeats_early = {
        "wrap": max(uses.values()) - min(uses.values()) > 1,
        "drop-last": max(uses.values()) > 1 and sum(uses.values()) <= len(uses),
        "once": max(uses.values()) > 1,
        # A loader that fetches ahead repeats its first batches, which may fill the second rollout.
        "random": own.number > 1 and len(now) > 1 and all(uses[prompt] > own.number for prompt in now),
    }
    if repeats_early[order]:
        summary = "prompts come again before the others have had their turn"
        got = f"uses by prompt {runs(tuple(uses.values()))}"
        raise Violation(summary, expected=f"the order {order}", got=got, line=own.line)
