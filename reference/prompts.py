"""Says what a K-repeat sampler must draw, and which settings it must refuse.

Such a sampler gives each of W ranks a batch of B prompts, so that each prompt that is drawn comes k times in all.

The k samples of a prompt form its group, within which GRPO compares rewards. Any random draw is right, so the `prompts`
laws get only counts from here.
"""

import math

from trainconform.contract.cases.samples import PromptsCase
from trainconform.contract.policies import Prompts
from trainconform.reference.objection import Objection


def batches(case: PromptsCase, policy: Prompts) -> int:
    """Returns the fewest batches in which every group of repeats is whole."""
    if policy.span == "one-batch" or case.repeats < 1:
        return 1
    slots = case.batch_size if policy.placement == "one-rank" else case.ranks * case.batch_size
    return case.repeats // math.gcd(case.repeats, slots)


def distinct_prompts(case: PromptsCase, policy: Prompts) -> int:
    return batches(case, policy) * case.ranks * case.batch_size // case.repeats


def may_come_twice(case: PromptsCase, policy: Prompts) -> int:
    """Returns how many prompts one draw may hold twice.

    A draw that runs past the data's end goes on in a new order, which may begin with prompts that are already drawn.
    """
    drawn = distinct_prompts(case, policy)
    before_the_end = case.prompts - case.epoch * drawn % case.prompts
    return max(0, min(before_the_end, drawn - before_the_end)) if policy.at_end == "wrap" else 0


def bad_repeats(case: PromptsCase, policy: Prompts) -> Objection | None:
    """Returns why the sampler must refuse this k, if it must."""
    if case.repeats < 1:
        return Objection("no-repeats", "k below 1")
    if case.repeats < policy.min_repeats:
        return Objection("few-repeats", f"k below {policy.min_repeats}")
    if policy.span == "batches":
        return None
    if case.ranks * case.batch_size % case.repeats:
        return Objection("ragged-batch", "a k that does not divide W·B")
    if policy.placement == "one-rank" and case.batch_size % case.repeats:
        return Objection("ragged-rank", "a k that does not divide B")
    return None


def forbidden(case: PromptsCase, policy: Prompts) -> Objection | None:
    """Returns why the sampler must refuse these settings, if it must."""
    if objection := bad_repeats(case, policy):
        return objection
    if case.prompts < distinct_prompts(case, policy):
        return Objection("few-prompts", "fewer prompts than one batch needs")
    return None
