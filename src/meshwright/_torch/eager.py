"""Function modes, activation checkpoints, gradient hooks and DDP, as eager calls need them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import handle_torch_function
from torch.utils import checkpoint
from torch.utils.weak import WeakIdKeyDictionary as WeakIdKeyDictionary

FORWARDS_TO_MODES = handle_torch_function.__code__
"""The frame that stands between a function written in Python and a function mode."""

_REENTRANT = checkpoint.CheckpointFunction.forward.__code__


def no_function_modes() -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return guard


def outside_transforms() -> AbstractContextManager[Any]:
    """Steps outside `torch.func.vmap` and its kin, whose tensors must not outlive them."""
    if torch._C._are_functorch_transforms_active():
        return temporarily_clear_interpreter_stack()
    return nullcontext()


def in_custom_function() -> bool:
    """Whether this is the forward of an `autograd.Function`, whose backward is its own."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def checkpoint_at(frame: FrameType) -> tuple[Any, str] | None:
    """For an activation checkpoint's frame: the object and attribute that hold its function."""
    if frame.f_code is _REENTRANT:
        return frame.f_locals["ctx"], "run_function"
    if frame.f_code.co_name == "checkpoint" and frame.f_code.co_filename == checkpoint.__file__:
        steps = frame.f_locals.get("gen")
        holder = steps and steps.gi_frame and steps.gi_frame.f_locals.get("new_frame")
        return (holder, "recompute_fn") if holder else None
    return None


def saves_to_checkpoint() -> bool:
    """Whether what autograd saves now goes to a non-reentrant activation checkpoint."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__


def hidden_from_checkpoints(run: Callable[[], Any]) -> Any:
    """Call `run`, in which autograd saves tensors as it would without the checkpoints around."""
    autograd, lifted = torch._C._autograd, []
    try:
        while saves_to_checkpoint():
            lifted.append(autograd._top_saved_tensors_default_hooks(True))
            autograd._pop_saved_tensors_default_hooks()
        return run()
    finally:
        for hooks in reversed(lifted):
            autograd._push_saved_tensors_default_hooks(*hooks)


def checkpoints_around(frame: FrameType | None) -> Iterator[tuple[Any, str]]:
    """The activation checkpoints that see what this frame saves."""
    while frame is not None and frame.f_code is not hidden_from_checkpoints.__code__:
        if found := checkpoint_at(frame):
            yield found
        frame = frame.f_back


class HeldHooks(OrderedDict[int, Any]):
    """A leaf's table of hooks, of which autograd sees one. The others wait in `held`.

    Autograd reads the dict itself, while `register_hook` and its handles use these methods.
    """

    def __init__(self, seen: Callable[..., Any], held: dict[int, Any] | None) -> None:
        super().__init__()
        OrderedDict.__setitem__(self, -1, torch.utils.hooks.unserializable_hook(partial(seen)))
        held = held.held if isinstance(held, HeldHooks) else held
        self.held: dict[int, Any] = {} if held is None else held

    def __setitem__(self, key: int, hook: Any) -> None:
        self.held[key] = hook

    def __delitem__(self, key: int) -> None:
        del self.held[key]

    def __contains__(self, key: object) -> bool:
        return key in self.held

    def values(self) -> Any:
        return self.held.values()


def hold_hooks(
    leaf: torch.Tensor, before: Callable[..., Any], after: Callable[..., Any]
) -> tuple[dict[int, Any], dict[int, Any]]:
    """Have autograd call only these two around accumulation. Returns the user's hooks of each."""
    trainable = leaf.requires_grad
    leaf.requires_grad_(True)
    first = HeldHooks(before, leaf._backward_hooks)
    second = HeldHooks(after, leaf._post_accumulate_grad_hooks)
    leaf._backward_hooks, leaf._post_accumulate_grad_hooks = first, second
    leaf.requires_grad_(trainable)
    return first.held, second.held


def silence_ddp(module: torch.nn.Module) -> None:
    """If DDP is calling this module and has nothing else to reduce, it skips its reduction."""
    ddp = DistributedDataParallel._active_ddp_module
    if ddp is None or not any(each is module for each in ddp.module.modules()):
        return
    if not set(map(id, ddp.module.parameters())) <= set(map(id, module.parameters())):
        raise RuntimeError(
            "DistributedDataParallel wraps a parallelised model together with other parameters, "
            "and both would reduce the same gradients. Parallelize the outer module instead"
        )
    ddp.require_backward_grad_sync = False


def holds_hooks(leaf: torch.Tensor) -> bool:
    return isinstance(leaf._backward_hooks, HeldHooks)
