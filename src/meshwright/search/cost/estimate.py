"""The evaluator: a schedule's time and peak memory on the busiest rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from meshwright.mesh.cluster.units import format_bytes
from meshwright.rules.strategy import Strategy
from meshwright.search.cost.compiled import Fused
from meshwright.search.cost.costs import OPTIMIZER_STATES, work_of
from meshwright.search.cost.levels import Level, outline
from meshwright.search.problem.problem import Problem
from meshwright.search.schedule.pipeline_order import Bar
from meshwright.search.schedule.schedule import Run, Schedule, Slot, Start, Step, Wait

# The slots that a step allocates, and those that it frees.
Change = tuple[list[Slot], list[Slot]]


@dataclass(frozen=True)
class Estimate:
    compute_seconds: float
    communication_seconds: float
    optimizer_seconds: float
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    # What the peak holds besides those three: activations, gathered parameters and buckets.
    activation_bytes: int
    collectives: int
    bytes_received: int
    bubble_seconds: float = 0.0
    timeline: tuple[Bar, ...] = ()
    # The highest of them, with the parameters and the optimizer's state, is the peak.
    levels: tuple[Level, ...] = ()
    # With a pipeline, the peak of each stage.
    stage_peaks: tuple[int, ...] = ()

    @property
    def step_seconds(self) -> float:
        busy = self.compute_seconds + self.communication_seconds + self.optimizer_seconds
        return busy + self.bubble_seconds

    @property
    def seconds_by_kind(self) -> dict[str, float]:
        return {
            "compute": self.compute_seconds,
            "communication": self.communication_seconds,
            "bubble": self.bubble_seconds,
            "optimizer": self.optimizer_seconds,
        }

    @property
    def peak_bytes(self) -> int:
        state = self.parameter_bytes + self.gradient_bytes + self.optimizer_bytes
        return state + self.activation_bytes

    def memory_by_kind(self) -> str:
        return (
            f"parameters {format_bytes(self.parameter_bytes)}, "
            f"gradients {format_bytes(self.gradient_bytes)}, "
            f"optimizer state {format_bytes(self.optimizer_bytes)}, "
            f"activations and buffers {format_bytes(self.activation_bytes)}"
        )


class Timing(NamedTuple):
    compute_seconds: float
    # Only what compute does not hide.
    communication_seconds: float
    collectives: int
    bytes_received: int


def estimate(problem: Problem, schedule: Schedule) -> Estimate:
    costs, task = problem.costs, problem.task
    steps = [*schedule.forward, *schedule.backward]
    used = [schedule.sources[value] for value in task.graph.parameters.values()]
    stored = {Slot(task.stored(s.value), s.sharding): s.value in schedule.gradients for s in used}
    trained = [slot.nbytes for slot in stored if stored[slot]]
    given = set(schedule.sources.values()) - {s for s in used if s.value not in task.graph.masters}
    kept = {*schedule.outputs.values(), *schedule.gradients.values()}
    fixed = sum(slot.nbytes for slot in given)
    live = [fixed + size for size in holdings(steps, lifetimes(steps, kept))]
    scratch = costs.optimizer_scratch((s.value, s.sharding) for s in stored if stored[s])
    clock: list[tuple[float, float]] = []
    timing, gradients = walk(problem, steps, clock), set(schedule.gradients.values())
    optimizer = sum(costs.optimizer(s.value, s.sharding, stored[s]) for s in stored)
    done = accumulate(sum(s.nbytes for s in step.writes if s in gradients) for step in steps)
    levels = [Level(sum(t), min(g, n), max(n - g, 0)) for t, g, n in zip(clock, done, live)]
    updating = Level(timing[0] + timing[1], sum(trained), scratch)
    return Estimate(
        **timing._asdict(),
        optimizer_seconds=optimizer,
        parameter_bytes=sum(slot.nbytes for slot in stored),
        gradient_bytes=sum(trained),
        optimizer_bytes=sum(trained) * OPTIMIZER_STATES,
        activation_bytes=max(max(live, default=fixed) - sum(trained), scratch),
        levels=outline(levels, updating, optimizer),
    )


def walk(
    problem: Problem, steps: Sequence[Step], clock: list[tuple[float, float]] | None = None
) -> Timing:
    """Run the steps against a clock. Collectives that are not waited for at once share a queue.

    After each step, the seconds of compute and of communication so far are added to `clock`.
    """
    costs, itemsize = problem.costs, problem.task.wire_itemsize
    compute = communication = queue_free = 0.0
    collectives = received = 0
    priced: dict[tuple[Strategy, Fused | None], tuple[float, float]] = {}
    arrivals: dict[Start, float] = {}
    for step, following in zip(steps, [*steps[1:], None]):
        if isinstance(step, Run):
            if (key := (step.strategy, costs.fused.get(step.node))) not in priced:
                call = step.node, step.strategy
                priced[key] = costs.compute(*call), costs.exchanges(*call)
            own, exchanges = priced[key]
            compute += own * step.node.repeats
            communication += exchanges * step.node.repeats
            collectives += exchanges > 0
            if traffic := step.node.rule.traffic:
                received += sum(costs.move_cost(*ends, 4).bytes for ends in traffic(step.strategy))
        elif isinstance(step, Start):
            moves = [
                costs.move_cost(source.sharding, target.sharding, itemsize(source.value))
                for source, target, _ in step.moves
            ]
            local, latencies, transfers, sizes, hides = zip(*moves)
            travel = costs.travel(max(latencies), sum(transfers))
            communication += sum(local)
            if not any(hides) or (isinstance(following, Wait) and following.start is step):
                communication += travel
            else:
                queue_free = arrivals[step] = max(queue_free, compute + communication) + travel
                communication += travel * (1 - costs.overlap)
            collectives += step.communicates
            received += sum(sizes)
        elif isinstance(step, Wait):
            communication = max(communication, arrivals.get(step.start, 0.0) - compute)
        if clock is not None:
            clock.append((compute, communication))
    return Timing(compute, communication, collectives, received)


def storages(steps: Sequence[Step]) -> dict[Slot, Slot]:
    """For each slot that may share another's memory, the slot that owns it."""
    owners: dict[Slot, Slot] = {}
    for step in steps:
        if isinstance(step, Run) and step.node.rule.view:
            owners.update((slot, owners.get(step.reads[0], step.reads[0])) for slot in step.writes)
        elif isinstance(step, Start) and not step.communicates:
            for source, target, _ in step.moves:
                if source.sharding.partial == target.sharding.partial:
                    owners[target] = owners.get(source, source)
    return owners


def peak(steps: Sequence[Step], kept: Collection[Slot]) -> int:
    return max(holdings(steps, lifetimes(steps, kept)), default=0)


def holdings(steps: Sequence[Step], changes: Iterable[Change]) -> Iterator[int]:
    """The bytes that the steps' own results hold during each, given their `lifetimes`."""
    live = 0
    for step, (made, freed) in zip(steps, changes):
        for slot in made:
            live += slot.nbytes
        yield live + (work_of(step.node, step.strategy).held_bytes if isinstance(step, Run) else 0)
        for slot in freed:
            live -= slot.nbytes


def lifetimes(steps: Sequence[Step], kept: Collection[Slot]) -> Iterator[Change]:
    """For each step, the memory that it allocates, and that of which it is the last use."""
    owners = storages(steps)
    for step in steps:
        for source, target, _ in step.moves if isinstance(step, Start) else ():
            # A gradient is all-reduced in place.
            if target in kept and source.sharding.dims == target.sharding.dims:
                owners[target] = owners.get(source, source)
    # What is handed out is copied if it is a part of something larger.
    owners = {s: o for s, o in owners.items() if s not in kept or s.nbytes >= o.nbytes}
    touched = [[owners.get(slot, slot) for slot in (*s.reads, *s.writes)] for s in steps]
    last = {owner: at for at, some in enumerate(touched) for owner in some}
    last.update((owners.get(slot, slot), len(steps)) for slot in kept)
    dying: dict[int, list[Slot]] = defaultdict(list)
    for at, step in enumerate(steps):
        made = [slot for slot in step.writes if slot not in owners]
        for slot in made:
            dying[last[slot]].append(slot)
        yield made, dying.pop(at, [])
