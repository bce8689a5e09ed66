"""What every stored model shares."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo

_LONGEST_TEXT = 4000


def plain(text: str) -> str:
    """One printable line, so that a trainer's text can steer no terminal, XML parser or CI runner."""
    line = text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
    if not line.isprintable():
        line = "".join(c if c.isprintable() else " " if c in "\n\t" else ascii(c)[1:-1] for c in line)
    # GitHub's runner obeys "##[" anywhere in a line.
    return line.replace("##[", "## [")


def _made_plain(value: object, info: ValidationInfo) -> object:
    """Where a record is validated with a function as its context, every text goes through that first."""
    if not isinstance(value, str):
        return value
    return plain(info.context(value) if info.context else value)


Plain = Annotated[str, BeforeValidator(_made_plain)]
Verbatim = Annotated[str, BeforeValidator(lambda value: plain(value) if isinstance(value, str) else value)]
"""For what the suite reads back, and so must stay as it is even where a short secret happens to look like it."""


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True, populate_by_name=True, validate_assignment=True)
