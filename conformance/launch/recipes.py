"""Judges a launch that was run from its rewards to its optimizer."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from trainconform.conformance.judging.batch import Batch
from trainconform.conformance.judging.expected import closest
from trainconform.conformance.judging.sequences import require_steps
from trainconform.conformance.judging.update import ExpectedOfActor, require_actor, require_critic
from trainconform.conformance.launch.declaring import MOVES_NOTHING, label, with_how_to_declare
from trainconform.contract.observation import Update
from trainconform.contract.policies import Declared, Objective
from trainconform.contract.raised import Raised
from trainconform.contract.recipe_launcher import RecipeSeen
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.fixtures.engine.trial import NotReached, Remark, Violation, holds, part

# An option counts as judged only if switching it off moves the gradient by at least this many tolerances.
_LEAST_EFFECT = 10
_TERMS = ("kl_beta", "entropy_bonus", "reward_kl_beta", "temperature", "gamma", "gae_lambda", "correction_bounds")
_OFF_POLICY = ("clip_range", "clip_range_high", "dual_clip")


def require_an_end(seen: RecipeSeen) -> None:
    if isinstance(seen.outcome, Raised):
        summary = "the launch does not finish its first batch"
        raise Violation(summary, kind="dies", got=seen.outcome, line=seen.outcome.line)


def _update(seen: RecipeSeen) -> Update:
    if isinstance(seen.outcome, Raised):
        raise NotReached
    return seen.outcome


def require_no_deadlock(seen: RecipeSeen) -> None:
    if isinstance(raised := seen.outcome, Raised) and raised.kind == "a deadlock":
        summary, expected = f"deadlock at {raised.message}", "every rank in the same collective"
        raise Violation(summary, kind="deadlock", expected=expected, got="a job that hangs", line=raised.line)
    _update(seen)


def require_each_sequence_once(seen: RecipeSeen) -> None:
    for trained in _update(seen).trained:
        require_steps(trained)


def _without(setting: str, recipe: TokenRecipe) -> TokenRecipe:
    """Gives the recipe with this setting switched off.

    A separate upper clip range is set to the lower one, since it is judged only if the two can be told apart.
    """
    high = recipe.clip_bounds[1] - 1
    if setting == "clip_range_high":
        is_its_own = math.isfinite(recipe.clip_range) and not math.isclose(high, recipe.clip_range)
        return replace(recipe, clip_range_high=recipe.clip_range if is_its_own else math.inf)
    off: dict[str, Any] = {setting: getattr(TokenRecipe(), setting)}
    return recipe if getattr(recipe, setting) == off[setting] else replace(recipe, clip_range_high=high, **off)


def _has_no_visible_effect(setting: str, batch: Batch, declared: Declared) -> bool:
    """Whether the setting is on, and yet moves no step's gradient by enough to be judged."""
    if (recipe := _without(setting, batch.recipe)) == batch.recipe:
        return False
    return _trains_alike(batch, Batch(replace(batch.update, recipe=recipe), declared))


def _trains_alike(batch: Batch, without: Batch) -> bool:
    seen = batch.update.actor
    return all(
        ExpectedOfActor(batch, seen, step).compare(ExpectedOfActor(without, seen, step).exact).share < _LEAST_EFFECT
        for step in reversed(range(len(seen.steps)))
    )


def _hint_for_gspo(update: Update, declared: Declared) -> str:
    """Suggests a declaration if the gradient is right for GSPO as a mean over sequences.

    GSPO was published in that form, and some trainers keep to it whatever their options say.
    """
    if update.recipe.surrogate != "gspo" or update.recipe.aggregation == "sequence-mean":
        return ""
    policy = declared.policy(Objective).model_copy(update={"gspo_aggregation": "sequence-mean"})
    batch = Batch(update, replace(declared, policies={**declared.policies, Objective: policy}))
    would_hold = holds(lambda: require_actor(batch, ""))
    return " (it would be with --set objective.gspo_aggregation=sequence-mean)" * would_hold


def require_gradients(seen: RecipeSeen, declared: Declared) -> Remark:
    batch = Batch(_update(seen), declared)

    def advise(violation: Violation) -> None:
        violation.blame = with_how_to_declare(violation.blame, declared.own)

    with part(amend=advise):
        remarks = [require_actor(batch, f"the gradient is not the oracle's{_hint_for_gspo(batch.update, declared)}")]
    if batch.recipe.estimator == "gae":
        remarks.append(require_critic(batch, "the critic's gradient is not the oracle's"))
    # In a job of one step every ratio is 1, so its clip settings cannot matter.
    settings = (*_TERMS, *(_OFF_POLICY if len(batch.update.actor.steps) > 1 else ()))
    unjudged = [seen.flags[setting] for setting in settings if _has_no_visible_effect(setting, batch, declared)]
    for formula in (formula for formula in batch.formulas if formula.terms):
        if _trains_alike(batch, Batch(batch.update, replace(declared, own=declared.own.without(formula)))):
            unjudged.append(label(formula))
    return closest(remarks)._replace(unjudged=dict.fromkeys(unjudged, MOVES_NOTHING))
