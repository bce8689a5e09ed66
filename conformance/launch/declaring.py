"""Words the advice that `launch.gradient` gives on declaring a formula, and the names of formulas in its messages.

A job whose gradient is not the oracle's may have changed its loss on purpose. The failure therefore tells the user how
to give the oracle that loss, in the same words for diffusion and for language jobs.
"""

from trainconform.contract.formulas import Formula
from trainconform.contract.objective_file import ObjectiveFile

MOVES_NOTHING = "on the tiny model it does not move the gradient"


def how_to_declare(objective_file: ObjectiveFile) -> str:
    if objective_file.file:
        return f"If that is meant, declare it in {objective_file.file}; see docs/own-objective.md"
    return (
        'If that is meant, write its formula in a file and add objective = "FILE.py" to the settings; '
        "see docs/own-objective.md"
    )


def with_how_to_declare(blame: str, objective_file: ObjectiveFile) -> str:
    return f"{blame}. {how_to_declare(objective_file)}" if blame else how_to_declare(objective_file)


def label(formula: Formula) -> str:
    return f"`{formula.name}` of {formula.file}"
