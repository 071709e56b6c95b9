"""Parameters that share memory with another tensor, a link that sharding would cut."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from meshwright._frames import user_line
from meshwright._torch import is_only_pythons, storage_id, tensor_tables
from meshwright.tensor.sharded import has_plain_values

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


class _OldMemory(NamedTuple):
    """Where a parameter's values were while it was whole. It does not keep them alive."""

    name: str
    parameter: Tensor
    storage: StorageWeakRef
    addresses: Any


class OldViews:
    """Notices views from before parameters were sharded, which no update reaches any more."""

    def __init__(self, model: nn.Module, whole: Mapping[str, Tensor]) -> None:
        """Call with the parameters that are about to be sharded."""
        self._model, self._line = model, user_line()
        self._unchecked = [
            _OldMemory(name, each, StorageWeakRef(each.untyped_storage()), _addresses(each))
            for name, each in whole.items()
            if _has_memory(each)
        ]

    def check(self) -> None:
        """Call once training has begun, as a script may hold views while it sets up."""
        held = [old for old in self._unchecked if not old.storage.expired()]
        # A frozen parameter's views stay right, so they wait until it is trained.
        self._unchecked = [old for old in held if not old.parameter.requires_grad]
        trained = [old for old in held if old.parameter.requires_grad]
        if not self._with_views(trained):
            return
        gc.collect()  # the views may be garbage
        if names := self._with_views(trained):
            self._unchecked = []
            more = f" (and of {len(names) - 1} more)" if len(names) > 1 else ""
            warnings.warn(
                f"Something still holds a view of {names[0]}{more} from before parallelize "
                f"({self._line}) sharded it, such as its `.data`, an entry of a `state_dict()`, "
                "or the tensor that it was made from. "
                "The view keeps the old values, and writes to it no longer reach the model. Take "
                "it after parallelize, so build an EMA there. If it is unused, delete it; if you "
                "want the old values, clone it",
                stacklevel=2,
            )

    def _with_views(self, olds: list[_OldMemory]) -> list[str]:
        """The names of those whose elements some tensor in this process holds.

        That a storage lives is not enough: the graph of an earlier forward may have saved it, and
        its other parts may be parameters that stay whole.
        """
        if not olds:
            return []
        # Of the model's own views, only those of `spectral_norm` get here, which it makes anew.
        own = {id(each) for module in self._model.modules() for each in vars(module).values()}
        views: dict[object, list[Any]] = {old.storage.cdata: [] for old in olds}
        for each in gc.get_objects():
            if type(each) not in (Tensor, nn.Parameter) or id(each) in own:
                continue
            if _has_memory(each) and storage_id(each) in views and is_only_pythons(each):
                views[storage_id(each)].append(_addresses(each))
        return [
            old.name
            for old in olds
            if any(_meet(old.addresses, view) for view in views[old.storage.cdata])
        ]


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
    return has_plain_values(tensor) and tensor.numel() > 0


def _end(tensor: Tensor) -> int:
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _overlap(one: Tensor, other: Tensor) -> bool:
    return one.device == other.device and _meet(_addresses(one), _addresses(other))


def _meet(addresses: Any, others: Any) -> bool:
    """Exact, since the columns of a fused matrix interleave and yet have nothing in common."""
    work: Any = _MOST_WORK
    try:
        return np.shares_memory(addresses, others, work)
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
