"""Builds the `unless` argument of a law that applies only under some declared policies.

Some laws make no sense for some correct trainers, as `split.layout` for one that declares any layout. Such a law is
ruled out, and the report gives the reason.
"""

from collections.abc import Callable

from trainconform.contract.policies import Declared, SomePolicy


def only_where(
    kind: type[SomePolicy], applies: Callable[[SomePolicy], bool], otherwise: str
) -> Callable[[Declared], str | None]:
    """Rules a law out, with `otherwise` as the reason, where `applies` is false for the trainer's policy."""
    return lambda declared: None if applies(declared.policy(kind)) else otherwise
