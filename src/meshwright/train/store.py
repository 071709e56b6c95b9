"""The parameter store: where each parameter lives, for programs and eager calls alike."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from meshwright._frames import user_line
from meshwright._torch import NormBase, tensor_tables
from meshwright.comm import job
from meshwright.graph.layers import layer_of, layers
from meshwright.layout.sharding import Sharding
from meshwright.layout.split import Axis, Cut, Split
from meshwright.mesh.mesh import Mesh
from meshwright.tensor.sharded import ShardedTensor
from meshwright.tensor.stages import note_stage
from meshwright.train.aliases import OldViews, aliased_parameters
from meshwright.train.config.context import ParallelContext
from meshwright.train.layerwise import replicas
from meshwright.train.optimizers import shard_parameter, watch_optimizers

ON_STAGE = "_on_pipeline_stage"  # marks a parameter that only some stages hold


class ParameterState(NamedTuple):
    """A parameter, and how the ranks store and gather it."""

    name: str
    parameter: Tensor
    layer: str
    """The module with whose other parameters it is gathered."""
    group: str
    """The name of its replica group."""
    storage: Sharding
    mesh: Mesh
    """The ranks that use it whole in an eager call. A pipeline stores it on fewer."""

    @property
    def is_cut(self) -> bool:
        return not self.storage.is_replicated or self.storage.mesh != self.mesh

    @property
    def whole(self) -> Sharding:
        return Sharding.replicated(self.mesh, self.storage.shape)

    @property
    def copies(self) -> int:
        """How many ranks hold this rank's values."""
        return math.prod(self.storage.mesh.axis_sizes[axis] for axis in self.storage.replica_axes)

    @property
    def nbytes(self) -> int:
        return self.parameter.numel() * self.parameter.itemsize

    def unreduced(self, op: str) -> Sharding:
        return Sharding(self.mesh, self.whole.dims, range(len(self.mesh.axis_sizes)), op)

    def groups(self) -> list[tuple[str, tuple[int, ...]]]:
        """The name and the ranks of each group in which this rank communicates for it."""
        mesh = self.mesh
        if len(mesh.shape) == 1:
            return [(self.group, tuple(mesh.ranks.tolist()))]
        return [(f"{self.group}/{axis}", mesh.ranks_along(axis, job.rank())) for axis in mesh.names]


class Store:
    def __init__(
        self, model: nn.Module, context: ParallelContext, states: list[ParameterState]
    ) -> None:
        """Leaves each parameter that is to be cut with only this rank's shard."""
        self._model, self._context = model, context
        cut = [s for s in states if s.is_cut and not isinstance(s.parameter, ShardedTensor)]
        aliased = aliased_parameters(model) if cut else {}
        _warn_of_what_sharding_loses(cut, aliased)
        not_warned_of = {s.name: s.parameter for s in cut if s.name not in aliased}
        self.old_views = OldViews(model, not_warned_of)
        for state in states:
            _place(state)
        self._take(states)

    def _take(self, states: list[ParameterState]) -> None:
        self.states = states
        self.parameters = [state.parameter for state in states]
        self.index = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.is_cut = any(state.is_cut for state in states)
        self._shapes = [parameter.shape for parameter in self.parameters]
        if self._context.parallel_mode != "stand_alone":
            watch_optimizers(self._model, own_rows=not self._context.full_batch)
        self.list_tensors()

    def list_tensors(self) -> None:
        """Record what the modules hold now, for `changed` to compare with."""
        modules = list(self._model.modules())
        self.modules, self.buffers = modules, list(self._model.buffers())
        self._tables = [table for each in modules for table in tensor_tables(each)]
        self._tables += [vars(each)["_modules"] for each in modules]
        self._held = list(chain.from_iterable(map(dict.values, self._tables)))

    def changed(self) -> str | None:
        """The name of a parameter that was added, removed, replaced or resized, if there is one."""
        # This runs at every call, so the usual case is one comparison of identities.
        held = list(chain.from_iterable(map(dict.values, self._tables)))
        same = len(held) == len(self._held) and all(map(operator.is_, held, self._held))
        if same and self._shapes == [parameter.shape for parameter in self.parameters]:
            return None
        now = {name: (id(p), p.shape) for name, p in self._model.named_parameters()}
        before = {s.name: (id(s.parameter), shape) for s, shape in zip(self.states, self._shapes)}
        if list(now.items()) == list(before.items()):
            self.list_tensors()
            return None
        return next((name for name in now | before if now.get(name) != before.get(name)), "order")

    def adopt(self) -> list[nn.Parameter]:
        """Take the model's parameters as they are now. Returns the new ones, which stay whole."""
        known = {
            id(s.parameter): s for s, n in zip(self.states, self._shapes) if s.parameter.shape == n
        }
        states, new = [], []
        for state in replica_states(self._model, self._context, may_cut=False):
            parameter = state.parameter
            if old := known.get(id(parameter)):
                state = old._replace(name=state.name, layer=state.layer)
            elif not isinstance(parameter, nn.Parameter):
                raise RuntimeError(
                    f"{state.name} is a tensor that stands in for a parameter. Give "
                    "torch.func.functional_call `model.module` instead of the parallelised model"
                )
            elif isinstance(parameter, ShardedTensor):
                state = planned_state(state, parameter._sharding)
            else:
                new.append(parameter)
            states.append(state)
        self._take(states)
        return new


def replica_states(
    model: nn.Module, context: ParallelContext, may_cut: bool = True
) -> list[ParameterState]:
    """The state of each parameter, cut over its replicas as the options say."""
    states, layer_names = [], layers(model)
    meshes: dict[object, Mesh] = {}
    aliased = aliased_parameters(model) if may_cut and context.enable_parallel_optimizer else {}
    for name, parameter in model.named_parameters():
        group, ranks = replicas(parameter, job.rank(), job.world_size())
        if context.parallel_mode == "stand_alone":
            ranks = (job.rank(),)
        pieces = (
            _pieces(name, parameter, len(ranks), context) if may_cut and name not in aliased else 1
        )
        if (ranks, pieces) not in meshes:
            meshes[ranks, pieces] = _replica_mesh(ranks, pieces)
        mesh, owner = meshes[ranks, pieces], name.rpartition(".")[0]
        storage = _storage(mesh, parameter.shape, pieces)
        states.append(
            ParameterState(
                name, parameter, layer_of(owner, layer_names) or owner, group, storage, mesh
            )
        )
    return states


def planned_states(
    model: nn.Module, context: ParallelContext, storage: Mapping[str, Sharding], staged: bool
) -> list[ParameterState]:
    """The state of each parameter, stored as a plan says."""
    states = replica_states(model, context, may_cut=False)
    return [planned_state(state, storage[state.name], staged) for state in states]


def planned_state(state: ParameterState, storage: Sharding, staged: bool = False) -> ParameterState:
    if staged or ON_STAGE in vars(state.parameter):
        return state._replace(storage=storage, mesh=job.world_mesh())
    return state._replace(storage=storage, mesh=storage.mesh)


def compute_dtypes(model: nn.Module, param_dtype: torch.dtype | None) -> dict[str, torch.dtype]:
    """The parameters that `param_dtype` casts, by name."""
    # Batch norm's parameters must match its running statistics, which stay as they are.
    exempt = {id(p) for m in model.modules() if isinstance(m, NormBase) for p in m.parameters()}
    return {
        name: param_dtype
        for name, p in model.named_parameters()
        if param_dtype and p.is_floating_point() and p.dtype != param_dtype and id(p) not in exempt
    }


def _warn_of_what_sharding_loses(cut: list[ParameterState], aliased: Mapping[str, str]) -> None:
    if names := [state.name for state in cut if state.name in aliased]:
        more = f" (as for {len(names) - 1} more)" if len(names) > 1 else ""
        warnings.warn(
            f"{names[0]} shares memory with {aliased[names[0]]}, but parallelize ({user_line()}) "
            f"must shard it, so updates of one no longer reach the other{more}. Tie weights by "
            "assigning the Parameter itself, as in `b.weight = a.weight`, and take views such as "
            "`.t()` or `.detach()` inside forward",
            stacklevel=2,
        )
    for kind, name in {type(state.parameter): state.name for state in reversed(cut)}.items():
        if kind not in (nn.Parameter, Tensor):
            warnings.warn(
                f"{name} is a {kind.__name__}, but parallelize ({user_line()}) makes it a "
                f"ShardedTensor, which lacks that class's methods and fails `isinstance(p, "
                f"{kind.__name__})`. Choose such parameters before parallelize, or use an "
                "nn.Parameter and mark it with an attribute, which stays",
                stacklevel=2,
            )


def _place(state: ParameterState) -> None:
    if not state.is_cut:
        return
    parameter = state.parameter
    if not isinstance(parameter, ShardedTensor):  # as it is in a copy of a parallelised model
        shard_parameter(parameter, state.storage, state.name)
    vars(parameter)["_is_weight"] = True
    if state.storage.mesh != state.mesh:
        vars(parameter)[ON_STAGE] = True
        note_stage(state.storage.mesh)


def _pieces(name: str, parameter: Tensor, copies: int, context: ParallelContext) -> int:
    if not context.enable_parallel_optimizer or copies == 1:
        return 1
    pieces = context.optimizer_weight_shard_size
    if copies % pieces:
        raise ValueError(
            f"optimizer_weight_shard_size={pieces} must divide the {copies} replicas of {name}"
        )
    if parameter.nbytes < max(1, context.parallel_optimizer_threshold) or not parameter.ndim:
        return 1
    return copies if pieces == -1 else pieces


def _replica_mesh(ranks: tuple[int, ...], pieces: int) -> Mesh:
    if pieces in (1, len(ranks)):
        return Mesh((len(ranks),), ("dp",), ranks)
    return Mesh((len(ranks) // pieces, pieces), ("copy", "shard"), ranks)


def _storage(mesh: Mesh, shape: tuple[int, ...], pieces: int) -> Sharding:
    dims = [Split.whole(length) for length in shape]
    if pieces > 1:
        # The first dim whose largest shard is within 2% of the best that any dim gives.
        largest = [-(-length // pieces) / length for length in shape]
        dim = next(dim for dim, part in enumerate(largest) if part <= 1.02 * min(largest))
        dims[dim] = Split.from_cuts(shape[dim], [Cut(Axis(len(mesh.shape) - 1, pieces))])
    return Sharding(mesh, dims)
