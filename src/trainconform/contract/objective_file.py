"""The contents of a user's objective file: the formulas that the oracle is to follow, and the user's own laws.

One file may serve diffusion and language jobs, so this module picks out the formulas for each kind of sample.
`fixtures/sweeps/objective_file.py` loads the file.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trainconform.contract.errors import BadFormula
from trainconform.contract.formulas import Formula


@dataclass(frozen=True)
class Formulas:
    """The user's formulas for one kind of sample. Where there are none, the oracle follows the suite's own."""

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
"""The types in `scored.py`. A formula says which one it is for by annotating its first parameter."""


def _is_annotated_with(formula: Formula, kind: str) -> bool:
    """Compares the annotation's spelling, since the annotation may be the class or its name as a string."""
    return bool(formula.terms) and kind in str(formula.parameters[0].annotation)


@dataclass(frozen=True)
class ObjectiveFile:
    """The file that the settings name as `objective`."""

    file: str = ""
    """The file's name, without the folder."""
    decorated: tuple[Formula, ...] = ()
    """Every decorated function in the file, including laws."""
    problem: str = ""
    """Why the file is invalid, if it is. Asking for its contents then raises `BadFormula`."""
    load_again: Callable[[], ObjectiveFile] | None = field(default=None, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a call that loads the file again, since another process cannot import its functions by name."""
        return (self.load_again, ()) if self.load_again else (ObjectiveFile, (self.file, self.decorated, self.problem))

    def _contents(self) -> tuple[Formula, ...]:
        if self.problem:
            raise BadFormula(self.problem)
        return self.decorated

    def _formulas_for(self, kind: str) -> Formulas:
        """Returns the formulas that are annotated with this kind of sample, or with no kind at all."""
        formulas = (formula for formula in self._contents() if formula.role != "law")
        return Formulas(
            tuple(
                formula
                for formula in formulas
                if _is_annotated_with(formula, kind)
                or not any(_is_annotated_with(formula, any_kind) for any_kind in _KINDS)
            )
        )

    @cached_property
    def of_pairs(self) -> Formulas:
        """The formulas for a diffusion model's denoising steps, as GRPO trains on them."""
        return self._formulas_for("ScoredPair")

    @cached_property
    def of_tokens(self) -> Formulas:
        """The formulas for a language model's sequences."""
        return self._formulas_for("ScoredTokens")

    @cached_property
    def of_noised_samples(self) -> Formulas:
        """The formulas for noised samples.

        A term or weight without an annotation is meant for GRPO, and is left out.
        """
        formulas = self._formulas_for("NoisedSample")
        return Formulas(
            tuple(formula for formula in formulas if not formula.terms or _is_annotated_with(formula, "NoisedSample"))
        )

    @property
    def advantages(self) -> Formula | None:
        """The formula for the advantages, which is the same for every kind of sample."""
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
