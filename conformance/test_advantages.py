"""The laws of the `advantages` contract, in which a trainer turns rewards into group-relative advantages.

A group is the samples of one prompt, and each sample's advantage says how far its reward lies from theirs. Every
gradient is scaled by these numbers, and a wrong one raises no error. The laws compare them with the oracle's, also for
reordered rows, unequal groups and missing rewards.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

from trainconform.conformance.judging.applicability import only_where
from trainconform.conformance.judging.tolerance import FP32_EPS
from trainconform.contract.cases.samples import AdvantagesCase
from trainconform.contract.errors import BadFormula
from trainconform.contract.policies import Advantages, Declared
from trainconform.fixtures.probes.advantages import GROUPS, Answers, is_degenerate, is_ragged
from trainconform.fixtures.sweeps.checks import law
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.trial import Trial, Violation, relevant
from trainconform.reference import advantages as oracle

Normalising = Trial[AdvantagesCase, Answers]
# An honest trainer's advantage may be off by this many fp32 roundings.
_ROUNDINGS = 8
_ABOUT_ZERO = 0.01
_GROUPED_BY_ID = only_where(
    Advantages, lambda policy: policy.groups != "by-position", "groups are declared by position"
)
_ANY_SIZES = only_where(Advantages, lambda policy: policy.sizes != "equal", "groups are declared to be of one size")


def _known_rewards(case: AdvantagesCase) -> list[list[float]]:
    """Returns each group without its missing and NaN rewards, which a case writes as strings."""
    return [[reward for reward in group if not isinstance(reward, str)] for group in case.groups]


def _expected(trial: Normalising) -> tuple[list[float], list[float]]:
    relevant(not is_degenerate(trial.case))
    return _advantages_and_slack(_known_rewards(trial.case), trial.declared)


def _advantages_and_slack(groups: list[list[float]], declared: Declared) -> tuple[list[float], list[float]]:
    """Returns the oracle's advantages, and for each how far fp32 rounding of the rewards and their mean can move it."""
    batch = [reward for group in groups for reward in group]
    policy = declared.policy(Advantages)
    formula = declared.objective_file.advantages
    exact, slack = [], []
    for group in groups:
        divisor = oracle.divisor(group, batch, policy)
        relevant(divisor > 0)
        values = (
            oracle.as_declared(formula, group, batch, policy) if formula else oracle.advantages(group, batch, policy)
        )
        if formula and len(set(group)) > 1:
            # A user's formula does not say what it divides by, so that is inferred from the range of its results.
            divisor = (max(group) - min(group)) / (max(values) - min(values)) if len(set(values)) > 1 else math.inf
        uses_batch = policy.std_scope == "batch" or (formula and formula.takes("rollout"))
        # Dividing by a small std magnifies the rounding of the rewards by this factor, in the numerator and in the std.
        amplification = max(map(abs, batch if uses_batch else group)) / divisor
        divides = policy.std != "none" or bool(formula)
        exact += values
        for advantage in values:
            from_divisor = abs(advantage) if divides else 0.0
            slack.append(_ROUNDINGS * FP32_EPS * (amplification * (1 + from_divisor) + abs(advantage)))
    return exact, slack


def _require_close(got: Sequence[float], expected: Sequence[float], slack: Sequence[float], summary: str) -> None:
    errors = [value - right for value, right in zip(got, expected, strict=True)]
    if not all(abs(error) <= room for error, room in zip(errors, slack, strict=True)):
        expected_text, got_text = (", ".join(f"{value:.6g}" for value in values) for values in (expected, got))
        is_finite = [math.isfinite(error) for error in errors]
        evidence = Deviation(errors, math.hypot(*slack)) if all(is_finite) else is_finite
        raise Violation(summary, kind="values", expected=expected_text, got=got_text, evidence=evidence)


def _depends_on_the_batch(declared: Declared) -> str | None:
    if declared.policy(Advantages).std_scope == "batch":
        return "the std is declared over the batch"
    formula = None if declared.objective_file.problem else declared.objective_file.advantages
    if formula and formula.takes("rollout"):
        return f"`{formula.name}` of {formula.file} takes the whole rollout"
    return None


def _rewards_equal_groups(declared: Declared) -> str | None:
    """Rules a law out if the user's formula gives an advantage to a group whose rewards are all equal.

    A formula that raises rules nothing out, so that the law runs and reports the error.
    """
    with suppress(BadFormula):
        formula = declared.objective_file.advantages
        group = [0.75] * 4
        if formula and any(oracle.as_declared(formula, group, group, declared.policy(Advantages))):
            return f"`{formula.name}` of {formula.file} gives equal rewards an advantage"
    return None


@law("advantages.oracle", GROUPS)
def test_advantages_follow_the_formula(trial: Normalising) -> None:
    """A = (r − mean) / std, with eps in its declared place, for integer rewards and for nearly equal ones too.

    Every gradient is scaled wrongly, most of all for prompts whose rewards barely differ.

    Usually it is the other kind of std, eps under the root, or an integer dtype.
    """
    relevant(not is_ragged(trial.case))
    exact, slack = trial.once(_expected)
    _require_close(trial.answer.plain, exact, slack, "the advantages are not the formula's")


@law("advantages.isolation", GROUPS, unless=_depends_on_the_batch)
def test_groups_do_not_move_each_other(trial: Normalising) -> None:
    """Under group scope, one group's rewards do not move another's advantages.

    Easy prompts are reinforced for being easy, which is the bias that GRPO is there to remove.

    Usually a mean or std is taken over the wrong axis.
    """
    relevant(not is_ragged(trial.case) and len(trial.case.groups) > 1)
    _, slack = trial.once(_expected)
    rest = slice(len(trial.case.groups[0]), None)
    changed = trial.answer.first_group_changed or []
    summary = "other groups' advantages moved with the first group's rewards"
    _require_close(changed[rest], trial.answer.plain[rest], slack[rest], summary)


@law("advantages.labels", GROUPS, unless=_GROUPED_BY_ID)
def test_row_order_and_labels_do_not_matter(trial: Normalising) -> None:
    """By id, neither the order of the rows nor the choice of labels matters.

    After a gather or a balancing step, samples are compared with other prompts' samples.

    Usually a reshape assumes that each group's rows are adjacent.
    """
    relevant(not is_ragged(trial.case) and len(trial.case.groups) > 1)
    _, slack_of_one_run = trial.once(_expected)
    slack = [2 * room for room in slack_of_one_run]
    summary = "the advantages changed when the rows were reordered and relabelled"
    _require_close(trial.answer.reordered or [], trial.answer.plain, slack, summary)


@law("advantages.ragged", GROUPS, unless=_ANY_SIZES)
def test_unequal_groups_are_right_or_refused(trial: Normalising) -> None:
    """Groups of unequal size are right or refused.

    One filtered sample turns the whole batch into a single group, in silence.

    Usually a fallback reshape hides the mismatch.
    """
    relevant(is_ragged(trial.case))
    exact, slack = trial.once(_expected)
    if not trial.declined():
        _require_close(trial.answer.plain, exact, slack, "unequal groups were accepted and got wrong advantages")


@law("advantages.finite", GROUPS, should=True)
def test_one_bad_sample_spoils_no_other(trial: Normalising) -> None:
    """A group of one, or a missing or NaN reward, does not spoil other samples.

    One failed reward call puts NaN into every weight.

    Usually the sample std of one value or a NaN goes straight into the mean, or a missing reward counts as 0.
    """
    relevant(is_degenerate(trial.case) and sum(map(len, trial.case.groups)) > 1)
    if trial.declined():
        return
    rewards = [reward for group in trial.case.groups for reward in group]
    got = [
        advantage for reward, advantage in zip(rewards, trial.answer.plain, strict=True) if not isinstance(reward, str)
    ]
    if not all(map(math.isfinite, got)):
        expected = "a finite advantage for every sample that has a reward"
        summary = "a sample with a good reward got no finite advantage"
        is_finite = list(map(math.isfinite, got))
        raise Violation(summary, kind="not-finite", expected=expected, got=got, evidence=is_finite)
    groups = _known_rewards(trial.case)
    if not is_ragged(trial.case) and min(map(len, groups)) > 1:
        exact, slack = _advantages_and_slack(groups, trial.declared)
        # To give a spoiled group no advantage at all is fair too.
        exact = [0.0 if advantage == 0 else right for advantage, right in zip(got, exact, strict=True)]
        _require_close(got, exact, slack, "a missing reward moved the other samples' advantages")


@law("advantages.constant-group", GROUPS, should=True, unless=_rewards_equal_groups)
def test_equal_rewards_give_about_zero(trial: Normalising) -> None:
    """Equal rewards give advantages of about zero, also for values such as 0.7 whose mean rounds.

    Rounding noise over a tiny eps becomes a real advantage, and reinforces a group that taught nothing.

    Usually the mean is taken in fp32 with an eps of 1e-6 or less.
    """
    case = trial.case
    relevant(not (is_degenerate(case) or is_ragged(case)) and all(len(set(group)) == 1 for group in case.groups))
    if trial.declared.objective_file.advantages:
        # A declared formula may measure a group against the rest of the rollout.
        exact, _ = trial.once(_expected)
        relevant(all(abs(value) <= _ABOUT_ZERO for value in exact))
    got = trial.answer.plain
    _require_close(
        got, [0.0] * len(got), [_ABOUT_ZERO] * len(got), "equal rewards gave advantages that are not about zero"
    )
