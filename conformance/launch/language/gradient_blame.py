"""Explains a step of a language job whose token weights are not those of its objective, and advises what to declare.

A bare mismatch would not tell the user of `launch.gradient` what to fix. This file looks for a simple cause, such as
one factor on every weight, and names the token that is furthest off. As the change may be meant, it also looks for a
setting under which the job would pass.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from trainconform.conformance.judging import blame
from trainconform.conformance.judging.tolerance import DRIFTS, best_factor
from trainconform.conformance.launch.declaring import how_to_declare
from trainconform.conformance.launch.language.runs import quoted
from trainconform.conformance.launch.language.step_weights import StepWeights, steps_if_all_hold
from trainconform.contract.language_job import JobRun, JobSeen, Step
from trainconform.contract.lazy import torch
from trainconform.fixtures.comparisons.closeness import distance
from trainconform.fixtures.jobs import sentences
from trainconform.fixtures.jobs.language.expected import RELATIVE_TOLERANCE, TokenObjective, masks_truncated
from trainconform.fixtures.jobs.language.painting import painted
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.trial import Violation

# A fit of the terms explains the weights if it leaves less than this share of them over.
_EXPLAINED = 1e-4
# The policies that are tried on a job that fails, with the value that would be declared.
_DECLARABLE = (("objective.gspo_aggregation", "sequence-mean"),)
# These are tried too if the job uses no known library, whose options would have settled them.
_DECLARABLE_WITHOUT_A_LIBRARY = (
    ("advantages.std", "population"),
    ("advantages.std", "none"),
    ("advantages.std_scope", "batch"),
    ("objective.denominator", "micro-batch"),
)


def common_factor(weights: StepWeights) -> str:
    """Names the factor on every weight, if that is all that is wrong."""
    got, right = weights.got_and_right()
    factor = best_factor(got, right) if right.any() else 1.0
    if not math.isclose(factor, 1, rel_tol=1e-3) and distance(got, factor * right) < 1e-3:
        return f"every token weighs {factor:.3g} times what it should"
    return ""


def _odd_terms(weights: StepWeights) -> str:
    """Names the terms that have a wrong factor, if that is all that is wrong."""
    terms = [
        blame.Term(f"the {name} term", torch.cat([sample.by_term[name] for sample in weights.samples]), 1.0)
        for name in weights.samples[0].by_term
    ]
    got, _ = weights.got_and_right()
    fitted = blame.fit(got, {}, {}, "token", terms)
    return fitted.describe() if fitted and fitted.odd_terms and fitted.weights.residual < _EXPLAINED else ""


def _odd_clause(seen: JobSeen, step: Step, asked: str) -> str:
    """Returns a clause in the description of what the job was seen to train that may explain this step's mismatch.

    `asked` describes what the options ask for, so a clause that it has too is no suspect.
    """
    unremarkable = {*sentences.clauses(asked), sentences.ON_POLICY, *sentences.UNKNOWN}
    is_on_policy = all(map(step.is_on_policy, step.trained))
    for clause in sentences.clauses(seen.objective):
        # Off policy only the ratio's clause can be to blame, and on policy only the others.
        is_about_the_ratio = "ratio" in clause.partition("(")[0]
        if clause not in unremarkable and is_about_the_ratio != is_on_policy:
            return clause
    return ""


def _worst_token(run: JobRun, weights: StepWeights) -> str:
    """Describes the token whose weight is furthest off."""
    worst = max(weights.samples, key=lambda sample: float((weights.got(sample) - sample.weights).abs().max()))
    if weights.token_shares(worst).max() <= 1 or distance(*weights.got_and_right()) < 1e-6:
        # The largest error is a lawful one, so the fault is in a small weight or in an entropy's weight.
        worst = max(weights.samples, key=lambda sample: float(weights.token_shares(sample).max()))
    trained = worst.trained
    sample = trained.sample
    index = int(weights.token_shares(worst).argmax())
    weight = float(weights.got(worst)[index])
    if abs(weight - worst.weights[index]) <= worst.tolerance[index]:
        entropy = float(trained.entropy_weights[index])
        return f"the entropy of {sample} weighs {entropy:.3g}, and should weigh {float(worst.entropy[index]):.3g}"
    assert sample.old_log_probs is not None
    ratio = math.exp(trained.log_probs[index] - sample.old_log_probs[index])
    token = sample.tokens[sample.sampled_indices[index]]
    subject = f"{quoted(run, [token])} in {sample} (advantage {worst.advantage:.3g}, ratio {ratio:.3g})"
    return f"{subject} weighs {weight:.4g}, and should weigh {float(worst.weights[index]):.4g}"


def wrong_weights(seen: JobSeen, run: JobRun, weights: StepWeights, advice: str) -> Violation:
    assert run.options.objective is not None
    step = weights.step
    asked = sentences.of_recipe(run.options.objective, seen.declared, is_on_policy=run.is_on_policy)
    if masks_truncated(run, seen.declared):
        asked = sentences.joined([*sentences.clauses(asked), sentences.WITHOUT_TRUNCATED])
    # The sentence on what the job trains was fitted to the exact run, and says nothing of any other.
    clause = _odd_clause(seen, step, asked) if run is seen.exact else ""
    if seen.declared.objective_file.of_tokens:
        authority = f"the options and {seen.declared.objective_file.file}"
        cause = common_factor(weights) or _odd_terms(weights) or clause
    else:
        authority = "the options"
        cause = clause or common_factor(weights)
    summary = f"step {step.number} trains another objective than {authority} say"
    got, right = weights.got_and_right()
    scale = max(float(right.norm()), float(got.norm()), 1e-30)
    return Violation(
        f"{summary}: {cause}" if cause else summary,
        kind="gradient",
        expected=asked,
        got=seen.objective,
        evidence=Deviation(
            (got - right) / scale, RELATIVE_TOLERANCE, DRIFTS[run.precision], is_coarse=not run.is_exact
        ),
        blame=f"{_worst_token(run, weights)}. {advice}",
        line=step.loss_line,
        figures=[painted(run, step, {sample.trained: sample.weights / weights.scale for sample in weights.samples})],
    )


def _with_policy(objective: TokenObjective, key: str, value: str) -> TokenObjective:
    """Returns the objective as it would be under `--set key=value`."""
    contract, _, name = key.partition(".")
    if contract == "advantages":
        return objective._replace(advantages=objective.advantages.model_copy(update={name: value}))
    return objective._replace(terms=objective.terms.model_copy(update={name: value}))


def advice_for(seen: JobSeen, run: JobRun, objective: TokenObjective, scales: Sequence[float]) -> str:
    """Names a policy under which the run would pass, or else says how to declare a formula."""
    declarable = _DECLARABLE if run.library else (*_DECLARABLE, *_DECLARABLE_WITHOUT_A_LIBRARY)
    for key, value in declarable:
        if steps_if_all_hold(run, _with_policy(objective, key, value), scales) is not None:
            return f"If that is meant, declare it with --set {key}={value}"
    if not run.library and len(run.samples[0].rewards) > 1 and not run.options.reward_weights:
        return f"If its rewards are weighted, give `job.reward-weights`. {how_to_declare(seen.declared.objective_file)}"
    return how_to_declare(seen.declared.objective_file)
