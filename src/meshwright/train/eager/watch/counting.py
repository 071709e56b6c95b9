"""How a watched call treats counts over one rank's rows: sizes, and sums of integers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import storage_id
from meshwright.rules.operands import flat_outputs
from meshwright.train.eager.rendezvous import Need
from meshwright.train.eager.watch import chance, counts
from meshwright.train.eager.watch.counts import Count, is_users
from meshwright.train.eager.watch.numbers import (
    ADDS,
    CLAMPS,
    DIVIDES,
    FROM_DATA,
    SCALES,
    Numbers,
    Place,
)
from meshwright.train.eager.watch.rows import Other, PartialOverRows, RowDim
from meshwright.train.eager.watch.tracker import Tracker

_TO_FLOAT = DIVIDES | {"float", "double", "half", "bfloat16", "sqrt", "log", "reciprocal"}
_ARITHMETIC = SCALES | ADDS | _TO_FLOAT
_ARITHMETIC |= {"to", "type", "type_as", "pow", "rpow", "copy", "lerp", "fill"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "bool"}
_SIZED = {"zeros", "ones", "empty", "full", "rand", "randn", "randint", "arange", "expand"}
_SIZED |= {"new_zeros", "new_ones", "new_empty", "new_full", "repeat", "tile", "broadcast_to"}
TAKE_SIZES = _SIZED | {"view", "reshape"}


class Counting:
    def __init__(
        self, tracker: Tracker, numbers: Numbers, total_rows: int, is_one_batch: bool
    ) -> None:
        """`is_one_batch` says that all inputs have the same rows, and on all ranks one length."""
        self.tags, self.escapes, self._state = tracker.tags, tracker.escapes, tracker.state
        self._numbers, self._rows, self._total_rows = numbers, tracker.draws.rows, total_rows
        self._is_one_batch, self._choices = is_one_batch, tracker.choices
        self.needs_more_rows = False
        """Whether a probe must confirm where a single row was taken to go."""
        self.free_lengths: dict[Place, set[Hashable]] = defaultdict(set)
        """By line, what the -1 of a view came to."""
        self.odd_views: set[Place] = set()
        """The lines whose -1 is not at the rows, so that it must not change in a probe."""
        self.is_ambiguous = False
        """Whether an unwatched call could not tell what was done here."""

    def tag(self, value: object) -> Any:
        return self.tags.get(value) if isinstance(value, Tensor) else None

    def sizes(self, name: str, args: Any, kwargs: Any, answer: Any, frame: FrameType) -> Any:
        """The answer to a question about a tensor's size, with a `Count` for its rows."""
        rows, own = self.tags[args[0]], self._rows

        def counted(value: int) -> int:
            known = bool(rows.in_order and rows.main and own and value % own == 0)
            self._numbers.counted(value, frame, known)
            total = value // own * self._total_rows if known else None
            return counts.count(value, total, self.escapes)

        if isinstance(answer, torch.Size):
            return torch.Size(counted(n) if at == rows.dim else n for at, n in enumerate(answer))
        dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
        if name in ("len", "size") and dim % args[0].ndim != rows.dim:
            return answer
        return counted(answer)

    def is_global(self, tensor: Tensor, frame: FrameType) -> bool:
        """Whether a largest or smallest integer that becomes a number is that of all rows.

        Beside inputs with rows or lengths of their own, it counts this rank's segments or
        positions.
        """
        is_extreme = self.tags[tensor].op in ("max", "min")
        return is_extreme and self._is_one_batch and is_users(frame.f_code)

    def is_bound(self, args: Any, result: Tensor, frame: FrameType) -> bool:
        """Whether this is such an integer as `lengths.max()`, which is best joined at once.

        As the end of a slice or as a size, it becomes a number where no mode can step in.
        """
        rows = self.tag(args[0]) if args else None
        is_data = isinstance(rows, RowDim) and rows.main and rows.in_order and not rows.index_only
        return is_data and not result.ndim and self.is_global(result, frame)

    def took_numbers(
        self, name: str, args: Any, kwargs: Any, read: Sequence[Tensor], result: Any
    ) -> None:
        """Notes what the user's code chose with tensors that served as an index or a size.

        `read` has those that are reduced over this rank's rows, also torch's own, as in `one_hot`.
        """
        given = flat_outputs([args, list(kwargs.values())])
        ends = [end for s in given if isinstance(s, slice) for end in (s.start, s.stop, s.step)]
        sizes = _among(read, [*given, *ends]) if name not in ("view", "reshape") else []
        self.escapes.sizes.update(int(size) for size in sizes if not size.is_floating_point())
        is_index = name in ("getitem", "setitem", "select") and _among(read, given[1:])
        if is_index or (sizes and self._is_one_batch):  # otherwise as in `is_global`
            for each in flat_outputs(args[0] if name == "setitem" else result):
                if isinstance(each, Tensor):
                    self._choices.add(each, written=name == "setitem")

    def number(self, name: str, tag: PartialOverRows, value: Any) -> Any:
        """The Python number that the model gets for a value that is reduced over its rows."""
        if tag.op == "max":  # such as the last of this rank's segments
            self.escapes.sizes.add(value + 1)
        if name != "item" or isinstance(value, bool):
            if tag.op == "sum" and name == "int":
                self.escapes.numbers.add(value)
            return value
        if tag.op == "sum" and isinstance(value, int):
            return counts.count(value, None, self.escapes)
        return counts.derived(value, self.escapes) if tag.op == "sum" else value

    def operands(self, name: str, args: Any, frame: FrameType) -> tuple[tuple[int, str, Need], ...]:
        """The arguments to join before a function runs, as in `Action.operands`.

        A count stays this rank's own while it serves as a size or an index. It is joined where it
        enters arithmetic on values, or a condition.
        """
        if name not in _ARITHMETIC and name not in CLAMPS and name not in _COMPARISONS:
            return ()
        found = []
        for position, value in enumerate(args):
            tag, others = self.tag(value), [*args[:position], *args[position + 1 :]]
            in_floats = name in _TO_FLOAT or (name in _ARITHMETIC and any(map(_is_float, others)))
            stored = position and isinstance(args[0], Tensor) and self._is_state(args[0])
            if isinstance(tag, PartialOverRows) and tag.op in ("sum", "max", "min"):
                scalars = not value.ndim and all(type(each) in (int, float) for each in others)
                if name in _COMPARISONS:
                    found += [(position, tag.op, Need.OPTIONAL)] * scalars
                elif in_floats or stored or (name in CLAMPS and not value.ndim):
                    found.append((position, tag.op, Need.WANTED))
            elif isinstance(value, Count) and (in_floats or (stored and name in _ARITHMETIC)):
                found.append((position, "sum", Need.WANTED))
                # Unwatched, `max(count, 1)` would pass for a count on a rank where it is 0.
                self.is_ambiguous |= value.total is None
            elif name in SCALES and type(value) in (int, float) and any(map(self.tag, others)):
                # In `len(picked) or 1`, a later count of 1 would look the same.
                self.is_ambiguous |= value == 1 and self.escapes.has_tested_zero
                self._numbers.require_no_count(value, self.tag(others[0]) is Other.TOTAL, frame)
        return tuple(found)

    def _is_state(self, tensor: Tensor) -> bool:
        return bool(self._state.get(storage_id(tensor)))

    def sized_by_rows(self, name: str, sizes: list[int], result: Tensor) -> None:
        """Tags a new tensor that was made with a count, as its value or as one of its sizes."""
        if name in FROM_DATA and not result.ndim:
            is_count = any(isinstance(size, Count) for size in sizes)
            self.tags[result] = PartialOverRows("sum" if is_count else None)
        is_tagged = isinstance(self.tags.get(result), RowDim | PartialOverRows)
        if name in _SIZED and not is_tagged and (found := _counted_dim(name, sizes, result)):
            dim, in_order = found[0], found[1].total is not None
            rows = self._rows if in_order else result.shape[dim]
            self.tags[result] = RowDim(dim, rows, in_order=in_order)

    def viewed(self, name: str, args: Any, sizes: list[int], result: Tensor, line: Place) -> None:
        """Moves a view's tag to the dim that more rows would lengthen, or complains."""
        rows, now = self.tags[args[0]], self.tags.get(result)
        if not isinstance(now, RowDim):
            return
        # The shapes do not tell where picked entries go, but a count among the sizes does.
        is_vague = not now.in_order or (now.size == 1 and not now.main)
        counted = _counted_dim(name, sizes, result) if is_vague and name != "unflatten" else None
        if counted and (dim := counted[0]) != now.dim:
            now = now._replace(dim=dim, outer=1, size=min(now.size, result.shape[dim]))
            self.tags[result] = now
        if not (rows.in_order and rows.main):
            return
        if name == "unflatten" and (len(args) < 2 or args[1] % args[0].ndim != rows.dim):
            return
        dim, is_sure = chance.growing_dim(name, args, sizes) or (now.dim, True)
        if not is_sure:
            self.free_lengths[line].add(result.shape[dim])
        if dim == now.dim or not (is_sure or self._numbers.can_probe):
            return
        if rows.size == 1 and (found := chance.one_row_at(dim, args[0].shape, result.shape, rows)):
            self.tags[result] = found
            self.needs_more_rows |= not is_sure
        elif not is_sure:
            self.odd_views.add(line)
        elif result.is_floating_point():
            self.escapes.complain(f"{name} combines rows with each other")

    def indexed(self, name: str, args: Any, kwargs: Any, frame: FrameType) -> None:
        """Checks an index or a slice that may keep the rows apart only as this rank has so few.

        Libraries are exempt: they work in chunks, and are written for any number of rows.
        """
        tensor, rows, own = args[0], self.tags[args[0]], self._rows
        if not (is_users(frame.f_code) and rows.main):
            return
        taken, length = chance.taken_of_rows(name, args, kwargs, rows.dim), tensor.shape[rows.dim]
        if rows.is_picked and name.endswith("item") and isinstance(taken, slice):
            from_data = self._numbers.is_exposed(frame)
            if chance.cuts_by_position(taken, tensor.is_floating_point(), from_data):
                self.escapes.complain("a slice keeps some of what was picked of the rows")
        if not tensor.is_floating_point():
            return
        if not rows.in_order:
            if isinstance(taken, slice) and taken.step not in (None, 1):
                self.escapes.complain("a slice steps through what was picked of the rows")
            if name == "chunk" and taken:
                self.escapes.complain("chunk cuts what was picked of the rows by its length")
        elif self._is_one_batch and isinstance(taken, slice):
            total = length * max(self._total_rows, own) // own
            if chance.keeps_all_by_chance(taken, length, total):
                self.escapes.complain("a slice would leave out some of the global batch's rows")
        elif self._is_one_batch and rows.size == 1:
            # With one row, a loop over the rows looks like `x[0]`.
            self.needs_more_rows |= taken is not None and not isinstance(taken, slice)

    def number_rows(self, numbers: Tensor) -> None:
        """Marks an `arange` over the rows, which starts anew on each rank."""
        tag = self.tags.get(numbers)
        if isinstance(tag, RowDim) and tag.in_order and numbers.is_floating_point():
            self.escapes.complain("the rows are numbered")
        if isinstance(tag, RowDim):
            self.tags[numbers] = tag._replace(index_only=tag.in_order)


def sizes_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int]:
    """A function's sizes, whether it takes them as one list or one by one."""
    for value in (*args, kwargs.get("size")):
        if isinstance(value, list | tuple) and all(isinstance(each, int) for each in value):
            return list(value)
    return [value for value in args if isinstance(value, int)]


def _counted_dim(name: str, sizes: Sequence[int], result: Tensor) -> tuple[int, Count] | None:
    """The first count among a function's sizes, and the dim of its result that is so long."""
    for at, size in enumerate(sizes):
        if isinstance(size, Count):
            dim = 0 if name == "arange" else result.ndim - len(sizes) + at
            fits = 0 <= dim < result.ndim and result.shape[dim] == int.__int__(size)
            return (dim, size) if fits else None
    return None


def _among(tensors: Sequence[Tensor], values: Sequence[object]) -> list[Tensor]:
    return [tensor for tensor in tensors if any(tensor is value for value in values)]


def _is_float(value: object) -> bool:
    if isinstance(value, Tensor | torch.dtype):
        return value.is_floating_point() if isinstance(value, Tensor) else value.is_floating_point
    return isinstance(value, float)
