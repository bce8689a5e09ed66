"""Whether each reward is computed for its own sample, and moves that sample in the right direction."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby

from trainconform.conformance.launch.language.prompts import data_rows, rows_of
from trainconform.conformance.launch.language.runs import declared_weights, finished, has_own_objective, within
from trainconform.contract.errors import shortened
from trainconform.contract.formulas import KL
from trainconform.contract.language_job import JobRun, JobSeen, Sample, Step, Trained
from trainconform.contract.trace.language import Rewarded
from trainconform.fixtures.jobs.language.painting import painted
from trainconform.fixtures.sweeps.trial import Remark, Violation

# In standard deviations of the group. No baseline that trainers use lies so far from its mean.
_CLEARLY = 0.7
# As shares of the step's usual weight.
_NO_WEIGHT, _CLEAR_PUSH = 0.03, 0.3


def _misplaced(event: Rewarded, name: str, expected: str) -> Violation:
    summary = f"the reward function {event.function} gets another prompt's `{name}`"
    got = repr(shortened(event.arguments[name], 80))
    return Violation(summary, kind="other-columns", expected=expected, got=got, line=event.line)


def _require_own_rows(run: JobRun, events: Sequence[Rewarded], samples: dict[int, Sample]) -> set[str]:
    """An argument that is a value of some row of the data must be one of this prompt's row. Gives the others."""
    rows = data_rows(run)
    in_the_data = {value for row in rows for value in row.columns.values()}
    by_prompt = {sample.prompt.tokens: sample for sample in samples.values()}
    rows_by_prompt = {tokens: rows_of(run, sample, rows) for tokens, sample in by_prompt.items()}
    # An argument of the job's own making, such as a length, may equal a value of the data now and then.
    made_by_the_job = {name for event in events for name, text in event.arguments.items() if text not in in_the_data}
    for event in events:
        its_rows = rows_by_prompt[samples[event.sample or 0].prompt.tokens]
        for name, text in event.arguments.items():
            if name not in made_by_the_job and all(text not in row.columns.values() for row in its_rows):
                right = its_rows[0].columns.get(name)
                raise _misplaced(event, name, repr(shortened(right, 80)) if right else "the value in its prompt's row")
    return made_by_the_job


def _follows_the_prompts(events: Sequence[Rewarded], name: str, samples: dict[int, Sample]) -> bool:
    """Raises for an argument that has a value for each prompt, and deals these out across the groups."""
    by_rollout: dict[int, list[tuple[str, str]]] = defaultdict(list)
    for event in events:
        sample = samples[event.sample or 0]
        by_rollout[sample.rollout].append((sample.group, event.arguments[name]))
    is_dealt_out = []
    for pairs in by_rollout.values():
        groups, values = (Counter(column) for column in zip(*pairs, strict=True))
        has_one_for_each = sorted(groups.values()) == sorted(values.values()) and min(groups.values()) > 1
        is_dealt_out.append(has_one_for_each and len(set(pairs)) > len(groups))
    all_pairs = {pair for pairs in by_rollout.values() for pair in pairs}
    values_in_all, most_groups = len({value for _, value in all_pairs}), max(len(dict(p)) for p in by_rollout.values())
    # A flag of each sample may split evenly by chance, but it has the same few values in every rollout.
    if all(is_dealt_out) and values_in_all > most_groups:
        raise _misplaced(events[0], name, "one value for all samples of a prompt")
    return values_in_all > 1 and len(all_pairs) == len(dict(all_pairs))


def _require_own_arguments(run: JobRun) -> set[str]:
    """Gives the arguments that depend on the prompt, and that no row of the data has."""
    samples = {sample.number: sample for sample in run.samples}
    for event in run.trace.all(Rewarded):
        if event.strays:
            summary = f"the reward function {event.function} is not given each sample's own `{event.strays[0]}`"
            expected, got = "the same completion in every argument", "another sample's, or none"
            raise Violation(summary, kind="other-completion", expected=expected, got=got, line=event.line)
    events = [event for event in run.trace.all(Rewarded) if event.sample in samples]
    by_argument: dict[tuple[str, str], list[Rewarded]] = defaultdict(list)
    for name in sorted(_require_own_rows(run, events, samples)):
        for event in (event for event in events if name in event.arguments):
            by_argument[event.function, name].append(event)
    derived = {name for (_, name), given in by_argument.items() if _follows_the_prompts(given, name, samples)}
    for _, trained in run.all_trained():
        if trained.sample.reward is None and trained.has_gradient.any():
            summary, got = "a sample is trained on that no reward function was given", str(trained.sample)
            raise Violation(summary, kind="unscored", expected="a reward for each", got=got, line=trained.loss_line)
    return derived


def _peers(run: JobRun) -> list[list[Sample]]:
    """The groups. Where each prompt has one sample, that can only be held against its rollout."""
    if any(len(group) > 1 for group in run.groups()):
        return run.groups()
    return [list(samples) for _, samples in groupby(run.samples, key=lambda sample: sample.rollout)]


def _standings(seen: JobSeen, group: Sequence[Sample]) -> dict[Sample, int]:
    """1 for a sample that is clearly better than its group, and -1 for one that is clearly worse."""
    rewards = {sample: sample.reward for sample in group if sample.reward is not None}
    if len(set(values := list(rewards.values()))) < 2:
        return {}
    mean, margin = statistics.fmean(values), _CLEARLY * statistics.pstdev(values)
    # An objective of the job's own may shape the rewards, and then only the extremes are certain.
    is_loose = has_own_objective(seen) or group[0].group != group[-1].group
    low, high = (min(values), max(values)) if is_loose else (mean - margin, mean + margin)
    return {sample: (reward >= high) - (reward <= low) for sample, reward in rewards.items()}


def _distance_at_sampling(sample: Sample) -> float:
    old, reference = sample.old_log_probs, sample.reference_log_probs
    return 0.0 if old is None or reference is None else float((old - reference).sum())


def _push_despite_kl(run: JobRun, trained: Trained, group: Sequence[Sample], standing: int) -> float:
    """The mean weight of the tokens that a KL term of any size would push the same way as their reward."""
    sample, objective = trained.sample, run.options.objective
    if sample.reference_log_probs is None:
        return 0.0
    penalty = _distance_at_sampling(sample) - statistics.fmean(map(_distance_at_sampling, group))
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
    """Gives whether some sample is pushed against its reward where the user's formulas allow that."""
    is_excused = False
    has_kl = run.options.kl_beta if run.options.kl_beta is not None else bool(run.untracked_rows)
    usual = statistics.fmean([float(trained.weights.abs().mean()) for trained in step.trained] or [0])
    for group in _peers(run):
        standings = _standings(seen, group)
        for trained in (trained for trained in step.trained if standings.get(trained.sample)):
            sample, standing = trained.sample, standings[trained.sample]
            # Once the model has moved, a KL term may outweigh an advantage.
            if step.number and has_kl:
                push, least = _push_despite_kl(run, trained, group, standing), _CLEAR_PUSH * usual
            else:
                push, least = float(trained.weights.mean()), _NO_WEIGHT * usual
            if standing * push < -least:
                if _is_declared_otherwise(seen, run, step, trained, standing):
                    is_excused = True
                    continue
                rewards = ", ".join(f"{other.reward:.2f}" for other in group if other.reward is not None)
                better, up, down = ("better", "up", "down") if standing > 0 else ("worse", "down", "up")
                raise Violation(
                    f"a sample that is {better} than its group is pushed {down}",
                    kind="wrong-direction",
                    expected=f"{sample} pushed {up}: its reward is {sample.reward:.2f}, among {rewards}",
                    got=f"a mean weight of {push:.2g} on its tokens",
                    blame="its advantage is another sample's, is taken over another group, or has the wrong sign",
                    line=trained.loss_line,
                    figures=[painted(run, step, first=trained)],
                )
    return is_excused


def require_rewards(seen: JobSeen) -> Remark:
    derived, is_excused = set[str](), False
    for run in finished(seen):
        with within(seen, run):
            derived |= _require_own_arguments(run)
        for step in run.steps[: 1 if has_own_objective(seen) else None] if run.options.follows_rewards else ():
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
