"""ZeRO: the model's code gets whole parameters, in the compute dtype, in place of the stored ones.

While a module runs, reading `module.weight` gives a stand-in, gathered with the rest of its layer.
Its gradient flows on to the stored parameter. ZeRO-2 starts all gathers as forward begins, waits
for each at its first use, and keeps the layers until backward ends. ZeRO-3 reshards: it holds one
layer while the next arrives, and autograd saves only a note of what to gather again. A module that
is called by itself always runs that way.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright._frames import user_line
from meshwright.comm.reshard.transfer import InFlight, Transfer
from meshwright.comm.trace import Label
from meshwright.tensor.sharded import ShardedTensor, current_local
from meshwright.train.config.context import ParallelContext
from meshwright.train.eager.buckets import may_overlap
from meshwright.train.eager.module_hooks import ModuleHook
from meshwright.train.eager.prefetch import Prefetcher
from meshwright.train.eager.reducer import Reducer
from meshwright.train.eager.rendezvous import Rendezvous
from meshwright.train.state_dict import whole_copy
from meshwright.train.store import Store, compute_dtypes

KEEP_SHARDS = "meshwright"  # in the memo of a deep copy that will be parallelised as well
_FORWARD, _BACKWARD, _REDUCING = "forward", "backward", "backward with buckets"


class _Note(NamedTuple):
    """Stands for a view of a gathered parameter that autograd wanted to keep."""

    state: int
    view: tuple[Any, ...]


class Zero:
    def __init__(
        self,
        model: nn.Module,
        store: Store,
        context: ParallelContext,
        rendezvous: Rendezvous,
        reducer: Reducer,
    ) -> None:
        self._model, self._store, self._context = model, store, context
        self._rendezvous, self._reducer = rendezvous, reducer
        self.is_running = self._holding = False
        self._reshards = False
        self._depth, self._stack = 0, ExitStack()
        self._wholes: dict[int, Tensor] = {}
        self._arriving: dict[str, InFlight] = {}
        self._stand_ins: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._in_use: dict[int, tuple[Tensor, int]] = {}  # each with its version
        self._owners: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        rendezvous.catch_up, reducer.after_reset = self._catch_up, self._abandon_backward
        self.replan()

    def replan(self) -> None:
        """Start afresh with the store's present parameters."""
        states, cast = self._store.states, compute_dtypes(self._model, self._context.param_dtype)
        self._casts = {i: cast[state.name] for i, state in enumerate(states) if state.name in cast}
        indices = [i for i, state in enumerate(states) if state.is_cut or i in self._casts]
        self._indices = {id(states[index].parameter): index for index in indices}
        self._prefetcher = Prefetcher(self._rendezvous, self._start)
        self._layers: dict[str, list[int]] = defaultdict(list)
        for index in indices:
            self._layers[states[index].layer].append(index)
        self._gathers = {
            layer: Transfer([(states[i].storage, states[i].whole) for i in members], Label())
            for layer, members in self._layers.items()
        }
        for module in self._model.modules():
            table = _torch.tensor_tables(module)[0]
            holds = any(id(parameter) in self._indices for parameter in module.parameters())
            if holds and not isinstance(table, _Table):
                _torch.set_parameter_table(module, _Table(table, self))
                module.register_forward_pre_hook(ModuleHook(self._enter), prepend=True)
                module.register_forward_hook(ModuleHook(self._exit), always_call=True)
        self._store.list_tensors()

    @contextmanager
    def running(self, reshard: bool) -> Iterator[None]:
        """The model's code may run inside. Every rank must enter, and then meet the others."""
        self._stack.close()  # Ctrl-C skips torch's hooks, so a call may not have ended properly
        self._depth, self.is_running = 1, True
        succeeded = False
        try:
            self._begin(reshard and self._store.is_cut)
            yield
            succeeded = True
        finally:
            self._depth, self.is_running = 0, False
            self._end(succeeded)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Inside, ZeRO-2 gathers once for all micro-batches, so no parameter may change."""
        self._release(keep_wholes=False)
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
            self._release(keep_wholes=False)

    def end_backward(self) -> None:
        self._release(keep_wholes=self._holding and not self._reshards)

    def _begin(self, reshards: bool) -> None:
        if not self._indices:
            return
        self._prefetcher.catch_up()  # if an exception ended the last forward on this rank
        self._release(keep_wholes=self._holding and not (reshards or self._reshards))
        self._reshards = self._rendezvous.may_gather = reshards
        if not reshards and not self._wholes:
            self._arriving = {layer: self._start(layer) for layer in self._layers}
        if reshards and torch.is_grad_enabled():
            # Autograd keeps this hook for as long as backward may ask for a gather.
            unpack = partial(self._unpack)
            self._rendezvous.expect(unpack)
            self._stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, unpack))

    def _end(self, succeeded: bool) -> None:
        self._stack.close()
        self._receive()
        if not succeeded:
            self._in_use = {}
        self._release(keep_wholes=succeeded and torch.is_grad_enabled() and not self._reshards)

    def _is_called_alone(self) -> bool:
        return not (self.is_running or _torch.in_backward() or _torch.is_capturing())

    def _enter(self, *_: object) -> None:
        if self._is_called_alone():
            self._depth += 1
            if self._depth == 1:
                self._begin(self._store.is_cut)

    def _exit(self, module: object, args: object, output: object) -> None:
        if self._depth and self._is_called_alone():
            self._depth -= 1
            if not self._depth:
                succeeded = output is not None  # which is how torch tells of an exception
                self._end(succeeded)
                if succeeded and self._reshards:
                    self._rendezvous.serve_others()

    def unsharded(self, parameter: Any) -> Any:
        """What the model's code gets for this parameter."""
        index = self._indices.get(id(parameter))
        if index is None or not (self._depth or self._is_recomputing()):
            return parameter
        stand_in = self._stand_ins.get(index)
        if stand_in is None:
            members = self._layers[self._store.states[index].layer]
            # Selective recomputation must not count these among the model's ops.
            with (
                _torch.real_tensors(),
                _torch.no_function_modes(),
                _torch.outside_transforms(),
                torch.enable_grad(),
            ):
                self._whole(index)
                wholes = [self._wholes[member] for member in members]
                made = _Unshard.apply(wholes, *(self._store.parameters[i] for i in members))  # type: ignore[no-untyped-call]
                for member, tensor in zip(members, made):
                    tensor = self._stand_ins.setdefault(member, tensor)
                    self._in_use[member] = tensor, _torch.version(tensor)
            stand_in = self._stand_ins[index]
        return stand_in

    def _is_recomputing(self) -> bool:
        """Whether backward is running the model's code again, and not one of the user's hooks."""
        return _torch.in_backward() and (torch.is_grad_enabled() or _torch.in_custom_function())

    def _whole(self, index: int) -> Tensor:
        if index not in self._wholes:
            layer = self._store.states[index].layer
            if layer in self._arriving:
                self._receive(until=layer)
            elif not self._store.is_cut:
                self._hold(layer, self._start(layer).wait())
            else:
                phase = _FORWARD
                if _torch.in_backward():
                    self._reducer.join_backward()
                    phase = _REDUCING if self._reducer.is_reducing else _BACKWARD
                self._drop()
                self._hold(layer, self._prefetcher.gather(layer, phase))
        return self._wholes[index]

    def _start(self, layer: str) -> InFlight:
        label = Label(f"gather {layer or 'model'}", user_line())
        flight = self._gathers[layer].start(*map(self._shard, self._layers[layer]), label=label)
        if not may_overlap(self._context):
            flight.wait()
        return flight

    def _receive(self, until: str | None = None) -> None:
        """Wait for the gathers in the order in which they started, up to the layer `until`."""
        for layer in list(self._arriving):
            self._hold(layer, self._arriving.pop(layer).wait())
            if layer == until:
                break

    def _hold(self, layer: str, wholes: list[Tensor]) -> None:
        for index, whole in zip(self._layers[layer], wholes):
            self._wholes[index] = whole
            if self._reshards and self._store.states[index].is_cut:
                self._owners[whole.untyped_storage()] = index

    def _catch_up(self) -> bool:
        if any(flight.has_more_to_start for flight in self._arriving.values()):
            self._receive()
        return self._prefetcher.catch_up()

    def _abandon_backward(self) -> None:
        if self._prefetcher.phase in (_BACKWARD, _REDUCING):
            self._prefetcher.abandon()

    def _drop(self, keep_wholes: bool = False) -> None:
        in_use, self._in_use = self._in_use, {}
        self._wholes = self._wholes if keep_wholes else {}
        with _torch.no_function_modes():
            written = [i for i, (t, version) in in_use.items() if _torch.version(t) != version]
        if written:
            raise RuntimeError(
                f"The model wrote to {self._store.states[written[0]].name} as it ran, but only to "
                "a copy; set enable_parallel_optimizer=False, and leave out param_dtype"
            )

    def _shard(self, index: int) -> Tensor:
        shard = current_local(self._store.parameters[index]).detach()
        return shard.to(self._casts[index]) if index in self._casts else shard

    def _release(self, keep_wholes: bool) -> None:
        self._stand_ins.clear()
        self._drop(keep_wholes)

    def _pack(self, tensor: Tensor) -> _Note | tuple[Tensor, int]:
        with _torch.no_function_modes():
            if type(tensor) in (Tensor, _StandIn) and tensor.layout is torch.strided:
                index = self._owners.get(tensor.untyped_storage())
                stored = None if index is None else self._store.parameters[index].dtype
                if index is not None and tensor.dtype == self._casts.get(index, stored):
                    return _Note(index, (tensor.shape, tensor.stride(), tensor.storage_offset()))
            return tensor.detach(), _torch.version(tensor)

    def _unpack(self, packed: _Note | tuple[Tensor, int]) -> Tensor:
        if isinstance(packed, _Note):
            return self._whole(packed.state).as_strided(*packed.view)
        tensor, saved_version = packed
        if _torch.version(tensor) != saved_version:  # torch leaves this check to whoever packs
            raise RuntimeError(
                f"A tensor of shape {tuple(tensor.shape)} that backward needs has been modified "
                "by an inplace operation"
            )
        return tensor


class _StandIn(Tensor):
    """A gathered parameter. Unlike in a plain tensor, a write to `.data` raises its version."""

    __torch_function__ = _torch.no_torch_function

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value)


class _Unshard(torch.autograd.Function):
    """A layer's stand-ins. Their gradients pass on whole, as this rank's own."""

    @staticmethod
    def forward(ctx: Any, wholes: list[Tensor], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        stand_ins = tuple(_torch.as_class(_StandIn, whole) for whole in wholes)
        ctx.mark_non_differentiable(
            *(each for each, stored in zip(stand_ins, parameters) if not stored.requires_grad)
        )
        return stand_ins

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *(None if each is None else each.to_dense() for each in gradients)


class _Table(dict[str, Any]):
    """A module's parameters, which turn into stand-ins while the model runs."""

    def __init__(self, parameters: dict[str, Any], zero: Zero) -> None:
        super().__init__(parameters)
        self._zero = zero

    def __getitem__(self, name: str) -> Any:
        return self._zero.unsharded(super().__getitem__(name))

    def items(self) -> Any:
        if not self._zero._depth:
            return super().items()
        return ((name, self[name]) for name in self)

    def __deepcopy__(self, memo: dict[Any, Any]) -> dict[str, Any]:
        """A module that is copied by itself belongs to no job, so it gets whole parameters."""
        for each in dict.values(self):
            if isinstance(each, ShardedTensor) and id(each) not in memo and KEEP_SHARDS not in memo:
                memo[id(each)] = nn.Parameter(whole_copy(each), each.requires_grad)
        return {name: copy.deepcopy(each, memo) for name, each in dict.items(self)}

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A module of a parallelised model holds only this rank's shards, so it cannot be "
            "pickled; save meshwright.full_state_dict(model) instead"
        )
