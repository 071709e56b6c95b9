"""Views and slices that keep the rows apart only by chance, because this rank has so few.

The ops do not show that, but the arguments of the torch function do.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.rules.operands import flat_outputs
from meshwright.train.eager.watch.counts import Count, Derived
from meshwright.train.eager.watch.rows import RowDim

# By function, the position of its dim.
_CUTS = {"split": 2, "chunk": 2, "narrow": 1, "select": 1, "index_select": 1, "squeeze": 1}
INDEXING = {"getitem", "setitem", *_CUTS}


def growing_dim(name: str, args: Sequence[Any], sizes: Sequence[int]) -> tuple[int, bool] | None:
    """The dim of a view that more rows would lengthen, and whether that is sure.

    It is the one whose size is a count. Otherwise it is the -1, unless a count has lost its class.
    """
    first = args[1] % args[0].ndim if name == "unflatten" and len(args) > 1 else 0
    counts = [at for at, size in enumerate(sizes) if isinstance(size, Derived)]
    if not counts:
        return (first + sizes.index(-1), False) if -1 in sizes else None
    size = sizes[counts[0]]
    is_regular = len(counts) == 1 and isinstance(size, Count) and size.total is not None
    return (first + counts[0], True) if is_regular else None


def one_row_at(dim: int, old: Sequence[int], new: Sequence[int], rows: RowDim) -> RowDim | None:
    """A single row's place in this dim of a view. None if more rows would be mixed there."""
    start, before = math.prod(old[: rows.dim]) * rows.outer, math.prod(new[:dim])
    if not before * start or start % before or before * new[dim] % start:
        return None
    return rows._replace(dim=dim, outer=start // before)


def taken_of_rows(name: str, args: Any, kwargs: Any, dim: int) -> Any:
    """What an indexing or cutting function takes of this dim: a slice, an index, or None."""
    tensor, given = args[0], [*args[1:], *kwargs.values()]
    if name in ("getitem", "setitem"):
        return _subscript(given[0], tensor, dim)
    along = kwargs.get("dim", args[at] if len(args) > (at := _CUTS[name]) else 0)
    if not isinstance(along, int) or along % tensor.ndim != dim or not given:
        return None
    if name == "split":
        return slice(given[0])
    if name == "chunk":
        return slice(1)  # If that is all of them, it is so for this rank only.
    if name == "narrow" and len(args) == 4:
        return slice(args[3]) if args[2] == 0 else None
    return given[-1]


def _subscript(index: Any, tensor: Tensor, dim: int) -> Any:
    items = [each for each in (index if type(index) is tuple else (index,)) if each is not None]
    widths = [e.ndim if isinstance(e, Tensor) and e.dtype == torch.bool else 1 for e in items]
    at = 0
    for item, width in zip(items, widths):
        at += tensor.ndim - sum(widths) + 1 if item is Ellipsis else width
        if at > dim:
            return item
    return None


def keeps_all_by_chance(item: Any, own: int, total: int) -> bool:
    """Whether a slice keeps all of this rank's `own` entries, but not all ranks' `total`."""
    if not isinstance(item, slice):
        return False
    if any(type(each) not in (int, type(None)) for each in (item.start, item.stop, item.step)):
        return False
    return len(range(own)[item]) == own and len(range(total)[item]) < total


def keeps_runs_whole(name: str, args: Any, kwargs: Any, rows: RowDim) -> bool:
    """Whether a cut falls between the runs of rows in `cat([chosen, rejected])`, for any rows.

    It does if it is given as a number of chunks or as counts of rows, but not as a plain size.
    """
    length = args[0].shape[rows.dim]
    taken, run = taken_of_rows(name, args, kwargs, rows.dim), length // rows.outer
    if not (rows.in_order and rows.main and run and isinstance(taken, slice)):
        return False
    if name == "chunk":
        return len(args) > 1 and type(args[1]) is int and args[1] > 0 and rows.outer % args[1] == 0
    if name == "getitem":
        if not all(isinstance(each, slice) for each in flat_outputs(args[1])):
            return False
    elif name != "split":
        return False
    ends = [end for end in flat_outputs([taken.start, taken.stop]) if end is not None]
    if not all(isinstance(end, Count) and end.total for end in ends) or taken.step is not None:
        return False
    is_empty = name == "getitem" and not range(length)[taken]
    return not is_empty and all(int.__index__(end) % run == 0 for end in ends)


def cuts_by_position(item: slice, is_float: bool, may_be_data: bool) -> bool:
    """Whether a slice of picked entries keeps the first few, or shifts them against each other.

    A walk over the runs of sorted entries names both ends, and takes them from the data.
    Integers are shifted to turn offsets into lengths.
    """
    if item.start is None and isinstance(item.stop, int):
        return is_float or int.__index__(item.stop) > 0
    is_fixed = type(item.start) is int and type(item.stop) in (int, type(None))
    return is_float and is_fixed and (item.stop is None or not may_be_data)
