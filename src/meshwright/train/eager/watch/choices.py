"""Following what was chosen by a value that is reduced over this rank's rows alone.

In `scores[:, counts > 0]` or `x[labels == counts.argmax()]`, each rank makes another choice than
one device would. That is harmless in a loop over the experts that got tokens, where each result
goes back to its own row. So what was chosen may be put back, but neither joined nor returned.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from meshwright._frames import user_line
from meshwright._torch import WeakIdKeyDictionary, view_base
from meshwright.train.eager.watch.counts import Escapes, in_users_code
from meshwright.train.eager.watch.rows import PICKS, PUTS, PartialOverRows, RowDim, Tag, Tagged


class Choices:
    """The tensors that depend on such a choice, each with the line that made it."""

    def __init__(self, escapes: Escapes) -> None:
        self._lines: Any = WeakIdKeyDictionary()
        self._escapes = escapes

    def add(self, tensor: Tensor, written: bool, line: str | None = None) -> None:
        self._lines[tensor] = line or user_line()
        if written and (base := view_base(tensor)) is not None:
            self._lines[base] = self._lines[tensor]

    def require_none(self, tensors: Iterable[Tensor]) -> None:
        if line := self._line_of(tensors):
            self._escapes.complain("an index or a mask is reduced over the rows", line)

    def _line_of(self, tensors: Iterable[Tensor]) -> str | None:
        return next(filter(None, map(self._lines.get, tensors)), None) if self._lines else None

    def follow(self, name: str, given: Tagged, out: Sequence[Tensor], written: bool) -> None:
        """Notes the results of an op that makes a choice, or that works on what was chosen."""
        if not (given and out) or name.startswith("new_") or name.endswith("_like"):
            return
        tags = [tag for _, tag in given]
        if name in PICKS and out[0].is_floating_point() and _is_way_back(tags):
            return
        read = given[:1] if name in PUTS and _puts_back(tags) else given
        line = self._line_of(tensor for tensor, _ in read)
        if line or _chooses(name, tags, out[0]):
            for tensor in out:
                self.add(tensor, written, line)


def _chooses(name: str, tags: Sequence[Tag | None], result: Tensor) -> bool:
    """Libraries use such values for shortcuts, so there only an index into floats counts."""
    reduced = [at for at, tag in enumerate(tags) if isinstance(tag, PartialOverRows)]
    if not reduced or not any(isinstance(tag, RowDim) and tag.main for tag in tags):
        return False
    return (name in PICKS and reduced[-1] > 0 and result.is_floating_point()) or in_users_code()


def _puts_back(tags: Sequence[Tag | None]) -> bool:
    """Whether a put writes entries of rows into rows, as `out[mask] = expert(x[mask])` does."""
    return isinstance(tags[0], RowDim) and isinstance(tags[-1], RowDim)


def _is_way_back(tags: Sequence[Tag | None]) -> bool:
    """Whether a pick undoes a sort or a `unique`, as `results[inverse]` does."""
    source, *indices = tags
    moved = isinstance(source, PartialOverRows) or (
        isinstance(source, RowDim) and not source.in_order
    )
    return moved and all(isinstance(tag, RowDim) and tag.index_only for tag in indices)
