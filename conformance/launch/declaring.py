"""What a launch's gradient law tells the user about declared formulas."""

from trainconform.contract.formulas import Formula
from trainconform.contract.objective_file import ObjectiveFile

MOVES_NOTHING = "on the tiny model it does not move the gradient"


def how_to_declare(own: ObjectiveFile) -> str:
    if own.file:
        return f"If that is meant, declare it in {own.file}; see docs/own-objective.md"
    return (
        'If that is meant, write its formula in a file and add objective = "FILE.py" to the settings; '
        "see docs/own-objective.md"
    )


def with_how_to_declare(blame: str, own: ObjectiveFile) -> str:
    return f"{blame}. {how_to_declare(own)}" if blame else how_to_declare(own)


def label(formula: Formula) -> str:
    return f"`{formula.name}` of {formula.file}"
