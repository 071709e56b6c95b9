"""The evaluator's totals, itemised by module. Repeated blocks share their entries."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshwright.graph.blocks import block_folder
from meshwright.graph.graph import Node, Value
from meshwright.layout.sharding import Sharding
from meshwright.routing.price import cheapest_route, route_price
from meshwright.search.cost.costs import OPTIMIZER_STATES
from meshwright.search.cost.estimate import storages, walk
from meshwright.search.cost.pipeline import once_per_step
from meshwright.search.problem.problem import Problem
from meshwright.search.problem.vertices import Role, Vertex
from meshwright.search.schedule.schedule import Move, Run, Schedule, Slot, Start, Step, Wait
from meshwright.search.schedule.stages import StagedSchedule


class Traffic(NamedTuple):
    """One tensor's part in a collective, as often as a step repeats it."""

    module: str
    cause: str
    kind: str
    axes: tuple[str, ...]  # none between stages
    layouts: str
    bytes: int
    times: int = 1


class ModuleCost(NamedTuple):
    """What all copies of a module cost one rank in a step, without their submodules."""

    module: str
    copies: int
    compute_seconds: float
    communication_seconds: float
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    saved_bytes: int  # for backward, by one micro-batch


def itemise(
    problem: Problem, schedule: Schedule, cut: StagedSchedule | None
) -> tuple[tuple[ModuleCost, ...], tuple[Traffic, ...]]:
    """Each module's costs, and each collective with its cause."""
    breakdown, pipeline = _Breakdown(problem), problem.task.pipeline
    breakdown.add_memory(schedule)
    if cut and pipeline:
        for home, piece in cut.pieces.items():
            breakdown.add_steps(piece.steps, pipeline.micro_batches)
            for slot, sender in piece.given.items():
                if sender and (sender.chunk - home.chunk) % pipeline.stages:
                    what = "gradient" if sender.backward else "activation"
                    breakdown.add_between_stages(slot, "send", what, pipeline.micro_batches)
        for stage in cut.stages:
            breakdown.add_steps(once_per_step(problem, schedule, stage), 1)
        for value, stages in zip(schedule.gradients, cut.holders(schedule.gradients)):
            if stages[1:]:
                slot = schedule.sources[value]
                breakdown.add_between_stages(slot, "all_reduce", "tied gradient", len(stages))
    else:
        breakdown.add_steps([*schedule.forward, *schedule.backward], 1)
    return tuple(breakdown.module_costs()), tuple(breakdown.traffic())


class _Breakdown:
    """Adds up time, memory and traffic by module."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._task = problem, problem.task
        self._fold = block_folder({n: v.shape for n, v in self._task.graph.parameters.items()})
        self._totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(int))
        self._copies: dict[str, set[str]] = defaultdict(set)
        self._moves: Counter[tuple[str, str, Sharding, Sharding, int]] = Counter()
        self._sends: Counter[Traffic] = Counter()
        for node in self._task.graph.nodes:  # so that modules are listed in running order
            self._add(node.origin.module)

    def _add(self, module: str, **amounts: float) -> None:
        self._copies[self._fold(module)].add(module)
        totals = self._totals[self._fold(module)]
        for name, amount in amounts.items():
            totals[name] += amount

    def _maker(self, value: Value) -> Vertex:
        """The vertex that computes a value, or the tensor that the value is a view of."""
        vertex = self._problem.producers[value][0]
        return self._maker(vertex.inputs[0]) if vertex.node and vertex.node.rule.view else vertex

    def _user(self, vertex: Vertex) -> Vertex:
        """The vertex itself, or for a view, the first one that uses it and is no view."""
        if not (vertex.node and vertex.node.rule.view):
            return vertex
        users = [user for value in vertex.node.results for user, _ in self._problem.users[value]]
        return self._user(users[0]) if users else vertex

    def _home(self, slot: Slot) -> str:
        """The module that makes or owns a tensor."""
        vertex = self._maker(slot.value)
        if vertex.role is Role.PARAMETER:
            return vertex.name.rpartition(".")[0]
        return vertex.origin.module if vertex.node else ""

    def add_memory(self, schedule: Schedule) -> None:
        for value in self._task.graph.parameters.values():
            slot = schedule.sources[value]
            size = Slot(self._task.stored(value), slot.sharding).nbytes
            trained = size * (value in schedule.gradients)
            state = {"gradient_bytes": trained, "optimizer_bytes": trained * OPTIMIZER_STATES}
            self._add(self._home(slot), parameter_bytes=size, **state)
        owners = storages([*schedule.forward, *schedule.backward])
        made = {slot for step in schedule.forward for slot in step.writes}
        for slot in made & {owners.get(s, s) for step in schedule.backward for s in step.reads}:
            self._add(self._home(slot), saved_bytes=slot.nbytes)

    def add_steps(self, steps: Sequence[Step], times: int) -> None:
        clock = [(0.0, 0.0)]
        walk(self._problem, steps, clock)
        for step, before, after in zip(steps, clock, clock[1:]):
            compute, waited = (times * (late - early) for early, late in zip(before, after))
            if isinstance(step, Run):
                module = step.node.origin.module
                cause = f"{_phase(step.node)}inside {_op_name(step.node)}"
                self._add(module, compute_seconds=compute, communication_seconds=waited)
                for ends in self._problem.costs.inner_moves(step.node, step.strategy):
                    self._moves[self._fold(module), cause, *ends, 4] += times
            elif isinstance(step, Start | Wait):
                moves = step.moves if isinstance(step, Start) else step.start.moves
                sizes = [move.source.nbytes + move.target.nbytes + 1 for move in moves]
                per_byte = waited / sum(sizes)
                for move, size in zip(moves, sizes):
                    module, cause = self._reason(move)
                    self._add(module, communication_seconds=per_byte * size)
                    ends = move.source.sharding, move.target.sharding
                    key = self._fold(module), cause, *ends
                    itemsize = self._task.wire_itemsize(move.source.value)
                    self._moves[*key, itemsize] += times * isinstance(step, Start)

    def add_between_stages(self, slot: Slot, kind: str, what: str, times: int) -> None:
        module, cause = self._fold(self._home(slot)), f"{what} for another stage"
        self._sends[Traffic(module, cause, kind, (), str(slot.sharding), slot.nbytes)] += times

    def _reason(self, move: Move) -> tuple[str, str]:
        """The module that a move is charged to, and its cause in words."""
        maker, user = self._maker(move.source.value), self._user(move.cause)
        if user.role is Role.PARAMETER:
            module, _, name = user.name.rpartition(".")
            return module, f"gradient of {name}"
        if user.node is None:
            return self._home(move.source), self._fold(user.name)
        if maker.role is Role.PARAMETER:
            phase = "backward" if user.origin.backward else "forward"
            return self._home(move.source), f"{maker.name.rpartition('.')[2]} for {phase}"
        what = _op_name(maker.node) if maker.node else self._fold(maker.name)
        if (home := self._home(move.source)) not in ("", user.origin.module):
            what = re.sub(r".*\.(?=[^\d*])", "", self._fold(home))  # from its last word on
        return user.origin.module, f"{_phase(user.node)}{what} → {_op_name(user.node)}"

    def module_costs(self) -> Iterator[ModuleCost]:
        for module, totals in self._totals.items():
            amounts = (totals[name] for name in ModuleCost._fields[2:])
            yield ModuleCost._make((module, len(self._copies[module]), *amounts))

    def traffic(self) -> list[Traffic]:
        found, links, alltoall = self._sends.copy(), self._task.links, self._task.demands.alltoall
        for (module, cause, source, target, itemsize), times in self._moves.items():
            for step in cheapest_route(source, target, itemsize, links, alltoall):
                if size := route_price((step,), itemsize, links).bytes:
                    axes = tuple(source.mesh.names[axis] for axis in step.axes)
                    layouts = f"{step.source} → {step.target}"
                    found[Traffic(module, cause, step.kind, axes, layouts, size)] += times
        order = {module: index for index, module in enumerate(self._totals)}
        entries = (entry._replace(times=times) for entry, times in found.items())
        return sorted(entries, key=lambda entry: order.get(entry.module, -1))


def _op_name(node: Node) -> str:
    name = str(node.op).split(".")[1].strip("_").partition("_backward")[0]
    return "attention" if "attention" in name else name


def _phase(node: Node) -> str:
    return "backward: " * node.origin.backward
