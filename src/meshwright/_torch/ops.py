"""Ops, their schemas and their kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    if not op._schema.is_mutable:
        return []
    given = dict(zip((argument.name for argument in op._schema.arguments), args), **kwargs)
    written = (a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)
    return [given[name] for name in written if given.get(name) is not None]


def direct(function: Callable[..., Any]) -> Callable[..., Any]:
    """An op without its Python wrapper."""
    return function._op if isinstance(function, OpOverload) else function


def flops_of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    """The arithmetic of a product, a convolution or attention, as torch counts it; else 0."""
    from torch.utils.flop_counter import flop_registry

    count = flop_registry.get(op.overloadpacket)
    return int(count(*args, **kwargs, out_val=result)) if count else 0


def op_schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def as_overload(op: object) -> OpOverload:
    """The overload that a user means by an op, or by what `torch.library.custom_op` returned."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        overloads = op.overloads()
        if len(overloads) > 1 and "default" not in overloads:
            raise ValueError(f"{op} has several overloads; name one of {', '.join(overloads)}")
        op = getattr(op, "default" if "default" in overloads else overloads[0])
    op = getattr(op, "_opoverload", op)
    if not isinstance(op, OpOverload):
        raise TypeError(
            f"expected an op from torch.ops or torch.library.custom_op, not {op!r}; "
            "for a plain Python function, use meshwright.local_map"
        )
    return op


def torch_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return op.decompose
    from torch._decomp import decomposition_table

    found: Callable[..., Any] | None = decomposition_table.get(op)
    return found


def composite_kernel(op: OpOverload, *, explicit: bool = False) -> Callable[..., Any] | None:
    """The C++ kernel that writes `op` in other ops, if it has one.

    Autograd runs the implicit ones before a subclass sees the op, except where it is turned off.
    """
    keys = torch._C.DispatchKey
    key = keys.CompositeExplicitAutograd if explicit else keys.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return None
    return lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)


def returns_one_tensor(op: OpOverload) -> bool:
    returns = op._schema.returns
    return len(returns) == 1 and isinstance(returns[0].type, torch.TensorType)


_subclass_kernels = torch.library.Library("aten", "IMPL")


def intercept_composite(op: OpOverload, kernel: Callable[..., Any]) -> None:
    """Run `kernel` for calls with a tensor subclass, before autograd takes `op` apart."""
    _subclass_kernels.impl(op, kernel, "PythonTLSSnapshot")


def onednn_is_on() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled())


def onednn_linear(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """`rows @ weight.T + bias` on ordinary tensors. The weight or its transpose is contiguous."""
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default._op(
        rows, weight, bias, "none", [], ""
    )
    return result


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """Keep `torch.compile` out of a function and all that it calls, at no cost per call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


# What `torch.ops` is made of. These note each op or overload when it is first looked up.
OP_CACHES = (type(torch.ops), torch._ops._OpNamespace, torch._ops.OpOverloadPacket)
OP_LOOKUP_CODE = frozenset(vars(kind)["__getattr__"].__code__ for kind in OP_CACHES)
