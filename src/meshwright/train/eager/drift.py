"""Noticing parameters and buffers whose copies on the ranks come to differ."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from meshwright._frames import user_line
from meshwright._torch import BatchNorm, version
from meshwright.comm import job
from meshwright.tensor.replicas import TOLERANCE, differences, fingerprint_of
from meshwright.tensor.sharded import current_local, has_plain_values
from meshwright.train.config.context import ParallelContext
from meshwright.train.eager.rendezvous import Rendezvous
from meshwright.train.layerwise import declared_layout
from meshwright.train.optimizers import outsiders
from meshwright.train.store import Store

Changes = dict[str, float]  # by name, the sum of each tensor that forward changed
Shard = tuple[str, tuple[int, ...]]  # a parameter's name, and which part of it a rank holds

_TOPIC = "parameters"
_MOST_CALLS_UNCHECKED = 256
_SAMPLE = 4096  # elements of each parameter
_CPU_TOLERANCE = 1e-5  # its kernels repeat, so replicas that are treated alike stay equal


class Replicas:
    """Compares the ranks' copies of the parameters as training calls 2, 4, 8 and so on begin.

    The fingerprints travel in a message that the call sends anyway, or in its claim.
    """

    def __init__(
        self,
        store: Store,
        context: ParallelContext,
        rendezvous: Rendezvous,
        others: dict[str, Tensor],
    ) -> None:
        self._store, self._rendezvous, self._others = store, rendezvous, others
        # In hybrid mode, what the user trains outside the model may be a shard.
        self._compares_outsiders = context.parallel_mode != "hybrid_parallel"
        self._has_own_loss = not context._is_planned
        self._calls, self._is_on = 0, rendezvous.ranks > 1
        self.explained: set[str] = set()
        """The parameters that have had another warning."""
        rendezvous.comparisons[_TOPIC] = self._compare

    def before_call(self) -> None:
        self._rendezvous.samples.pop(_TOPIC, None)
        if not (self._is_on and torch.is_grad_enabled()):
            return
        calls = self._calls = self._calls + 1
        if calls > 1 and not (calls & (calls - 1) and calls % _MOST_CALLS_UNCHECKED):
            self._store.old_views.check()
            copies = self._copies()
            found = [fingerprint_of(each, _SAMPLE) for each in copies.values()]
            found = [each.to(found[0].device) for each in found]  # to wait for the device once
            values = torch.stack(found).tolist() if found else []
            self._rendezvous.samples[_TOPIC] = dict(zip(copies, values))

    def _copies(self) -> dict[Shard, Tensor]:
        """What this rank holds of each parameter, where another rank should hold the same."""
        rank = job.rank()
        others = self._others | dict(outsiders() if self._compares_outsiders else {})
        found: dict[Shard, Tensor] = {(name, ()): each for name, each in others.items()}
        for state in self._store.states:
            storage, parameter = state.storage, state.parameter
            if state.copies > 1 and rank in storage.mesh and not declared_layout(parameter):
                place = enumerate(storage.mesh.coordinate(rank))
                part = tuple(at for axis, at in place if axis not in storage.replica_axes)
                found[state.name, part] = current_local(parameter)
        return {
            shard: each
            for shard, each in found.items()
            if shard[0] not in self.explained and has_plain_values(each)
        }

    def _compare(self, everyones: list[dict[Shard, list[float]]]) -> None:
        on_cpu = all(parameter.is_cpu for parameter in self._store.parameters)
        tolerance = _CPU_TOLERANCE if on_cpu else TOLERANCE
        for (name, _), first, second in differences(enumerate(everyones), tolerance):
            if name in outsiders():
                outsiders().clear()
                message = _outsider_warning(name, first, second)
            else:
                self._is_on = False
                message = self._warning(name, first, second)
            warnings.warn(message, stacklevel=2)
            return

    def _warning(self, name: str, first: int, second: int) -> str:
        own_loss = (
            " In this mode the loss and the results of torch.autograd.grad are each rank's own, so "
            "average them before an update, a line search or a scheduler reads them."
        )
        return (
            f"{name} differs between ranks {first} and {second} at the call at {user_line()}, so "
            "they no longer train one model. Something between calls has changed it, or its "
            "gradient, differently on each. Draw noise and new initial values from a generator "
            "that is seeded alike on all ranks and used for nothing else, and run the last "
            f"backward before optimizer.step() outside no_sync.{own_loss * self._has_own_loss}"
        )


def _outsider_warning(name: str, first: int, second: int) -> str:
    return (
        f"{name} differs between ranks {first} and {second}. It is in no parallelised model, so "
        "nothing reduces its gradient. Unless each rank is meant to have its own, make it part of "
        "the model, or pass its module to parallelize too"
    )


class Drift:
    """Compares the sums of the parameters and buffers before and after forward.

    A write through `.data` shows only in the values. Reading them all is too slow for every call,
    so that is done at calls 1, 2, 4, 8 and so on, and after any write that torch counted.
    """

    def __init__(self, model: nn.Module, store: Store) -> None:
        self._model, self._store, self._calls = model, store, 0
        self._before: Changes | None = None
        self._versions = 0
        self.drifting: dict[str, Tensor] = {}

    def before_forward(self) -> None:
        self._calls += 1
        self._before = None if self._calls & (self._calls - 1) else _sums(self._tensors())
        self._versions = self._count_writes()

    def after_forward(self) -> Changes:
        if self._before is None:
            if self._versions != self._count_writes() and not self.drifting:
                self._calls = 0
            return {}
        after = _sums(self._tensors())
        return {name: total for name, total in after.items() if self._before.get(name) != total}

    def compare(self, changes: Sequence[Changes]) -> list[str]:
        """The names of the tensors that have newly come to differ between the ranks."""
        names = dict.fromkeys(name for each in changes for name in each)
        apart = (name for name in names if len({each.get(name) for each in changes}) > 1)
        new = [name for name in apart if name not in self.drifting]
        self.drifting |= {name: self._tensors()[name] for name in new}
        return new

    def _count_writes(self) -> int:
        return sum(map(version, self._store.parameters))

    def _tensors(self) -> dict[str, Tensor]:
        """The tensors that all ranks hold whole. Batch norm's buffers have their own warning."""
        norms = (each for each in self._store.modules if isinstance(each, BatchNorm))
        skipped = {id(buffer) for norm in norms for buffer in norm.buffers()}
        named = {state.name: state.parameter for state in self._store.states if not state.is_cut}
        named |= dict(self._model.named_buffers())
        return {n: t for n, t in named.items() if id(t) not in skipped and not declared_layout(t)}


def _sums(tensors: dict[str, Tensor]) -> Changes:
    with torch.no_grad():
        return {name: float(t.sum().abs().nan_to_num()) for name, t in tensors.items()}
