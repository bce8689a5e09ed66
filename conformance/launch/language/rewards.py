"""Judges `launch.rewards` for a language job: each reward is computed for its own sample, and moves that sample.

Rewards travel in lists beside the samples, so reordering one list rewards a sample for another's answer. The law checks
the arguments of each reward function, and then that clearly better samples are pushed up and clearly worse ones down.
To push a sample up is to give its tokens a positive weight. Only that sign counts, so the loss need not be known.
"""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby

from trainconform.conformance.launch.language.prompts import data_rows, source_rows
from trainconform.conformance.launch.language.runs import declared_weights, finished, has_own_objective, within
from trainconform.contract.errors import shortened
from trainconform.contract.formulas import KL
from trainconform.contract.language_job import JobRun, JobSeen, Sample, Step, Trained
from trainconform.contract.trace.language import Rewarded
from trainconform.fixtures.jobs.language.painting import painted
from trainconform.fixtures.sweeps.trial import Remark, Violation

# A reward that lies this many standard deviations from its group's mean is clearly better or worse. No baseline that
# trainers use lies so far from the mean.
_CLEARLY = 0.7
# A push in the wrong direction counts only above this share of the step's mean absolute weight. The second, larger
# share applies where a KL term may be pushing too.
_NO_WEIGHT, _CLEAR_PUSH = 0.03, 0.3


def _misplaced_argument(event: Rewarded, name: str, expected: str) -> Violation:
    summary = f"the reward function {event.function} gets another prompt's `{name}`"
    got = repr(shortened(event.arguments[name], 80))
    return Violation(summary, kind="other-columns", expected=expected, got=got, line=event.line)


def _require_own_rows(run: JobRun, events: Sequence[Rewarded], samples: dict[int, Sample]) -> set[str]:
    """Requires that an argument which comes from the data has the value in its own prompt's row.

    Returns the names of the other arguments, which the job has made itself.
    """
    rows = data_rows(run)
    in_the_data = {value for row in rows for value in row.columns.values()}
    by_prompt = {sample.prompt.tokens: sample for sample in samples.values()}
    rows_by_prompt = {tokens: source_rows(run, sample, rows) for tokens, sample in by_prompt.items()}
    # An argument of the job's own making, such as a length, may equal a value of the data now and then.
    made_by_the_job = {name for event in events for name, text in event.arguments.items() if text not in in_the_data}
    for event in events:
        its_rows = rows_by_prompt[samples[event.sample or 0].prompt.tokens]
        for name, text in event.arguments.items():
            if name not in made_by_the_job and all(text not in row.columns.values() for row in its_rows):
                right = its_rows[0].columns.get(name)
                raise _misplaced_argument(
                    event, name, repr(shortened(right, 80)) if right else "the value in its prompt's row"
                )
    return made_by_the_job


def _follows_the_prompts(events: Sequence[Rewarded], name: str, samples: dict[int, Sample]) -> bool:
    """Whether an argument that the job has made varies with the prompt, and with nothing else.

    Raises if it has as many values as there are prompts, but spreads each value over several groups.
    """
    by_rollout: dict[int, list[tuple[str, str]]] = defaultdict(list)
    for event in events:
        sample = samples[event.sample or 0]
        by_rollout[sample.rollout].append((sample.group, event.arguments[name]))
    is_dealt_out = []
    for pairs in by_rollout.values():
        groups, values = (Counter(column) for column in zip(*pairs, strict=True))
        has_a_value_per_group = sorted(groups.values()) == sorted(values.values()) and min(groups.values()) > 1
        is_dealt_out.append(has_a_value_per_group and len(set(pairs)) > len(groups))
    all_pairs = {pair for pairs in by_rollout.values() for pair in pairs}
    distinct_values = len({value for _, value in all_pairs})
    most_groups = max(len({group for group, _ in pairs}) for pairs in by_rollout.values())
    # A flag of each sample may split evenly by chance, but it has the same few values in every rollout.
    if all(is_dealt_out) and distinct_values > most_groups:
        raise _misplaced_argument(events[0], name, "one value for all samples of a prompt")
    has_one_value_per_group = len(all_pairs) == len({group for group, _ in all_pairs})
    return distinct_values > 1 and has_one_value_per_group


def _require_own_arguments(run: JobRun) -> set[str]:
    """Judges the reward functions' arguments. Returns those that follow the prompt but are not in the data."""
    samples = {sample.number: sample for sample in run.samples}
    for event in run.trace.all(Rewarded):
        if event.strays:
            summary = f"the reward function {event.function} is not given each sample's own `{event.strays[0]}`"
            expected = "the same completion in every argument"
            got = "another sample's, or none"
            raise Violation(summary, kind="other-completion", expected=expected, got=got, line=event.line)
    events = [event for event in run.trace.all(Rewarded) if event.sample in samples]
    by_argument: dict[tuple[str, str], list[Rewarded]] = defaultdict(list)
    for name in sorted(_require_own_rows(run, events, samples)):
        for event in events:
            if name in event.arguments:
                by_argument[event.function, name].append(event)
    derived = {name for (_, name), given in by_argument.items() if _follows_the_prompts(given, name, samples)}
    for _, trained in run.all_trained():
        if trained.sample.reward is None and trained.has_gradient.any():
            summary = "a sample is trained on that no reward function was given"
            got = str(trained.sample)
            raise Violation(summary, kind="unscored", expected="a reward for each", got=got, line=trained.loss_line)
    return derived


def _peers(run: JobRun) -> list[list[Sample]]:
    """Returns the sets within which rewards are compared: the groups, or the rollouts if each prompt has one sample."""
    if any(len(group) > 1 for group in run.groups()):
        return run.groups()
    return [list(samples) for _, samples in groupby(run.samples, key=lambda sample: sample.rollout)]


def _standings(seen: JobSeen, group: Sequence[Sample]) -> dict[Sample, int]:
    """Returns 1 for each sample that is clearly better than its group, and -1 for each that is clearly worse."""
    rewards = {sample: sample.reward for sample in group if sample.reward is not None}
    values = list(rewards.values())
    if len(set(values)) < 2:
        return {}
    mean = statistics.fmean(values)
    margin = _CLEARLY * statistics.pstdev(values)
    # An objective of the job's own may shape the rewards, and then only the extremes are certain.
    is_loose = has_own_objective(seen) or group[0].group != group[-1].group
    low, high = (min(values), max(values)) if is_loose else (mean - margin, mean + margin)
    better = {sample: 1 for sample, reward in rewards.items() if reward >= high}
    worse = {sample: -1 for sample, reward in rewards.items() if reward <= low}
    return better | worse


def _kl_when_sampled(sample: Sample) -> float:
    old, reference = sample.old_log_probs, sample.reference_log_probs
    return 0.0 if old is None or reference is None else float((old - reference).sum())


def _push_despite_kl(run: JobRun, trained: Trained, group: Sequence[Sample], standing: int) -> float:
    """Returns the mean weight of the tokens that a KL term of any size would push the same way as their reward."""
    sample = trained.sample
    objective = run.options.objective
    if sample.reference_log_probs is None:
        return 0.0
    penalty = _kl_when_sampled(sample) - statistics.fmean(map(_kl_when_sampled, group))
    may_be_in_the_reward = objective is None or objective.reward_kl_beta
    agrees = standing * (trained.log_probs - sample.reference_log_probs) <= 0
    if not agrees.any() or (may_be_in_the_reward and standing * penalty > 1e-3):
        return 0.0
    return float(trained.weights[agrees].mean())


def _is_declared_otherwise(seen: JobSeen, run: JobRun, step: Step, trained: Trained, standing: int) -> bool:
    """Whether the user's formulas push some token of the sample against its reward, or more weakly than its KL term."""
    if (expected := declared_weights(seen, run, step).get(trained)) is None:
        return False
    kl = expected.by_term.get(KL, 0 * expected.weights)
    return bool((standing * (expected.weights - kl) < kl.abs()).any())


def _require_directions(seen: JobSeen, run: JobRun, step: Step) -> bool:
    """Requires that no clearly better sample is pushed down, and no clearly worse one up.

    Returns whether some sample was excused from that by the user's formulas.
    """
    is_excused = False
    has_kl = run.options.kl_beta if run.options.kl_beta is not None else bool(run.no_grad_rows)
    usual = statistics.fmean([float(trained.weights.abs().mean()) for trained in step.trained] or [0])
    for group in _peers(run):
        standings = _standings(seen, group)
        for trained in step.trained:
            sample = trained.sample
            if not (standing := standings.get(sample)):
                continue
            # Once the model has moved, a KL term may outweigh an advantage.
            if step.number and has_kl:
                push = _push_despite_kl(run, trained, group, standing)
                least = _CLEAR_PUSH * usual
            else:
                push = float(trained.weights.mean())
                least = _NO_WEIGHT * usual
            if standing * push < -least:
                if _is_declared_otherwise(seen, run, step, trained, standing):
                    is_excused = True
                    continue
                rewards = ", ".join(f"{peer.reward:.2f}" for peer in group if peer.reward is not None)
                comparison, right_way, wrong_way = ("better", "up", "down") if standing > 0 else ("worse", "down", "up")
                raise Violation(
                    f"a sample that is {comparison} than its group is pushed {wrong_way}",
                    kind="wrong-direction",
                    expected=f"{sample} pushed {right_way}: its reward is {sample.reward:.2f}, among {rewards}",
                    got=f"a mean weight of {push:.2g} on its tokens",
                    blame="its advantage is another sample's, is taken over another group, or has the wrong sign",
                    line=trained.loss_line,
                    figures=[painted(run, step, first=trained)],
                )
    return is_excused


def require_rewards(seen: JobSeen) -> Remark:
    derived: set[str] = set()
    is_excused = False
    for run in finished(seen):
        with within(seen, run):
            derived |= _require_own_arguments(run)
        if not run.options.follows_rewards:
            continue
        # An unknown objective may have terms that outweigh an advantage, once the model has moved.
        steps = run.steps[:1] if has_own_objective(seen) else run.steps
        for step in steps:
            with within(seen, run, step.number):
                is_excused |= _require_directions(seen, run, step)
    why = "it is no value of a data set that the suite has seen, so only its agreement within a group was judged"
    unjudged = {f"the rewards' `{name}`": why for name in sorted(derived)}
    if not seen.exact.options.follows_rewards:
        unjudged["the direction of the samples"] = "under its options, an advantage need not follow the reward"
    if is_excused:
        unjudged["the direction of some samples"] = (
            f"{seen.declared.objective_file.file} lets them go against their rewards"
        )
    return Remark(0, "every reward reaches its sample", unjudged=unjudged)
