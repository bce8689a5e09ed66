"""Rewards to group-relative advantages."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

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
_ROUNDINGS = 8
_ABOUT_ZERO = 0.01


def _known_rewards(case: AdvantagesCase) -> list[list[float]]:
    return [[reward for reward in group if not isinstance(reward, str)] for group in case.groups]


def _oracle(trial: Normalising) -> tuple[list[float], list[float]]:
    relevant(not is_degenerate(trial.case))
    return _formula(_known_rewards(trial.case), trial.declared)


def _formula(groups: list[list[float]], declared: Declared) -> tuple[list[float], list[float]]:
    """The advantages, and for each how far fp32 rounding of the rewards and their mean can move it."""
    batch = [reward for group in groups for reward in group]
    policy, formula = declared.policy(Advantages), declared.objective_file.advantages
    exact, slack = [], []
    for group in groups:
        divisor = oracle.divisor(group, batch, policy)
        relevant(divisor > 0)
        values = (
            oracle.as_declared(formula, group, batch, policy) if formula else oracle.advantages(group, batch, policy)
        )
        if formula and len(set(group)) > 1:
            # What a declared formula divides by shows in how far it spreads the rewards.
            divisor = (max(group) - min(group)) / (max(values) - min(values)) if len(set(values)) > 1 else math.inf
        uses_batch = policy.std_scope == "batch" or (formula and formula.takes("rollout"))
        largest, divides = max(map(abs, batch if uses_batch else group)), policy.std != "none" or bool(formula)
        exact += values
        slack += [_ROUNDINGS * FP32_EPS * (largest / divisor * (1 + abs(a) * divides) + abs(a)) for a in values]
    return exact, slack


def _compare(got: Sequence[float], expected: Sequence[float], slack: Sequence[float], summary: str) -> None:
    if not all(abs(one - other) <= room for one, other, room in zip(got, expected, slack, strict=True)):
        expected_text, got_text = (", ".join(f"{value:.6g}" for value in values) for values in (expected, got))
        errors = [one - other for one, other in zip(got, expected, strict=True)]
        is_finite = [math.isfinite(error) for error in errors]
        evidence = Deviation(errors, math.hypot(*slack)) if all(is_finite) else is_finite
        raise Violation(summary, kind="values", expected=expected_text, got=got_text, evidence=evidence)


def _unless(policy: str, value: str, why: str) -> Callable[[Declared], str | None]:
    return lambda declared: why if getattr(declared.policy(Advantages), policy) == value else None


def _depends_on_the_batch(declared: Declared) -> str | None:
    if declared.policy(Advantages).std_scope == "batch":
        return "the std is declared over the batch"
    formula = None if declared.objective_file.problem else declared.objective_file.advantages
    return (
        f"`{formula.name}` of {formula.file} takes the whole rollout" if formula and formula.takes("rollout") else None
    )


def _rewards_equal_groups(declared: Declared) -> str | None:
    """A formula that raises rules nothing out, so that the law itself reports it."""
    with suppress(BadFormula):
        formula, group = declared.objective_file.advantages, [0.75] * 4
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
    exact, slack = trial.once(_oracle)
    _compare(trial.answer.plain, exact, slack, "the advantages are not the formula's")


@law("advantages.isolation", GROUPS, unless=_depends_on_the_batch)
def test_groups_do_not_move_each_other(trial: Normalising) -> None:
    """Under group scope, one group's rewards do not move another's advantages.

    Easy prompts are reinforced for being easy, which is the bias that GRPO is there to remove.

    Usually a mean or std is taken over the wrong axis.
    """
    relevant(not is_ragged(trial.case) and len(trial.case.groups) > 1)
    slack, rest = trial.once(_oracle)[1], slice(len(trial.case.groups[0]), None)
    changed = trial.answer.first_group_changed or []
    summary = "other groups' advantages moved with the first group's rewards"
    _compare(changed[rest], trial.answer.plain[rest], slack[rest], summary)


@law("advantages.labels", GROUPS, unless=_unless("groups", "by-position", "groups are declared by position"))
def test_row_order_and_labels_do_not_matter(trial: Normalising) -> None:
    """By id, neither the order of the rows nor the choice of labels matters.

    After a gather or a balancing step, samples are compared with other prompts' samples.

    Usually a reshape assumes that each group's rows are adjacent.
    """
    relevant(not is_ragged(trial.case) and len(trial.case.groups) > 1)
    slack = [2 * room for room in trial.once(_oracle)[1]]
    summary = "the advantages changed when the rows were reordered and relabelled"
    _compare(trial.answer.reordered or [], trial.answer.plain, slack, summary)


@law("advantages.ragged", GROUPS, unless=_unless("sizes", "equal", "groups are declared to be of one size"))
def test_unequal_groups_are_right_or_refused(trial: Normalising) -> None:
    """Groups of unequal size are right or refused.

    One filtered sample turns the whole batch into a single group, in silence.

    Usually a fallback reshape hides the mismatch.
    """
    relevant(is_ragged(trial.case))
    exact, slack = trial.once(_oracle)
    if not trial.declined():
        _compare(trial.answer.plain, exact, slack, "unequal groups were accepted and got wrong advantages")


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
    got = [own for reward, own in zip(rewards, trial.answer.plain, strict=True) if not isinstance(reward, str)]
    if not all(map(math.isfinite, got)):
        expected = "a finite advantage for every sample that has a reward"
        summary, is_finite = "a sample with a good reward got no finite advantage", list(map(math.isfinite, got))
        raise Violation(summary, kind="not-finite", expected=expected, got=got, evidence=is_finite)
    groups = _known_rewards(trial.case)
    if not is_ragged(trial.case) and min(map(len, groups)) > 1:
        exact, slack = _formula(groups, trial.declared)
        # To give a spoiled group no advantage at all is fair too.
        exact = [0.0 if own == 0 else right for own, right in zip(got, exact, strict=True)]
        _compare(got, exact, slack, "a missing reward moved the other samples' advantages")


@law("advantages.constant-group", GROUPS, should=True, unless=_rewards_equal_groups)
def test_equal_rewards_give_about_zero(trial: Normalising) -> None:
    """Equal rewards give advantages of about zero, also for values such as 0.7 whose mean rounds.

    Rounding noise over a tiny eps becomes a real advantage, and reinforces a group that taught nothing.

    Usually the mean is taken in fp32 with an eps of 1e-6 or less.
    """
    case = trial.case
    relevant(not (is_degenerate(case) or is_ragged(case)) and all(len(set(group)) == 1 for group in case.groups))
    # A declared formula may measure a group against the rest of the rollout.
    relevant(
        not (
            trial.declared.objective_file.advantages
            and any(abs(value) > _ABOUT_ZERO for value in trial.once(_oracle)[0])
        )
    )
    got = trial.answer.plain
    _compare(got, [0.0] * len(got), [_ABOUT_ZERO] * len(got), "equal rewards gave advantages that are not about zero")
