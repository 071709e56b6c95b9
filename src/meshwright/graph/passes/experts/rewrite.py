"""Replacing a sort of the whole batch's tokens by routing, which the search can split.

Each value that was in sorted order stays in the tokens' own order, on the tokens' own ranks. The
experts' ops get copies of those that `dispatch` has brought to them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright._torch import OpOverload
from meshwright.graph.capture.builder import Builder
from meshwright.graph.graph import Graph, Node, Value
from meshwright.graph.passes.experts.region import ExpertRegion
from meshwright.graph.passes.experts.sorting import Collect, Sorting, Spread, sortings
from meshwright.graph.ranges.sizes import Sizes
from meshwright.rules.ops.routed import EXPERT_MM, EXPERT_OP, RoutedCall
from meshwright.rules.ops.routing import COMBINE, DISPATCH, ROUTE

aten = torch.ops.aten


def routed(graph: Graph, example: Sizes | None = None) -> Graph:
    """The graph with its tokens routed to experts. `example` has the sizes of a symbolic trace."""
    builder, renamed = Builder(example), dict[Value, Value]()
    owners: dict[Node, _Router] = {}
    for sorting in (each for each in sortings(graph) if each.products):
        nodes = (sorting.sort, *sorting.factors, *sorting.moves)
        if owners.keys().isdisjoint(nodes):
            owners.update(dict.fromkeys(nodes, _Router(sorting, builder, renamed, example)))
    if not owners:
        return graph
    for node in graph.nodes:
        builder.origin = node.origin
        if node in owners:
            owners[node].rewrite(node)
        elif renamed.keys().isdisjoint(node.inputs):
            builder.nodes.append(node)
        else:
            inputs = tuple(renamed.get(value, value) for value in node.inputs)
            builder.nodes.append(replace(node, inputs=inputs))
    ends: dict[str, Any] = {
        name: {key: renamed.get(value, value) for key, value in getattr(graph, name).items()}
        for name in ("outputs", "gradients", "updates")
    }
    return replace(graph, nodes=tuple(builder.nodes), **ends).keeping(graph.outputs)


class _Router:
    """Rewrites the ops of one sort, as they come."""

    def __init__(
        self, sorting: Sorting, builder: Builder, renamed: dict[Value, Value], example: Sizes | None
    ) -> None:
        self._sorting, self._region = sorting, ExpertRegion(sorting)
        self._builder, self._renamed, self._example = builder, renamed, example or Sizes({})
        self._repeatable = {v: node for node in self._region.repeated for v in node.results}
        # Each sorted value's copy at the experts, and those that exist only there so far.
        self._copies: dict[Value, Value] = {}
        self._only_there: set[Value] = set()

    def rewrite(self, node: Node) -> None:
        move = self._sorting.moves.get(node)
        if node is self._sorting.sort:
            self._route(node)
        elif isinstance(move, Spread):
            self._renamed[node.results[0]] = self._spread(move, node.results[0])
        elif isinstance(move, Collect):
            self._renamed[node.results[0]] = self._collect(move, node.results[0])
        elif node in self._region.inner:
            self._run_there(node)
            self._only_there.update(node.results)
        else:
            self._builder.nodes.append(replace(node, inputs=tuple(map(self._home, node.inputs))))

    def _route(self, sort: Node) -> None:
        sorting = self._sorting
        ids = self._renamed[sorting.sorted_ids] = self._home(sorting.ids)
        self._builder.nodes.append(replace(sort, inputs=(ids,)))  # in case its order is counted
        order = Value((2, *ids.shape), torch.int64, ids.device)
        counts = Value((sorting.experts,), torch.int64, torch.device("cpu"))
        ends = Value((sorting.experts,), torch.int32, ids.device)
        results = [order, replace(order), counts, ends, replace(ids)]
        arguments = ids, sorting.experts, self._region.width
        *self._routing, self._ends, self._own_ids = self._emit(ROUTE, arguments, results)

    def _spread(self, move: Spread, result: Value) -> Value:
        source, builder = self._home(move.source), self._builder
        if move.copies == 1:
            return source
        tokens, *rest = source.shape
        column = replace(source, shape=(tokens, 1, *rest))
        column = builder.emit_one(aten.unsqueeze.default, column, source, 1)
        copies = replace(source, shape=(tokens, move.copies, *rest))
        copies = builder.emit_one(aten.expand.default, copies, column, list(copies.shape))
        dense = {"memory_format": torch.contiguous_format}
        return builder.reshape(
            builder.emit_one(aten.clone.default, copies, copies, **dense), result.shape
        )

    def _collect(self, move: Collect, result: Value) -> Value:
        rows, builder = self._home(move.rows), self._builder
        if move.copies > 1:
            copies = builder.reshape(rows, (result.shape[0], move.copies, *result.shape[1:]))
            rows = builder.emit_one(aten.sum.dim_IntList, result, copies, [1])
        if move.base:
            rows = builder.emit_one(aten.add.Tensor, result, self._home(move.base), rows)
        return rows

    def _home(self, value: Value) -> Value:
        """The value in the tokens' own order."""
        if value in self._only_there and value not in self._renamed:
            is_partial = value in self._region.partial
            self._renamed[value] = self._move(COMBINE, value, self._copies[value], is_partial)
        return self._renamed.get(value, value)

    def _there(self, value: Value) -> Value:
        """The value at the experts."""
        if value in self._repeatable and value not in self._copies:
            self._run_there(self._repeatable[value])
        if value not in self._copies:
            self._copies[value] = self._move(DISPATCH, value, self._home(value))
        return self._copies[value]

    def _move(self, op: OpOverload, value: Value, source: Value, *rest: Any) -> Value:
        arguments = source, *self._routing, self._sorting.dims[value], self._region.width, *rest
        return self._emit(op, arguments, [value])[0]

    def _run_there(self, node: Node) -> None:
        sorting, region = self._sorting, self._region
        experts, is_product = region.experts_factor(node), node in sorting.products
        inputs = []
        for at, value in enumerate(node.inputs):
            if experts and at == (2 if is_product else 1):
                inputs.append(self._ends if is_product else self._own_ids)
            else:
                inputs.append(self._there(value) if value in sorting.dims else self._home(value))
        partial = frozenset(at for at, v in enumerate(node.inputs) if v in region.partial)
        inner = RoutedCall(
            node.op,
            *self._example.arguments(node.args, node.kwargs),
            node.rule,
            sorting.factors[node],
            experts,
            region.cuts.get(node),
            partial,
            (sorting.experts, region.width),
        )
        made = self._emit(EXPERT_MM if is_product else EXPERT_OP, (inputs, inner), node.outputs)
        for old, new in zip(node.results, made):
            (self._copies if old in sorting.dims else self._renamed)[old] = new

    def _emit(
        self, op: OpOverload, args: Sequence[Any], like: Sequence[Value | None]
    ) -> list[Value]:
        outputs = [value and replace(value) for value in like]
        return list(filter(None, self._builder.emit(op, args, {}, outputs)))
