"""In-place and `out=` ops. A write keeps the layout of its destination, so aliases stay right."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright._frames import user_line
from meshwright._torch import OpOverload, direct, op_schema, view_base, written_arguments
from meshwright.rules.rule import Operand
from meshwright.rules.variants import pure_variant
from meshwright.tensor import fallback
from meshwright.tensor.exchange import gathered, moved
from meshwright.tensor.request import (
    Args,
    Kwargs,
    MeshesDiffer,
    OpRequest,
    Runner,
    map_tensors,
    spec_on,
    tensors_in,
    with_shards,
)
from meshwright.tensor.sharded import ShardedTensor, current_local, mark_written, rebind
from meshwright.tensor.spec import without_partial
from meshwright.tensor.step import PlannedOp, fitting_rule, shape_of

aten = torch.ops.aten


def plan_write(request: OpRequest) -> Runner:
    op, pure = request.op, pure_variant(request.op)
    written = _operands(written_arguments(op, request.args, request.kwargs))
    outs = [argument.name for argument in op_schema(op).arguments if argument.is_out]
    for index in written:
        if (own := request.meshes[index]).size > request.mesh.size:
            raise MeshesDiffer(
                f"{op} would write to a tensor on {own!r} from only the ranks of "
                f"{request.mesh!r}; reshard the operands to one mesh first"
            )
    if pure is None or not written or not request.dense:
        return plan_whole_write(request, written)
    if outs and written == _operands([request.kwargs[name] for name in outs]):
        return _plan_out(request, pure, outs, written)
    if outs:
        return plan_whole_write(request, written)
    if written != [0] or len(op_schema(pure).returns) != 1:
        return _plan_functional(request, pure, written)
    as_pure = replace(request, op=pure)
    if (rule := fitting_rule(as_pure)) is None:
        return _plan_functional(request, pure, written)
    if shape_of(rule, rule.outputs[0] or ()) != request.specs[0].sharding.shape:
        return plan_whole_write(request, written)  # it resizes or, mostly, has torch's own error
    return InPlace(op, PlannedOp(as_pure, rule, goal=request.specs[0].sharding))


class InPlace:
    """An op that overwrites its first argument, and whose pure variant has a rule."""

    def __init__(self, op: OpOverload, step: PlannedOp) -> None:
        self.op, self.step, self.kernel = op, step, direct(op)
        # Whether the op itself can run on the shards.
        self.local = (
            step.direct
            and not step.product
            and step.outputs[0] is step.request.specs[0].sharding
            and all(index != 0 for index, _ in step.moves)
        )
        self.any_scalars = step.any_scalars

    def __call__(self, tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
        destination = tensors[0]
        if self.local:
            args, kwargs = with_shards(args, kwargs, self.step.inputs(tensors))
            self.kernel(*args, **kwargs)
            mark_written(destination)
        else:
            store(self.op, destination, self.step(tensors, args, kwargs))
        return destination


def store(cause: object, destination: torch.Tensor, value: torch.Tensor) -> None:
    """Overwrite a tensor, sharded or plain, with a value of the same shape."""
    if value.shape != destination.shape:
        raise RuntimeError(
            f"{cause}: output with shape {list(destination.shape)} doesn't match the result's "
            f"shape {list(value.shape)}"
        )
    if not torch.can_cast(value.dtype, destination.dtype):
        raise RuntimeError(
            f"result type {value.dtype} can't be cast to the desired output type "
            f"{destination.dtype}"
        )
    if not isinstance(destination, ShardedTensor):
        if isinstance(value, ShardedTensor):
            value = gathered(current_local(value), value._spec, cause)
        destination.copy_(value)
        return
    target = destination._sharding
    if isinstance(value, ShardedTensor) and not value._sharding.is_replicated:
        source = value._spec
    else:
        source = spec_on(target.mesh, destination._spec.rank, value)
    local = current_local(value)
    if source.sharding.partial and value.dtype != destination.dtype:
        # Rounding each term is not rounding the sum.
        local = moved(local, source, source.sharding.without_partial(), cause)
        source = without_partial(source)
    if source.coordinate is not None:
        current_local(destination).copy_(moved(local, source, target, cause))
    mark_written(destination)


def _plan_out(request: OpRequest, pure: OpOverload, outs: list[str], written: list[int]) -> Runner:
    whole = plan_whole_write(request, written)

    def run(tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
        destinations = [tensors[index] for index in written]
        rest = {name: value for name, value in kwargs.items() if name not in outs}
        results = tensors_in(pure(*args, **rest))
        if [each.dtype for each in results] != [each.dtype for each in destinations]:
            return whole(tensors, args, kwargs)  # many ops then compute in the type of `out`
        for destination, result in zip(destinations, results):
            _store_resizing(request, destination, result)
        return _returned(request.op, [kwargs[name] for name in outs])

    return run


def _plan_functional(request: OpRequest, pure: OpOverload, written: list[int]) -> Runner:
    """The pure variant returns the op's own results, then the new values of what it writes."""
    returns = op_schema(request.op).returns
    own = sum(each.alias_info is None for each in returns)
    if len(op_schema(pure).returns) != own + len(written) or 0 < own < len(returns):
        return plan_whole_write(request, written)

    def run(tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
        results = pure(*args, **kwargs)
        results = results if isinstance(results, tuple) else (results,)
        for index, value in zip(written, results[own:]):
            store(request.op, tensors[index], value)
        return _returned(request.op, results[:own] if own else [tensors[i] for i in written])

    return run


def plan_whole_write(request: OpRequest, written: Sequence[int]) -> Runner:
    """Gather everything, run the op, and keep this rank's part of what it changed."""

    def run(tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
        result, wholes = fallback.run_whole(request, tensors, args, kwargs, written)
        for index in written:
            if isinstance(tensors[index], ShardedTensor):
                _store_resizing(request, tensors[index], wholes[index])
        originals = {id(wholes[index]): tensors[index] for index in written}

        def returned(whole: torch.Tensor) -> Any:
            if id(whole) in originals:
                return originals[id(whole)]
            return fallback.wrap_results(request, whole, wholes)

        return map_tensors(result, returned)

    return run


def _store_resizing(request: OpRequest, destination: torch.Tensor, value: torch.Tensor) -> None:
    if destination.shape == value.shape:
        store(request.op, destination, value)
    elif not isinstance(destination, ShardedTensor):
        store(request.op, destination.resize_(value.shape), value)
    elif destination.numel() == 0 or view_base(destination) is None:
        rebind(
            destination, value if isinstance(value, ShardedTensor) else request.replicated(value)
        )
    else:
        raise RuntimeError(
            f"{request.op} cannot resize a view of a ShardedTensor from {list(destination.shape)} "
            f"to {list(value.shape)}; give it one of the result's shape"
        )


def _returned(op: OpOverload, values: Sequence[Any]) -> Any:
    count = len(op_schema(op).returns)
    return tuple(values) if count > 1 else values[0] if count else None


def _operands(value: Any) -> list[int]:
    """The indices of the tensors in some arguments."""
    if isinstance(value, list):
        return [index for each in value for index in _operands(each)]
    return [value.index] if isinstance(value, Operand) else []


def change_shape(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """`squeeze_`, `t_` and the like: the tensor becomes that view of itself."""
    tensor, pure = args[0], pure_variant(op)
    if isinstance(tensor, ShardedTensor) and pure is not None and pure.is_view:
        rebind(tensor, pure(*args, **kwargs))
        return tensor
    if op is aten.resize_.default or op is aten.resize_as_.default:
        shape = args[1].shape if isinstance(args[1], torch.Tensor) else args[1]
        return _resize(tensor, torch.Size(shape))
    if op is aten.set_.source_Tensor and getattr(tensor, "_is_weight", False):
        return _set_weight(tensor, args[1])
    raise RuntimeError(
        f"{op} replaces a tensor's storage, and a ShardedTensor has no one storage; "
        "use copy_ to write values, or assign to .data"
    )


def _set_weight(weight: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`torch.nn.utils.parametrize` gives a parameter new values by `set_`."""
    if source.shape != weight.shape:
        raise RuntimeError(
            f"{user_line()} sets a sharded parameter of shape {list(weight.shape)} to a tensor of "
            f"shape {list(source.shape)}, as a parametrization that changes the shape does. "
            "Register it before parallelize; to remove it, load mw.full_state_dict(model) into a "
            "plain model and remove it there"
        )
    weight.data = source
    return weight


def _resize(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    if not isinstance(tensor, ShardedTensor):
        return tensor.resize_(shape)
    if tensor.numel() == 0:
        rebind(tensor, tensor.new_empty(shape))  # type: ignore[arg-type]
    elif shape != tensor.shape:
        if shape.numel() > tensor.numel() or not tensor.is_contiguous():
            raise RuntimeError(
                f"a ShardedTensor of shape {list(tensor.shape)} cannot be resized to "
                f"{list(shape)}: it must be contiguous and cannot grow. Make a new tensor instead"
            )
        rebind(tensor, tensor.view(-1)[: shape.numel()].view(shape))  # type: ignore[arg-type]
    return tensor
