"""The `sharding_propagation` solver, which semi-auto mode uses too.

On each mesh axis the user's layouts spread to every op that can take them without
communication. The other ops split the batch, and costs settle only what is then still open.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from functools import cache

from meshwright.graph.graph import Node
from meshwright.layout.sharding import Sharding
from meshwright.layout.split import Segment, Split
from meshwright.rules.strategy import Choice, Divide, Strategy
from meshwright.search.problem.nets import Port
from meshwright.search.problem.objective import Allowed
from meshwright.search.problem.problem import Problem
from meshwright.search.problem.vertices import Role

# Priorities. A parameter's layout binds the ops that use it. Other layouts spread forward first,
# from producers to users, and only then backward.
_CONSTRAINT, _FORWARD, _BACKWARD = range(3)


def propagated(problem: Problem) -> Allowed:
    """What each variable may still do once the user's layouts have spread."""
    reached = [_spread(problem, axis) for axis in range(len(problem.task.links))]
    follow_layouts = problem.task.demands.follow_layouts

    @cache
    def allowed(variable: int, axis: int) -> Sequence[Choice]:
        vertex, options = problem.variables[variable].vertices[0], problem.options(variable, axis)
        choice, rows = reached[axis].get(variable), problem.batch_choice(variable)
        if vertex.role is Role.PARAMETER:
            if not follow_layouts or None not in options:
                return options
            is_bias = sum(len(value.shape) for value in vertex.outputs if value) == 1
            return [choice if is_bias else None]
        node = vertex.node
        if problem.task.duties and not choice:
            return options
        is_cheap = node and not node.rule.flops
        if choice:
            # Views and backward's sums are where several moves can become one.
            is_open = node and is_cheap and (node.rule.view or _passes_back(node, choice))
            return list(dict.fromkeys([choice, *options])) if is_open else [choice]
        # Between ops that are split otherwise, moving to rows for a cheap op may not pay.
        return [rows] if rows and not (is_cheap and reached[axis]) else options

    return allowed


def _passes_back(node: Node, choice: Choice) -> bool:
    """Whether backward's op gets the split dim from an input. An embedding's gradient does not."""
    given = {factor for dims in node.rule.inputs for dim in dims for factor in dim}
    return node.origin.backward and isinstance(choice, Divide) and choice.factor in given


def _spread(problem: Problem, axis: int) -> dict[int, Choice]:
    """The variables that the layouts reach on this axis, and what they must do on it."""
    users: dict[Port, list[Port]] = {}
    producers: dict[Port, list[Port]] = {}
    for net in problem.nets(regather=False):
        users.setdefault(net.producer, []).extend(net.users)
        for user in net.users:
            producers.setdefault(user, []).append(net.producer)
    reached: dict[int, Choice] = {}
    # A heap of a priority, a port, whether it is an input, and a place in `shardings`.
    offers: list[tuple[int, Port, bool, int]] = []
    shardings: list[Sharding] = []

    def offer(variable: int, strategy: Strategy, is_constraint: bool) -> None:
        for forward, ends in ((True, strategy.outputs), (False, strategy.inputs)):
            priority = _CONSTRAINT if is_constraint else _FORWARD if forward else _BACKWARD
            for position, sharding in enumerate(ends):
                if sharding and axis in sharding.split_axes:
                    shardings.append(_only(sharding, axis))
                    for port in (users if forward else producers).get(Port(variable, position), ()):
                        heapq.heappush(offers, (priority, port, forward, len(shardings) - 1))

    for variable, (vertex, *_) in enumerate(each.vertices for each in problem.variables):
        if constraint := problem.task.constraints.get(vertex.name):
            fixed = Strategy({}, (constraint,) * len(vertex.inputs), (constraint,))
            offer(variable, fixed, is_constraint=True)
        elif vertex.node and isinstance(vertex.freedom, Strategy):
            offer(variable, vertex.freedom, is_constraint=False)
    while offers:
        priority, (variable, position), forward, number = heapq.heappop(offers)
        node = problem.variables[variable].vertices[0].node
        for choice in problem.options(variable, axis) if variable not in reached else ():
            alone = tuple(choice if a == axis else None for a in range(len(problem.task.links)))
            strategy = isinstance(choice, Divide) and problem.strategy(variable, alone)
            if not strategy:
                continue
            end = (strategy.inputs if forward else strategy.outputs)[position]
            if end is shardings[number]:
                reached[variable] = choice
                if node:
                    offer(
                        variable, strategy, is_constraint=priority == _CONSTRAINT and node.rule.view
                    )
                break
    return reached


def _only(sharding: Sharding, axis: int) -> Sharding:
    """The sharding without the cuts of other axes."""
    dims = (
        Split.from_segments(
            Segment(size, tuple(a for a in axes if a.position == axis), mirrored)
            for size, axes, mirrored in split.segments
        )
        for split in sharding.dims
    )
    return Sharding(sharding.mesh, dims)
