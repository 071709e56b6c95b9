"""What a captured graph shows about the roles of its inputs."""

from __future__ import annotations

from collections.abc import Collection

from meshwright.graph.follow import Trail, follow
from meshwright.graph.graph import Graph, Node, Value

_PICKS = {"index", "index_select", "gather", "index_add", "index_put", "scatter_add"}
_STEPS_THROUGH = ("unbind", "select", "cumsum", "attention", "rnn")


def is_shared(graph: Graph, candidate: Value, rows: Collection[Value]) -> bool:
    """Whether dim 0 of an input is used as a table's, and never lined up with the `rows`."""
    theirs, ours = follow(graph, dict.fromkeys(rows, 0)), follow(graph, {candidate: 0})
    as_a_table = False
    for node in _forward(graph, ours):
        own, other = _factors(ours, node), _factors(theirs, node)
        if own & other:
            return False
        # A mask is picked from by row numbers, which come from no input.
        vanishes = node.name not in _PICKS and not any(v in ours.places for v in node.results)
        beside_rows = bool(other) and any(value in theirs.places for value in node.results)
        as_a_table |= beside_rows or (vanishes and node.results[0].dtype.is_floating_point)
    return as_a_table


def is_local(graph: Graph, candidate: Value, rows: Collection[Value]) -> bool:
    """Whether an integer input holds offsets or row numbers, which count from a rank's row 0."""
    if candidate.dtype.is_floating_point or not candidate.dtype.is_signed:
        return False
    theirs, ours = follow(graph, dict.fromkeys(rows, 0)), follow(graph, {candidate: 0})
    has_own_length = all(candidate.shape[0] != other.shape[0] for other in rows)
    numbers = {candidate}
    for node in (node for node in graph.nodes if not node.origin.backward):
        if has_own_length and numbers & {*node.inputs} and _factors(ours, node) & node.rule.whole:
            return True
        if node.name in _PICKS and node.inputs[1] in numbers and node.inputs[0] in theirs.places:
            picked = node.rule.inputs[0][theirs.places[node.inputs[0]][0].dim]
            along = node.args[1] if isinstance(node.args[1], int) else len(node.args[1]) - 1
            if picked == node.rule.inputs[0][along]:
                return True
        if not numbers.isdisjoint(node.inputs):
            # The order of a sort numbers the rows, but is not made of the input's numbers.
            made = node.results[:1] if node.name in ("sort", "topk") else node.results
            numbers.update(v for v in made if not v.dtype.is_floating_point)
    return False


def steps_through_rows(graph: Graph, rows: Collection[Value]) -> Node | None:
    """An op that treats the rows as a sequence, as a time-major model treats its dim 0."""
    trail = follow(graph, {value: 0 for value in rows if value.shape[0] > 1})
    for node in _forward(graph, trail):
        first, name = node.inputs[0], node.name
        in_order = any(word in name for word in _STEPS_THROUGH)
        attends = "softmax" in name and len(first.shape) > 2
        mixes = _factors(trail, node) & {*node.rule.whole, *node.rule.exchanges}
        if (in_order or attends) and mixes and first.dtype.is_floating_point and first.shape[1:]:
            return node
    return None


def _forward(graph: Graph, trail: Trail) -> list[Node]:
    return [node for node in graph.nodes if node in trail.factors and not node.origin.backward]


def _factors(trail: Trail, node: Node) -> set[str]:
    return {part.factor for part in trail.factors.get(node, ())}
