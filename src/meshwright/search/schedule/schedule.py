"""A solution as an ordered list of steps, the same on every rank: ops, and moves in buckets."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshwright.graph.graph import Node, Value
from meshwright.layout.sharding import Sharding
from meshwright.rules.strategy import Strategy
from meshwright.search.cost.costs import local_bytes
from meshwright.search.problem.problem import Choices, Problem, Solution
from meshwright.search.problem.vertices import Role, Vertex
from meshwright.search.schedule.passes import Pass


@dataclass(frozen=True, eq=False)
class Slot:
    """A value under one sharding: on each rank, one local tensor."""

    value: Value
    sharding: Sharding

    @property
    def nbytes(self) -> int:
        return local_bytes(self.value, self.sharding) * self.value.copies


class Move(NamedTuple):
    source: Slot
    target: Slot
    # The first vertex that needs the target.
    cause: Vertex


@dataclass(frozen=True, eq=False)
class Run:
    node: Node
    strategy: Strategy
    reads: tuple[Slot, ...]
    results: tuple[Slot | None, ...]
    # What each mesh axis does, from which the strategy follows.
    choices: Choices

    @property
    def writes(self) -> tuple[Slot, ...]:
        return tuple(filter(None, self.results))


@dataclass(frozen=True, eq=False)
class Start:
    """Begins moves, which share collectives where they can."""

    moves: tuple[Move, ...]
    # False if every rank already has what it needs, and only slices or pads it.
    communicates: bool

    @property
    def reads(self) -> tuple[Slot, ...]:
        return tuple(move.source for move in self.moves)

    @property
    def writes(self) -> tuple[Slot, ...]:
        return tuple(move.target for move in self.moves)


@dataclass(frozen=True, eq=False)
class Wait:
    """Ends them. Until then their sources stay alive and their targets are not to be read."""

    start: Start
    writes: tuple[Slot, ...] = ()

    @property
    def reads(self) -> tuple[Slot, ...]:
        return self.start.reads


@dataclass(frozen=True, eq=False)
class Deliver:
    """In a pipeline, hands a slot to another pass, a parameter, a buffer or an output's key."""

    slot: Slot
    to: Pass | Value | int
    writes: tuple[Slot, ...] = ()

    @property
    def reads(self) -> tuple[Slot, ...]:
        return (self.slot,)


Step = Run | Start | Wait | Deliver


@dataclass(frozen=True)
class Schedule:
    forward: Sequence[Step]
    backward: Sequence[Step]
    # Where each parameter, input, buffer, constant and tangent arrives.
    sources: dict[Value, Slot]
    # By the output's key, by buffer, and by parameter or input.
    outputs: dict[int, Slot]
    updates: dict[Value, Slot]
    gradients: dict[Value, Slot]
    # What its plan leaves of the memory limit, if it has a plan.
    spare_bytes: int | None = None


def schedule(problem: Problem, solution: Solution, regather: bool) -> Schedule:
    return _Scheduler(problem, solution, regather).build()


class _Scheduler:
    """Activations move just before their use. Parameters are gathered a bucket ahead of theirs,
    and gradients are reduced a bucket at a time behind backward."""

    def __init__(self, problem: Problem, solution: Solution, regather: bool) -> None:
        self._problem, self._costs = problem, problem.costs
        self._bucket_bytes = problem.costs.bucket_bytes(regather)
        self._solution, chosen = solution, problem.chosen(solution)
        self._strategies = {v: chosen[problem.variable_of[v]] for v in problem.vertices}
        self._produced: dict[Value, Slot] = {}
        self._read: dict[tuple[Vertex, int], Slot] = {}
        self._moves: dict[Slot, Move] = {}  # by target, until started
        self._steps: list[Step] = []
        self._flying: dict[Slot, Start] = {}
        self._gathers: list[list[Move]] = []
        self._gradients: dict[int | None, list[Move]] = defaultdict(list)
        self._buckets = problem.task.demands.buckets or {}
        self._unfinished = Counter(
            self._buckets.get(v.name) for v in problem.vertices if v.inputs and not v.node
        )
        self._reducing: Start | None = None
        for value, (vertex, position) in problem.producers.items():
            sharding = self._strategies[vertex].outputs[position]
            assert sharding is not None
            source = self._produced[value] = Slot(value, sharding)
            passes: dict[bool, list[tuple[Vertex, int]]] = defaultdict(list)
            for user in problem.users[value]:
                # Reducing twice would keep the larger, unreduced value alive.
                passes[regather and not sharding.partial and user[0].origin.backward].append(user)
            for users in passes.values():
                self._serve(source, users)
            if vertex.node and position in vertex.node.rule.private:
                assert all(self._read[user] is source for user in problem.users[value]), vertex.name

    def build(self) -> Schedule:
        problem, graph = self._problem, self._problem.task.graph
        passes = []
        for backward in (False, True):
            members = [v for v in problem.vertices if v.origin.backward == backward]
            self._pass([v for v in members if v.node], [v for v in members if not v.node])
            passes.append(self._steps)
            self._steps = []
        ends = [vertex for vertex in problem.vertices if vertex.node is None]
        delivered = {vertex.name: self._read[vertex, 0] for vertex in ends if vertex.inputs}
        names = {value: name for name, value in graph.parameters.items()}
        names.update((value, f"gradient of input {i}") for i, value in enumerate(graph.inputs))
        buffers = {value: f"update of {name}" for name, value in graph.buffers.items()}
        return Schedule(
            forward=passes[0],
            backward=passes[1],
            sources={v: self._produced[v] for vertex in ends for v in vertex.outputs if v},
            outputs={index: delivered[f"output {index}"] for index in graph.outputs},
            updates={value: delivered[buffers[value]] for value in graph.updates},
            gradients={value: delivered[names[value]] for value in graph.gradients},
        )

    def _serve(self, source: Slot, users: Sequence[tuple[Vertex, int]]) -> None:
        """Give each user its sharding, all by way of the cheapest hub."""
        wanted = {user: self._strategies[user[0]].inputs[user[1]] for user in users}
        shardings = list(dict.fromkeys([source.sharding, *wanted.values()]))
        slots = {s: Slot(source.value, s) for s in shardings[1:]} | {source.sharding: source}
        itemsize, move = source.value.dtype.itemsize, self._costs.move

        def cost_through(hub: Sharding) -> float:
            onward = sum(move(hub, target, itemsize) for target in shardings[1:])
            return move(source.sharding, hub, itemsize) + onward

        hub = slots[min(shardings, key=cost_through)] if len(shardings) > 2 else source
        for user, sharding in wanted.items():
            target = self._read[user] = slots[sharding]
            if target is not source:
                self._moves.setdefault(
                    target, Move(source if target is hub else hub, target, user[0])
                )

    def _pass(self, ops: list[Vertex], ends: list[Vertex]) -> None:
        self._gathers = self._parameter_buckets(ops)
        for vertex in ops:
            reads = self._reads(vertex)
            self._provide(reads)
            assert vertex.node is not None
            results = tuple(self._produced[value] if value else None for value in vertex.outputs)
            choices = self._solution[self._problem.variable_of[vertex]]
            self._steps.append(Run(vertex.node, self._strategies[vertex], reads, results, choices))
            for value in vertex.node.results:
                for user in self._problem.users[value]:
                    if user[0].role is Role.PARAMETER:
                        self._send_gradient(self._read[user], self._buckets.get(user[0].name))
        self._provide([slot for vertex in ends for slot in self._reads(vertex)])

    def _reads(self, vertex: Vertex) -> tuple[Slot, ...]:
        return tuple(self._read[vertex, position] for position in range(len(vertex.inputs)))

    def _communicates(self, move: Move) -> bool:
        return self._costs.communicates(move.source.sharding, move.target.sharding)

    def _parameter_buckets(self, ops: list[Vertex]) -> list[list[Move]]:
        """The gathers of this pass in order of use."""
        gathers: dict[Slot, Move] = {}
        for slot in (slot for vertex in ops for slot in self._reads(vertex)):
            move = self._moves.get(slot)
            if move := move and self._moves.get(move.source, move):
                stored = move.source is self._produced[move.source.value]
                role = self._problem.producers[move.source.value][0].role
                if stored and role is Role.PARAMETER and self._communicates(move):
                    gathers[move.target] = move
        buckets: list[list[Move]] = []
        room = 0
        for move in gathers.values():
            if move.target.nbytes > room:
                buckets.append([])
                room = self._bucket_bytes
            buckets[-1].append(move)
            room -= move.target.nbytes
        return buckets

    def _provide(self, slots: Sequence[Slot]) -> None:
        """Make these slots readable."""
        if hubs := [move.source for slot in slots if (move := self._moves.get(slot))]:
            self._provide(hubs)
        for slot in slots:
            gathering = self._gathers and any(move.target is slot for move in self._gathers[0])
            if gathering:
                self._start(self._gathers.pop(0))
            if start := self._flying.get(slot):
                self._wait(start)
                if self._gathers:
                    self._start(self._gathers.pop(0))
        moves = [self._moves[slot] for slot in dict.fromkeys(slots) if slot in self._moves]
        if moves:
            self._wait(self._start(moves))

    def _send_gradient(self, slot: Slot, bucket: int | None) -> None:
        waiting, move = self._gradients[bucket], self._moves.get(slot)
        if move and self._communicates(move):
            self._provide([move.source])
            waiting.append(move)
        elif move:
            self._provide([slot])
        self._unfinished[bucket] -= 1
        if bucket is None:
            full = sum(move.source.nbytes for move in waiting) >= self._bucket_bytes
        else:
            full = not self._unfinished[bucket]
        if full and waiting:
            if self._reducing:
                self._wait(self._reducing)
            self._reducing = self._start(self._gradients.pop(bucket))

    def _start(self, moves: Iterable[Move]) -> Start:
        due = tuple(move for move in moves if self._moves.pop(move.target, None))
        start = Start(due, any(map(self._communicates, due)))
        if due:
            self._steps.append(start)
            self._flying.update((move.target, start) for move in due)
        return start

    def _wait(self, start: Start) -> None:
        if [move for move in start.moves if self._flying.pop(move.target, None)]:
            self._steps.append(Wait(start))
