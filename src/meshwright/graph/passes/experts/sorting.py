"""Recognising a sort of tokens by expert, and everything that is computed in that order.

The sort runs over the whole batch, so as it stands no rank could do it alone. But if each op on
the sorted rows treats them one by one, and they are put back in the end, their order is of no
account. That is what this proves.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from meshwright.graph.graph import Graph, Node, Value
from meshwright.rules.invocation import Invocation

# Besides pointwise ops, these do not care where in a dim an element is, if they may split it.
_ORDERLESS = set(
    """_to_copy clone copy masked_fill view t transpose permute unsqueeze squeeze expand slice
    slice_backward slice_scatter select select_backward split split_with_sizes unbind cat stack
    glu glu_backward sum mean mm addmm histc _softmax _softmax_backward_data native_layer_norm
    native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward index index_select
    index_put index_add""".split()  # noqa: SIM905
)
_ZEROS = ("zeros", "new_zeros", "zeros_like")
_UNIFORM = (*_ZEROS, "ones", "new_ones", "ones_like", "full", "new_full", "full_like")


class Unrecognised(Exception):
    """The order that the sort makes may matter."""


class Spread(NamedTuple):
    """The op takes `copies` of each row of `source` into sorted order."""

    source: Value
    copies: int


class Collect(NamedTuple):
    """The op puts sorted rows back, and adds each token's `copies` to each other and to `base`."""

    rows: Value
    copies: int
    base: Value | None


class Sorting:
    """One sort, and the ops that follow from it. Raises `Unrecognised`."""

    def __init__(
        self,
        sort: Node,
        makers: Mapping[Value, Node],
        users: Mapping[Value, Sequence[tuple[int, Node]]],
    ) -> None:
        """`users` has each user's place in the graph."""
        self.sort, self._makers = sort, makers
        self.ids, (self.sorted_ids, order) = sort.inputs[0], sort.results
        self.experts = 0
        # The values that are in sorted order, and along which dim.
        self.dims = {self.sorted_ids: 0}
        # In order, the ops that take such values, and the factor that their rules have there.
        self.factors: dict[Node, str] = {}
        self.products: set[Node] = set()
        self.moves: dict[Node, Spread | Collect] = {}
        # The sort's permutation, divided by these numbers; and its inverse.
        self.orders, self.inverses = {order: 1}, set[Value]()
        pending = sorted({*users.get(self.sorted_ids, ()), *users.get(order, ())}, key=_place)
        seen = {node for _, node in pending}
        while pending:
            node = heapq.heappop(pending)[1]
            self._visit(node)
            for value in filter(self.depends_on_order, node.results):
                for user in users.get(value, ()):
                    if user[1] not in seen:
                        seen.add(user[1])
                        heapq.heappush(pending, user)

    def depends_on_order(self, value: Value) -> bool:
        return value in self.dims or value in self.orders or value in self.inverses

    def _visit(self, node: Node) -> None:
        if any(value in self.orders or value in self.inverses for value in node.inputs):
            self._permutes(node)
            return
        rule, name = node.rule, node.name
        pairs = list(zip(node.inputs, rule.inputs))
        found = {dims[self.dims[value]] for value, dims in pairs if value in self.dims}
        if len(found) != 1 or len(dim := found.pop()) != 1 or node.stream:
            raise Unrecognised
        (factor,) = dim
        if factor in rule.whole or factor in rule.exchanges:
            raise Unrecognised
        if name == "_grouped_mm":
            self._multiplies(node, factor)
        elif name not in _ORDERLESS and torch.Tag.pointwise not in node.op.tags:
            raise Unrecognised
        if name.startswith("index") and dim in rule.inputs[0]:  # it picks rows by their place
            raise Unrecognised
        for value, dims in (*pairs, *zip(node.outputs, rule.outputs)):
            if value and dims and any(factor in each for each in dims):
                is_new = value in node.outputs
                if dim not in dims or not (
                    is_new or value in self.dims or self._is(value, _UNIFORM)
                ):
                    raise Unrecognised
                self.dims[value] = dims.index(dim)
        self.factors[node] = factor

    def _multiplies(self, node: Node, factor: str) -> None:
        if factor != {(2, 3): "m", (2, 2): "k"}.get(tuple(len(v.shape) for v in node.inputs[:2])):  # type: ignore[arg-type]
            raise Unrecognised
        sort = Invocation(self.sort.op, self.sort.args, self.sort.kwargs)
        if self.ids.dtype.is_floating_point or sort["descending"]:
            raise Unrecognised
        experts = self._counted(node.inputs[2])
        if self.experts not in (0, experts):
            raise Unrecognised
        self.experts = experts
        self.products.add(node)

    def _counted(self, ends: Value) -> int:
        """The number of experts, if this is the running total of the tokens that each has."""
        total = self._makers.get(self._uncast(ends))
        if not total or total.name != "cumsum":
            raise Unrecognised
        count, experts = self._makers.get(self._uncast(total.inputs[0])), ends.shape[0]
        if count and count.name == "histc":
            call = Invocation(count.op, count.args, count.kwargs)
            is_count = call["min"] == 0 and call["max"] in (experts - 1, experts) and experts > 1
            ids = count.inputs[0]
        elif count and count.name in ("scatter_add", "index_add") and not count.kwargs:
            base, ids, ones = count.inputs
            is_count = self._is(base, _ZEROS) and self._is(ones, ("ones", "ones_like", "new_ones"))
        else:
            raise Unrecognised
        if not is_count or self._uncast(ids) not in (self._uncast(self.ids), self.sorted_ids):
            raise Unrecognised
        return experts

    def _permutes(self, node: Node) -> None:
        name, (first, *rest), result = node.name, node.inputs, node.results[-1]
        call = Invocation(node.op, node.args, node.kwargs)
        if name == "floor_divide" or (name == "div" and call.get("rounding_mode")):
            if self.orders.get(first) != 1 or type(node.args[1]) is not int or node.args[1] < 1:
                raise Unrecognised
            self.orders[result] = node.args[1]
            return
        if name == "sort" and self.orders.get(first) == 1 and not call["descending"]:
            self.inverses.add(result)
            return
        is_plain = len(call.get("indices", [0])) == 1 and call.get("dim", 0) == 0
        if not rest or not is_plain or call.get("alpha", 1) != 1:
            raise Unrecognised
        if rest[0] not in self.orders and rest[0] not in self.inverses:
            raise Unrecognised
        index = rest[0]
        copies, outward = self.orders.get(index, 1), index in self.orders
        if first.shape[0] * copies != self.ids.shape[0]:
            raise Unrecognised
        if name in ("index", "index_select"):
            self._moves(node, first, copies, sorts=outward, base=None)
        elif name in ("index_copy", "index_put", "index_add") and not self.depends_on_order(first):
            adds = name == "index_add" or call.get("accumulate")
            base = first if adds and not self._is(first, _ZEROS) else None
            if rest[1].shape != (*self.ids.shape, *first.shape[1:]) or (copies > 1 and not adds):
                raise Unrecognised
            if outward and not adds and self._counts_up(rest[1]):
                self.inverses.add(result)
            else:
                self._moves(node, rest[1], copies, sorts=not outward, base=base)
        else:
            raise Unrecognised

    def _moves(self, node: Node, rows: Value, copies: int, sorts: bool, base: Value | None) -> None:
        if sorts and not self.depends_on_order(rows) and base is None:
            self.moves[node] = Spread(rows, copies)
            self.dims[node.results[0]] = 0
        elif not sorts and self.dims.get(rows) == 0:
            self.moves[node] = Collect(rows, copies, base)
        else:
            raise Unrecognised

    def _counts_up(self, value: Value) -> bool:
        maker = self._makers.get(value)
        return maker is not None and maker.op is torch.ops.aten.arange.default

    def _is(self, value: Value, names: Sequence[str]) -> bool:
        return value in self._makers and self._makers[value].name in names

    def _uncast(self, value: Value) -> Value:
        """Whole numbers as they were before any casts that are wide enough to keep them."""
        while self._is(value, ["_to_copy"]) and value.dtype.itemsize >= 4:
            source = self._makers[value].inputs[0]
            if value is self.ids and source.dtype.is_floating_point:
                break
            value = source
        return value


def sortings(graph: Graph) -> Iterator[Sorting]:
    """The sorts whose order no result of the graph depends on."""
    sorts = [node for node in graph.nodes if node.name == "sort" and len(node.inputs[0].shape) == 1]
    if not sorts:
        return
    makers = {value: node for node in graph.nodes for value in node.results}
    users: dict[Value, list[tuple[int, Node]]] = defaultdict(list)
    for place, node in enumerate(graph.nodes):
        for value in node.inputs:
            users[value].append((place, node))
    ends = [*graph.outputs.values(), *graph.gradients.values(), *graph.updates.values()]
    for sort in sorts:
        try:
            sorting = Sorting(sort, makers, users)
        except Unrecognised:
            continue
        if not any(map(sorting.depends_on_order, ends)):
            yield sorting


def _place(user: tuple[int, Node]) -> int:
    return user[0]
