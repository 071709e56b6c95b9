"""Running one rank's passes over the micro-batches of a step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from meshwright.comm import job
from meshwright.comm.reshard.transfer import Transfer
from meshwright.comm.trace import Label
from meshwright.graph.graph import Value
from meshwright.program.calls import Calls
from meshwright.program.crossing import Crossings, PlannedTensor
from meshwright.program.expert_load import ExpertLoad
from meshwright.program.lower import Delivering, Tensors, lower_pass, running
from meshwright.program.once_per_step import Bucket, Gathers, Shard, Sums, add_to
from meshwright.program.replicas import Axes, align, repeated_axes
from meshwright.search.problem.task import Task
from meshwright.search.schedule.handovers import Handover, stage_order
from meshwright.search.schedule.passes import Pass
from meshwright.search.schedule.pipeline_order import stage_mesh
from meshwright.search.schedule.resize import Resized
from meshwright.search.schedule.schedule import Deliver, Schedule, Slot, Start
from meshwright.search.schedule.stages import StagedSchedule

_TAGS_PER_MICRO_BATCH = 1 << 30  # A tag counts the micro-batch, then the number of the value.
_SEED_STEP = 0x9E3779B97F4A7C15  # gives each micro-batch its own random numbers


class MicroProgram:
    """This rank's passes for one shape of micro-batch."""

    def __init__(self, task: Task, schedule: Schedule, regather: bool, rank: int) -> None:
        graph, self.task, self.schedule = task.graph, task, schedule
        self.cut, stage = StagedSchedule(task, schedule, regather), rank // task.mesh.size
        self.stage = self.cut.stages[stage]
        state = [*graph.parameters.values(), *graph.buffers.values()]
        self.positions = {value: index for index, value in enumerate(state)}
        given = [*state, *graph.inputs, *graph.tangents.values(), *graph.constants]
        self.sources = [schedule.sources[value] for value in given]
        passed = ((to, slot) for to, piece in self.cut.pieces.items() for slot in piece.given)
        self.numbers = {each: number for number, each in enumerate(passed)}
        self._own, self._rank = replace(task, mesh=stage_mesh(task.mesh, [stage])), rank
        gathered = {move.target for move in self.stage.gathers}
        self._sources, load = {}, ExpertLoad(schedule)
        # For each gradient that this stage adds up, how many terms a micro-batch gives it.
        self.terms: Counter[Shard] = Counter()
        for each, piece in self.cut.pieces.items():
            if each.chunk % len(self.cut.stages) == stage and piece.steps:
                arriving = {slot for slot in gathered if piece.given.get(slot, each) is None}
                slots, steps = [*piece.given], piece.steps
                self._sources[each] = lower_pass(self._own, slots, steps, rank, arriving, load)
                self.terms.update(
                    (self.positions[step.to], step.slot.sharding)
                    for step in steps
                    if isinstance(step, Deliver) and isinstance(step.to, Value)
                )
        self.passes = self._build(None)
        self._resized: Resized | None = None
        self.output_rows = {key: task.output_rows(value) for key, value in graph.outputs.items()}
        self.output_shapes = {key: value.shape for key, value in graph.outputs.items()}
        # The stages that need each input.
        self.readers = [
            {p.chunk % len(self.cut.stages) for p in self.cut.pieces if (p, slot) in self.numbers}
            for slot in self.sources[len(state) :][: len(graph.inputs)]
        ]

    def resized(self, resized: Resized) -> MicroProgram:
        """The program for other sizes. It keeps this one's slots, which only serve as names."""
        other, outputs = copy(self), self.task.graph.outputs
        other.passes, other.output_rows = self._build(resized), resized.output_rows
        other._resized = resized
        other.output_shapes = {key: resized.sizes.shape(value) for key, value in outputs.items()}
        return other

    def form(self, slot: Slot) -> PlannedTensor:
        sharding = self._resized.sharding(slot) if self._resized else slot.sharding
        shape = sharding.local_shape(self._own.mesh.coordinate(self._rank))
        return PlannedTensor(shape, slot.value.dtype, slot.value.device)

    def senders(self) -> dict[Pass, set[Pass]]:
        """For each pass, those whose values it reads."""
        return {to: set(filter(None, each.given.values())) for to, each in self.cut.pieces.items()}

    def _build(self, resized: Resized | None) -> dict[Pass, Delivering]:
        calls = Calls(self._own, self._rank, resized)
        return {each: source.build(calls.fill) for each, source in self._sources.items()}


@dataclass
class Outcome:
    # Weighted sums over the micro-batches. One with rows is there on its own stage only.
    outputs: dict[int, torch.Tensor] = field(default_factory=dict)
    # By position among the parameters and buffers.
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    updates: dict[int, torch.Tensor] = field(default_factory=dict)


class Runner:
    """A step: gather, run the passes in the schedule's order, then reduce what was added up."""

    def __init__(
        self, programs: Sequence[MicroProgram], holders: Sequence[tuple[int, ...]], rank: int
    ) -> None:
        """`programs` has an entry for each micro-batch, and `holders` each parameter's stages."""
        self._programs, self._holders, self._rank = programs, holders, rank
        first = programs[0]
        task = self._task = first.task
        assert task.pipeline is not None
        self._stage, self._stages = rank // task.mesh.size, task.pipeline.stages
        self._mesh = stage_mesh(task.mesh, [self._stage])
        self._order = stage_order(task.pipeline, self._stage, [each.senders() for each in programs])
        self._parameters = list(task.graph.parameters.values())
        self._storage = [slot.sharding for slot in first.sources]
        self.differentiated = sorted(first.positions[value] for value in first.schedule.gradients)
        gathers: dict[Shard, Start] = {}
        sums: dict[Shard, Hashable] = {}
        self._widened = {first.positions[p] for s, p in first.stage.sums if s.value in task.widened}
        self._repeated: dict[int, Axes] = {}
        for program in dict.fromkeys(programs):
            self._note_repeated(program)
            for move, bucket in program.stage.gathers.items():
                gathers.setdefault(
                    (program.positions[move.target.value], move.target.sharding), bucket
                )
            for (slot, parameter), start in program.stage.sums.items():
                sums.setdefault((program.positions[parameter], slot.sharding), start)
        # The cut lists them from the last step back, and they must start in the order of use.
        order = {step: number for number, step in enumerate(first.schedule.forward)}
        gathers = dict(sorted(gathers.items(), key=lambda item: order.get(item[1], len(order))))
        self._gathers = self._transfers(gathers, "parameters", to_storage=False)
        self._reductions = self._transfers(sums, "gradients", to_storage=True)
        # Later stages end early, and hide their reductions behind the backward of earlier ones.
        self._terms = sum((each.terms for each in programs if not self._stage), Counter[Shard]())

    def running(self, programs: Sequence[MicroProgram]) -> Runner:
        """The same step with this one's programs resized. Parameters move as they did."""
        other = copy(self)
        other._programs = programs
        return other

    def run(
        self, seed: int, state: Tensors, inputs: Sequence[Tensors], weights: Sequence[float]
    ) -> Outcome:
        """`inputs` has each micro-batch's, its tangents included."""
        outcome = Outcome()
        sums = Sums(self._reductions, self._terms, self._widened, [each.dtype for each in state])
        with running("micro-batches"):
            given = list(state)
            for value in self._task.graph.masters:
                at = self._programs[0].positions[value]
                given[at] = given[at].to(value.dtype)
            gathers = Gathers(self._gathers, given)
            sources: list[dict[Slot, Any]] = []
            for program, own in zip(self._programs, inputs):
                tensors = (*given, *own, *program.task.graph.constants.values())
                sources.append(dict(zip(program.sources, tensors)))
                for _, target, _ in program.stage.gathers:
                    shard = program.positions[target.value], target.sharding
                    sources[-1][target] = partial(gathers.take, shard)
            crossings = Crossings(self._rank)
            for action in self._order:
                if isinstance(action, Handover):
                    self._hand_over(action, crossings)
                    continue
                now, micro = action
                program = self._programs[micro]
                if now not in program.passes:
                    continue
                function, first_tag = program.passes[now], micro * _TAGS_PER_MICRO_BATCH
                start = [
                    sources[micro][slot]
                    if sender is None
                    else crossings.take(
                        first_tag + program.numbers[now, slot], self._peer(sender.chunk)
                    )
                    for slot, sender in program.cut.pieces[now].given.items()
                ]
                for delivery, tensor, alone in function((seed + micro * _SEED_STEP) % 2**62, start):
                    slot, to = delivery.slot, delivery.to
                    if isinstance(to, Pass):
                        tag = first_tag + program.numbers[to, slot]
                        crossings.put(tag, tensor, self._peer(to.chunk), slot.value.device)
                    elif isinstance(to, int):
                        weighted = tensor if len(inputs) == 1 else tensor.double() * weights[micro]
                        add_to(outcome.outputs, to, weighted, alone, weighted.dtype)
                    elif (at := program.positions[to]) < len(self._parameters):
                        sums.add((at, slot.sharding), tensor, alone)
                    else:
                        outcome.updates[at] = tensor.clone()
                    del tensor
                crossings.finish_sends()  # They have had a whole pass to travel.
            crossings.finish_sends()
            gathers.finish()
            del sources, given
            self._align(outcome.updates)
            self._share_results(outcome, crossings, averaged=len(inputs) > 1)
            outcome.gradients = sums.finish()
            self._equalize(state, outcome.gradients)
        return outcome

    def _peer(self, stage: int) -> int:
        return self._rank + (stage % self._stages - self._stage) * self._task.mesh.size

    def _hand_over(self, handover: Handover, crossings: Crossings) -> None:
        sender, receiver, micro = handover
        program, ranks = self._programs[micro], [self._peer(p.chunk) for p in (sender, receiver)]
        for slot, source in program.cut.pieces[receiver].given.items():
            if source == sender:
                tag = micro * _TAGS_PER_MICRO_BATCH + program.numbers[receiver, slot]
                crossings.hand_over(tag, program.form(slot), *ranks)

    def _share_results(self, outcome: Outcome, crossings: Crossings, averaged: bool) -> None:
        """Give every stage the buffers' new values, and the outputs that have no rows."""
        first, ranks = self._programs[0], [self._peer(stage) for stage in range(self._stages)]
        for number, (key, home) in enumerate(first.cut.homes.items(), 1):
            if isinstance(key, Value):
                found, at = outcome.updates, first.positions[key]
                form = first.form(first.schedule.updates[key])
            elif first.output_rows[key] is None:
                found, at, form = outcome.outputs, key, first.form(first.schedule.outputs[key])
                form = form._replace(dtype=torch.float64) if averaged else form
            else:
                continue
            found[at] = crossings.share(number, found.get(at), form, ranks[home], ranks)

    def _note_repeated(self, program: MicroProgram) -> None:
        """Adds the axes along which this stage's ranks each compute a gradient or a buffer."""
        schedule = program.schedule
        ends = [*program.stage.sums, *((slot, value) for value, slot in schedule.updates.items())]
        for (_, value), axes in zip(ends, repeated_axes(schedule, [slot for slot, _ in ends])):
            at = program.positions[value]
            copies = {*axes, *self._repeated.get(at, ())} & set(self._storage[at].replica_axes)
            self._repeated[at] = tuple(sorted(copies))

    def _align(self, found: dict[int, torch.Tensor]) -> None:
        align(list(found.values()), [self._repeated[at] for at in found], self._mesh)

    def _equalize(self, state: Tensors, gradients: dict[int, torch.Tensor]) -> None:
        """Give all ranks that hold a parameter the same gradient."""
        self._align(gradients)
        for at in self.differentiated:
            if self._stage in self._holders[at] and len(self._holders[at]) > 1:
                tied = [gradients.setdefault(at, torch.zeros_like(state[at]))]
                group, label = tuple(map(self._peer, self._holders[at])), Label("tied weights", "")
                job.current().transport.all_reduce(group, tied, tied, "sum", label).wait()

    def _transfers(
        self, buckets: Mapping[Shard, Hashable], what: str, to_storage: bool
    ) -> list[Bucket]:
        task, mesh = self._task, self._mesh
        members: dict[Hashable, list[Shard]] = defaultdict(list)
        for (at, sharding), bucket in buckets.items():
            if sharding is not self._storage[at]:
                members[bucket].append((at, sharding))
        found = []
        for shards in members.values():
            ends = [(self._storage[at].on(mesh), sharding.on(mesh)) for at, sharding in shards]
            moves = [(b, a) if to_storage else (a, b) for a, b in ends]
            label = Label(f"{what}, once for all micro-batches", "")
            alltoall, queued = task.demands.alltoall, task.demands.queued
            transfer = Transfer(moves, label, links=task.links, alltoall=alltoall, queued=queued)
            found.append(Bucket(shards, transfer))
        return found
