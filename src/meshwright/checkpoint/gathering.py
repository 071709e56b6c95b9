"""Whole tensors for the files of other libraries, which one rank writes."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from meshwright.checkpoint.values import children, leaves, rebuilt
from meshwright.comm import job
from meshwright.comm.reshard.transfer import move, take_shard
from meshwright.comm.roll_call import roll_call
from meshwright.layout.sharding import Sharding
from meshwright.mesh.mesh import Mesh
from meshwright.tensor.sharded import ShardedTensor, current_local, wrap
from meshwright.train.optimizers import shard_earlier_state


def has_shards(state: Any) -> bool:
    """Whether this tensor, or nest of dicts and lists, holds a sharded tensor."""
    return any(isinstance(leaf, ShardedTensor) for leaf in leaves(state))


def gathered(state: Any, doing: str, wanted: bool) -> Any:
    """`state` with whole tensors on the CPU for its sharded ones; None where it is not `wanted`.

    Every rank must call it, unless nothing is sharded; `doing` names the call in errors. Tensors
    travel one at a time, and tied ones stay tied.
    """
    sharded = [leaf for leaf in leaves(state) if isinstance(leaf, ShardedTensor)]
    if not sharded:
        return state if wanted else None
    shapes = [tuple(each.shape) for each in sharded]
    answers = roll_call(doing, (wanted, shapes, _first_aliases(sharded)))
    wanted_on, all_shapes, all_firsts = zip(*answers)
    if any(theirs != shapes for theirs in all_shapes):
        raise ValueError(f"The ranks gave {doing} different tensors; pass the same state on all")
    if not any(wanted_on):
        return None
    receivers = Mesh.from_ranks([rank for rank, yes in enumerate(wanted_on) if yes], ["receivers"])
    wholes: list[Tensor] = []
    for index, (tensor, firsts) in enumerate(zip(sharded, zip(*all_firsts))):
        if len(set(firsts)) == 1 and firsts[0] < index:
            wholes.append(wholes[firsts[0]])
        else:
            target = Sharding.replicated(receivers, tensor.shape)
            whole = move(current_local(tensor).detach(), tensor._sharding, target)
            wholes.append(whole.cpu().contiguous())
    by_identity = dict(zip(map(id, sharded), wholes))
    return _mapped(state, lambda leaf: by_identity.get(id(leaf), leaf)) if wanted else None


def gathered_optimizer_state(optimizer: Optimizer, doing: str, wanted: bool) -> Any:
    """The `state_dict` that the optimizer would have on one device, as `gathered` gives it."""
    shard_earlier_state(optimizer)
    packed = dict(optimizer.state_dict())
    parameters = _by_number(optimizer, packed)
    staged = {
        number: each.mesh
        for number, each in parameters.items()
        if isinstance(each, ShardedTensor) and each.mesh.size < job.world_size()
    }
    if staged:
        device = parameters[next(iter(staged))].device
        packed["state"] = _with_other_stages(packed["state"], staged, device, doing)
    return gathered(packed, doing, wanted)


def cut_optimizer_state(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    """One device's `state_dict` with only this rank's shards, so that no card gets all of it."""
    shard_earlier_state(optimizer)
    parameters, state = _by_number(optimizer, packed), {}
    for number, entry in packed["state"].items():
        parameter = parameters.get(number)
        if isinstance(parameter, ShardedTensor):
            entry = {key: _cut_like(value, parameter) for key, value in entry.items()}
        state[number] = entry
    return packed | {"state": state}


def _cut_like(value: Any, parameter: ShardedTensor) -> Any:
    if type(value) is not Tensor or not value.ndim or value.shape != parameter.shape:
        return value
    sharding, rank = parameter._sharding, job.rank()
    if rank not in sharding.mesh:
        return wrap(value.new_empty(0, device=parameter.device), sharding)
    shard = take_shard(value, sharding, sharding.mesh.coordinate(rank))
    return wrap(shard.to(parameter.device, copy=True).contiguous(), sharding)


def _by_number(optimizer: Optimizer, packed: dict[str, Any]) -> dict[Any, Tensor]:
    groups = zip(packed["param_groups"], optimizer.param_groups)
    return {n: p for saved, live in groups for n, p in zip(saved["params"], live["params"])}


def _with_other_stages(
    state: dict[Any, Any], staged: dict[Any, Mesh], device: torch.device, doing: str
) -> dict[Any, Any]:
    """An optimizer may keep state only on its parameter's stage, so that stage describes it."""

    def described(value: Any) -> Any:
        if isinstance(value, ShardedTensor):
            return _Elsewhere(value._sharding, value.dtype)
        return value.cpu() if isinstance(value, Tensor) else value

    firsts = [number for number, mesh in staged.items() if mesh.ranks.flat[0] == job.rank()]
    ours = {number: _mapped(state[number], described) for number in firsts if number in state}
    whole = {number: entry for number, entry in state.items() if number not in staged}
    for theirs in roll_call(doing, ours):
        for number, entry in theirs.items():
            is_here = job.rank() in staged[number]
            whole[number] = state[number] if is_here else _mapped(entry, _Elsewhere.on(device))
    return dict(sorted(whole.items()))


class _Elsewhere:
    """Describes a tensor that another stage holds."""

    def __init__(self, sharding: Sharding, dtype: torch.dtype) -> None:
        self.sharding, self.dtype = sharding, dtype

    @staticmethod
    def on(device: torch.device) -> Callable[[Any], Any]:
        def empty_shard(value: Any) -> Any:
            if not isinstance(value, _Elsewhere):
                return value
            return wrap(torch.empty(0, dtype=value.dtype, device=device), value.sharding)

        return empty_shard


def _first_aliases(tensors: list[ShardedTensor]) -> list[int]:
    """For each tensor, the index of the first that is the same view of the same memory."""
    firsts: dict[object, int] = {}
    views = (
        (id(t._memory or t), t._sharding, t.dtype, t._local.storage_offset(), t.stride())
        for t in tensors
    )
    return [firsts.setdefault(view, index) for index, view in enumerate(views)]


def _mapped(state: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(state, dict):
        result = copy.copy(state)  # which keeps a `state_dict`'s class and its `_metadata`
        result.update({key: _mapped(value, function) for key, value in state.items()})
        return result
    if type(state) in (list, tuple):
        return type(state)(_mapped(value, function) for value in state)
    if (items := children(state)) is not None and has_shards(state):  # such as a named tuple
        plain = rebuilt(state, _mapped(items, function))
        return state._make(plain) if hasattr(state, "_make") else plain
    return function(state)
