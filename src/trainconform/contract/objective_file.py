"""What the user's own file declares: formulas for the oracle to follow, and laws."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trainconform.contract.errors import BadFormula
from trainconform.contract.formulas import Formula


@dataclass(frozen=True)
class Formulas:
    """The declared formulas for one kind of sample. Without any, the oracle follows the suite's own."""

    declared: tuple[Formula, ...] = ()

    def __iter__(self) -> Iterator[Formula]:
        return iter(self.declared)

    def __bool__(self) -> bool:
        return bool(self.declared)

    @property
    def advantages(self) -> Formula | None:
        return next((formula for formula in self if formula.role == "advantages"), None)

    @property
    def terms(self) -> dict[str, Formula]:
        return {formula.terms[0]: formula for formula in self if formula.role == "term"}

    @property
    def changed_terms(self) -> set[str]:
        """The names of the terms that are replaced, added or weighted."""
        return {name for formula in self for name in formula.terms}

    def weights_of(self, term: str) -> list[Formula]:
        return [formula for formula in self if formula.role == "weight" and term in formula.terms]

    def without(self, *left_out: Formula | None) -> Formulas:
        return Formulas(tuple(formula for formula in self if formula not in left_out))


_KINDS = ("ScoredPair", "ScoredTokens", "NoisedSample")


def _is_annotated_with(formula: Formula, kind: str) -> bool:
    """The annotation may be the class or its name as a text, so its spelling is compared."""
    return bool(formula.terms) and kind in str(formula.parameters[0].annotation)


@dataclass(frozen=True)
class ObjectiveFile:
    """The file that the settings name as `objective`. If it has a `problem`, asking for its contents raises that."""

    file: str = ""
    """Its name, without the folder."""
    decorated: tuple[Formula, ...] = ()
    problem: str = ""
    load_again: Callable[[], ObjectiveFile] | None = field(default=None, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process cannot import the file's functions by name, so it loads the file itself."""
        return (self.load_again, ()) if self.load_again else (ObjectiveFile, (self.file, self.decorated, self.problem))

    def _contents(self) -> tuple[Formula, ...]:
        if self.problem:
            raise BadFormula(self.problem)
        return self.decorated

    def _formulas_for(self, kind: str) -> Formulas:
        """A formula without an annotation is for any kind of sample."""
        formulas = (formula for formula in self._contents() if formula.role != "law")
        return Formulas(
            tuple(
                formula
                for formula in formulas
                if _is_annotated_with(formula, kind) or not any(_is_annotated_with(formula, other) for other in _KINDS)
            )
        )

    @cached_property
    def of_pairs(self) -> Formulas:
        return self._formulas_for("ScoredPair")

    @cached_property
    def of_tokens(self) -> Formulas:
        return self._formulas_for("ScoredTokens")

    @cached_property
    def of_noised_samples(self) -> Formulas:
        """A term or a weight must be annotated, since one without is written for a pair of GRPO's."""
        formulas = self._formulas_for("NoisedSample")
        return Formulas(tuple(one for one in formulas if not one.terms or _is_annotated_with(one, "NoisedSample")))

    @property
    def advantages(self) -> Formula | None:
        """It is the same for every kind of sample."""
        return self.of_pairs.advantages

    @property
    def laws(self) -> Sequence[Callable[..., Any]]:
        return [formula.function for formula in self._contents() if formula.role == "law"]

    def without(self, *left_out: Formula | None) -> ObjectiveFile:
        return ObjectiveFile(self.file, tuple(formula for formula in self._contents() if formula not in left_out))

    @property
    def has_formulas(self) -> bool:
        return any(formula.role != "law" for formula in self.decorated)


NO_OBJECTIVE_FILE = ObjectiveFile()
"""For settings that name no file."""
