"""Holds the weight of each token against the one that the job's options ask for."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product, takewhile
from typing import NamedTuple

from trainconform.conformance.judging import blame
from trainconform.conformance.judging.tolerance import DRIFTS
from trainconform.conformance.launch.declaring import MOVES_NOTHING, how_to_declare, label
from trainconform.conformance.launch.language import update
from trainconform.conformance.launch.language.critic import require_the_critics_gradient
from trainconform.conformance.launch.language.runs import (
    OWN_OBJECTIVE,
    finished,
    has_own_objective,
    masks_truncated,
    quoted,
    within,
)
from trainconform.contract import policies
from trainconform.contract.formulas import POLICY
from trainconform.contract.language_job import JobRun, JobSeen, Step
from trainconform.contract.lazy import torch
from trainconform.contract.trace.language import OptionRead
from trainconform.fixtures.comparisons.closeness import distance, vectors
from trainconform.fixtures.jobs import sentences
from trainconform.fixtures.jobs.language.expected import (
    RELATIVE_TOLERANCE,
    Expectation,
    ExpectedWeights,
    TokenObjective,
    lawful_objectives,
)
from trainconform.fixtures.jobs.language.painting import painted
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.trial import NotCovered, Remark, Violation, flag, part

# In a narrow dtype a weight can be read to a few percent, which still shows a wrong divisor.
_NARROW_TOLERANCE = 0.25
_PARAMETER_TOLERANCE = 2e-3
_EXPLAINED = 1e-4
_DECLARABLE = (("objective.gspo_aggregation", "sequence-mean"),)
# A known library's options say all of these. For another trainer they are declared.
_DECLARABLE_WITHOUT_A_LIBRARY = (
    *(("advantages.std", "population"), ("advantages.std", "none"), ("advantages.std_scope", "batch")),
    ("objective.denominator", "micro-batch"),
)


def _scales(run: JobRun) -> Iterator[list[float]]:
    """For each step, what the job does to the mean of its ranks' passes, other than to clip it."""
    gains = [update.gain(step) or 1.0 for step in run.steps]
    if len(update.reductions(run)) > 1 and max(gains) - min(gains) < 1e-3:
        yield gains
        return
    yield from ([float(reduction)] * len(gains) for reduction in sorted(update.reductions(run)))
    if run.options.max_grad_norm is None:
        yield gains


class _Compared(NamedTuple):
    step: Step
    expected: list[ExpectedWeights]
    scale: float

    def got(self, expected: ExpectedWeights) -> torch.Tensor:
        return self.scale * expected.trained.weights

    def shares(self, expected: ExpectedWeights) -> torch.Tensor:
        """Of its tolerance, that each token's error uses up."""
        entropy_error = (self.scale * expected.trained.entropy_weights - expected.entropy).abs()
        # The entropy's direction is the shorter of the two, so its multiple is read less exactly.
        error = torch.maximum((self.got(expected) - expected.weights).abs(), entropy_error / 10)
        return torch.where(error > 0, error / expected.tolerance, 0.0)

    @property
    def share(self) -> float:
        return max((float(self.shares(expected).max()) for expected in self.expected), default=0.0)

    def vectors(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.cat(list(map(self.got, self.expected))), torch.cat([one.weights for one in self.expected])


def _is_judged(step: Step) -> bool:
    return bool(step.trained) and not step.ranks[0].before.skipped


def _compared(run: JobRun, objective: TokenObjective, scales: Sequence[float]) -> Iterator[_Compared]:
    expectation = Expectation(run, objective)
    steps = filter(_is_judged, run.steps)
    return (_Compared(step, list(expectation.of_step(step)), scales[step.number]) for step in steps)


def _common_factor(compared: _Compared) -> str:
    got, right = compared.vectors()
    factor = float(got @ right / right.square().sum()) if right.any() else 1.0
    if not math.isclose(factor, 1, rel_tol=1e-3) and distance(got, factor * right) < 1e-3:
        return f"every token weighs {factor:.3g} times what it should"
    return ""


def _odd_terms(compared: _Compared) -> str:
    """Names the terms that have a wrong factor, if that is all that is wrong."""
    terms = [
        blame.Term(f"the {name} term", torch.cat([one.by_term[name] for one in compared.expected]), 1.0)
        for name in compared.expected[0].by_term
    ]
    fitted = blame.fit(compared.vectors()[0], {}, {}, "token", terms)
    return fitted.describe() if fitted and fitted.odd_terms and fitted.weights.residual < _EXPLAINED else ""


def _worst_token(run: JobRun, compared: _Compared) -> str:
    got, right = compared.vectors()
    worst = max(compared.expected, key=lambda expected: float((compared.got(expected) - expected.weights).abs().max()))
    if compared.shares(worst).max() <= 1 or distance(got, right) < 1e-6:
        worst = max(compared.expected, key=lambda expected: float(compared.shares(expected).max()))
    trained, at = worst.trained, int(compared.shares(worst).argmax())
    sample, weight = trained.sample, float(compared.got(worst)[at])
    if abs(weight - worst.weights[at]) <= worst.tolerance[at]:
        entropy = float(trained.entropy_weights[at])
        return f"the entropy of {sample} weighs {entropy:.3g}, and should weigh {float(worst.entropy[at]):.3g}"
    assert sample.old_log_probs is not None
    ratio, token = math.exp(trained.log_probs[at] - sample.old_log_probs[at]), sample.tokens[sample.places[at]]
    about = f"{quoted(run, [token])} in {sample} (advantage {worst.advantage:.3g}, ratio {ratio:.3g})"
    return f"{about} weighs {weight:.4g}, and should weigh {float(worst.weights[at]):.4g}"


def _violation(seen: JobSeen, run: JobRun, compared: _Compared, advice: str) -> Violation:
    assert run.options.objective is not None
    step, (got, right) = compared.step, compared.vectors()
    asked = sentences.of_recipe(run.options.objective, seen.declared, is_on_policy=run.is_on_policy)
    if masks_truncated(seen, run):
        asked = sentences.joined([*sentences.clauses(asked), sentences.WITHOUT_TRUNCATED])
    trains = seen.objective
    unlike_the_known = set(sentences.clauses(trains)) - {
        *sentences.clauses(asked),
        sentences.ON_POLICY,
        *sentences.UNKNOWN,
    }
    # Off policy only the ratio's clause can be to blame, and on policy only the others.
    is_on_policy = all(map(step.is_on_policy, step.trained))
    causes = [
        clause
        for clause in sentences.clauses(trains)
        if run is seen.exact and clause in unlike_the_known and ("ratio" in clause.partition("(")[0]) != is_on_policy
    ]
    cause, authority = next(iter(causes), _common_factor(compared)), "the options"
    if seen.declared.objective_file.of_tokens:
        cause = _common_factor(compared) or _odd_terms(compared) or cause
        authority = f"the options and {seen.declared.objective_file.file}"
    scale = max(float(right.norm()), float(got.norm()), 1e-30)
    return Violation(
        f"step {step.number} trains another objective than {authority} say{f': {cause}' * bool(cause)}",
        kind="gradient",
        expected=asked,
        got=trains,
        evidence=Deviation((got - right) / scale, RELATIVE_TOLERANCE, DRIFTS[run.precision], not run.is_exact),
        blame=f"{_worst_token(run, compared)}. {advice}",
        line=step.loss_line,
        figures=[painted(run, step, {one.trained: one.weights / compared.scale for one in compared.expected})],
    )


def _require_no_other_terms(seen: JobSeen, step: Step) -> None:
    """A term that does not pass through the tokens, such as a penalty on the weights, shows only at the parameters."""
    got, right = vectors(update.sum_of_passes(step), step.gradient_of_weights)
    if (error := distance(got, right)) > _PARAMETER_TOLERANCE:
        _give_up_beside_unknown_options(seen)
        raise Violation(
            f"the gradient has a part that the tokens' weights do not explain, in step {step.number}",
            kind="other-terms",
            expected="the gradient of the tokens' log-probabilities, each times its weight",
            got=f"a relative error of {error:.2g}",
            evidence=Deviation((got - right) / max(float(right.norm()), 1e-30), _PARAMETER_TOLERANCE),
            blame=f"the loss has a further term, or a part of the model is cut off from the gradient. {OWN_OBJECTIVE}",
            line=step.loss_line,
        )


def _holds(run: JobRun, compared: _Compared) -> bool:
    if run.is_exact:
        return compared.share <= 1
    # Later steps depend on ratios and on a KL term, which rounding blurs. It may also clip a token by chance.
    got, right = compared.vectors()
    doubt = torch.cat([expected.doubt for expected in compared.expected])
    right = got.clamp(right - doubt, right + doubt)
    return bool(compared.step.number) or distance(got, right * got.ne(0)) <= _NARROW_TOLERANCE


def _if_it_holds(run: JobRun, objective: TokenObjective, scales: Sequence[float]) -> list[_Compared] | None:
    held = list(takewhile(partial(_holds, run), _compared(run, objective, scales)))
    return held if len(held) == sum(map(_is_judged, run.steps)) else None


def _advice(seen: JobSeen, run: JobRun, objective: TokenObjective, scales: Sequence[float]) -> str:
    for key, value in (*_DECLARABLE, *(() if run.library else _DECLARABLE_WITHOUT_A_LIBRARY)):
        field, _, name = key.replace("objective.", "terms.").partition(".")
        other = objective._replace(**{field: getattr(objective, field).model_copy(update={name: value})})
        if _if_it_holds(run, other, scales) is not None:
            return f"If that is meant, declare it with --set {key}={value}"
    if not run.library and len(run.samples[0].rewards) > 1 and not run.options.reward_weights:
        return f"If its rewards are weighted, give `job.reward-weights`. {how_to_declare(seen.declared.objective_file)}"
    return how_to_declare(seen.declared.objective_file)


def _judge(seen: JobSeen, run: JobRun) -> tuple[TokenObjective, list[_Compared]] | None:
    """Gives the objective that holds. Else it flags each step that breaks the one that the options ask for."""
    assert run.options.objective is not None
    choices = list(product(lawful_objectives(run, run.options.objective, seen.declared), _scales(run)))
    for objective, scales in choices:
        if (held := _if_it_holds(run, objective, scales)) is not None:
            return objective, held
    broken = [one for one in _compared(run, *choices[0]) if not _holds(run, one)]
    # An unknown option may well change the formula. A mere factor on every weight is far likelier a wrong divisor.
    if not _common_factor(broken[0]):
        _give_up_beside_unknown_options(seen)
    advice = _advice(seen, run, *choices[0])
    for compared in broken:
        with part(compared.step.number):
            flag(_violation(seen, run, compared, advice))
    return None


def _give_up_beside_unknown_options(seen: JobSeen) -> None:
    """Whoever declares formulas has said what the job trains, so a mismatch is then a failure."""
    if seen.declared.objective_file.of_tokens:
        return
    unknown = list(dict.fromkeys(event.option for event in seen.exact.trace.all(OptionRead)))
    if unknown and seen.declared.policy(policies.Launch).unknown != "inert" and not _evident_fault(seen):
        why = f"it is not the oracle's, which does not know {', '.join(unknown)}; if that has no part in it"
        raise NotCovered({"the gradient": f"{why}, --set launch.unknown=inert shows the failure"})


def _evident_fault(seen: JobSeen) -> Violation | None:
    """Some objectives are wrong whatever the options are."""
    for clause in sentences.clauses(seen.objective):
        if any(fault in clause for fault in sentences.FAULTS):
            expected, line = "a clip and a KL term that hold the policy back", seen.exact.steps[0].loss_line
            return Violation(
                clause,
                kind="backwards",
                expected=expected,
                got=seen.objective,
                evidence=re.findall(r"-?\d[\d.]*", seen.objective),
                blame=how_to_declare(seen.declared.objective_file),
                line=line,
            )
    return None


def _unseen_terms(run: JobRun, objective: TokenObjective, held: list[_Compared]) -> Iterator[tuple[str, str]]:
    """The terms that are switched on, and without which the job would have passed as well."""
    recipe, scales = objective.recipe, {compared.step.number: compared.scale for compared in held}
    (low, high), all_scales = recipe.clip_bounds, [scales.get(step.number, 1.0) for step in run.steps]
    without = {
        "kl_beta": replace(recipe, kl_beta=0.0),
        "clip_range": replace(recipe, clip_range=math.inf, clip_range_high=high - 1),
        "clip_range_high": replace(recipe, clip_range_high=math.inf),
        "dual_clip": replace(recipe, dual_clip=math.inf),
    }
    is_on = {"kl_beta": recipe.kl_beta, "clip_range": math.isfinite(low), "clip_range_high": math.isfinite(high)}
    for name, other in without.items():
        could_show = is_on.get(name, math.isfinite(recipe.dual_clip)) and (not run.is_on_policy or name == "kl_beta")
        if could_show and all(one.share <= 1 for one in _compared(run, objective._replace(recipe=other), all_scales)):
            yield run.options.flag(name), MOVES_NOTHING
    least, most = recipe.correction_bounds
    for name, bounds in [("correction_floor", (0.0, most)), ("correction_bounds", (least, math.inf))]:
        if recipe.correction != "none" and bounds != recipe.correction_bounds:
            unbounded = objective._replace(recipe=replace(recipe, correction_bounds=bounds))
            if all(one.share <= 1 for one in _compared(run, unbounded, all_scales)):
                yield run.options.flag(name), MOVES_NOTHING
    if recipe.estimator == "gae" and math.isfinite(recipe.value_clip_range):
        yield "the critic's clip", "the critic steps at its real rate, which moves no value that far"
    for formula in (formula for formula in objective.formulas if formula.terms):
        undeclared = objective._replace(formulas=objective.formulas.without(formula))
        if all(one.share <= 1 for one in _compared(run, undeclared, all_scales)):
            yield label(formula), MOVES_NOTHING


def _reason_to_leave_it(seen: JobSeen) -> str:
    options, policy = seen.exact.options, seen.declared.policy(policies.Launch)
    if has_own_objective(seen):
        return "the job is declared to have an objective of its own"
    if policy.left_out == "any-tokens" or (policy.reference == "moving" and options.kl_beta):
        return "the job is declared to leave tokens out or to move its reference model, in a way that no option gives"
    if not (seen.exact.library and options.no_objective_because):
        return "" if options.objective else options.no_objective_because
    # The library has a loss that the oracle lacks, and any objective here is the one that the settings state.
    if options.objective and POLICY in seen.declared.objective_file.of_tokens.terms:
        return ""
    remedy = 'to have it judged, declare a @term("policy") and give `job.options.aggregation`'
    return f"{options.no_objective_because}; {remedy}"


def require_gradients(seen: JobSeen) -> Remark:
    formulas = seen.declared.objective_file.of_tokens
    if reason := _reason_to_leave_it(seen):
        if not (has_own_objective(seen) or formulas.changed_terms) and (fault := _evident_fault(seen)):
            with within(seen, seen.exact):
                raise fault
        raise NotCovered({"the gradient": reason})
    unjudged, share = dict[str, str](), 0.0
    for run in finished(seen):
        with within(seen, run):
            holding = _judge(seen, run)
            for step in run.steps if run.is_exact and not run.options.further_terms else ():
                with part(step.number):
                    _require_no_other_terms(seen, step)
            if holding and run.is_exact and holding[0].recipe.estimator == "gae":
                require_the_critics_gradient(run, holding[0])
            if holding and run is seen.exact:
                objective, held = holding
                share = max((compared.share for compared in held), default=0.0)
                unjudged |= dict(_unseen_terms(run, objective, held))
                if objective.baseline != "mean":
                    unjudged["the baseline"] = f"it is the group's {objective.baseline}, of which no option tells"
                if objective.recipe != run.options.objective:
                    unjudged["the KL estimator"] = "it is k2, of which no option tells"
    if further := seen.exact.options.further_terms:
        unjudged[further] = "that term does not pass through the tokens' weights"
    return Remark(share, f"the largest error of a token's weight is {share:.0%} of its tolerance", unjudged=unjudged)
