"""Tensor subclasses, DTensor and tensors' memory."""

from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

import torch

make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass


no_torch_function: Any = torch._C._disabled_torch_function_impl


shares_memory: Callable[[torch.Tensor, torch.Tensor], bool] = vars(torch._C)["_is_alias_of"]


_use_count: Callable[[torch.Tensor], int] = vars(torch._C.TensorBase)["_use_count"]


def allow_in_foreach(subclass: type[torch.Tensor]) -> None:
    """Have torch's optimizers and clipping use the list ops for this subclass."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_utilities

    for_optimizers.append(subclass)
    for_utilities.append(subclass)


# Before this, DTensor reads every split factor as a shard order, and refuses those that are none.
DTENSOR_HAS_FACTORS = torch.__version__ >= "2.13"


def strided_shard_type() -> Any:
    """DTensor's placement with a split factor."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard


def has_python_dispatch(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass whose values are not simply its memory."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def is_torch_save(frame: FrameType) -> bool:
    """Whether this frame, which runs a pickler, is `torch.save`'s."""
    return frame.f_code.co_filename == torch.serialization.__file__


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """`torch.utils.swap_tensors`, but each keeps its class, attributes and weak references."""
    torch._C._swap_tensor_impl(first, second)


def become(leaf: torch.Tensor, other: torch.Tensor, stale: Callable[..., Any]) -> None:
    """Give `leaf` the class, contents and attributes of `other`, which is used up.

    It keeps its identity, hooks, weak references and own attributes. `torch.utils.swap_tensors`
    loses or refuses the last three. Graphs that were recorded before call `stale` in backward.
    """
    torch.clear_autocast_cache()  # it refers weakly to the contents, which forbids a swap
    swap_contents(leaf, other)
    leaf.__class__, other.__class__ = type(other), torch.Tensor
    vars(leaf).update(vars(other))
    vars(other).clear()
    # The tables stay with the object, and assigning them tells the new contents.
    if (before := leaf._backward_hooks) is not None:
        leaf._backward_hooks = before
    if (after := leaf._post_accumulate_grad_hooks) is not None:
        leaf._post_accumulate_grad_hooks = after
    if other.requires_grad:
        other.register_hook(stale)


def views_like(flat: torch.Tensor, pieces: list[torch.Tensor]) -> list[torch.Tensor]:
    """Consecutive views of `flat`, in the pieces' shapes."""
    return list(torch._utils._unflatten_dense_tensors(flat, pieces))


def pack(pieces: list[torch.Tensor], flat: torch.Tensor) -> None:
    """Copy the pieces back to back into `flat`, in two calls however many they are."""
    if pieces:
        torch._foreach_copy_(views_like(flat, pieces), pieces)


def unpack(flat: torch.Tensor, pieces: list[torch.Tensor]) -> None:
    if pieces:
        torch._foreach_copy_(pieces, views_like(flat, pieces))


def below_subclass_functions() -> Any:
    """Functions skip subclasses' `__torch_function__`, and still reach `__torch_dispatch__`."""
    return torch._C.DisableTorchFunctionSubclass()


def without_python_dispatch() -> Any:
    return torch._C._DisableTorchDispatch()


def storage_id(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that share memory."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def is_only_pythons(tensor: torch.Tensor) -> bool:
    """Whether nothing inside torch holds it, such as a graph that saved it, or a view of it."""
    return _use_count(tensor) == 1


def as_class(kind: type[torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """The same memory under a subclass, outside autograd."""
    return torch.Tensor._make_subclass(kind, tensor)


def reseed_quietly(generator: torch.Generator, seed: int) -> None:
    """Seed a generator. A CPU's still tells its old `initial_seed`, which it keeps only to tell."""
    if generator.device.type != "cpu":
        generator.manual_seed(seed)
        return
    told = generator.get_state()[:8]
    generator.set_state(torch.cat([told, generator.manual_seed(seed).get_state()[8:]]))
