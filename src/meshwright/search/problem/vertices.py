"""Everything in a graph that takes a strategy: its ops, its parameters, and its fixed ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from typing import Any

from meshwright.graph.annotate import pinned_sharding
from meshwright.graph.blocks import block_folder
from meshwright.graph.graph import Node, Origin, Value
from meshwright.layout.sharding import Sharding
from meshwright.rules.rule import Rule
from meshwright.rules.strategy import Strategy
from meshwright.search.problem.task import Task

# Smaller graphs are searched whole, which lets their blocks differ.
_FOLD_ABOVE = 200
# A line that runs an op this often in one module is in a loop, whose turns share their decisions.
_LOOP_TURNS = 16


class Role(Enum):
    OP = "op"
    PARAMETER = "parameter"  # gives the parameter and takes its gradient, in one sharding
    SOURCE = "source"  # an input, buffer, constant or tangent
    SINK = "sink"  # an output, a buffer's new value or an input's gradient


@dataclass(frozen=True, eq=False)
class Vertex:
    role: Role
    # Names the same thing in another capture of the model.
    name: str
    # Vertices with equal keys are one decision.
    key: Hashable
    inputs: tuple[Value, ...]
    outputs: tuple[Value | None, ...]
    origin: Origin
    # A rule to choose a strategy from, or the only strategy allowed.
    freedom: Rule | Strategy
    node: Node | None = None

    @property
    def repeats(self) -> int:
        return self.node.repeats if self.node else 1


def list_vertices(task: Task) -> list[Vertex]:
    """The graph's parameters, then its ops in order, then its ends."""
    graph = task.graph
    shapes = {name: value.shape for name, value in graph.parameters.items()}
    is_large = sum(not node.recomputes for node in graph.nodes) > _FOLD_ABOVE
    fold = block_folder(shapes if is_large else {})
    vertices = []
    for name, value in graph.parameters.items():
        gradient = (graph.gradients[value],) if value in graph.gradients else ()
        pin = task.pinned.get(name)
        freedom: Rule | Strategy = _storage_rule(value.shape, bool(gradient))
        key = (fold(name), freedom, value.dtype, pin, task.constraints.get(name))
        if pin is not None:
            freedom = Strategy({}, (pin,) * len(gradient), (pin,))
        origin = Origin(name, "", backward=True)
        vertices.append(Vertex(Role.PARAMETER, name, key, gradient, (value,), origin, freedom))
    named: Counter[Hashable] = Counter()
    runs = Counter((node.origin, node.op) for node in graph.nodes if not node.recomputes)
    op_names = {op: str(op) for _, op in runs}
    by_node: dict[Node, Vertex] = {}
    for node in graph.nodes:
        if node.recomputes:  # one decision with the op that it repeats, whatever else is recomputed
            own: dict[str, Any] = {"inputs": node.inputs, "outputs": node.outputs}
            vertices.append(replace(by_node[node.recomputes], **own, origin=node.origin, node=node))
            continue
        module, line, backward = node.origin
        name = f"{module}:{'backward:' if backward else ''}{op_names[node.op]}"
        named[name] += 1
        named[module, backward, node.rule] += 1
        op_key: Hashable = (fold(module), backward, node.rule, named[module, backward, node.rule])
        if runs[node.origin, node.op] >= _LOOP_TURNS and pinned_sharding(node) is None:
            op_key = (fold(module), backward, line, node.op, _signature(node.rule))
        ends = node.inputs, node.outputs
        name = f"{name}:{named[name]}"
        pin = pinned_sharding(node)
        freedom = node.rule if pin is None else Strategy({}, (pin,), (pin,))
        vertices.append(Vertex(Role.OP, name, op_key, *ends, node.origin, freedom, node))
        by_node[node] = vertices[-1]
    return vertices + list(list_ends(task))


def list_ends(task: Task) -> Iterator[Vertex]:
    """The sources and sinks, whose shardings the caller fixes."""
    graph = task.graph

    def source(name: str, value: Value, sharding: Sharding, backward: bool = False) -> Vertex:
        fixed, origin = Strategy({}, (), (sharding,)), Origin(name, "", backward)
        return Vertex(Role.SOURCE, name, (Role.SOURCE, sharding), (), (value,), origin, fixed)

    def sink(name: str, value: Value, sharding: Sharding, backward: bool = False) -> Vertex:
        fixed, origin = Strategy({}, (sharding,), ()), Origin(name, "", backward)
        return Vertex(Role.SINK, name, (Role.SINK, sharding), (value,), (), origin, fixed)

    for index, value in enumerate(graph.inputs):
        yield source(f"input {index}", value, task.input_sharding(index))
        if gradient := graph.gradients.get(value):
            yield sink(f"gradient of input {index}", gradient, task.input_sharding(index), True)
    for name, value in graph.buffers.items():
        whole = Sharding.replicated(task.mesh, value.shape)
        yield source(f"buffer {name}", value, whole)
        if update := graph.updates.get(value):
            yield sink(f"update of {name}", update, whole)
    for index, value in enumerate(graph.constants):
        yield source(f"constant {index}", value, Sharding.replicated(task.mesh, value.shape))
    for index, value in graph.outputs.items():
        sharding = task.output_sharding(value)
        yield sink(f"output {index}", value, sharding)
        if tangent := graph.tangents.get(index):
            yield source(f"gradient of output {index}", tangent, sharding, backward=True)


@lru_cache(maxsize=1024)
def _signature(rule: Rule) -> Hashable:
    """Equal for rules with the same strategies, such as those of `x[0]` and `x[1]`."""
    ends = rule.inputs, rule.outputs, tuple(rule.sizes.items()), tuple(rule.exchanges.items())
    sums = rule.reduce_op, rule.complete, rule.addends, rule.linear
    return *ends, *sums, rule.whole, rule.unread, rule.private, tuple(rule.pairs.items())


@lru_cache(maxsize=1024)
def _storage_rule(shape: tuple[int, ...], trained: bool) -> Rule:
    sizes = {f"d{dim}": length for dim, length in enumerate(shape)}
    dims = tuple((name,) for name in sizes)
    return Rule((dims,) if trained else (), (dims,), sizes)
