"""Which settings a K-repeat sampler can serve."""

from trainconform.contract.cases.samples import PromptsCase
from trainconform.contract.policies import Prompts


def distinct_prompts(case: PromptsCase) -> int:
    return case.ranks * case.batch_size // case.repeats


def bad_repeats(case: PromptsCase, policy: Prompts) -> str | None:
    if case.repeats < policy.min_repeats:
        return f"k below {policy.min_repeats}"
    if case.ranks * case.batch_size % case.repeats:
        return "a k that does not divide W·B"
    if policy.placement == "one-rank" and case.batch_size % case.repeats:
        return "a k that does not divide B"
    return None


def forbidden(case: PromptsCase, policy: Prompts) -> str | None:
    if objection := bad_repeats(case, policy):
        return objection
    return "fewer prompts than one batch needs" if case.prompts < distinct_prompts(case) else None
