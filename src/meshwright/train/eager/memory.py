"""What an eager call must give up to stay inside the memory limit."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

from meshwright.graph.graph import Graph
from meshwright.graph.layers import layer_of
from meshwright.search.cost.costs import OPTIMIZER_STATES
from meshwright.train.config.context import ParallelContext
from meshwright.train.eager.engine import Footprint
from meshwright.train.inputs.call import ModelCall
from meshwright.train.store import Store

# Of all that forward makes, about this much is kept for backward, and this much if it recomputes.
_KEPT, _KEPT_RECOMPUTING = 0.7, 0.2
# A recomputed layer keeps its input, which is about this share of what it would keep.
_LAYER_INPUT = 0.1


@dataclass(frozen=True)
class Activations:
    """The bytes that one rank holds for backward, at a known size of its largest input."""

    kept: float
    recomputing: float
    elements: int
    length: int

    @staticmethod
    def of_graph(
        graph: Graph, layer_names: Container[str], ranks: int, call: ModelCall
    ) -> Activations:
        needed = {v for node in graph.nodes if node.origin.backward for v in node.inputs}
        forward = [node for node in graph.nodes if not node.origin.backward]
        for node in reversed(forward):
            if node.rule.view and not needed.isdisjoint(node.results):
                needed.add(node.inputs[0])
        by_layer: Counter[str | None] = Counter()
        largest = 0
        for node in (node for node in forward if not node.rule.view):
            size = sum(value.nbytes for value in node.results if value in needed)
            by_layer[layer_of(node.origin.module, layer_names)] += size
            largest = max(largest, *(value.nbytes for value in node.results))
        # The largest value, its gradient and one more are alive together, as logits are.
        outside = by_layer.pop(None, 0) + 3 * largest
        least = max(by_layer.values(), default=0) + _LAYER_INPUT * by_layer.total()
        elements, length = size_of(call)
        rows = [each or 0 for each in call.counts]
        share = 1 / ranks if call.whole else max(rows) / max(sum(rows), 1)
        kept = outside + by_layer.total()
        return Activations(share * kept, share * min(outside + least, kept), elements, length)

    @staticmethod
    def measured(made: int, call: ModelCall, micro_batches: int) -> Activations:
        made *= micro_batches
        return Activations(_KEPT * made, _KEPT_RECOMPUTING * made, *size_of(call))

    def at(self, call: ModelCall, recompute: str) -> float:
        """The bytes at the sizes of this call."""
        elements, length = size_of(call)
        kept = self.recomputing if recompute == "full" else self.kept
        # Attention may keep a score for each pair of positions.
        growth = math.sqrt(max(length / max(self.length, 1), 1))
        return kept * elements / max(self.elements, 1) * growth


def size_of(call: ModelCall) -> tuple[int, int]:
    """The elements of the largest input on any rank, and how many of them a row has."""
    shapes = [passed.shape for report in call.reports for passed in report.inputs.values()]
    largest = max(shapes, key=math.prod, default=())
    return math.prod(largest), math.prod(largest[1:])


class Budget:
    def __init__(self, store: Store, context: ParallelContext, limit: float) -> None:
        self._context, self._limit = context, limit
        self.activations: Activations | None = None
        copies = 2 + OPTIMIZER_STATES
        by_layer: Counter[str] = Counter()
        self._state = 0
        for state in store.states:
            held = state.storage.largest_numel * state.parameter.itemsize
            # A pipeline stage holds only its share of the parameters.
            held = held * state.storage.mesh.size // state.mesh.size
            self._state += held * (copies if state.parameter.requires_grad else 1)
            by_layer[state.layer] += state.nbytes * state.is_cut
        # A layer's whole gradient lives beside its whole parameters, and the next layer's.
        self._layer = 3 * max(by_layer.values(), default=0)
        self._gathered = by_layer.total()

    @property
    def holds_whole_model(self) -> bool:
        return self._state + self._gathered <= self._limit

    def footprint(self, call: ModelCall, times: float = 1.0) -> tuple[Footprint, bool]:
        """The fastest footprint for `times` this call's rows, or the smallest; and if it fits."""
        context = self._context
        reshards = [False, True] if (r := context.reshard_after_forward) is None else [r]
        policies = ["none", "full"] if context.recompute is None else [context.recompute]
        options = [Footprint(reshard, policy) for policy in policies for reshard in reshards]
        if self.activations is None:
            # Nothing is known before the first call, so that one is careful if memory is scarce.
            scarce = context.memory_limit is not None or self._state > self._limit / 4
            return options[-1 if scarce else 0], True
        for option in options:
            needed = self._state + self._layer + self._gathered * (not option.reshard)
            policy = option.recompute if call.grad_enabled else "full"
            if needed + times * self.activations.at(call, policy) <= self._limit:
                return option, True
        return options[-1], False
