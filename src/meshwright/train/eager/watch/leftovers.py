"""Carrying the tags of tensors that an eager call leaves on the modules over to the next call."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from meshwright.train.eager.watch.counts import Count, Derived
from meshwright.train.eager.watch.rows import RowDim, Tag, is_local
from meshwright.train.eager.watch.tracker import Tracker


class Leftovers:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tags: dict[str, Tag] = {}

    def tag(self, tracker: Tracker, rows: int | None) -> None:
        """Before a watched call on `rows` rows, tags what earlier calls left."""
        for name, value in self._attributes() if self._tags else ():
            if (tag := self._tags.get(name)) and isinstance(value, Tensor):
                if isinstance(tag, RowDim) and tag.dim < value.ndim:
                    length = value.shape[tag.dim]
                    tag = RowDim(tag.dim, length, in_order=tag.in_order and length == rows)
                tracker.tags[value], tracker.leftovers[value] = tag, name

    def learn(self, tracker: Tracker) -> bool:
        """After a watched call, notes what it left. Returns whether any attribute is new."""
        known = len(self._tags)
        for name, value in self._attributes():
            if isinstance(value, Tensor) and is_local(tag := tracker.tags.get(value)):
                self._tags[name] = tag
            elif isinstance(value, Derived) and not isinstance(value, Count):
                tracker.escapes.complain(f"`{name}` is updated from the number of rows")
        return len(self._tags) > known

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for prefix, module in self._model.named_modules():
            for name, value in vars(module).items():
                if name in _EVERY_MODULES:
                    continue
                value = list(value.values()) if isinstance(value, dict) else value
                for each in value if isinstance(value, list | tuple | deque) else (value,):
                    yield f"{prefix}.{name}".lstrip("."), each


_EVERY_MODULES = frozenset(vars(nn.Module()))
