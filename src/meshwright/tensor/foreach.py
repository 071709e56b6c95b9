"""Ops on lists of tensors, plain and sharded mixed, as optimizers and gradient clipping use."""

from __future__ import annotations

import math
from typing import Any

import torch

from meshwright._torch import OpOverload, composite_kernel, op_schema, written_arguments
from meshwright.comm.trace import Label
from meshwright.layout.sharding import Sharding
from meshwright.rules.local import Exchanging, Reduce
from meshwright.tensor.exchange import drive, gathered, label_for, moved
from meshwright.tensor.gradients import watch
from meshwright.tensor.request import Args, Kwargs, common_place, map_tensors, spec_on, tensors_in
from meshwright.tensor.sharded import (
    ShardedTensor,
    current_local,
    is_mirrored,
    make,
    mark_written,
    wrap,
)
from meshwright.tensor.spec import Spec, spec_for
from meshwright.tensor.writes import store

aten = torch.ops.aten
_NOT_ELEMENTWISE = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")


def foreach(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """One call on the shards if, at each position, the lists' tensors are laid out alike."""
    _watch_all(args)
    args = [_whole(op, each) for each in args]
    lists = [each for each in args if _is_tensor_list(each)]
    elementwise = op.overloadpacket.__name__ not in _NOT_ELEMENTWISE
    shards = [list(map(current_local, each)) if _is_tensor_list(each) else each for each in args]
    writes = op_schema(op).is_mutable
    # Two mirrors of one tensor would each write back their own change alone.
    apart = "out" in kwargs or not elementwise or (writes and any(map(is_mirrored, args[0])))
    if apart or not all(map(_alike, *lists)):
        one_by_one = composite_kernel(op, explicit=True)
        if one_by_one is None:
            raise NotImplementedError(f"{op} on sharded tensors; call its op on each tensor")
        return one_by_one(*args, **kwargs)
    results = op(*shards, **kwargs)
    if writes:
        for tensor in args[0]:
            mark_written(tensor)
        return results
    return [_like(result, *row) for result, *row in zip(results, *lists)]


def _watch_all(args: Args) -> None:
    if torch.is_grad_enabled():
        for tensor in tensors_in(list(args)):
            if tensor.requires_grad:
                watch(tensor)


def _is_tensor_list(value: Any) -> bool:
    return type(value) is list and bool(value) and isinstance(value[0], torch.Tensor)


def _whole(op: OpOverload, value: Any) -> Any:
    """A lone tensor among the arguments holds scalars, which every rank needs."""
    if isinstance(value, ShardedTensor):
        return gathered(current_local(value), value._spec, op)
    return value


def _alike(first: torch.Tensor, *others: torch.Tensor) -> bool:
    if type(first) is not ShardedTensor:
        return not any(type(other) is ShardedTensor for other in others)
    sharding = first._spec.sharding
    return not sharding.partial and all(
        type(other) is ShardedTensor and other._spec.sharding is sharding for other in others
    )


def _like(local: torch.Tensor, first: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    if not isinstance(first, ShardedTensor):
        return local
    spec = first._spec
    if local.dtype is not spec.dtype or spec.strides is not None:
        spec = spec_for(spec.sharding, spec.rank, local.dtype, spec.device, None, spec.spelling)
    return make(local, spec)


def norms(op: OpOverload, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """`_foreach_norm`, with one all-reduce for all the tensors on a mesh."""
    _watch_all(args)
    tensors = args[0]
    order = args[1] if len(args) > 1 else 2
    dtype = args[2] if len(args) > 2 else kwargs.get("dtype")
    results: dict[int, torch.Tensor] = {}
    by_mesh: dict[Any, list[int]] = {}
    for index, tensor in enumerate(tensors):
        spec = tensor._spec if isinstance(tensor, ShardedTensor) else None
        if spec and order > 0 and tensor.numel() and not spec.sharding.partial and spec.coordinate:
            by_mesh.setdefault((spec.sharding.mesh, spec.device), []).append(index)
        else:
            results[index] = torch.linalg.vector_norm(tensor, order, dtype=dtype)
    for (mesh, _), indices in by_mesh.items():
        members = [tensors[index] for index in indices]
        spec = members[0]._spec
        totals = drive(_norms(members, order, dtype), mesh, _label_in_step(op, spec))
        scalar = Sharding.replicated(mesh, ())
        results.update(zip(indices, (wrap(total, scalar, rank=spec.rank) for total in totals)))
    return [results[index] for index in range(len(tensors))]


def _label_in_step(op: OpOverload, spec: Spec) -> Label:
    """Clipping and unscaling are part of every step, in which no host should wait for another."""
    return label_for(op, spec, by_user=False)


def _norms(tensors: list[ShardedTensor], order: float, dtype: torch.dtype | None) -> Exchanging:
    coordinate = tensors[0]._spec.coordinate
    assert coordinate is not None
    shards = []
    for tensor in tensors:
        shard = current_local(tensor)
        # Of its replicas, only the first counts a shard.
        counts = shard.numel() and not any(coordinate[a] for a in tensor._sharding.replica_axes)
        shards.append(shard if counts else shard.new_zeros(1))
    local = aten._foreach_norm.Scalar(shards, order, dtype)
    terms = torch.stack(local).double()
    axes = tuple(range(len(coordinate)))
    if order == math.inf:
        totals = yield Reduce(terms, axes, "max")
    else:
        totals = (yield Reduce(terms**order, axes)) ** (1 / order)
    return [total.to(norm.dtype, copy=True) for total, norm in zip(totals.unbind(), local)]


def fused_step(op: OpOverload, args: Args, kwargs: Kwargs) -> None:
    """A fused optimizer: every list's tensors are laid out as the parameters, and contiguous."""
    parameters = args[0]
    written = {id(tensor) for tensor in tensors_in(written_arguments(op, args, kwargs))}
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def shard(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, ShardedTensor) and not isinstance(parameter, ShardedTensor):
            return tensor
        spec = spec_on(*common_place(op, [parameter, tensor]), tensor)
        target = Sharding.replicated(spec.sharding.mesh, tensor.shape)
        if isinstance(parameter, ShardedTensor) and tensor.shape == parameter.shape:
            target = parameter._sharding.without_partial()
        local = moved(
            current_local(tensor), spec, target, op, copy=is_mirrored(tensor)
        ).contiguous()
        if local is not current_local(tensor):
            copies.append((tensor, wrap(local, target, rank=spec.rank)))
        return local

    shards = [
        list(map(shard, each, parameters)) if _is_tensor_list(each) else _whole(op, each)
        for each in args
    ]
    op(*shards, **{name: _whole(op, value) for name, value in kwargs.items()})
    for tensor, changed in copies:
        # Step counts are written too, whatever the schema says.
        if id(tensor) in written or tensor.ndim == 0:
            store(op, tensor, changed)
            written.discard(id(tensor))
    for tensor in tensors_in(list(args)):
        if id(tensor) in written:
            mark_written(tensor)


def unscale(op: OpOverload, args: Args, kwargs: Kwargs) -> None:
    """`GradScaler.unscale_`: every rank of a gradient's mesh must learn of an overflow on any."""
    gradients, found, scale = args
    seen = _whole(op, found).clone()
    op(map_tensors(gradients, current_local), seen, _whole(op, scale))
    for gradient in gradients:
        mark_written(gradient)
    # A pipeline's gradients lie on a mesh for each stage.
    specs = (each._spec for each in tensors_in(list(args)) if isinstance(each, ShardedTensor))
    for mesh, spec in {spec.sharding.mesh: spec for spec in specs}.items():
        if spec.coordinate is not None:
            seen = drive(_largest(seen, len(spec.coordinate)), mesh, _label_in_step(op, spec))
    found.copy_(seen)


def _largest(value: torch.Tensor, axes: int) -> Exchanging:
    return (yield Reduce(value, tuple(range(axes)), "max"))
