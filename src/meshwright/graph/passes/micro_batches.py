"""Whether a batch's loss can be added up from micro-batches, and how.

Two captures with different numbers of rows show which dims and which numbers follow the rows.
Each value then gets a degree: on a micro-batch with a share s of the rows it is s ** degree
times too large. A mean has degree 0 and a sum 1. What is counted over all the rows of the
inputs, such as the valid labels, is computed ahead and given to each micro-batch.
A router's balancing loss is the one exception: each micro-batch computes its own.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from meshwright._torch import op_schema
from meshwright.graph.annotate import pinned_sharding
from meshwright.graph.capture.builder import Builder
from meshwright.graph.follow import follow
from meshwright.graph.graph import Graph, Node, Value, ancestors
from meshwright.graph.passes.experts.balancing import find_balancing
from meshwright.graph.passes.experts.sorting import sortings
from meshwright.rules.invocation import Invocation
from meshwright.rules.operands import substitute
from meshwright.rules.ops.losses import SUM
from meshwright.rules.rule import Operand

aten = torch.ops.aten

_NLL = {"nll_loss_forward", "nll_loss2d_forward"}
_SUMS = {"sum", "nansum", "linalg__powsum", "mm", "bmm", "mv", "dot"}
_COPIES = {"clone", "_to_copy", "repeat"}
_LINEAR = _COPIES | {"neg", "add", "sub", "rsub", "sum", "mean", "stack", "cat"}
_INDEXING = {"index", "index_select", "gather", "index_copy", "index_put", "index_add", "scatter"}
# The name of a total that is 1 for the batch, so that a micro-batch gets its share of the rows.
_SHARE = "share"


class Total(NamedTuple):
    """Something counted over the whole batch. A micro-batch gets it times s ** degree."""

    name: Hashable
    output: int
    degree: int
    dtype: torch.dtype


class Division(NamedTuple):
    # The batch's loss is the sum of the micro-batches' losses times s ** (1 - degree).
    degree: int
    totals: tuple[Total, ...]
    # From the whole batch to the totals.
    counting: Graph
    # The line of a balancing loss, which makes the result differ from the whole batch's.
    inexact: str | None = None
    # Where the rest of the loss is a sum, the ops whose results take the share as a factor.
    weighted: tuple[Hashable, ...] = ()

    def rewired(self, micro: Graph) -> Graph:
        """A micro-batch's graph that takes the totals as further inputs."""
        named = dict(_named(micro))
        totals = [total for total in self.totals if total.name != _SHARE]
        counted = [named[total.name].results[total.output] for total in totals]
        weighted = [named[name] for name in self.weighted]
        shares = [replace(node.results[0], shape=(), formula=None) for node in weighted[:1]]
        builder = Builder()
        for node in micro.nodes:
            if node.name in _NLL and node.results[1] in counted:
                builder.origin, (loss, count) = node.origin, node.results
                args, _ = substitute(node.args, {}, Operand, lambda o: node.inputs[o.index])  # noqa: B023
                outputs = [replace(loss), replace(count)]
                added, _ = builder.emit(node.op, (*args[:3], SUM, *args[4:]), {}, outputs)
                builder.emit(aten.div.Tensor, (added, count), {}, [loss])
            elif node in weighted:
                builder.origin, plain = node.origin, replace(node.results[0])
                builder.nodes.append(replace(node, outputs=(plain,)))
                builder.emit(aten.mul.Tensor, (plain, *shares), {}, node.outputs)
            elif any(value in counted for value in node.results):
                unused = tuple(replace(v) if v and v in counted else v for v in node.outputs)
                builder.nodes.append(replace(node, outputs=unused))
            else:
                builder.nodes.append(node)
        sites = {(*named[t.name].origin[:2], named[t.name].op) for t in totals}
        known = _from_inputs(micro)
        for node in micro.nodes:
            counts = node.name in _NLL or known.issuperset(node.inputs)
            if node.origin.backward and counts and (*node.origin[:2], node.op) in sites:
                raise _refusal(node, "counts over the rows inside a checkpointed function")
        graph = replace(
            micro, nodes=tuple(builder.nodes), inputs=(*micro.inputs, *counted, *shares)
        )
        return graph.keeping(graph.outputs)


def divide(whole: Graph, other: Graph, ratio: float) -> Division:
    """`other` is the same model on `ratio` times the rows. Both have the loss as sole output."""
    _require_scaled_gradients(whole)
    analysis = _Analysis(whole, other, ratio, balancing_degree=0)
    if analysis.balancing.products and analysis.is_coupled:
        # The balancing loss may be added to a sum, such as one over `num_items_in_batch`.
        weighted = _Analysis(whole, other, ratio, balancing_degree=1)
        analysis = analysis if weighted.is_coupled else weighted
    return analysis.division()


def _require_scaled_gradients(graph: Graph) -> None:
    """A micro-batch's weight enters through the loss's gradient, so every term must follow that.

    One that an autograd function makes up, as for an auxiliary loss, would count once for each.
    """
    scaled, zero = set(graph.tangents.values()), set[Value]()
    makers = {value: node for node in graph.nodes for value in node.results}
    terms = list(graph.gradients.values())
    for node in (node for node in graph.nodes if node.origin.backward):
        read = [value for at, value in enumerate(node.inputs) if at not in node.rule.unread]
        adds = node.name in ("add", "sub", "cat", "stack")
        if not scaled.isdisjoint(read):
            scaled.update(node.results)
            terms += read if adds else ()
        elif "zero" in node.name or (zero.issuperset(read) if adds else zero & {*read}):
            zero.update(node.results)
    for term in terms:
        if term not in scaled and term not in zero and term in makers:
            raise _refusal(makers[term], "adds a gradient that does not come from the loss")


class _Analysis:
    def __init__(self, whole: Graph, other: Graph, ratio: float, balancing_degree: int) -> None:
        self._balancing_degree = balancing_degree
        self._graph, self._ratio, self._known = whole, ratio, _from_inputs(whole)
        self._ends = [*whole.outputs.values(), *whole.updates.values()]
        self._names = {node: name for name, node in _named(whole)}
        self._degrees: Counter[Value] = Counter()
        self._rowed: set[Value] = set()
        starts = {a: 0 for a, b in zip(whole.inputs, other.inputs) if a.shape != b.shape}
        self._followed = follow(whole, starts).places
        self._summed: set[Value] = set()
        # Values that depend on which rows are together, and the op that made them so.
        self._coupled: dict[Value, Node] = {}
        # The rows' numbers 0, 1, 2, ... in any shape, and how many there are.
        self._numbering: dict[Value, int] = {}
        # For each op that follows a harmless sort, the inputs that only say where its rows go.
        self._routes: dict[Node, set[Value]] = {}
        for sorting in sortings(whole):
            self._routes[sorting.sort] = set()
            self._routes |= {node: {node.inputs[1]} for node in sorting.moves}
            self._routes |= {node: {node.inputs[2]} for node in sorting.products}
        self._totals: dict[Value, Total] = {}
        self._builder = Builder()
        self._builder.nodes += (node for node in whole.nodes if not node.origin.backward)
        self._makers = {value: node for node in whole.nodes for value in node.results}
        nodes = ancestors(whole.nodes, self._ends)
        twins = ancestors(other.nodes, [*other.outputs.values(), *other.updates.values()])
        for node, twin in zip(nodes, twins):
            if node.op is not twin.op:
                raise _refusal(node, "runs for some numbers of rows only")
            for ours, theirs in zip((*node.inputs, *node.results), (*twin.inputs, *twin.results)):
                if ours.shape != theirs.shape:
                    self._rowed.add(ours)
                constants = whole.constants.get(ours), other.constants.get(theirs)
                if constants[0] is not constants[1] and not _equal(*constants):
                    self._coupled[ours] = node
        self.balancing = find_balancing(nodes, whole.parameters.values(), self._rowed)
        for node, twin in zip(nodes, twins):
            if node in self.balancing.nodes:
                self._visit_balancing(node, twin)
            else:
                self._visit(node, twin)

    @property
    def is_coupled(self) -> bool:
        return any(value in self._coupled for value in self._ends)

    def division(self) -> Division:
        graph = self._graph
        for value in self._ends:
            if value in self._coupled:
                raise _refusal(self._coupled[value], "mixes the rows, or depends on their number")
        for value in graph.updates.values():
            if value in self._summed or self._degrees[value]:
                raise _refusal(self._makers[value], "updates a buffer from all the rows")
        products = self.balancing.products
        counts = [node.inputs[at] for node, at in products.items() if self._balancing_degree]
        for like in (replace(value, shape=(), formula=None) for value in counts[:1]):
            one = self._builder.emit_one(
                aten.ones.default, like, [], dtype=like.dtype, device=like.device
            )
            self._totals[one] = Total(_SHARE, 0, 1, like.dtype)
        # Counting runs on the ranks' own rows, where the user's layouts do not apply.
        nodes = tuple(
            replace(node, op=aten.alias.default, args=node.args[:1])
            if pinned_sharding(node)
            else node
            for node in ancestors(self._builder.nodes, self._totals)
        )
        counting = replace(graph, parameters={}, masters={}, tangents={}, gradients={}, updates={})
        counting = replace(counting, nodes=nodes, outputs=dict(enumerate(self._totals)), loss=None)
        return Division(
            self._degrees[self._ends[0]],
            tuple(self._totals.values()),
            counting,
            inexact=next((node.origin.line for node in products), None),
            weighted=tuple(self._names[self._makers[value]] for value in counts),
        )

    def _visit_balancing(self, node: Node, twin: Node) -> None:
        """These ops may combine sums in any way, provided that the product is like a mean."""
        name = node.name
        read = [
            v for v in node.inputs if v not in self._makers or "zeros" not in self._makers[v].name
        ]
        pairs = zip(node.args, twin.args)
        numbers = [self._power(a, b) for a, b in pairs if isinstance(a, (int, float))]
        degrees = [*(self._degrees[value] for value in read), *numbers * (name in ("mul", "div"))]
        degree: int | None = None
        if not self._rowed.isdisjoint(read):
            degree = None if any(degrees) else int(name != "mean")
        elif name in ("mul", "div", "dot") and len(degrees) == 2:
            first, second = degrees
            if first is not None and second is not None:
                degree = first - second if name == "div" else first + second
        elif len(set(degrees)) < 2:
            degree = next(iter(degrees), 0)
        if node in self.balancing.products:
            degree = self._balancing_degree if degree == 0 else None
        culprit = next((self._coupled[v] for v in read if v in self._coupled), None)
        if degree is None or culprit:
            self._coupled.update(dict.fromkeys(node.results, culprit or node))
        else:
            self._degrees.update(dict.fromkeys(node.results, degree))
            self._summed.update(node.results)

    def _visit(self, node: Node, twin: Node) -> None:
        results, routes = node.results, self._routes.get(node) or self._own_rows(node, twin)
        inputs = [value for value in node.inputs if value not in routes]
        by_rows = not self._rowed.isdisjoint(results)
        if by_rows or not self._known.issuperset(results):
            self._take_totals(node, inputs)
        culprit = next((self._coupled[v] for v in inputs if v in self._coupled), None)
        if node.name == "sort" and node in self._routes and by_rows and not culprit:
            # The sorted ids stay with their tokens, unlike the order.
            self._coupled[results[1]] = node
            return
        numbers = by_rows and self._numbers_rows(node)
        degree = None if culprit or numbers else self._degree(node, twin, bool(routes))
        if degree is None:
            self._coupled.update(dict.fromkeys(results, culprit or node))
        else:
            self._degrees.update(dict.fromkeys(results, degree))

    def _numbers_rows(self, node: Node) -> bool:
        """Whether the op counts along the rows. Notes the results that number every row."""
        result = node.results[0]
        if node.name == "arange":
            call = Invocation(node.op, node.args, node.kwargs)
            if (call.get("start", 0), call.get("step", 1)) == (0, 1):
                self._numbering[result] = result.shape[0]
            return True
        source = node.inputs[0] if node.rule.view or node.name in _COPIES else None
        if source in self._numbering and math.prod(result.shape) >= math.prod(source.shape):
            self._numbering[result] = self._numbering[source]
        return False

    def _own_rows(self, node: Node, twin: Node) -> set[Value]:
        """The indices with which each row picks itself, as in `x[arange(len(x)), labels]`."""
        if node.name not in _INDEXING:
            return set()
        call = Invocation(node.op, node.args, node.kwargs)
        ours, theirs = node.inputs[0].shape, twin.inputs[0].shape
        indices = dict(enumerate(call.get("indices", ()))) or {call["dim"]: call["index"]}
        return {
            node.inputs[index.index]
            for dim, index in indices.items()
            if index and ours != theirs and ours[dim] != theirs[dim]
            if self._numbering.get(node.inputs[index.index]) == ours[dim]
        }

    def _degree(self, node: Node, twin: Node, routed: bool) -> int | None:
        """The degree of the op's results; None if micro-batches cannot give them."""
        name, rule = node.name, node.rule
        read = (dims for index, dims in enumerate(rule.inputs) if index not in rule.unread)
        factors = {factor for dims in read for dim in dims for factor in dim}
        rows = {f for f in factors if rule.sizes[f] != twin.rule.sizes.get(f) and not rule.view}
        reduces = bool(rows) and node.results[0] not in self._rowed
        mixes = not (routed or reduces or rows.isdisjoint({*rule.whole, *rule.exchanges}))
        sizes = (
            (math.prod(a.shape), math.prod(b.shape)) for a, b in zip(node.results, twin.results)
        )
        lost = (
            rule.view and node.inputs[0] in self._followed and node.results[0] not in self._followed
        )
        if mixes or lost or any(self._power(*pair) not in (0, 1) for pair in sizes):
            return None

        pairs = zip((*node.args, *node.kwargs.values()), (*twin.args, *twin.kwargs.values()))
        numbers = [self._power(a, b) for a, b in pairs if isinstance(a, (int, float))]
        degrees: list[int | None] = [self._degrees[value] for value in node.inputs]
        if torch.Tag.pointwise in node.op.tags and not node.kwargs:
            degrees += numbers
        elif any(power != 0 for power in numbers) and name != "native_group_norm":
            return None
        summed = [value in self._summed for value in node.inputs]
        if name in ("mul", "div") and not node.kwargs:
            first, second = degrees
            if first is None or second is None:
                return None
            linear = sum(summed) < 2 and not (name == "div" and any(summed[1:]))
            degree = first + second if name == "mul" else first - second
        else:
            linear = rule.view or name in _LINEAR
            degree = self._degrees[node.inputs[0]] if linear else 0
            if any(each != degree for each in degrees):
                return None
        if any(summed) and not (linear and self._rowed.isdisjoint(node.results)):
            return None
        self._summed.update(node.results if any(summed) or reduces else ())
        return self._reduced(node, degree) if reduces else degree

    def _reduced(self, node: Node, degree: int) -> int | None:
        """A sum over the rows raises the degree, and a mean keeps it."""
        arguments = [argument.name for argument in op_schema(node.op).arguments]
        if node.name in _SUMS or dict(zip(arguments, node.args)).get("reduction") == SUM:
            return degree + 1
        if node.name in _NLL:
            self._count_labels(node)
        return degree if node.name == "mean" or "reduction" in arguments else None

    def _power(self, ours: float, theirs: float) -> int | None:
        """The power of the rows that a number is proportional to."""
        fitting = (p for p in (0, 1, -1) if math.isclose(ours * self._ratio**p, theirs))
        return next(fitting, None)

    def _take_totals(self, node: Node, inputs: Sequence[Value]) -> None:
        """Inputs of this op that sum up the batch's data are counted ahead from now on."""
        for value in inputs:
            pending = value in self._summed or value in self._coupled
            plain = value not in self._rowed
            if pending and plain and value in self._known and value in self._makers:
                divides = node.name == "div" and node.inputs[1:] == (value,)
                if self._makers[value] in self.balancing.nodes and not divides:
                    continue  # its degree is settled
                maker, dtype = self._makers[value], (node.results[0] if divides else value).dtype
                total = Total(self._names[maker], maker.results.index(value), divides, dtype)
                self._totals[value], self._degrees[value] = total, total.degree
                self._summed.discard(value)
                self._coupled.pop(value, None)

    def _count_labels(self, node: Node) -> None:
        """Add ops for the total weight of a mean cross-entropy's labels."""
        (_, labels, *weights), count = node.inputs, node.results[1]
        if not self._known.issuperset(node.inputs[1:]):
            raise _refusal(node, "averages over labels that the model itself computes")
        emit = self._builder.emit_one
        valid = emit(aten.ne.Scalar, replace(labels, dtype=torch.bool), labels, node.args[4])
        for weight in weights:
            like = replace(labels, dtype=weight.dtype)
            picked = emit(
                aten.index.Tensor, like, weight, [emit(aten.mul.Tensor, labels, labels, valid)]
            )
            valid = emit(aten.mul.Tensor, like, picked, valid)
        wide = torch.promote_types(count.dtype, torch.float32)
        total = emit(aten.sum.default, replace(count, dtype=wide), valid, dtype=wide)
        self._totals[total] = Total(self._names[node], 1, 1, count.dtype)


def _from_inputs(graph: Graph) -> set[Value]:
    """The values that follow from inputs, buffers and constants alone."""
    known = {*graph.inputs, *graph.buffers.values(), *graph.constants}
    for node in graph.nodes:
        if not node.stream and known.issuperset(node.inputs):
            known.update(node.results)
    return known


def _named(graph: Graph) -> Iterator[tuple[Hashable, Node]]:
    """Names that find an op again in another capture."""
    seen: Counter[Hashable] = Counter()
    for node in graph.nodes:
        seen[node.origin, node.op] += 1
        yield (node.origin, node.op, seen[node.origin, node.op]), node


def _equal(first: Any, second: Any) -> bool:
    return first is not None and second is not None and torch.equal(first, second)


def _refusal(node: Node, what: str) -> ValueError:
    module = f" in {node.origin.module}" if node.origin.module else ""
    return ValueError(
        f"Micro-batches would not give the whole batch's result: {node.op}{module} "
        f"({node.origin.line}) {what}. The loss must be a mean or a sum over rows that do not "
        "affect each other, which rules out batch norm in training and batch-wide losses. "
        "Set grad_accumulation_step=1."
    )
