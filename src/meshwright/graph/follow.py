"""Following a dim of the inputs, such as the batch, through a graph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from meshwright.graph.graph import Graph, Node, Value
from meshwright.rules.rule import Dim, Rule
from meshwright.rules.strategy import Divide


class Place(NamedTuple):
    """The followed dim is `size` steps of `dim`, inside each of its `outer` equal parts."""

    dim: int
    outer: int
    size: int


class Trail(NamedTuple):
    places: Mapping[Value, tuple[Place, ...]]
    # Each node's factors that hold the followed dim.
    factors: Mapping[Node, tuple[Divide, ...]]
    # Values that may hold it, past an op that does not say where it goes.
    unsure: frozenset[Value]

    def dims_of(self, value: Value, length: int, usual_dim: int) -> tuple[Place, ...]:
        """Where the dim is in this value. If unsure, at `usual_dim` if the length fits."""
        if value in self.places:
            return self.places[value]
        if value in self.unsure and value.shape[usual_dim : usual_dim + 1] == (length,):
            return (Place(usual_dim, 1, length),)
        return ()


def follow(graph: Graph, starts: Mapping[Value, int]) -> Trail:
    """Follow a dim forward through the graph. `starts` gives it in some of the inputs."""
    places: dict[Value, tuple[Place, ...]] = {
        value: (Place(dim, 1, value.shape[dim]),) for value, dim in starts.items()
    }
    factors: dict[Node, tuple[Divide, ...]] = {}
    unsure: set[Value] = set()
    through = cache(_through)  # repeated blocks ask the same again
    for node in graph.nodes:
        held, hidden, after = through(node.rule, *map(places.get, node.inputs))
        if held:
            factors[node] = held
        for output, now in zip(node.outputs, after):
            if output is None or now is None:
                continue
            if now:
                places[output] = now
            elif hidden or not unsure.isdisjoint(node.inputs):
                unsure.add(output)
    return Trail(places, factors, frozenset(unsure))


def _through(
    rule: Rule, *inputs: tuple[Place, ...] | None
) -> tuple[tuple[Divide, ...], bool, list[tuple[Place, ...] | None]]:
    """The factors that hold the dim, whether the op may hide it, and its places in each output."""
    found = [
        _factor_at(rule, dims[place.dim], place)
        for places, dims in zip(inputs, rule.inputs)
        for place in places or ()
    ]
    held = tuple(dict.fromkeys(filter(None, found)))
    hidden = None in found or any(part.factor in rule.whole for part in held)
    outputs = [
        None if dims is None else tuple(sorted(p for f in held for p in _places_of(rule, dims, f)))
        for dims in rule.outputs
    ]
    return held, hidden, outputs


@lru_cache(maxsize=4)
def position_trail(graph: Graph) -> Trail:
    """Where the positions of sequences are, from dim 1 of token inputs and attention's queries.

    It spreads against the data too, since masks and rotary angles come from no input.
    """
    starts = [(v, 1) for v in graph.inputs if len(v.shape) == 2 and not v.dtype.is_floating_point]
    starts += [(node.inputs[0], 2) for node in graph.nodes if {"kv", "q"} <= node.rule.sizes.keys()]
    starts = starts or [(value, 1) for value in graph.inputs if len(value.shape) == 3]
    places = [(v, Place(dim, 1, v.shape[dim])) for v, dim in starts if v.shape[dim] > 1]
    return spread(graph.nodes, places)


def spread(nodes: Sequence[Node], starts: Iterable[tuple[Value, Place]]) -> Trail:
    """Follow a dim through these nodes, with the data and against it."""
    uses: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
    for node in nodes:
        for end, value in enumerate((*node.inputs, *node.outputs)):
            if value:
                uses[value].append((node, end))
    pending, across = list(starts), cache(_across)  # repeated blocks ask the same again
    places: dict[Value, set[Place]] = defaultdict(set)
    factors: dict[Node, set[Divide]] = defaultdict(set)
    while pending:
        value, place = pending.pop()
        if place in places[value]:
            continue
        places[value].add(place)
        for node, end in uses[value]:
            part, reached = across(node.rule, end, place)
            if part and part not in factors[node]:
                factors[node].add(part)
                ends = (*node.inputs, *node.outputs)
                pending += [(other, there) for at, there in reached if (other := ends[at])]
    return Trail(
        {value: tuple(sorted(found)) for value, found in places.items()},
        {node: _in_order(node.rule, found) for node, found in factors.items()},
        frozenset(),
    )


def _across(rule: Rule, end: int, place: Place) -> tuple[Divide | None, list[tuple[int, Place]]]:
    """The factor at a place in one of an op's inputs and outputs, and its places in all of them."""
    ends = (*rule.inputs, *rule.outputs)
    if not (own := ends[end]) or not (part := _factor_at(rule, own[place.dim], place)):
        return None, []
    return part, [
        (at, p) for at, dims in enumerate(ends) for p in _places_of(rule, dims or (), part)
    ]


def _in_order(rule: Rule, parts: set[Divide]) -> tuple[Divide, ...]:
    return tuple(sorted(parts, key=lambda part: (list(rule.sizes).index(part.factor), part)))


def _factor_at(rule: Rule, dim: Dim, place: Place) -> Divide | None:
    before = 1
    for name in dim:
        after = before * rule.sizes[name]
        if before and place.outer % before == 0 and after % max(place.outer * place.size, 1) == 0:
            return Divide(name, place.outer // before, place.size)
        before = after
    return None


def _places_of(rule: Rule, dims: tuple[Dim, ...], part: Divide) -> Iterator[Place]:
    for index, dim in enumerate(dims):
        if part.factor in dim:
            before = math.prod(rule.sizes[name] for name in dim[: dim.index(part.factor)])
            yield Place(index, before * part.outer, part.size)
