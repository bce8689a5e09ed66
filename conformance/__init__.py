"""The laws, which are the suite's checks. docs/laws.md lists them, and has a glossary.

Each `test_*.py` holds the laws of one contract, which is one step of a trainer's data path. `judging/` has the
comparisons that they share, and `launch/` the bodies of the laws that judge a whole job. Each law is also a pytest
test, and users read its docstring: what must hold, what a breach costs in training, and its usual cause.

A law never calls the trainer. A probe, which `@law` names after the law's id, has done so for many inputs (cases). The
law gets each as a `Trial`: the case, the trainer's answer, and its declared policies, which are its choices on points
where correct trainers differ. The law compares that answer with the oracle's, from `reference/`, and replies so:

- `relevant(condition)` skips the case unless the condition is true.
- Raising a `Violation` fails the case. `flag` does too, but lets the law go on to find further violations.
- Returning passes the case, perhaps with a `Remark` for the report, such as the largest error.

A violation's `kind` and `evidence` go into a pin, by which users mark a failure as known, so they must not change. A
pair is one denoising step of one diffusion sample: a latent, and the latent that followed it.
"""

from importlib import import_module
from types import ModuleType

from trainconform.contract.laws import REGISTRY, Law
from trainconform.contract.policies import CONTRACTS


def modules() -> list[ModuleType]:
    """Imports each contract's file, which registers its laws."""
    return [import_module(f"{__name__}.test_{contract}") for contract in CONTRACTS]


def all_laws() -> dict[str, Law]:
    """Returns every law by its id, in the order of the data path."""
    modules()
    order = list(CONTRACTS)
    return {law.id: law for law in sorted(REGISTRY.values(), key=lambda law: order.index(law.contract))}
