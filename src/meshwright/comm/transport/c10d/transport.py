"""Collectives through torch.distributed: NCCL for CUDA tensors, gloo for the rest."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright import _torch
from meshwright.comm.launch import gpus
from meshwright.comm.options import Options
from meshwright.comm.transport.c10d.connections import Connections
from meshwright.comm.transport.c10d.enclosures import SMALL_BYTES
from meshwright.comm.transport.c10d.gloo import ALONE_BYTES, Gloo
from meshwright.comm.transport.c10d.nccl import Communicator
from meshwright.comm.transport.c10d.point_to_point import PointToPoint
from meshwright.comm.transport.c10d.streams import SideStream
from meshwright.comm.transport.calls import Call, Group
from meshwright.comm.transport.local import deliver
from meshwright.comm.transport.messages import (
    Message,
    first_piece,
)
from meshwright.comm.transport.pickles import gather_bytes
from meshwright.comm.transport.reduction import is_native
from meshwright.comm.transport.transport import DONE, Pending, TaggedTensor, Transport


class NetworkTransport(Transport):
    """Chooses the backend for each call."""

    def __init__(self, rank: int, world_size: int, store: _torch.Store, options: Options) -> None:
        super().__init__(rank)
        self._takes_nccl: dict[Group, bool] = {}
        self._streams: dict[tuple[Group, torch.device], SideStream] = {}
        self._options = options
        self._connections = Connections(rank, world_size, store, options)
        self._point_to_point = PointToPoint(
            rank, tuple(range(world_size)), self._connections, options
        )
        self._gloo = Gloo(rank, self._connections)

    def run(self, call: Call, sends: Sequence[Message], receives: Sequence[Message]) -> Pending:
        if len(call.group) == 1:
            deliver(call, [sends], [receives])
            return DONE
        like = first_piece([*sends, *receives])
        like = torch.empty(0, device="cpu") if like is None else like
        if _is_on_gpu(like) and self._agree_on_nccl(call.group, like.device):
            return self._over_nccl(call, sends, receives, like)
        if _is_best_in_two_steps(call):
            return self.reduce_then_gather(call, sends[0], receives[0])
        return self._gloo.run(call, sends, receives, like)

    def run_packed(self, call: Call, source: Tensor, target: Tensor) -> Pending:
        if len(call.group) == 1 or _is_on_gpu(source) or _is_best_in_two_steps(call):
            return super().run_packed(call, source, target)
        return self._gloo.run_flat(call, source.view(-1), target.view(-1))

    def gather_short(self, call: Call, data: bytes) -> list[bytes]:
        return self._gloo.gather_short(call, data)

    def packs(self, group: Group, piece: Tensor) -> bool:
        return _is_on_gpu(piece) or piece.nbytes < ALONE_BYTES

    def send(self, tagged: TaggedTensor, destination: int) -> None:
        self._point_to_point.send(tagged, destination)

    def recv(self, source: int, doing: str, is_sent: bool = False) -> TaggedTensor:
        return self._point_to_point.recv(source, doing, is_sent)

    def close(self) -> None:
        self._point_to_point.close()
        self._gloo.close()
        self._connections.close()

    def disown(self) -> None:
        self._connections.failure = "this process is only a fork of it"

    def _agree_on_nccl(self, group: Group, device: torch.device) -> bool:
        """At a group's first call on GPUs, its members compare their tensors' cards."""
        if device.type != "cuda":
            return False
        if group not in self._takes_nccl:
            card = gpus.as_nccl_sees(gpus.uuid_of(device)).encode()
            cards = gather_bytes(self, group, card, "the group's first collective on GPUs")
            problem = gpus.sharing([each.decode() for each in cards], group)
            if not dist.is_nccl_available():
                problem = "This torch has no NCCL, so CUDA tensors travel through host memory."
            self._takes_nccl[group] = not problem
            if problem and self.rank == group[0]:
                warnings.warn(problem, RuntimeWarning, stacklevel=1)
        return self._takes_nccl[group]

    def _over_nccl(
        self, call: Call, sends: Sequence[Message], receives: Sequence[Message], like: Tensor
    ) -> Pending:
        check = call.label.by_user if self._options.check is None else self._options.check
        if check or call.label.extent is not None:
            self._gloo.compare(call)
        backend, key = (
            self._connections.get(call.group, "nccl", call).backend,
            (call.group, like.device),
        )
        if key not in self._streams:
            self._streams[key] = SideStream(like.device)
        return Communicator(backend, self._streams[key]).run(call, sends, receives, like)


def _is_on_gpu(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def _is_best_in_two_steps(call: Call) -> bool:
    """Gloo would otherwise gather all members' tensors on each, for an op that it lacks."""
    is_large = len(call.group) > 2 and call.received[0] * len(call.group) > SMALL_BYTES
    return call.kind == "all_reduce" and is_large and not is_native(call.op, call.dtype)
