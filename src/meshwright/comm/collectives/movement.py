"""A public collective as data: how one tensor is cut up, and another put together."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.comm.trace import Label
from meshwright.comm.transport.calls import Call, Group
from meshwright.comm.transport.messages import Message, is_plain
from meshwright.comm.transport.transport import Pending, Transport


class Side(NamedTuple):
    """A tensor's shape and, if it has a block for each member, their lengths along `dim`."""

    shape: tuple[int, ...]
    dim: int | None = None
    """None is a new leading dim of length 1, so that one member's block is the whole tensor."""
    lengths: tuple[int, ...] | None = None
    used: bool = True
    """False where the tensor only gives the shape: none of it moves."""

    def sizes(self, count: int, itemsize: int) -> tuple[int, ...]:
        across = math.prod(size for dim, size in enumerate(self.shape) if dim != self.dim)
        lengths = self.lengths or (int(self.used),) * count
        return tuple(length * across * itemsize for length in lengths)

    def messages(self, tensor: Tensor) -> list[Message]:
        if self.lengths is None:
            return [[tensor if self.used else tensor.new_empty(0)]]
        whole = tensor.unsqueeze(0) if self.dim is None else tensor
        return [[block] for block in whole.split_with_sizes(self.lengths, self.dim or 0)]

    @property
    def is_packed(self) -> bool:
        """Whether a contiguous tensor is just its blocks, back to back."""
        return self.used and math.prod(self.shape[: self.dim or 0]) == 1


@dataclass(frozen=True, slots=True)
class Movement:
    source: Side
    target: Side
    call: Call
    is_packed: bool

    @staticmethod
    def of(
        source: Side,
        target: Side,
        op: str,
        rank: int,
        group: Group,
        dtype: torch.dtype,
        on_cpu: bool,
        label: Label,
    ) -> Movement:
        """Which collective this is follows from which sides are cut."""
        if source.lengths is None:
            kind = "all_reduce" if target.lengths is None else "all_gather"
        else:
            kind = "reduce_scatter" if target.lengths is None else "all_to_all"
        op = op if target.lengths is None else ""
        sizes = (side.sizes(len(group), dtype.itemsize) for side in (source, target))
        call = Call(kind, rank, group, dtype, on_cpu, op, next(sizes), next(sizes), label)
        return Movement(source, target, call, source.is_packed and target.is_packed)

    def adjoint(self) -> Movement:
        """The movement of the gradient, if this one copies or sums."""
        call = self.call
        name = f"backward of {call.label.op}"
        label = Label(name, call.label.line, terms=f"backward of {call.label.terms}", by_user=True)
        assert call.dtype is not None
        who = call.rank, call.group, call.dtype, call.on_cpu
        return Movement.of(self.target, self.source, "sum", *who, label)

    def start(self, transport: Transport, source: Tensor, target: Tensor) -> Pending:
        if transport.claim:
            transport.check_claim()
        if transport.traces:
            return transport.traced(self.call, lambda: self._run(transport, source, target))
        return self._run(transport, source, target)

    def _run(self, transport: Transport, source: Tensor, target: Tensor) -> Pending:
        if self.is_packed and is_plain(source) and is_plain(target):
            return transport.run_packed(self.call, source, target)
        return transport.run(self.call, self.source.messages(source), self.target.messages(target))
