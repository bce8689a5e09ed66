"""Simulates a GPU by marking storages. Everything is computed on the CPU, and what CUDA would refuse is refused.

It finds tensors in the wrong place. It says nothing of kernels, streams, autocast or NCCL, and does not see
into a backward pass or another process, so no report is ever made under it.
"""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_ON_THE_GPU = {"device": GPU, "is_cuda": True, "is_cpu": False, "get_device": 0}
# The result lies where the first argument does, and the others may lie anywhere.
_LED_BY_THE_FIRST = {"copy_", "data", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}
_INDEXING = {"__getitem__", "__setitem__"}


def _tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)


def _is_marked(tensor):
    return hasattr(tensor.untyped_storage(), "on_the_gpu")


def _marked(result):
    for tensor in _tensors(result):
        tensor.untyped_storage().on_the_gpu = True
    return result


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _moved(tensor, to_gpu, dtype=None, copy=False):
    result = tensor.to(dtype=dtype or tensor.dtype, copy=copy or _is_marked(tensor) != to_gpu)
    return _marked(result) if to_gpu else result


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        return _moved(tensor, _is_marked(args[0]), args[0].dtype, copy)
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    return _moved(tensor, _is_marked(tensor) if device is None else _is_gpu(device), dtype, copy)


_MOVES = {
    "to": _to,
    "type_as": _to,
    "cpu": lambda tensor: _moved(tensor, False),
    "cuda": lambda tensor, *args, **kwargs: _moved(tensor, True),
}


def _name(func):
    """Returns the function's name, or the property's name for a getter or a setter."""
    return (func.__self__ if func.__name__ in ("__get__", "__set__") else func).__name__


class _Placing(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = _name(func), kwargs or {}
        if name in _MOVES:
            return _MOVES[name](*args, **kwargs)
        if name == "_parse_to":
            return func(*args, **kwargs)
        given = list(_tensors([args, kwargs]))
        on_gpu = any(map(_is_marked, given))
        if on_gpu and name in _ON_THE_GPU:
            return _ON_THE_GPU[name]
        if on_gpu and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if kwargs.get("device") is not None:
            on_gpu = _is_gpu(kwargs["device"])
            kwargs = kwargs | {"device": CPU} if on_gpu else kwargs
            if name in ("as_tensor", "asarray") and isinstance(args[0], torch.Tensor):
                return _moved(args[0], on_gpu, kwargs.get("dtype"))
        elif name in _LED_BY_THE_FIRST or (name in _INDEXING and _is_marked(args[0])):
            on_gpu = _is_marked(args[0])
        # CUDA takes a CPU tensor without dimensions as it takes a number.
        elif on_gpu and any(tensor.ndim and not _is_marked(tensor) for tensor in given):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")
        if on_gpu and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name}: expected a 'cuda' device type for generator, but found 'cpu'")
        result = func(*args, **kwargs)
        return _marked(result) if on_gpu else result


@contextmanager
def pretend_gpu():
    """Simulates a GPU in this thread, and in the threads that start inside the block."""
    run = threading.Thread.run

    def run_placing(thread):
        with _Placing():
            run(thread)

    with (
        patch.object(torch.cuda, "is_available", lambda: True),
        patch.object(threading.Thread, "run", run_placing),
        _Placing(),
    ):
        yield
