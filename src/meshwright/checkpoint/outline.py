"""Taking a state apart: its structure with the plain values, and its tensors by name."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meshwright._torch import has_python_dispatch
from meshwright.checkpoint.values import (
    MAX_DEPTH,
    Owned,
    PerRank,
    Ranked,
    Ref,
    children,
    encode,
    leaves,
    rebuilt,
)
from meshwright.comm import job
from meshwright.comm.objects import all_gather_object
from meshwright.comm.reshard.transfer import move
from meshwright.layout.layout import Layout
from meshwright.layout.sharding import Sharding
from meshwright.mesh.mesh import Mesh
from meshwright.storage.files import DTYPE_NAMES, CheckpointError
from meshwright.storage.pretrained import CONFIG, GENERATION_CONFIG, is_transformers_model
from meshwright.tensor.sharded import ShardedTensor, current_local, is_dense, wrap
from meshwright.train.choice import CallCounts
from meshwright.train.config.context import ParallelContext
from meshwright.train.layerwise import declared_layout, declared_sharding
from meshwright.train.module import ParallelModule
from meshwright.train.optimizers import shard_earlier_state

CALLS = "calls.json"


class TensorToWrite(NamedTuple):
    """A tensor to write."""

    tensor: Tensor
    layout: Layout | None = None
    """Hybrid mode's declaration that the tensor is itself only a shard."""
    context: ParallelContext | None = None
    """The context of the parallelised model that the tensor belongs to."""

    @property
    def held(self) -> Sharding | None:
        return self.tensor._sharding if isinstance(self.tensor, ShardedTensor) else None

    @property
    def is_staged(self) -> bool:
        """Whether some ranks have no part in it, as in a pipeline."""
        return not self.layout and self.held is not None and self.held.mesh.size < job.world_size()

    @property
    def gathers(self) -> bool:
        asked = self.context is not None and self.context.optimizer_weight_shard_aggregated_save
        return self.held is not None and (asked or self.layout is not None)

    def sharding(self, world: Mesh) -> Sharding:
        """How the ranks hold what `local` gives. Collective."""
        if self.layout is not None:
            return declared_sharding(self.tensor, self.layout)
        if self.held is None:
            return Sharding.replicated(world, self.tensor.shape)
        return self._saved_sharding(self.held)

    def local(self) -> Tensor:
        """This rank's values, reduced, and gathered where that is called for. Collective."""
        local, held = current_local(self.tensor).detach(), self.held
        if held is None or self._saved_sharding(held) is held:
            return local
        return move(local, held, self._saved_sharding(held))

    def _saved_sharding(self, held: Sharding) -> Sharding:
        return (
            Sharding.replicated(held.mesh, held.shape) if self.gathers else held.without_partial()
        )


class Outline:
    """A state's structure (`state`), in which `Ref`s stand for its tensors (`sources`).

    Making one does not communicate, so a failure on one rank can be told to the others.
    """

    def __init__(self, state: Mapping[Any, Any], depth: int = 0) -> None:
        self.sources: dict[str, TensorToWrite] = {}
        self._names: dict[int, str] = {}
        self._optimizers: list[tuple[str, Optimizer, dict[str, Any]]] = []
        self._staged: dict[str, dict[Any, Any]] = {}
        self._per_rank: dict[str, tuple[Ranked, Outline]] = {}
        keys = require_mapping(state)
        self.state = {key: self._outline(state[key], str(key), None, depth) for key in keys}
        # Last, when the parameters have their names.
        for path, optimizer, saved in self._optimizers:
            saved.update(self._optimizer(optimizer, path))

    def add(self, path: str, source: TensorToWrite) -> str:
        """A tensor's name: the first path that led to it."""
        if id(source.tensor) not in self._names:
            require_storable(source.tensor, path)
            while path in self.sources or path == "__metadata__":
                path += "'"
            self._names[id(source.tensor)], self.sources[path] = path, source
        return self._names[id(source.tensor)]

    def learn_from_other_stages(self) -> None:
        """Fills in the optimizer state of other pipeline stages' parameters. Collective."""
        ours: dict[str, Any] = {}
        for path, entry in self._staged.items():
            held = [(r.name, self.sources[r.name]) for r in leaves(entry) if isinstance(r, Ref)]
            ours[path] = entry, [(n, s.tensor.dtype, s.held, s.context) for n, s in held]
        for theirs in all_gather_object({path: each for path, each in ours.items() if each[0]}):
            for path, (entry, tensors) in theirs.items():
                if path in self._staged and not self._staged[path]:
                    self._staged[path].update(entry)
                    for name, dtype, sharding, context in tensors:
                        nothing = wrap(torch.empty(0, dtype=dtype, device="cpu"), sharding)
                        self.sources[name] = TensorToWrite(nothing, None, context)

    def learn_from_other_ranks(self) -> None:
        """Completes the values that differ between ranks. Each writes its own. Collective."""
        ours = {}
        for path, (_, inner) in self._per_rank.items():
            forms = {name: (s.tensor.dtype, s.tensor.shape) for name, s in inner.sources.items()}
            ours[path] = *inner.state.values(), forms
        everyones = all_gather_object(ours)
        if odd := next((r for r, each in enumerate(everyones) if [*each] != [*everyones[0]]), 0):
            raise CheckpointError(
                f"Ranks differ in which values are PerRank: rank 0 has {[*everyones[0]]} and "
                f"rank {odd} has {[*everyones[odd]]}. Wrap the same ones on all, if only a None"
            )
        for rank, theirs in enumerate(everyones):
            alone = Mesh.from_ranks([rank], ["alone"])
            for path, (value, forms) in theirs.items():
                ranked, inner = self._per_rank[path]
                ranked.values.append(value)
                for name, (dtype, shape) in forms.items():
                    if name in self.sources:
                        raise CheckpointError(f"Two tensors would be saved as {name}; rename one")
                    local = torch.empty(0, dtype=dtype, device="cpu")
                    local = inner.sources[name].tensor if rank == job.rank() else local
                    self.sources[name] = TensorToWrite(
                        wrap(local, Sharding.replicated(alone, shape))
                    )

    def _outline_per_rank(self, value: Any, path: str, depth: int) -> Ranked:
        while path in self._per_rank:
            path += "'"
        inner = Outline({f"{path}/rank {job.rank()}": value}, depth + 1)
        if inner._per_rank or any(
            source.held or source.layout for source in inner.sources.values()
        ):
            raise TypeError(
                f"{path} is a PerRank that holds a sharded tensor, or another PerRank. Those "
                "differ between ranks by themselves; save them without it"
            )
        self._per_rank[path] = Ranked([]), inner
        return self._per_rank[path][0]

    def _outline(
        self, value: Any, path: str, owner: TensorToWrite | None = None, depth: int = 0
    ) -> Any:
        """`owner` is the parameter that this is optimizer state of, or stands for a model."""
        if depth > MAX_DEPTH:
            raise ValueError(f"{path:.80}... holds itself, or is nested over {MAX_DEPTH} deep")
        context, type_name = owner and owner.context, type(value).__name__
        if isinstance(value, Tensor):
            if owner and owner.held and owner.is_staged and not isinstance(value, ShardedTensor):
                value = wrap(value, Sharding.replicated(owner.held.mesh, value.shape))
            if owner and value.ndim and value.shape == owner.tensor.shape:
                return Ref("elementwise", self.add(path, owner._replace(tensor=value)))
            return Ref(
                "tensor", self.add(path, TensorToWrite(value, declared_layout(value), context))
            )
        if isinstance(value, PerRank):
            return self._outline_per_rank(value.value, path, depth)
        if isinstance(value, np.ndarray):
            return Ref("array", self.add(path, TensorToWrite(torch.from_numpy(value.copy()))))
        if isinstance(value, torch.Generator):
            return Owned("generator", type_name, self._outline(value.get_state(), path))
        if isinstance(value, Optimizer):
            saved: dict[str, Any] = {}
            self._optimizers.append((path, value, saved))
            return Owned("optimizer", type_name, saved)
        if isinstance(value, nn.Module):
            model, context = unwrapped(value)
            owner = TensorToWrite(torch.empty(()), None, context)
            held = self._outline(model.state_dict(keep_vars=True), path, owner, depth)
            return Owned("model", type(model).__name__, held, configuration(model) | _calls(value))
        if is_stateful(value):
            held = self._outline(value.state_dict(), path, None, depth + 1)
            return Owned("object", type_name, held)
        if (items := children(value)) is not None:
            for key, item in items.items():
                items[key] = self._outline(item, f"{path}/{key}", owner, depth + 1)
            return rebuilt(value, items)
        try:
            encode(value)
        except TypeError as error:
            raise TypeError(f"Cannot save {path}: {error}") from None
        return value

    def _optimizer(self, optimizer: Optimizer, path: str) -> dict[str, Any]:
        """Its `state_dict`, with each parameter's number replaced by its name where it has one."""
        shard_earlier_state(optimizer)
        packed = dict(optimizer.state_dict())
        by_number, state, groups = dict(packed.pop("state")), {}, []
        for group, live in zip(packed.pop("param_groups"), optimizer.param_groups):
            names = [self._names.get(id(p), n) for n, p in zip(group["params"], live["params"])]
            groups.append(group | {"params": names})
            for number, name, parameter in zip(group["params"], names, live["params"]):
                owner = self.sources.get(name) or TensorToWrite(
                    parameter, declared_layout(parameter)
                )
                entry = by_number.pop(number, {})
                elsewhere = owner.held and job.rank() not in owner.held.mesh
                state[name] = {} if elsewhere else self._outline(entry, f"{path}/{name}", owner)
                if owner.is_staged:
                    self._staged[f"{path}/{name}"] = state[name]
        rest = packed | {"param_groups": groups, "state": by_number}
        outlined: dict[str, Any] = self._outline(rest, path)
        return outlined | {"state": state | outlined["state"]}


def require_mapping(state: Any) -> Mapping[Any, Any]:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be a dict, such as {{'model': model, 'step': 10}}, not a "
            f"{type(state).__name__}; the path comes second"
        )
    return state


def require_storable(tensor: Tensor, path: str) -> None:
    if tensor.is_meta:
        raise ValueError(f"{path} is on meta and has no memory; parallelize the model first")
    foreign = has_python_dispatch(tensor) and not isinstance(tensor, ShardedTensor)
    if foreign or not is_dense(tensor) or tensor.dtype not in DTYPE_NAMES:
        raise TypeError(
            f"{path} is a {type(tensor).__name__} of {tensor.dtype}; a checkpoint holds dense "
            "plain or sharded tensors in safetensors' dtypes. For a DTensor, use from_dtensor"
        )


def is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods))


def unwrapped(model: nn.Module) -> tuple[nn.Module, ParallelContext | None]:
    return (model.module, model.context) if isinstance(model, ParallelModule) else (model, None)


def call_counts(model: nn.Module) -> CallCounts | None:
    """What decides which of the model's calls run as programs, and so the bits that they give."""
    dispatcher = model._dispatcher if isinstance(model, ParallelModule) else None
    return dispatcher.counts if dispatcher else None


def _calls(model: nn.Module) -> dict[str, str]:
    counts = call_counts(model)
    return {CALLS: counts.to_json()} if counts else {}


def configuration(model: Any) -> dict[str, str]:
    """The JSON files that `from_pretrained` needs beside a Hugging Face model's weights."""
    if not is_transformers_model(model):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    files = {CONFIG: config.to_json_string()}
    if model.can_generate():
        files[GENERATION_CONFIG] = model.generation_config.to_json_string()
    return files
