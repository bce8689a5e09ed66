"""Calls a user's formula and checks its result, so that a mistake in it is never taken for the trainer's.

A formula is a loss term, a weight or an advantage that the user has declared, and it becomes part of the oracle. If it
raises, or returns a wrong shape or NaN, the user gets a `BadFormula` that names its line, and not a failed law.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

from trainconform.contract.errors import BadFormula, shortened
from trainconform.contract.formulas import Formula
from trainconform.contract.lazy import torch
from trainconform.objective import NoisedSample, ScoredPair, ScoredTokens

Sample = ScoredPair | ScoredTokens | NoisedSample
_MOST_CHARACTERS = 160


def place_of(error: BaseException, path: str) -> str:
    """Returns the last line of the file `path` that the error passed through, as in "objective.py:12", if any."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    if isinstance(error, SyntaxError) and error.filename == path:
        lines.append(error.lineno)
    return f"{Path(path).name}:{lines[-1]}" if lines else ""


def _bad_formula(formula: Formula, what: str, place: str = "") -> BadFormula:
    return BadFormula(f"{place or formula.place}: the formula `{formula.name}` {what}")


@contextmanager
def _blaming_the_formula(formula: Formula) -> Iterator[None]:
    """Turns whatever is raised inside into a `BadFormula` that names the user's line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        what = f"raised {type(error).__name__}: {error}"
        if isinstance(error, AttributeError) and isinstance(error.obj, ScoredPair | ScoredTokens):
            other_kind = ScoredTokens if isinstance(error.obj, ScoredPair) else ScoredPair
            if hasattr(other_kind, error.name or ""):
                what += f"; if it is meant for a {other_kind.__name__} alone, annotate its argument so"
        raise _bad_formula(formula, what, place_of(error, formula.path)) from None


def _described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of {value.dtype} and shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _tensors(sample: Sample) -> dict[str, Any]:
    return {name: value for name, value in sample._asdict().items() if isinstance(value, torch.Tensor)}


def _copied(sample: Sample) -> Sample:
    """Copies the sample's tensors, since the oracle uses them again and a formula may change them in place."""
    copy = sample._replace(**{name: tensor.clone() for name, tensor in _tensors(sample).items()})
    return copy._replace(base_mean=lambda: sample.base_mean().clone()) if isinstance(sample, ScoredPair) else copy  # type: ignore[call-arg]


def _require_finite(formula: Formula, values: Sequence[torch.Tensor], what: str, sample: Sample) -> None:
    """Raises if finite inputs gave values that are not. Inputs that are not finite are the trainer's fault."""
    if all(value.isfinite().all() for value in values):
        return
    if all(tensor.isfinite().all() for tensor in [*_tensors(sample).values(), sample.ratio]):
        where = f" at timestep {float(sample.timestep):g}" if not isinstance(sample, ScoredTokens) else ""
        advantage = float(sample.advantage.flatten()[0])
        raise _bad_formula(formula, f"{what} NaN or infinite{where}, for a sample with the advantage {advantage:.3g}")


def declared_term(formula: Formula, sample: Sample) -> torch.Tensor:
    """Returns the loss of a user's term, once its shape, its values and its gradient have been checked."""
    with _blaming_the_formula(formula):
        loss = formula(_copied(sample))
    if not (isinstance(loss, torch.Tensor) and loss.is_floating_point() and loss.shape == sample.log_prob.shape):
        wanted = f"a float tensor in the shape of `log_prob`, which is {tuple(sample.log_prob.shape)}"
        raise _bad_formula(formula, f"returned {_described(loss)}, and a term must return {wanted}")
    _require_finite(formula, [loss], "is", sample)
    inputs = [tensor for tensor in _tensors(sample).values() if tensor.requires_grad]
    if not (inputs and loss.requires_grad):
        # A term may be a constant for some samples, and must be differentiable even so.
        return loss + 0 * sample.log_prob
    with _blaming_the_formula(formula):
        slopes = torch.autograd.grad(loss.sum(), inputs, retain_graph=True, materialize_grads=True)
    _require_finite(formula, slopes, "has a gradient that is", sample)
    return loss + 0 * sample.log_prob


def declared_weight(formula: Formula, sample: Sample) -> torch.Tensor:
    """Returns the factor that a user's weight puts on a term. No gradient flows through it."""
    with _blaming_the_formula(formula), torch.no_grad():
        factor = formula(_copied(sample))
    if isinstance(factor, Real):
        factor = sample.log_prob.new_tensor(float(factor))
    if not (isinstance(factor, torch.Tensor) and factor.shape in ((), sample.log_prob.shape)):
        wanted = "one number"
        if isinstance(sample, ScoredTokens):
            wanted += ", or a tensor with one for each token"
        raise _bad_formula(formula, f"returned {_described(factor)}, and a weight must return {wanted}")
    _require_finite(formula, [factor], "is", sample)
    return factor.detach().to(sample.log_prob)


def declared_advantages(formula: Formula, rewards: Sequence[float], further: dict[str, Any]) -> list[float]:
    """Returns a user's advantages for one group. `further` holds the formula's other arguments."""
    named = {name: torch.tensor(value, dtype=torch.float64) for name, value in further.items()}
    with _blaming_the_formula(formula):
        values = formula(torch.tensor(rewards, dtype=torch.float64), **named)
    if not (isinstance(values, torch.Tensor) and values.shape == (len(rewards),)):
        wanted = f"a tensor with one advantage for each of the {len(rewards)} rewards"
        raise _bad_formula(formula, f"returned {_described(values)}, and must return {wanted}")
    given = [torch.tensor(rewards), *named.values()]
    if not values.isfinite().all() and all(tensor.isfinite().all() for tensor in given):
        shown = shortened(", ".join(f"{reward:g}" for reward in rewards), _MOST_CHARACTERS)
        raise _bad_formula(formula, f"is NaN or infinite for the rewards {shown}")
    return [float(value) for value in values.tolist()]
