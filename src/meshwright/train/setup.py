"""The start that all modes share: the ranks compare their models, and take rank 0's values."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, zip_longest

import torch
from torch import Tensor, nn

from meshwright._frames import user_line
from meshwright.comm import job
from meshwright.comm.objects import all_gather_object, broadcast_object
from meshwright.comm.trace import Label
from meshwright.tensor.sharded import ShardedTensor, has_plain_values
from meshwright.train.aliases import aliased_parameters
from meshwright.train.config.context import ParallelContext, warn_of_idle_options
from meshwright.train.layerwise import declared_layout, replicas

_BROADCAST_BYTES = 64 << 20  # bounds the transport's packing buffers


def _named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return list(chain(model.named_parameters(), model.named_buffers()))


def agree_on_setup(model: nn.Module, context: ParallelContext) -> None:
    """Raise on every rank unless all have the same context and model, and those fit the job."""
    warn_of_idle_options(context)
    if context.parallel_mode == "stand_alone":
        setups = {job.rank(): _describe(model, context)}
    else:
        setups = dict(enumerate(all_gather_object(_describe(model, context))))
    first = next(iter(setups.values()))[0]
    for rank, (facts, problem) in setups.items():
        for ours, theirs in zip_longest(first, facts, fillvalue="nothing more"):
            if ours != theirs:
                raise ValueError(
                    "Every rank must parallelize the same model with the same options, "
                    f"but rank 0 has {ours} where rank {rank} has {theirs}"
                )
        if problem:
            raise ValueError(problem)
    if len(setups) > 1 and not context.parameter_broadcast:
        _warn_of_unequal_values(model)


def _warn_of_unequal_values(model: nn.Module) -> None:
    rank, ranks = job.rank(), job.world_size()
    everyones = all_gather_object(
        {
            name: (replicas(tensor, rank, ranks)[1][0], _fingerprint(tensor))
            for name, tensor in _named_tensors(model)
            if _holds_values(tensor)
        }
    )
    for other, theirs in enumerate(everyones):
        for name, (first, fingerprint) in theirs.items():
            if name in everyones[first] and everyones[first][name][1] != fingerprint:
                warnings.warn(
                    f"{name} differs between ranks {first} and {other}, and with "
                    "parameter_broadcast=False it stays so until you load a checkpoint. Seed the "
                    "ranks alike before you build the model, or set parameter_broadcast=True",
                    stacklevel=4,
                )
                return


def _holds_values(tensor: Tensor) -> bool:
    """False for meta tensors, and for the expanded ones that stand in until values are loaded."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and has_plain_values(tensor)
    return is_plain and 0 not in tensor.stride()


def _fingerprint(tensor: Tensor) -> list[int]:
    """Each half of the tensor summed as integers, which is exact and can stay on the device."""
    kind = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.int64)
    bits = tensor.detach().flatten().contiguous().view(kind)
    return [int(half.sum(dtype=kind)) for half in bits.chunk(2)]


def _describe(model: nn.Module, context: ParallelContext) -> tuple[list[str], str | None]:
    """The facts that must be equal on all ranks, and this rank's own error, if it has one."""
    options = context._values().items()
    facts = [f"{name}={value!r}" for name, value in options if name != "global_rank"]
    for name, tensor in _named_tensors(model):
        if nn.parameter.is_lazy(tensor):
            return facts, f"{name} has no shape yet; call the model once before parallelize"
        extent = declared_layout(tensor) or tuple(tensor.shape)
        frozen = ", frozen" if isinstance(tensor, nn.Parameter) and not tensor.requires_grad else ""
        facts.append(f"{name} ({extent}, {tensor.dtype}, {tensor.device.type}{frozen})")
    facts += [f"{name} sharing its memory" for name in sorted(aliased_parameters(model))]
    return facts, _misfit(model, context)


def _misfit(model: nn.Module, context: ParallelContext) -> str | None:
    rank, ranks = job.rank(), job.world_size()
    if context.device_num not in (None, ranks):
        return f"device_num={context.device_num}, but the job has {ranks} ranks; leave it unset"
    if context.global_rank not in (None, rank):
        return f"global_rank={context.global_rank} on the job's rank {rank}; leave it unset"
    for name, tensor in _named_tensors(model):
        if (layout := declared_layout(tensor)) is None:
            continue
        if context.parallel_mode != "hybrid_parallel" and ranks > 1:
            return (
                f"{name} is declared layerwise_parallel, which has no meaning in "
                f"{context.parallel_mode} mode; set parallel_mode='hybrid_parallel'"
            )
        if sorted(layout.mesh.ranks.flat) != list(range(ranks)):
            return (
                f"The layout of {name} must be on a mesh of all the job's {ranks} ranks, so that "
                f"it shows the replicas, but it is on {layout.mesh}"
            )
    return None


def broadcast_state(tensors: Iterable[Tensor]) -> None:
    """Start from rank 0's parameters and buffers; declared shards, from their first replica's."""
    groups = defaultdict(list)
    for tensor in tensors:
        if not isinstance(tensor, ShardedTensor) and not tensor.is_meta:
            groups[replicas(tensor, job.rank(), job.world_size())[1]].append(tensor)
    for group, members in groups.items():
        broadcast_in_place(members, group, "parameter broadcast")
        for sparse in (each for each in members if each.layout != torch.strided):
            first = broadcast_object(sparse.detach().cpu(), group[0], group)
            if job.rank() != group[0]:
                with torch.no_grad():
                    sparse.copy_(first)


def broadcast_in_place(tensors: list[Tensor], group: tuple[int, ...], why: str) -> None:
    """Overwrite the strided `tensors` with the group's first rank's, unseen by autograd."""
    if len(group) == 1:
        return
    messages: dict[object, list[Tensor]] = defaultdict(list)
    filled = 0
    for tensor in tensors:
        if tensor.layout == torch.strided:
            data = _unexpanded(tensor.data)
            filled += data.nbytes
            messages[data.dtype, data.device, filled // _BROADCAST_BYTES].append(data)
    is_source, label = job.rank() == group[0], Label(why, user_line(), kind="broadcast")
    for message in messages.values():
        nothing = [message[0].new_empty(0)]
        sends = [nothing, *[message if is_source else nothing] * (len(group) - 1)]
        receives = [nothing if is_source else message, *[nothing] * (len(group) - 1)]
        job.current().transport.exchange(group, sends, receives, label).wait()


def _unexpanded(tensor: Tensor) -> Tensor:
    """A view that holds each element once, since an expanded tensor cannot be written to."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
