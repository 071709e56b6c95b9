"""Noticing parameters and buffers that each rank updates from its own rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from meshwright._torch import BatchNorm, version
from meshwright.train.layerwise import declared_layout
from meshwright.train.store import Store

Changes = dict[str, float]  # by name, the sum of each tensor that forward changed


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
        differ = (name for name in names if len({each.get(name) for each in changes}) > 1)
        new = [name for name in differ if name not in self.drifting]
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
