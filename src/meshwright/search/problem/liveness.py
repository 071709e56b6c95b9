"""Which values are alive at the peak of a step, judged before any sharding is chosen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from meshwright.graph.graph import Graph, Value
from meshwright.search.cost.costs import OPTIMIZER_STATES
from meshwright.search.problem.task import Task


def held_at_peak(task: Task, bases: Mapping[Value, Value]) -> dict[Value | None, float]:
    """For each value, how many times its bytes are held when the activations are largest.

    `bases` gives what each value is a view of, or the value itself.
    """
    graph, pipeline = task.graph, task.pipeline
    stages, in_flight = (pipeline.stages, pipeline.in_flight) if pipeline else (1, 1.0)
    held: dict[Value | None, float] = {
        view: in_flight * base.copies / len(views)
        for base, views in _alive_at_peak(graph, bases).items()
        for view in views
    }
    for value in graph.parameters.values():
        wider = task.stored(value).dtype.itemsize / value.dtype.itemsize
        copies = 1 + OPTIMIZER_STATES * (value in graph.gradients)
        held[value] = (copies * wider + (value in graph.masters)) / stages
    return held


def _alive_at_peak(graph: Graph, bases: Mapping[Value, Value]) -> dict[Value, list[Value]]:
    """The activations that are alive at the peak, each with its views that are still needed."""
    nodes = graph.nodes
    born = {v: at for at, node in enumerate(nodes) if not node.rule.view for v in node.results}
    last_use = {value: at for at, node in enumerate(nodes) for value in node.inputs}
    dies = {bases[value]: at for value, at in sorted(last_use.items(), key=lambda use: use[1])}
    changes = np.zeros(len(nodes) + 1)
    for value in born.keys() & dies.keys():
        changes[born[value]] += value.nbytes * value.copies
        changes[dies[value] + 1] -= value.nbytes * value.copies
    fullest = int(changes.cumsum().argmax())
    made = {value for node in nodes[: fullest + 1] for value in node.results}
    alive: dict[Value, list[Value]] = defaultdict(list)
    for value, at in last_use.items():
        if at >= fullest and value in made and bases[value] in born:
            alive[bases[value]].append(value)
    return alive
