"""Judges `launch.groups` for a diffusion job: each prompt gets its turn, and a whole group of samples that differ.

A sample's advantage comes from comparing its reward with those of its group, the samples of the same prompt. That goes
wrong without any error if a group is incomplete, if its samples share their noise, or if a sample is rewarded with
another prompt. This module checks those, and the order in which the prompts are used.
"""

from __future__ import annotations

import math
from collections import Counter

from trainconform.conformance.launch.diffusion.rounds import finished_rollouts, locating_violations
from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.policies import Launch
from trainconform.contract.recipe import ANOTHER_NETWORK
from trainconform.fixtures.sweeps.trial import Remark, Violation, flag

# Two noises count as the same if their root mean square difference is below this. Independent Gaussian draws differ by
# √2, and two roundings of one draw by far less than this.
_SAME_NOISE_DISTANCE = 0.3


def _require_whole_groups(launch: LaunchSeen, run: RunSeen, rollout: Round) -> None:
    recipe = run.recipe
    group_size = recipe.group_size
    samples_per_prompt = Counter(sample.prompt for sample in rollout.seen.samples)
    most_prompts = recipe.prompts
    if run.declared.policy(Launch).rollout_size == "rounded-up":
        # The trainer rounds its prompts up to a multiple of this, so that every step gets whole micro-batches.
        multiple = recipe.ranks * recipe.micro_batch_size * max(1, recipe.steps // recipe.passes)
        most_prompts = math.ceil(recipe.prompts / multiple) * multiple
    has_right_total = recipe.prompts * group_size <= samples_per_prompt.total() <= most_prompts * group_size
    if not has_right_total or any(count % group_size for count in samples_per_prompt.values()):
        raise Violation(
            "the groups are not whole",
            kind="group-sizes",
            expected=f"{plural(recipe.prompts, 'group')} of {group_size} ({launch.option('group_size')})",
            got=runs(tuple(samples_per_prompt.values())),
            evidence=sorted(samples_per_prompt.values()),
            line=rollout.line,
        )


def _require_distinct_seeds(run: RunSeen, rollout: Round) -> None:
    """Requires that no seed has been used twice so far. An engine's noise follows from the seeds of its requests."""
    rollouts_so_far = run.rounds[: rollout.number + 1]
    seeds = tuple(seed for earlier in rollouts_so_far for served in earlier.served for seed in served.request.seeds)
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
    """Requires that no sample shares its noise with another of this rollout or of an earlier one.

    This is for a job that samples by itself. Its samples may start from the same latent, so what is compared is the
    noise of each one's first noisy step. The starting latent is compared only if there is no such noise.
    """
    earlier = [drawn for before in run.rounds[: rollout.number] for drawn in before.drawn]
    draws = [*rollout.drawn, *earlier]
    # A step's noise is inferred from the oracle's formula for that step. A job that trains another network than the
    # diffusion model may sample by any formula.
    is_step_noise_known = run.recipe.algorithm != ANOTHER_NETWORK
    noises = [drawn.noise[0] if is_step_noise_known and len(drawn.noise) else drawn.latents[0] for drawn in draws]
    first_noises = torch.stack([noise.flatten().double() for noise in noises])
    distances = torch.cdist(first_noises[: len(rollout.drawn)], first_noises).fill_diagonal_(math.inf)
    rms_distances = distances / math.sqrt(first_noises.shape[1])
    if alike := (rms_distances < _SAME_NOISE_DISTANCE).nonzero().tolist():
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


def _require_turns(launch: LaunchSeen, run: RunSeen, rollout: Round) -> None:
    """Requires that each prompt is from the dataset, and comes again no earlier than the declared order allows."""
    rollouts_so_far = run.rounds[: rollout.number + 1]
    samples_so_far = Counter(sample.prompt for earlier in rollouts_so_far for sample in earlier.seen.samples)
    if unknown_prompts := samples_so_far.keys() - set(launch.prompts):
        summary = "a prompt is none of the set's"
        expected, got = "a prompt as it was given", repr(min(unknown_prompts))
        flag(
            Violation(
                summary, kind="strange-prompt", expected=expected, got=got, evidence=unknown_prompts, line=rollout.line
            )
        )
    uses = {prompt: samples_so_far[prompt] // run.recipe.group_size for prompt in launch.prompts}
    current_prompts = {sample.prompt for sample in rollout.seen.samples}
    order = run.declared.policy(Launch).prompt_order
    most_uses = max(uses.values())
    repeats_early = {
        # The loader cycles through the dataset, so no prompt gets two uses ahead of another.
        "wrap": most_uses - min(uses.values()) > 1,
        # The loader may skip the end of each epoch, so a repeat is only known to be early within the first epoch.
        "drop-last": most_uses > 1 and sum(uses.values()) <= len(uses),
        "once": most_uses > 1,
        # Random prompts may repeat, but not all of them in every rollout. The second rollout is exempt, since a loader
        # that fetches ahead repeats its first batches, which may fill that rollout.
        "random": rollout.number > 1
        and len(current_prompts) > 1
        and all(uses[prompt] > rollout.number for prompt in current_prompts),
    }
    if repeats_early[order]:
        summary = "prompts come again before the others have had their turn"
        got = f"uses by prompt {runs(tuple(uses.values()))}"
        raise Violation(summary, kind="turns", expected=f"the order {order}", got=got, evidence=uses, line=rollout.line)


def require_groups(launch: LaunchSeen) -> Remark | None:
    """Checks each rollout's groups. The checks have separate blocks, so that one's violation does not skip the next."""
    for run, rollout in finished_rollouts(launch):
        with locating_violations(launch, run, rollout, stage="groups"):
            _require_whole_groups(launch, run, rollout)
        if rollout.drawn:
            with locating_violations(launch, run, rollout, stage="groups"):
                _require_distinct_noise(run, rollout)
            with locating_violations(launch, run, rollout, stage="groups"):
                _require_rewarded_with_prompts(rollout)
                _require_right_input_images(rollout)
        else:
            with locating_violations(launch, run, rollout, stage="groups"):
                _require_distinct_seeds(run, rollout)
        with locating_violations(launch, run, rollout, stage="prompts"):
            _require_turns(launch, run, rollout)
    if surplus := max((rollout.surplus for rollout in launch.exact.rounds), default=0):
        why = f"up to {surplus} beside a rollout are never trained on, and were taken for an evaluation"
        return Remark(0, "the groups that are trained on are whole", unjudged={"further samples": why})
    return None
