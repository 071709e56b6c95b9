"""Running a lowered program as one node of autograd's graph."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from meshwright import _torch
from meshwright.comm.consensus import check_claim
from meshwright.graph.follow import Place, Trail, follow
from meshwright.graph.graph import Graph
from meshwright.program.backward import Caller, ProgramRun, backward
from meshwright.program.calls import Calls
from meshwright.program.deferred import with_deferred_logits
from meshwright.program.intermediates import GradientWatch, readers_of
from meshwright.program.lower import Program, Tensors, lower, running
from meshwright.program.replicas import align, repeated_axes
from meshwright.program.rows import Rows, chunks_on, counts_of
from meshwright.search.problem.task import Task
from meshwright.search.schedule.resize import Resized
from meshwright.search.schedule.schedule import Schedule
from meshwright.tensor.sharded import ShardedTensor

Counts = tuple[tuple[int, ...] | None, ...]  # per input, the rows that each rank passed
_RowsByPlace = tuple[dict[int, Rows], dict[int, Rows]]

_MOST_COUNTS = 16


class Window(NamedTuple):
    """The stretch of one dim of one input that this rank passed."""

    position: int
    dim: int
    start: int
    length: int


class Executable:
    """A program, and how its inputs and outputs map to the caller's tensors."""

    def __init__(
        self, differentiable: frozenset[int], task: Task, schedule: Schedule, rank: int
    ) -> None:
        """`differentiable` has the outputs that require a gradient."""
        graph = self.graph = task.graph
        self.differentiable, self.mesh = differentiable, task.mesh
        self._task, self._rank = task, rank
        self.program = lower(task, schedule, rank)
        self.readers = readers_of(graph, differentiable)
        self.is_random = any(node.stream for node in graph.nodes)
        given = [*graph.parameters.values(), *graph.buffers.values(), *graph.inputs]
        position = {value: index for index, value in enumerate(given)}
        self.first_input = len(given) - len(graph.inputs)
        self.updated = [position[value] for value in schedule.updates]
        self.differentiated = [
            (position[v], slot.sharding) for v, slot in schedule.gradients.items()
        ]
        self.repeated_updates = repeated_axes(schedule, schedule.updates.values())
        self.repeated_gradients = repeated_axes(schedule, schedule.gradients.values())
        self._row_places = {key: task.output_rows(value) for key, value in graph.outputs.items()}
        self._shapes = {key: value.shape for key, value in graph.outputs.items()}
        self._known_rows: dict[Counts, _RowsByPlace] = {}

    def resized(self, resized: Resized) -> Executable:
        """The executable for other sizes. It keeps this graph, which only names its values."""
        other = copy(self)
        other.program = Program.of(self.program.sources, Calls(self._task, self._rank, resized))
        other._row_places, other._known_rows = resized.output_rows, {}
        other._shapes = {key: resized.sizes.shape(v) for key, v in self.graph.outputs.items()}
        return other

    def rows(self, counts: Counts) -> _RowsByPlace:
        """How rows travel: inputs' by their place among the given tensors, outputs' by key."""
        if counts not in self._known_rows:
            if len(self._known_rows) >= _MOST_COUNTS:
                self._known_rows.clear()
            self._known_rows[counts] = self._rows(counts)
        return self._known_rows[counts]

    def _rows(self, counts: Counts) -> _RowsByPlace:
        inputs = {
            self.first_input + index: Rows(
                each, chunks_on(self.mesh, sum(each)), Place(0, 1, sum(each)), inner=1
            )
            for index, each in enumerate(counts)
            if each is not None
        }
        outputs = {}
        for key, place in self._row_places.items():
            if place is not None:
                inner = self._shapes[key][place.dim] // max(place.outer * place.size, 1)
                passed = counts_of(self.graph, key, place, counts)
                outputs[key] = Rows(passed, chunks_on(self.mesh, sum(passed)), place, inner)
        return inputs, outputs


_trails: WeakKeyDictionary[Graph, dict[tuple[int, int], Trail]] = WeakKeyDictionary()


def trimmed(graph: Graph, outputs: Tensors, windows: Sequence[Window]) -> Tensors:
    """Of each output, only the part that matches what this rank passed."""
    for index, dim, start, length in windows:
        trails = _trails.setdefault(graph, {})
        if (index, dim) not in trails:
            trails[index, dim] = follow(graph, {graph.inputs[index]: dim})
        for at, value in enumerate(graph.outputs.values()):
            for place in trails[index, dim].places.get(value, ()):
                if outputs[at].shape[place.dim] == place.size > length:
                    outputs[at] = outputs[at].narrow(place.dim, start, length)
    return outputs


def take_seed() -> None:
    """A call with random ops has used `next_seed`. All ranks draw, to keep generators in step."""
    torch.randint(2**62, (), device="cpu")


def run(
    executable: Executable,
    state: Tensors,
    inputs: Tensors,
    counts: Counts,
    seed: int,
    caller: Caller | None = None,
    loss_only: bool = False,
) -> Tensors:
    """The outputs. With `loss_only`, backward is promised to be `loss.backward()` on all ranks."""
    call = ProgramRun(executable, counts, seed, caller, loss_only)
    outputs = list(_Program.apply(call, *state, *inputs))  # type: ignore[no-untyped-call]
    if executable.readers and outputs[next(iter(executable.readers))].requires_grad:
        call.watch = GradientWatch(executable.readers, outputs)
    if caller and executable.is_random:
        take_seed()
    if caller and (node := next(filter(None, (each.grad_fn for each in outputs)), None)):
        caller.expect_backward(node)
    return outputs


class _Program(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: ProgramRun, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        executable = call.executable
        input_rows, output_rows = executable.rows(call.counts)
        given = [t._local if isinstance(t, ShardedTensor) else t for t in tensors]
        buffers = [given[position] for position in executable.updated]
        # Backward must see the buffers as they were.
        for position in executable.updated:
            given[position] = given[position].clone()
        for position, rows in input_rows.items():
            given[position] = rows.to_program(given[position])
        ctx.call, ctx.given, ctx.versions = call, tuple(given), list(map(_torch.version, given))
        ctx.originals = tensors
        with running("forward"):
            outputs, updates, ctx.saved = executable.program.forward(call.seed, given)
            align(updates, executable.repeated_updates, executable.mesh)
        check_claim()
        for buffer, update in zip(buffers, updates):
            buffer.copy_(update)
        results = {
            key: output_rows[key].to_caller(output) if key in output_rows else output
            for key, output in zip(executable.graph.outputs, outputs)
        }
        results = with_deferred_logits(results, executable.graph.logits)
        differentiable = executable.differentiable
        ctx.mark_non_differentiable(*(t for key, t in results.items() if key not in differentiable))
        ctx.set_materialize_grads(False)
        ctx.specs = {key: (t.shape, t.dtype, t.device) for key, t in results.items()}
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *received: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *backward(ctx, received)
