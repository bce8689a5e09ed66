"""The decorators with which users declare their own advantages, weights, loss terms and laws as plain functions.

The oracle uses these functions in place of its own formulas, so that a job with a new loss can still have its gradient
checked. Users import the decorators from `trainconform.objective`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

from trainconform.contract.context import temporarily_set

POLICY, KL, ENTROPY = "policy", "KL", "entropy"
"""The names of the suite's own loss terms."""

Role = Literal["advantages", "weight", "term", "law"]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Formula:
    """A user's decorated function, with its role in the objective. It can still be called like the plain function."""

    role: Role
    function: Callable[..., Any]
    terms: tuple[str, ...] = ()
    """For a term, its name. For a weight, the names of the terms that it multiplies."""

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.function(*arguments, **named)

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @property
    def path(self) -> str:
        return str(inspect.unwrap(self.function).__code__.co_filename)

    @property
    def file(self) -> str:
        return Path(self.path).name

    @property
    def place(self) -> str:
        """Where the function is defined, as in "objective.py:12"."""
        return f"{self.file}:{inspect.unwrap(self.function).__code__.co_firstlineno}"

    def takes(self, name: str) -> bool:
        """Returns whether the function has a parameter of this name after its first."""
        return any(declared.name == name for declared in self.parameters[1:])


_COLLECTED: ContextVar[list[Formula] | None] = ContextVar("collected", default=None)


@contextmanager
def collecting() -> Iterator[list[Formula]]:
    """Yields a list to which every function that is decorated within the block is added."""
    collected: list[Formula] = []
    with temporarily_set(_COLLECTED, collected):
        yield collected


def _declare(role: Role, function: object, terms: tuple[str, ...] = ()) -> Formula:
    # With two decorators on one function, the outer one is given what the inner one made.
    plain = function.function if isinstance(function, Formula) else function
    if not inspect.isfunction(plain):
        raise TypeError(f"@{role} belongs on a plain function, and was given {function!r}")
    formula = Formula(role, plain, terms)
    if (collected := _COLLECTED.get()) is not None:
        collected.append(formula)
    return formula


def advantages(function: Callable[..., Any]) -> Formula:
    """Declares the function from the rewards of one group to their advantages.

    That function may also have the parameters `rollout`, which gets the rewards of all groups, and `spread`, which gets
    the divisor that the job's options ask for.
    """
    return _declare("advantages", function)


@overload
def weight(function: Callable[..., Any], /) -> Formula: ...


@overload
def weight(*terms: str) -> Callable[[Callable[..., Any]], Formula]: ...


def weight(*arguments: Any) -> Formula | Callable[[Callable[..., Any]], Formula]:
    """Declares a factor on the policy term of one sample, or on the terms that are named. It carries no gradient."""
    if len(arguments) == 1 and callable(arguments[0]):
        return _declare("weight", arguments[0], (POLICY,))
    if not all(isinstance(name, str) for name in arguments):
        raise TypeError('@weight takes the names of terms, as in @weight("policy", "KL")')
    return lambda function: _declare("weight", function, arguments or (POLICY,))


def term(name: str) -> Callable[[Callable[..., Any]], Formula]:
    """Declares a loss term of one sample. It replaces the suite's term of that name, or else is added."""
    if not (isinstance(name, str) and name):
        raise TypeError('@term needs the name of the term, as in @term("policy")')
    return lambda function: _declare("term", function, (name,))


def law(function: Function) -> Function:
    """Declares a law of your own over a job's trace."""
    _declare("law", function)
    return function
