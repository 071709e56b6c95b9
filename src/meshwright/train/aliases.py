"""Parameters that share memory with another tensor of the model, a link that sharding would cut."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from meshwright._torch import has_python_dispatch, tensor_tables
from meshwright.tensor.sharded import is_dense

_MOST_WORK = 100_000  # the exact test of two strided views can take exponential time


def aliased_parameters(model: nn.Module) -> dict[str, str]:
    """For each parameter whose elements another tensor of the model holds too, that one's name."""
    parameters = {id(parameter): name for name, parameter in model.named_parameters()}
    tensors = {
        id(tensor): (name, tensor) for name, tensor in _tensors(model) if _has_memory(tensor)
    }
    found: dict[str, str] = {}
    reaching: list[tuple[str, Tensor]] = []
    for name, tensor in sorted(tensors.values(), key=lambda each: each[1].data_ptr()):
        reaching = [each for each in reaching if _end(each[1]) > tensor.data_ptr()]
        for other_name, other in reaching:
            if (id(tensor) in parameters or id(other) in parameters) and _overlap(tensor, other):
                for key, partner in (id(tensor), other_name), (id(other), name):
                    if key in parameters:
                        found.setdefault(parameters[key], partner)
        reaching.append((name, tensor))
    return found


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The modules' attributes, and what lists and dicts among those hold."""
    for path, module in model.named_modules():
        parameters, buffers = tensor_tables(module)
        for key, value in (*vars(module).items(), *parameters.items(), *buffers.items()):
            # The older `spectral_norm` makes `weight` anew from `weight_orig` before each call.
            if value is parameters or value is buffers or f"{key}_orig" in parameters:
                continue
            held = value.values() if isinstance(value, dict) else value
            for each in held if isinstance(value, dict | list | tuple) else (value,):
                if isinstance(each, Tensor):
                    yield f"{path}.{key}".lstrip("."), each


def _has_memory(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or has_python_dispatch(tensor):
        return False
    return is_dense(tensor) and not tensor.is_meta and tensor.numel() > 0


def _end(tensor: Tensor) -> int:
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _overlap(one: Tensor, other: Tensor) -> bool:
    """Exact, since the columns of a fused matrix interleave and yet have nothing in common."""
    if one.device != other.device:
        return False
    work: Any = _MOST_WORK
    try:
        return np.shares_memory(_addresses(one), _addresses(other), work)
    except RuntimeError:  # NumPy's TooHardError
        return True


def _addresses(tensor: Tensor) -> Any:
    """An array over the same addresses. It must not be read, as they may be a GPU's."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
