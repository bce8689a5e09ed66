"""The base class of adapters. An adapter is the small layer through which the suite calls one particular trainer.

Trainers differ in their functions and data types. The adapter hides that, so that one set of laws can judge them all.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainconform.contract.policies import CONTRACTS, Policy


class Adapter:
    """Translates cases into a trainer's types, calls its real code, and translates the answer back.

    Import the trainer inside the methods: by then `source` is on `sys.path` and the stand-ins are
    in place. The methods of each contract are in `trainconform.protocols`.
    """

    name: str = ""
    """The trainer's name in reports. Defaults to the name of the class."""

    contracts: Sequence[str] = ()
    """The contracts (groups of laws, such as "packing") that the trainer claims. Each needs its methods."""

    policies: Sequence[Policy] = ()
    """The choices that differ from the defaults. If a contract has several, each with its `mode`, all are run."""

    packages: Sequence[str] = ()
    """Importable packages or modules that hold the trainer's code. With a `source`, they must come from it."""

    stand_ins: Sequence[str] = ()
    """Modules that the trainer imports but its data path never uses. Stubs replace them and their submodules."""

    refusals: Sequence[type[Exception]] = ()
    """The exception types with which the trainer rejects an input, besides `ValueError` and `AssertionError`."""

    assumes_cuda: bool = False
    """Whether the trainer hard-codes CUDA, so that the suite must redirect those calls to the CPU."""

    forced_off: Sequence[str] = ()
    """The trainer's options that the adapter switches off, which the report lists as not covered."""

    mode: str = "default"
    """The name of the mode that is being judged. The suite sets it before each call."""

    source: Path | None = None
    """The trainer's checkout, or None for an installed package."""

    def __init__(self, source: str | os.PathLike[str] | None = None) -> None:
        if source is not None:
            self.source = Path(source).resolve()

    def policies_for(self, contract: str) -> Sequence[Policy]:
        """Returns one policy for each mode of a contract. Override this to detect a policy from the trainer."""
        return [policy for policy in self.policies if policy.contract == contract] or [CONTRACTS[contract]()]

    @property
    def root(self) -> Path:
        """The trainer's folder: `source`, or else the folder that holds the installed package."""
        return Path(self._host().root)

    def patch(self, owner: Any, name: str, value: Any, *, why: str) -> None:
        """Replace an attribute until the current checks end. The report lists it as a shim."""
        self._host().patch(owner, name, value, why)

    def load(self, file: str | os.PathLike[str], name: str) -> Any:
        """Load one class or function, and only what it needs, from a file that cannot be imported.

        A relative path counts from `root`.
        """
        return self._host().load(Path(file), name)

    def _host(self) -> Any:
        try:
            return vars(self)["_active_host"]
        except KeyError:
            raise RuntimeError("root, patch() and load() work only while the suite calls the adapter") from None
