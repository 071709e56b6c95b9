"""An op call with its tensors abstracted away: what a cached runner is planned from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch

from meshwright._frames import user_line
from meshwright._torch import OpOverload
from meshwright.layout.sharding import Sharding
from meshwright.mesh.mesh import Mesh
from meshwright.rules.operands import Arguments, flat_outputs, substitute, with_operands
from meshwright.rules.rule import Operand
from meshwright.tensor import replicas
from meshwright.tensor.sharded import ShardedTensor, is_dense, make
from meshwright.tensor.spec import Spec, Strides, inherited_spelling, spec_for, strides_of

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
# Runs one call, given its tensors (in the order of their `Operand`s) and its arguments.
Runner = Callable[[list[torch.Tensor], Args, Kwargs], Any]


class MeshesDiffer(ValueError):
    """An op's tensors have no one mesh to run on."""


@dataclass(frozen=True)
class OpRequest:
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    specs: tuple[Spec, ...]  # one per `Operand`; a plain tensor is replicated
    mesh: Mesh
    rank: int
    meshes: tuple[Mesh, ...]  # each tensor's own, which may be larger if it is replicated
    dense: bool  # no tensor is sparse
    plain: tuple[int, ...]  # the tensors that are no `ShardedTensor`

    @staticmethod
    def of(op: OpOverload, args: Args, kwargs: Kwargs) -> OpRequest:
        tensors = tensors_in([*args, *kwargs.values()])
        mesh, rank = common_place(op, tensors)
        specs = tuple(spec_on(mesh, rank, tensor) for tensor in tensors)
        meshes = tuple(t.mesh if isinstance(t, ShardedTensor) else mesh for t in tensors)
        dense = all(map(is_dense, tensors))
        plain = tuple(at for at, t in enumerate(tensors) if not isinstance(t, ShardedTensor))
        return OpRequest(op, *with_operands(args, kwargs), specs, mesh, rank, meshes, dense, plain)

    def note_plain(self, tensors: Sequence[torch.Tensor], unread: Collection[int]) -> None:
        """Has the ranks check, later, that the plain tensors which the op reads are equal."""
        for index in self.plain:
            if index not in unread:
                source = _plain_source(user_line(), self.op, index)
                replicas.note(tensors[index], source, self.mesh)

    def output_spec(
        self, sharding: Sharding, dtype: torch.dtype, device: torch.device, strides: Strides = None
    ) -> Spec:
        spelling = inherited_spelling(sharding, self.specs)
        return spec_for(sharding, self.rank, dtype, device, strides, spelling)

    def replicated(self, whole: torch.Tensor) -> ShardedTensor:
        """Wrap a result that every rank of the mesh has in full."""
        sharding = Sharding.replicated(self.mesh, whole.shape)
        local = whole if self.rank in self.mesh else self.stand_in(whole)
        return make(local, self.output_spec(sharding, local.dtype, local.device))

    def run_on_meta(self) -> Any:
        """The op's result on one device, without values."""
        args, kwargs = substitute(
            self.args, self.kwargs, Operand, lambda each: self.specs[each.index].dense("meta")
        )
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("meta")
        return self.op(*args, **kwargs)

    @cached_property
    def is_plausible(self) -> bool:
        """Whether the op accepts these shapes; False too if that depends on values."""
        try:
            self.run_on_meta()
        except NotImplementedError:
            return True
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            return False
        return True

    def stand_in(self, result: torch.Tensor) -> torch.Tensor:
        """What a rank outside the mesh holds in place of a shard of this result."""
        device = self.kwargs.get("device") or self.specs[0].device
        return torch.empty(0, dtype=result.dtype, device=device)


@lru_cache(maxsize=1 << 12)
def _plain_source(line: str, op: OpOverload, index: int) -> replicas.Source:
    return replicas.Source(
        f"A plain tensor meets a ShardedTensor at {line}, so it counts as replicated, but it "
        "differs between {ranks}. The result is that of neither. Seed the ranks alike or use "
        "mw.broadcast; if it is each rank's part of a larger tensor, use mw.from_local.",
        (str(op), index),
    )


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """An op's result or argument, with each tensor in it changed."""
    return substitute((value,), {}, torch.Tensor, change)[0][0]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flat_outputs(value) if isinstance(leaf, torch.Tensor)]


def with_shards(args: Args, kwargs: Kwargs, shards: Sequence[torch.Tensor]) -> Arguments:
    """The arguments, with their tensors replaced in order."""
    remaining = iter(shards)
    return substitute(args, kwargs, torch.Tensor, lambda _: next(remaining))


def generator_in(args: Args, kwargs: Kwargs) -> torch.Generator | None:
    return next((a for a in (*args, *kwargs.values()) if isinstance(a, torch.Generator)), None)


def common_place(cause: object, tensors: Sequence[torch.Tensor]) -> tuple[Mesh, int]:
    """The mesh that an op on these tensors runs on, and the rank that holds their shards."""
    specs = [tensor._spec for tensor in tensors if isinstance(tensor, ShardedTensor)]
    first = min(specs, key=lambda spec: (spec.sharding.is_replicated, spec.sharding.mesh.size))
    mesh = first.sharding.mesh
    for spec in specs:
        if spec.rank != first.rank:
            raise ValueError(f"{cause} got shards of both rank {first.rank} and rank {spec.rank}")
        other = spec.sharding.mesh
        # A tensor that is whole on every rank of the mesh is as good as a plain one.
        if other != mesh and not (
            spec.sharding.is_replicated and all(rank in other for rank in mesh.ranks.flat)
        ):
            raise MeshesDiffer(
                f"{cause} got tensors on different meshes, {mesh!r} and {other!r}; "
                "reshard one to the other's mesh first"
            )
    return mesh, first.rank


def spec_on(mesh: Mesh, rank: int, tensor: torch.Tensor) -> Spec:
    """The tensor's spec, or that of a replicated one if it is plain or whole on a larger mesh."""
    if isinstance(tensor, ShardedTensor) and tensor.mesh == mesh:
        return tensor._spec
    whole = Sharding.replicated(mesh, tensor.shape)
    strides = strides_of(tensor) if is_dense(tensor) else None
    return spec_for(whole, rank, tensor.dtype, tensor.device, strides, None)
