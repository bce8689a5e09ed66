"""Sets a context variable for the length of a `with` block.

The suite uses such variables to tell code far down the call stack about its caller, as when the decorators in
`formulas.py` must know which list to add to. The old value is restored even if the block raises.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Value = TypeVar("Value")


@contextmanager
def temporarily_set(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
