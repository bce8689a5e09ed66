"""Builds the `unless` argument of a law that applies only under some declared policies."""

from collections.abc import Callable

from trainconform.contract.policies import Declared, SomePolicy


def only_where(
    kind: type[SomePolicy], applies: Callable[[SomePolicy], bool], otherwise: str
) -> Callable[[Declared], str | None]:
    """Rules a law out, with `otherwise` as the reason, where `applies` is false for the trainer's policy."""
    return lambda declared: None if applies(declared.policy(kind)) else otherwise
