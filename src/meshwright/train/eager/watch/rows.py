"""Following the rows of the batch through eager ops, to see where they meet.

Each tensor that depends on this rank's data carries a tag. The op rules say where a tagged dim
goes: into the result, into a sum, or into an op that needs all of it.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright._torch import OpOverload
from meshwright.rules.operands import substitute, with_operands
from meshwright.rules.rule import Operand, Rule
from meshwright.rules.table import rule_for
from meshwright.rules.variants import pure_variant


class RowDim(NamedTuple):
    """The rows are `size` steps of `dim`, inside each of its `outer` equal parts."""

    dim: int
    size: int
    outer: int = 1
    in_order: bool = True
    """False once entries were picked or sorted, as tokens are for an expert."""
    main: bool = True
    """False for an input with a number of rows of its own, such as image patches."""
    index_only: bool = False
    """Whether its values hold for this rank alone, as row numbers that start at its first do."""
    is_picked: bool = False
    """Whether the data chose its entries or their order, and not just a concatenation."""
    is_sorted: bool = False
    """Whether its entries stand where a sort put them, which depends on the other rows."""


class PartialOverRows(NamedTuple):
    """Reduced over this rank's rows alone. `op` joins the ranks' values, if anything does."""

    op: str | None


class OneRow(NamedTuple):
    """Made of one row alone, as in a loop over the rows."""

    row: int


class Other(Enum):
    LOCAL = "differs between ranks, and has no dim of rows"
    TOTAL = "a sum over the global batch"
    GLOBAL = "anything else that was computed from the global batch"


Tag = RowDim | OneRow | PartialOverRows | Other
Tagged = Sequence[tuple[Tensor, Tag | None]]


def is_local(tag: Tag | None) -> bool:
    """Whether the tensor differs between the ranks."""
    return tag not in (None, Other.TOTAL, Other.GLOBAL)


class RowsMeet(Exception):
    """An op combines rows with each other."""


class NoRule(Exception):
    """Nothing says where the op takes its rows."""


_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "reshape"}
_PIECES = {"slice", "select", "unbind", "split", "split_with_sizes", "narrow", "unsafe_split"}
PICKS = {"index", "_unsafe_index", "index_select", "gather"}
PUTS = {"index_put", "_index_put_impl", "_unsafe_index_put", "index_add", "index_copy", "scatter"}
PUTS |= {"scatter_add", "scatter_reduce", "index_fill", "masked_scatter", "index_reduce"}
PUTS |= {"slice_scatter", "select_scatter"}
_LISTS = {"nonzero", "masked_select"}
_TALLIES = {"bincount", "histc"}
_SORTS = {"sort", "unique_consecutive", "_unique2", "unique_dim", "searchsorted", "isin"}


def op_name(op: OpOverload) -> str:
    return str(op.overloadpacket.__name__).rstrip("_")


def follow_rows(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], given: Tagged, out: list[Tensor]
) -> list[Tag]:
    """The tags of an op's results. `given` has its operands in order, some with rows."""
    tags, name = _follow(op, args, kwargs, given, out), op_name(op)
    rowed = [tag for _, tag in given if isinstance(tag, RowDim)]
    pairs_entries = name not in PICKS | PUTS and out[0].is_floating_point()
    in_place = any(rows.in_order and rows.main for rows in rowed)
    if pairs_entries and in_place and any(rows.is_sorted for rows in rowed):
        raise RowsMeet
    index_only = any(rows.index_only for rows in rowed)
    if not index_only or name in PUTS or (name in PICKS and given[0][1] is not None):
        return tags
    # Such values are harmless only on their way to becoming an index.
    if any(result.is_floating_point() or result.dtype == torch.bool for result in out):
        raise RowsMeet
    return [tag._replace(index_only=True) if isinstance(tag, RowDim) else tag for tag in tags]


def _follow(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], given: Tagged, out: list[Tensor]
) -> list[Tag]:
    name = op_name(op)
    rowed = [(at, tensor, tag) for at, (tensor, tag) in enumerate(given) if isinstance(tag, RowDim)]
    _, first, rows = rowed[0]
    if torch.Tag.pointwise in op.tags or name in ("copy", "fill", "zero", "masked_fill"):
        return [_broadcast(rowed, result) for result in out]
    if name in _RESHAPES or (name in ("squeeze", "select") and out[0].numel() == first.numel()):
        return [_reshaped(first.shape, out[0].shape, rows, name, args, first.is_floating_point())]
    if name in _PIECES and first.is_floating_point() and (tags := _pieces(name, args, rows, out)):
        return tags
    if name == "cat" and rows.size == 1 and rows.in_order and rows.main:
        # The rule has no factor for a single row.
        alike = all(tag == rows and each.shape == first.shape for each, tag in given)
        if alike and out[0].shape[rows.dim] != first.shape[rows.dim]:
            return [rows._replace(outer=rows.outer * len(given))]
    if name.startswith("new_"):
        return []
    if name in ("tril", "triu") and rows.main and rows.dim >= first.ndim - 2:
        raise RowsMeet  # what a row keeps depends on its number
    if name in _TALLIES:
        return [PartialOverRows("sum")]
    if name == "_unique2" and rows.main and not first.is_floating_point():
        # The values and their counts are those of this rank's rows, and the inverse points at them.
        return [PartialOverRows(None), rows._replace(index_only=True), PartialOverRows(None)]
    if name == "isin" and any(each is args[1] and tag.main for _, each, tag in rowed):
        if len(rowed) > 1:
            raise RowsMeet
        return [PartialOverRows(None)]
    if name in _LISTS or (name == "repeat_interleave" and first.ndim == 1):
        return [_picked(out[0], 0, rows)]
    if name in PICKS and (tag := _picks(name, args, given, out[0])):
        return [tag]
    if name in PUTS and isinstance(given[0][1], RowDim):
        return [given[0][1]._replace(is_sorted=False)]
    if name == "_grouped_mm" and given[0][0].ndim == 2 and given[1][0].ndim == 3:
        return [rows]
    if (rule := _rule(op, args, kwargs)) is None:
        if any(result.is_floating_point() for result in out):
            raise NoRule
        return [Other.LOCAL] * len(out)
    return _by_rule(name, rule, rowed, out)


def _by_rule(
    name: str, rule: Rule, rowed: list[tuple[int, Tensor, RowDim]], out: list[Tensor]
) -> list[Tag]:
    held = {
        rule.inputs[at][rows.dim][0]: rows
        for at, _, rows in rowed[::-1]
        if at < len(rule.inputs) and rule.inputs[at][rows.dim]  # an `out` is no input
    }
    _, first, rows = rowed[0]
    tags: list[Tag] = []
    for result, dims in zip(out, filter(lambda dims: dims is not None, rule.outputs)):
        places = [(at, dim, f) for at, dim in enumerate(dims or ()) for f in dim if f in held]
        needs_all = any(f in rule.whole or (f in rule.exchanges and places) for f in held)
        if name == "cat" and needs_all and all(each.dim == rows.dim for _, _, each in rowed):
            tags.append(_picked(result, rows.dim, rows, by_data=False))
        elif name in _PIECES and result.shape == first.shape:
            tags.append(rows)
        elif name in PUTS and not places:
            tags.append(PartialOverRows("sum" if name.endswith("add") else None))
        elif needs_all or len({at for at, _, _ in places}) > 1:
            # Integers are bookkeeping: sorting tokens by expert, or walking over the rows.
            offsets = name == "cumsum" and first.ndim == 1
            allowed = name in _PIECES | _SORTS or offsets or not rows.in_order
            is_bookkeeping = allowed and not first.is_floating_point()
            matters = rows.main or (first.is_floating_point() and name not in _PIECES)
            if matters and not is_bookkeeping:
                raise RowsMeet
            same = name == "sort" and result.shape == first.shape
            # To sort a sort's indices gives the way back.
            tag = _picked(result, rows.dim, rows, is_sorted=rows.main and not rows.is_sorted)
            if isinstance(tag, RowDim) and rows.main and result is not out[0]:
                tag = tag._replace(index_only=True)
            tags.append(tag if same else Other.LOCAL)
        elif places:
            at, dim, factor = places[0]
            copies = math.prod(rule.sizes[each] for each in dim[: dim.index(factor)])
            tags.append(held[factor]._replace(dim=at, outer=held[factor].outer * copies))
        else:
            tags.append(PartialOverRows(None) if held else Other.LOCAL)
    return tags


def _pieces(name: str, args: Sequence[Any], rows: RowDim, out: list[Tensor]) -> list[Tag]:
    """The tags of the pieces that an op cuts the rows into. Empty if its rule is to decide."""
    source, at = args[0], 2 if "split" in name else 1
    if (args[at] if len(args) > at else 0) % source.ndim != rows.dim:
        return []
    if not rows.main:  # such as the patches of one image
        return [] if name == "slice" else [Other.LOCAL] * len(out)
    if not rows.in_order:  # such as the tokens that go to one expert
        whole = name not in ("select", "unbind")
        return [
            _picked(each, rows.dim, rows, by_data=False) if whole else Other.LOCAL for each in out
        ]
    if rows.outer != 1 or any(each.numel() * rows.size != source.numel() for each in out):
        return []
    start = (args[2] or 0) if name in ("select", "slice") and len(args) > 2 else 0
    first = start % source.shape[rows.dim] * rows.size // source.shape[rows.dim]
    return (
        [rows]
        if rows.size == 1 and name != "unbind"
        else [OneRow(first + i) for i in range(len(out))]
    )


def follow_pieces(op: OpOverload, args: Sequence[Any], given: Tagged, result: Tensor) -> Tag:
    """The tag of an op's results, where some operands are single rows."""
    rows = [tag.row for _, tag in given if isinstance(tag, OneRow)]
    if any(isinstance(tag, RowDim) for _, tag in given):
        raise RowsMeet
    if op_name(op) in ("cat", "stack") and rows == list(range(len(given))):
        dim = (args[1] if len(args) > 1 else 0) % result.ndim
        return RowDim(dim, result.shape[dim], in_order=op_name(op) == "stack")
    if len(set(rows)) > 1:
        raise RowsMeet
    return OneRow(rows[0])


def _broadcast(rowed: Iterable[tuple[int, Tensor, RowDim]], result: Tensor) -> Tag:
    moved = [
        rows._replace(dim=dim)
        for _, tensor, rows in rowed
        if tensor.shape[rows.dim] == result.shape[dim := rows.dim + result.ndim - tensor.ndim]
    ]
    every = {rows.dim + result.ndim - tensor.ndim for _, tensor, rows in rowed if rows.main}
    if len(every) > 1:
        raise RowsMeet
    return max(moved, key=lambda rows: (rows.in_order, rows.main), default=Other.LOCAL)


def _picked(
    result: Tensor, dim: int, rows: RowDim, by_data: bool = True, is_sorted: bool = False
) -> Tag:
    if not result.ndim:
        return Other.LOCAL
    size, is_picked = result.shape[dim], by_data or rows.is_picked
    return RowDim(
        dim, size, in_order=False, main=rows.main, is_picked=is_picked, is_sorted=is_sorted
    )


def _reshaped(
    old: Sequence[int], new: Sequence[int], rows: RowDim, name: str, args: Any, is_float: bool
) -> Tag:
    if not new or 0 in new:
        return rows._replace(dim=new.index(0), size=0) if new else Other.LOCAL
    if name in ("squeeze", "select"):
        asked = args[1] if len(args) > 1 else range(len(old))
        asked = {dim % len(old) for dim in ([asked] if isinstance(asked, int) else asked)}
        gone = {dim for dim in asked if old[dim] == 1}
        if rows.dim not in gone:
            return rows._replace(dim=rows.dim - sum(dim < rows.dim for dim in gone))
    start = math.prod(old[: rows.dim]) * rows.outer
    before = [math.prod(new[:dim]) for dim in range(len(new))]
    starting = [dim for dim in range(len(new)) if before[dim] == start]
    if rows.size == 1 and starting and (start == 1 or new[starting[0]] == 1):
        # Of several dims of length 1, the rows keep their place from the front.
        ones_before = sum(math.prod(old[:dim]) == start for dim in range(rows.dim))
        return rows._replace(dim=starting[min(ones_before, len(starting) - 1)], outer=1)
    for dim, length in enumerate(new):
        fits = start % before[dim] == 0 and before[dim] * length % (start * rows.size) == 0
        if fits and (rows.in_order or not starting):
            return rows._replace(dim=dim, outer=start // before[dim])
    if starting and not (rows.in_order and rows.main and is_float):
        return rows._replace(dim=starting[0], size=new[starting[0]], outer=1, in_order=False)
    if rows.main and is_float:
        raise RowsMeet
    return Other.LOCAL


def _picks(name: str, args: Sequence[Any], given: Tagged, result: Tensor) -> Tag | None:
    """The tag of the entries that an op picks by an index. None if its rule is to decide."""
    (source, rows), tags = given[0], {id(tensor): tag for tensor, tag in given}
    if name in ("index_select", "gather"):
        indexed = {args[1] % max(source.ndim, 1): args[2]}
        at, span = min(indexed), args[2].ndim if name == "index_select" else 0
    else:
        indexed, dim = {}, 0
        for index in args[1]:
            width = index.ndim if index is not None and index.dtype == torch.bool else 1
            indexed |= {dim + step: index for step in range(width) if index is not None}
            dim += width
        at = min(indexed) if max(indexed) - min(indexed) == len(indexed) - 1 else 0
        span = result.ndim - source.ndim + len(indexed)
    masks = [index for index in indexed.values() if index.dtype == torch.bool]
    if not isinstance(rows, RowDim):
        rowed = [tag for mask in masks if isinstance(tag := tags[id(mask)], RowDim)]
        return _picked(result, at, rowed[0]) if rowed else None
    if rows.dim not in indexed:
        if name == "gather":
            return rows
        rest = [dim for dim in range(source.ndim) if dim not in indexed].index(rows.dim)
        return rows._replace(dim=rest + span * (rest >= at))
    index = indexed[rows.dim]
    tag = tags[id(index)]
    follows_data = tag is not None and not (isinstance(tag, RowDim) and tag.in_order and tag.main)
    if masks or follows_data or not rows.main:
        if tag is None and rows.main and source.is_floating_point():
            raise RowsMeet  # a mask that knows the rows by their numbers
        is_sorted = isinstance(tag, RowDim) and tag.is_sorted
        is_entries = span or name == "gather"
        return _picked(result, at, rows, is_sorted=is_sorted) if is_entries else Other.LOCAL
    numbers = torch.arange(source.shape[rows.dim], device=index.device)
    along = tag.dim if isinstance(tag, RowDim) else 0
    if not index.ndim or index.shape[along] != len(numbers):
        raise RowsMeet
    if not (index.movedim(along, -1) == numbers).all():
        raise RowsMeet
    return rows._replace(dim=along if name == "gather" else at + span - index.ndim + along)


def _rule(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Rule | None:
    if (pure := pure_variant(op)) is None:
        return None
    args, kwargs = with_operands(args, {k: v for k, v in kwargs.items() if k != "out"})
    if op_name(op) in ("sum", "mean", "any", "all") or "loss" in op_name(op):
        args, kwargs = substitute(args, kwargs, Operand, _filled)
    return _cached_rule(_Call(pure, _frozen(args), _frozen(list(kwargs.items())), (args, kwargs)))


def _filled(operand: Operand) -> Operand:
    """Lengthens empty dims, which a rule would keep whole. A rank may pick none of its rows."""
    return replace(operand, shape=tuple(length or 2 for length in operand.shape))


class _Call(NamedTuple):
    op: OpOverload
    args: Hashable
    kwargs: Hashable
    arguments: Any

    def __hash__(self) -> int:
        return hash(self[:3])


@lru_cache(maxsize=1024)
def _cached_rule(call: _Call) -> Rule | None:
    return rule_for(call.op, *call.arguments)


def _frozen(value: Any) -> Hashable:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
