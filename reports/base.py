"""Defines the base class and the text types of the pydantic models that reports and results are stored in.

A report quotes the trainer's own messages, so each text is sanitised when it is assigned to a field.
"""

from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo

_LONGEST_TEXT = 4000


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character in "\n\t" else ascii(character)[1:-1]


def plain(text: str) -> str:
    """Makes a text one printable line, so that it cannot control a terminal, an XML parser or a CI runner."""
    line = text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
    if not line.isprintable():
        line = "".join(map(_printable, line))
    # GitHub's runner reads "##[" anywhere in a line as the start of a command.
    return line.replace("##[", "## [")


def first_few(names: Iterable[str], most: int) -> str:
    """Lists the distinct names, as in "a, b and 7 more"."""
    names = list(dict.fromkeys(names))
    return ", ".join(names) if len(names) <= most + 1 else f"{', '.join(names[:most])} and {len(names) - most} more"


def _sanitise_field(value: object, info: ValidationInfo) -> object:
    """Sanitises a text. If pydantic's validation context is a function that hides secrets, it is applied first."""
    if not isinstance(value, str):
        return value
    return plain(info.context(value) if info.context else value)


Plain = Annotated[str, BeforeValidator(_sanitise_field)]
"""A text for people to read. It is sanitised, and secrets can be removed from it."""
Verbatim = Annotated[str, BeforeValidator(lambda value: plain(value) if isinstance(value, str) else value)]
"""A text that a later run must read back, such as the hash of a known failure.

It is sanitised, but secrets are not removed, since a short secret could match part of it by chance.
"""


class Record(BaseModel):
    """A model that validates every assignment, so that a text which is set later is sanitised too."""

    model_config = ConfigDict(defer_build=True, populate_by_name=True, validate_assignment=True)
