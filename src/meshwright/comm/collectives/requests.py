"""Checking a user's call of a collective, and working out the movement that it asks for."""

from __future__ import annotations

import functools
from typing import NoReturn

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.comm.collectives.movement import Movement, Side
from meshwright.comm.trace import Label, format_ranks
from meshwright.comm.transport.calls import Group
from meshwright.comm.transport.messages import chunk_lengths
from meshwright.comm.transport.reduction import check_op
from meshwright.mesh.checks import as_int
from meshwright.mesh.mesh import Mesh

Request = tuple[str, str, int | None, int | None, int | None]
"""The collective's name, the reduce op, the dim to split, the dim to concatenate, and `src`."""


@functools.lru_cache(maxsize=4096)
def movement_for(
    request: Request,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    on_cpu: bool,
    mesh: Mesh | None,
    rank: int,
    world_size: int,
    line: str,
    extents: tuple[int, ...] | None = None,
) -> Movement:
    """`extents` are the members' lengths on the concatenated dim. Without them all are taken to
    be this rank's, which saves a round when it is true and raises `UnevenError` when it is not."""
    name, op, split, concat, src = request
    group, shape = members(mesh, rank, world_size), tuple(shape)
    me, count = group.index(rank), len(group)
    split = None if split is None else _wrap(split, shape, name)
    concat = None if concat is None else _wrap(concat, shape, name)
    if name in ("all_reduce", "reduce_scatter"):
        check_op(op, dtype)
    shown = ", ".join("*" if dim == concat else str(size) for dim, size in enumerate(shape))
    shown += "," if len(shape) == 1 else ""
    options = {"op": op or None, "split dim": split, "concat dim": concat, "src": src}
    given = "".join(f", {key}={value}" for key, value in options.items() if value is not None)
    label = Label(name, line, f"{name}(shape ({shown}), {dtype}{given})", by_user=True)

    source = target = Side(shape)
    if src is not None:  # A broadcast is a gather to which only `src` contributes.
        peer(src, "src", group)
        source = Side(shape, used=rank == src)
        target = Side(shape, None, tuple(int(member == src) for member in group))
        label = label._replace(kind=name)
    if split is not None:
        lengths = tuple(chunk_lengths(shape[split], count))
        source, target = Side(shape, split, lengths), Side(_resized(shape, split, lengths[me]))
    if concat is not None:
        if extents is None:
            extents, label = (shape[concat],) * count, label._replace(extent=shape[concat])
        if concat == split:
            extents = tuple(chunk_lengths(extent, count)[me] for extent in extents)
        target = Side(_resized(target.shape, concat, sum(extents)), concat, extents)
    return Movement.of(source, target, op, rank, group, dtype, on_cpu, label)


@functools.lru_cache(maxsize=1024)
def members(mesh: Mesh | None, rank: int, world_size: int) -> Group:
    if mesh is None:
        return tuple(range(world_size))
    group = tuple(mesh.ranks.ravel().tolist())
    if max(group) >= world_size:
        raise ValueError(f"group has rank {max(group)}, but the job has only {world_size} ranks")
    if rank not in group:
        raise ValueError(f"rank {rank} is not in {mesh!r}; only a group's members may call")
    return group


def check_group(group: object) -> None:
    if group is not None and not isinstance(group, Mesh):
        raise TypeError(
            f"group must be a Mesh, such as mesh['tp'], or None for all ranks; "
            f"got {type(group).__name__}"
        )


def peer(rank: int, name: str, group: Group) -> int:
    if (rank := integer(rank, name)) not in group:
        raise ValueError(f"{name}={rank} must be a global rank in the group {format_ranks(group)}")
    return rank


def integer(value: int, name: str) -> int:
    return value if type(value) is int else as_int(value, name)


def check_tensor(tensor: Tensor, name: str) -> None:
    """Only a dense tensor that holds its own values can be sent."""
    if type(tensor) is not Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"mw.{name} takes a tensor; got {type(tensor).__name__}")
        if _torch.is_fake(tensor):
            refuse_capture(name)
        if _torch.has_python_dispatch(tensor):
            raise TypeError(
                f"mw.{name} takes plain tensors; got a {type(tensor).__name__}. "
                "Pass its .to_local(), or use mw.reshard"
            )
    if tensor.layout is not torch.strided or tensor.is_meta:
        raise TypeError(
            f"mw.{name} takes dense tensors with values; got a {tensor.layout} {tensor.dtype} "
            f"tensor on {tensor.device}"
        )


def refuse_capture(name: str) -> NoReturn:
    raise RuntimeError(
        f"mw.{name} cannot be used inside a captured model, which is written for one device. "
        "Run that part on local shards with mw.local_map, or use parallel_mode='hybrid_parallel'."
    )


def misfit(out: Tensor, shape: tuple[int, ...], like: Tensor) -> str:
    """Why `out` cannot hold the result; empty if it can."""
    if out.shape != shape or out.dtype != like.dtype or out.get_device() != like.get_device():
        return (
            f"out must have shape {shape} and be {like.dtype} on {like.device}; "
            f"it has shape {tuple(out.shape)} and is {out.dtype} on {out.device}"
        )
    if not out.is_contiguous() and _is_expanded(out):
        return "out is an expanded view, whose elements share memory; pass out.clone()"
    return ""


def overlap(one: Tensor, other: Tensor) -> bool:
    """Whether the two may share memory."""
    start, other_start = one.data_ptr(), other.data_ptr()
    return start < other_start + _span(other) and other_start < start + _span(one)


def _is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride()))


def _span(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride()))) * tensor.itemsize


def _wrap(dim: int, shape: tuple[int, ...], name: str) -> int:
    if not -len(shape) <= dim < len(shape):
        hint = "" if shape else "; give a scalar a dim with .reshape(1)"
        raise ValueError(f"mw.{name}: dim {dim} is out of range for shape {shape}{hint}")
    return dim % len(shape)


def _resized(shape: tuple[int, ...], dim: int, length: int) -> tuple[int, ...]:
    return (*shape[:dim], length, *shape[dim + 1 :])
