"""Judges `launch.gradient` for a language job: each token has the weight that the job's options ask for.

This is the law that notices a wrong advantage, clip, KL term or divisor. Each token's weight has been read off the
recorded gradient, so a fault can be shown at a single token. The options may leave some choices open, such as the
group's baseline, so the job passes if any objective that they allow (a lawful one) gives its weights.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from trainconform.conformance.launch.declaring import MOVES_NOTHING, how_to_declare, label
from trainconform.conformance.launch.language import gradient_blame, update
from trainconform.conformance.launch.language.critic import require_the_critics_gradient
from trainconform.conformance.launch.language.runs import OWN_OBJECTIVE, finished, has_own_objective, within
from trainconform.conformance.launch.language.step_weights import StepWeights, compared_steps, steps_if_all_hold
from trainconform.contract import policies
from trainconform.contract.formulas import POLICY
from trainconform.contract.language_job import JobRun, JobSeen, Step
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.contract.trace.language import OptionRead
from trainconform.fixtures.comparisons.closeness import distance, vectors
from trainconform.fixtures.jobs import sentences
from trainconform.fixtures.jobs.language.expected import TokenObjective, lawful_objectives
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.trial import NotCovered, Remark, Violation, flag, part

_PARAMETER_TOLERANCE = 2e-3


def _possible_scales(run: JobRun) -> Iterator[list[float]]:
    """Yields guesses at the factor that the job puts on each step's gradient after its backward passes.

    Tokens' weights are read from the mean over the ranks, which a job may yet sum or rescale. Norm clipping is not
    meant to be part of this factor, since `launch.update` judges it.
    """
    gains = [update.gain(step) or 1.0 for step in run.steps]
    reductions = update.reductions(run)
    # A gain that is the same in every step is not the work of clipping.
    if len(reductions) > 1 and max(gains) - min(gains) < 1e-3:
        yield gains
        return
    for reduction in sorted(reductions):
        yield [float(reduction)] * len(gains)
    if run.options.max_grad_norm is None:
        yield gains


def _evident_fault(seen: JobSeen) -> Violation | None:
    """Returns a violation if the job was seen to train an objective that is wrong whatever its options are."""
    for clause in sentences.clauses(seen.objective):
        if any(fault in clause for fault in sentences.FAULTS):
            return Violation(
                clause,
                kind="backwards",
                expected="a clip and a KL term that hold the policy back",
                got=seen.objective,
                evidence=re.findall(r"-?\d[\d.]*", seen.objective),
                blame=how_to_declare(seen.declared.objective_file),
                line=seen.exact.steps[0].loss_line,
            )
    return None


def _skip_if_options_are_unknown(seen: JobSeen) -> None:
    """Raises `NotCovered` for a mismatch that an option which the oracle does not know may explain."""
    # A user who declares formulas has said what the job trains, so a mismatch is then a failure.
    if seen.declared.objective_file.of_tokens:
        return
    unknown = list(dict.fromkeys(event.option for event in seen.exact.trace.all(OptionRead)))
    if unknown and seen.declared.policy(policies.Launch).unknown != "inert" and not _evident_fault(seen):
        why = f"it is not the oracle's, which does not know {', '.join(unknown)}; if that has no part in it"
        raise NotCovered({"the gradient": f"{why}, --set launch.unknown=inert shows the failure"})


def _require_a_lawful_objective(seen: JobSeen, run: JobRun) -> tuple[TokenObjective, list[StepWeights]] | None:
    """Returns the first lawful objective that holds, with its steps. If none does, flags each step that is wrong."""
    assert run.options.objective is not None
    choices = list(product(lawful_objectives(run, run.options.objective, seen.declared), _possible_scales(run)))
    for objective, scales in choices:
        if (steps := steps_if_all_hold(run, objective, scales)) is not None:
            return objective, steps
    asked, scales = choices[0]
    broken = [weights for weights in compared_steps(run, asked, scales) if not weights.holds(run)]
    # An unknown option may well change the formula. A mere factor on every weight is far likelier a wrong divisor.
    if not gradient_blame.common_factor(broken[0]):
        _skip_if_options_are_unknown(seen)
    advice = gradient_blame.advice_for(seen, run, asked, scales)
    for weights in broken:
        with part(weights.step.number):
            flag(gradient_blame.wrong_weights(seen, run, weights, advice))
    return None


def _require_no_other_terms(seen: JobSeen, step: Step) -> None:
    """Requires that the tokens' weights explain the whole gradient of the parameters.

    A loss term that does not pass through the tokens, such as a penalty on the parameters, shows only here.
    """
    got, right = vectors(update.sum_of_passes(step), step.replayed_gradient)
    if (error := distance(got, right)) > _PARAMETER_TOLERANCE:
        _skip_if_options_are_unknown(seen)
        raise Violation(
            f"the gradient has a part that the tokens' weights do not explain, in step {step.number}",
            kind="other-terms",
            expected="the gradient of the tokens' log-probabilities, each times its weight",
            got=f"a relative error of {error:.2g}",
            evidence=Deviation((got - right) / max(float(right.norm()), 1e-30), _PARAMETER_TOLERANCE),
            blame=f"the loss has a further term, or a part of the model is cut off from the gradient. {OWN_OBJECTIVE}",
            line=step.loss_line,
        )


def _recipes_with_one_option_off(run: JobRun, recipe: TokenRecipe) -> Iterator[tuple[str, TokenRecipe]]:
    """Yields each setting that is switched on and could bear on this run, with the recipe that lacks it."""
    if recipe.kl_beta:
        yield "kl_beta", replace(recipe, kl_beta=0.0)
    low, high = recipe.clip_bounds
    if not run.is_on_policy:
        if math.isfinite(low):
            yield "clip_range", replace(recipe, clip_range=math.inf, clip_range_high=high - 1)
        if math.isfinite(high):
            yield "clip_range_high", replace(recipe, clip_range_high=math.inf)
        if math.isfinite(recipe.dual_clip):
            yield "dual_clip", replace(recipe, dual_clip=math.inf)
    least, most = recipe.correction_bounds
    for setting, bounds in [("correction_floor", (0.0, most)), ("correction_bounds", (least, math.inf))]:
        if recipe.correction != "none" and bounds != recipe.correction_bounds:
            yield setting, replace(recipe, correction_bounds=bounds)


def _unjudged(run: JobRun, objective: TokenObjective, steps: list[StepWeights]) -> dict[str, str]:
    """Returns what a pass under this objective does not show, such as options without which it would pass too."""
    scale_by_step = {weights.step.number: weights.scale for weights in steps}
    scales = [scale_by_step.get(step.number, 1.0) for step in run.steps]

    def holds_too(variant: TokenObjective) -> bool:
        return all(weights.share <= 1 for weights in compared_steps(run, variant, scales))

    unjudged = {}
    for setting, recipe in _recipes_with_one_option_off(run, objective.recipe):
        if holds_too(objective._replace(recipe=recipe)):
            unjudged[run.options.flag(setting)] = MOVES_NOTHING
    if objective.recipe.estimator == "gae" and math.isfinite(objective.recipe.value_clip_range):
        unjudged["the critic's clip"] = "the critic steps at its real rate, which moves no value that far"
    for formula in objective.formulas:
        if formula.terms and holds_too(objective._replace(formulas=objective.formulas.without(formula))):
            unjudged[label(formula)] = MOVES_NOTHING
    if objective.baseline != "mean":
        unjudged["the baseline"] = f"it is the group's {objective.baseline}, of which no option tells"
    if objective.recipe != run.options.objective:
        unjudged["the KL estimator"] = "it is k2, of which no option tells"
    return unjudged


def _reason_not_to_judge(seen: JobSeen) -> str:
    """Says why the oracle does not know the job's objective. The result is empty if it does."""
    options = seen.exact.options
    policy = seen.declared.policy(policies.Launch)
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
    if reason := _reason_not_to_judge(seen):
        if not (has_own_objective(seen) or formulas.changed_terms) and (fault := _evident_fault(seen)):
            with within(seen, seen.exact):
                raise fault
        raise NotCovered({"the gradient": reason})
    unjudged = {}
    share = 0.0
    for run in finished(seen):
        with within(seen, run):
            holding = _require_a_lawful_objective(seen, run)
            if run.is_exact and not run.options.further_terms:
                for step in run.steps:
                    with part(step.number):
                        _require_no_other_terms(seen, step)
            if holding is None:
                continue
            objective, steps = holding
            if run.is_exact and objective.recipe.estimator == "gae":
                require_the_critics_gradient(run, objective)
            if run is seen.exact:
                share = max((weights.share for weights in steps), default=0.0)
                unjudged = _unjudged(run, objective, steps)
    if further := seen.exact.options.further_terms:
        unjudged[further] = "that term does not pass through the tokens' weights"
    return Remark(share, f"the largest error of a token's weight is {share:.0%} of its tolerance", unjudged=unjudged)
