"""The communication of eager ops: moving a shard, and the reductions inside a local function."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from meshwright._frames import user_line
from meshwright._torch import shares_memory
from meshwright.comm import job
from meshwright.comm.reshard.transfer import move
from meshwright.comm.reshard.views import View, local_move
from meshwright.comm.trace import Label
from meshwright.layout.sharding import Sharding
from meshwright.mesh.mesh import Mesh
from meshwright.routing.route import direct_route
from meshwright.rules.local import AllToAll, Exchanging
from meshwright.tensor import replicas
from meshwright.tensor.spec import Spec
from meshwright.tensor.stages import is_stage


def drive(generator: Exchanging, mesh: Mesh, label: Label) -> Any:
    """Run a local function that needs other ranks on the calling rank, and return its result."""
    here = job.current()
    try:
        request = next(generator)
        while True:
            group = mesh.group_along(request.axes, here.rank)
            reply = tensor = request.tensor
            if isinstance(request, AllToAll):
                reply = tensor.new_empty((sum(request.received), *tensor.shape[1:]))
                sends = [[rows] for rows in tensor.split_with_sizes(request.sent)]
                receives = [[rows] for rows in reply.split_with_sizes(request.received)]
                here.transport.exchange(group, sends, receives, label).wait()
            elif len(group) > 1:
                reply = torch.empty_like(tensor, memory_format=torch.contiguous_format)
                here.transport.all_reduce(group, [tensor], [reply], request.op, label).wait()
            request = generator.send(reply)
    except StopIteration as finished:
        return finished.value


def label_for(cause: object, spec: Spec, by_user: bool = True) -> Label:
    """The label of a collective on this tensor, once it is sure that the ranks can run one."""
    if not is_at_home(spec):
        here = job.running()
        place = f"rank {here.rank} of {here.world_size}" if here else "a process outside any job"
        raise RuntimeError(
            f"{cause} needs other ranks, but this is {place} and the tensor is rank {spec.rank}'s "
            f"shard on {spec.sharding.mesh!r}. Call full_tensor() on the ranks before returning "
            "or saving it, or read the shard with to_local()"
        )
    return Label(str(cause), user_line(), by_user=by_user)


def is_at_home(spec: Spec) -> bool:
    """Whether the calling rank is the one that the shard was made on. A pickled one may not be."""
    here = job.running()
    if here is None or here.rank != spec.rank:
        return False
    return bool(spec.sharding.mesh.ranks.max() < here.world_size)


def moved(
    local: torch.Tensor, spec: Spec, target: Sharding, cause: object, *, copy: bool = False
) -> torch.Tensor:
    """The shard under `target` of the tensor that `spec` describes; new memory if `copy`."""
    result = local
    if target is not spec.sharding:
        if (cut := _local_move(spec, target)) is not None:
            result = cut(local)
        else:
            label = label_for(cause, spec)
            if group := _group_of(spec, target):
                replicas.compare(spec.sharding.mesh, group)
            result = move(local, spec.sharding, target, label)
    if copy and (result is local or shares_memory(result, local)):
        return result.clone(memory_format=torch.contiguous_format)
    return result


@lru_cache(maxsize=1 << 12)
def _group_of(spec: Spec, target: Sharding) -> tuple[int, ...]:
    """The ranks that meet this one in a move within a mesh; empty if there are none."""
    mesh = spec.sharding.mesh
    axes = {axis for step in direct_route(spec.sharding, target) for axis in step.axes}
    if not axes or spec.coordinate is None or target.mesh != mesh:
        return ()
    return mesh.group_along(sorted(axes), spec.rank)


@lru_cache(maxsize=1 << 12)
def _local_move(spec: Spec, target: Sharding) -> View | None:
    """The whole move as one function, if no rank needs anything from another."""
    route, coordinate = direct_route(spec.sharding, target), spec.coordinate
    if [step.kind for step in route] != ["local"] or target.mesh != spec.sharding.mesh:
        return None
    if coordinate is None or 0 in target.shape:
        return None
    return local_move(route[0].source, route[0].target, coordinate)


def gathered(local: torch.Tensor, spec: Spec, cause: object, *, copy: bool = False) -> torch.Tensor:
    """The whole value, on a rank of the mesh."""
    mesh = spec.sharding.mesh
    if spec.rank not in mesh and is_stage(mesh):
        raise RuntimeError(
            f"{cause} at {user_line()} needs the values of a tensor that another pipeline stage "
            "holds. Combine the stages' tensors first, as torch.stack does, which gives every "
            "rank the result; or use mw.full_state_dict or model.clip_grad_norm_"
        )
    if spec.rank not in mesh:
        raise RuntimeError(
            f"{cause} needs the values of a tensor on {mesh!r}, and rank {spec.rank} is not in "
            "that mesh. Reshard the tensor to a mesh with this rank first"
        )
    return moved(local, spec, Sharding.replicated(mesh, spec.sharding.shape), cause, copy=copy)
