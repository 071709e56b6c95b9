"""The insides of autograd."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch

_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


def newest_autograd_node() -> int:
    """The sequence number of the node that this thread made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_autograd_node() -> int:
    """The sequence number of the node that backward is running, or -1."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def autocast_off() -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = torch._C._DisableAutocast()
    return guard


def below_autograd() -> AbstractContextManager[Any]:
    """Ops skip autograd and view tracking, which costs about a microsecond each."""
    guard: AbstractContextManager[Any] = torch._C._AutoDispatchBelowADInplaceOrView()
    return guard


def above_autograd() -> AbstractContextManager[Any]:
    """Undoes `below_autograd`."""
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for name in (
        "AutogradFunctionality",
        "AutogradOther",
        "AutogradNestedTensor",
        "ADInplaceOrView",
    ):
        excluded = excluded.remove(getattr(keys, name))
    included = torch._C._dispatch_tls_local_include_set()
    guard: AbstractContextManager[Any] = torch._C._ForceDispatchKeyGuard(included, excluded)
    return guard


def function_called_by(frame: FrameType) -> type | None:
    """The autograd function whose forward or backward this frame of torch's calls."""
    if frame.f_code.co_filename != torch.autograd.function.__file__:
        return None
    if frame.f_code.co_name not in ("apply", "apply_boxed"):
        return None
    variables = frame.f_locals
    found: type | None = variables.get("cls") or getattr(
        variables.get("self"), "_forward_cls", None
    )
    return found


def version(tensor: torch.Tensor) -> int:
    """How many times the tensor has been written to."""
    return 0 if tensor.is_inference() else tensor._version


def saved_by_node(node: object, name: str) -> Any:
    """An argument or result that an autograd node kept for backward."""
    return getattr(node, f"_saved_{name}")


def has_saved(node: object, name: str) -> bool:
    """Whether a node was given this optional tensor, also after backward has freed it."""
    # Under a checkpoint, a tensor that is still saved may be read only once.
    if getattr(getattr(node, f"_raw_saved_{name}"), "data", None) is not None:
        return True
    try:
        return saved_by_node(node, name) is not None
    except RuntimeError:
        return True


def backward_roots(thread: int) -> list[Any]:
    """The nodes from which that thread's `backward()` started. Autograd itself does not tell."""
    frame = sys._current_frames().get(thread)
    while frame is not None and frame.f_code is not _RUN_BACKWARD:
        frame = frame.f_back
    if frame is None or frame.f_back is None or frame.f_back.f_code.co_name != "backward":
        return []
    outputs = frame.f_locals["t_outputs"]
    return [each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in outputs]


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def has_saved_tensor_hooks() -> bool:
    """Whether something, such as activation checkpointing, intercepts what autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd takes this one for a view of."""
    return tensor._base


def hook_once(leaf: torch.Tensor, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
    """Register a gradient hook unless the leaf has it; pickles leave it out without a warning."""
    if hook not in (leaf._backward_hooks or {}).values():
        leaf.register_hook(torch.utils.hooks.unserializable_hook(hook))


def count_hooks(tensor: torch.Tensor) -> int:
    return len(tensor._backward_hooks or ())


def mark_written(tensor: torch.Tensor) -> None:
    """`torch.autograd.graph.increment_version`, without the cost of its wrapper."""
    torch._C._increment_version((tensor,))


def running_backward() -> int:
    """A number for the backward pass that is running."""
    return int(torch._C._current_graph_task_id())


def running_node() -> Any:
    return torch._C._current_autograd_node()


def will_run(node: Any) -> bool:
    """Whether the running backward pass reaches this node."""
    return is_asked_for(node) or bool(torch._C._will_engine_execute_node(node))


def is_asked_for(node: Any) -> bool:
    """Whether `torch.autograd.grad` returns the gradient of this leaf's node, leaving `.grad`."""
    try:
        torch._C._will_engine_execute_node(node)
    except RuntimeError:  # which is torch's only answer for such a leaf
        return True
    return False


def zero_gradients_for(node: Any) -> list[torch.Tensor]:
    """Zeros in the form of the gradients that an autograd node receives."""
    return [torch.zeros(m.shape, dtype=m.dtype, device=m.device) for m in node._input_metadata]


def gradient_shape(node: Any, number: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[number].shape)


def function_class(node: Any) -> Any:
    """The `autograd.Function` whose backward this node is, if any."""
    return getattr(node, "_forward_cls", None)
