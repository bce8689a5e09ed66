"""Keeps a model in fp64 throughout its forward, so that the oracle's exact run has no fp32 rounding in it.

Every tolerance is measured from that run, so rounding in it would blur all comparisons. This is a file of its own
because it needs torch at import, which the rest of the oracle puts off until a model runs.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def _fp64_for_fp32(value: object) -> object:
    return torch.float64 if value is torch.float32 else value


class NoDowncast(TorchFunctionMode):
    """Turns each cast to fp32 into a cast to fp64.

    Norms, RoPE and timestep embeddings cast to fp32 inside, which would leave 3e-6 of error.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.float:
            return args[0].double()
        if func is torch.Tensor.to:
            args = tuple(map(_fp64_for_fp32, args))
        return func(*args, **{name: _fp64_for_fp32(value) for name, value in (kwargs or {}).items()})
