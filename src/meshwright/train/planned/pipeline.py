"""A program with pipeline stages or accumulated gradients."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import torch

from meshwright.comm import job
from meshwright.comm.consensus import on_first_rank
from meshwright.comm.scalars import Scalar, filled
from meshwright.graph.follow import Place
from meshwright.graph.graph import Graph
from meshwright.graph.passes.micro_batches import Division, divide
from meshwright.graph.ranges.range import Point, Range
from meshwright.graph.ranges.sizes import Sizes
from meshwright.program.executable import Counts, Executable, run, take_seed
from meshwright.program.lower import Tensors
from meshwright.program.pipeline import MicroProgram, Outcome, Runner
from meshwright.program.rows import Rows, chunks_on, counts_of
from meshwright.search.fusion import adapt_first, forms_of
from meshwright.search.plan.plan import Plan
from meshwright.search.planner import schedule_of, search
from meshwright.search.problem.task import Demands, Task
from meshwright.search.schedule.schedule import Schedule
from meshwright.tensor.sharded import current_local
from meshwright.train.planned.staging import compared_rows, loss_only, micro_rows, rows_to_cut
from meshwright.train.planned.traces import Traces, with_rows
from meshwright.train.planned.variants import Recent, Variants

_MOST_ROW_COUNTS = 16


class PreparedStep:
    """All that is prepared for one global batch shape."""

    def __init__(self, programs: list[MicroProgram], sizes: list[int], runner: Runner) -> None:
        self.programs, self.sizes = programs, sizes
        self.runner = runner
        self.task = programs[0].task
        self.is_random = any(node.stream for node in self.task.graph.nodes)
        self.cut_inputs: Sequence[int] = ()
        self.division: Division | None = None
        self.counting: Executable | None = None
        # The rows that each place in a stage works on, in each micro-batch. Any rows will do, so
        # a place takes consecutive ones, which its ranks have mostly passed themselves.
        spans = list(zip(*(chunks_on(self.task.mesh, rows) for rows in sizes)))
        self.lengths = [[stop - start for start, stop in each] for each in spans]
        self._spans = list(pairwise(accumulate(map(sum, self.lengths), initial=0)))
        if len(sizes) == 1:
            self._spans = [each[0] for each in spans]

    def rows(
        self, counts: tuple[int, ...], stages: frozenset[int], place: Place, inner: int
    ) -> Rows:
        size = self.task.mesh.size
        chunks = [
            self._spans[r % size] if r // size in stages else (0, 0) for r in range(len(counts))
        ]
        return Rows(counts, chunks, place, inner)

    def run(
        self, state: Tensors, inputs: Tensors, counts: Counts, scale: Scalar, seed: int
    ) -> tuple[Outcome, Tensors]:
        rank, size, rows = job.rank(), self.task.mesh.size, sum(self.sizes)
        graph, shares = self.task.graph, [each / max(rows, 1) for each in self.sizes]
        given: list[Tensors] = [[] for _ in self.sizes]
        for index, (tensor, passed) in enumerate(zip(inputs, counts)):
            parts: Sequence[torch.Tensor] = [tensor] * len(given)
            if passed is not None:
                stages = frozenset().union(
                    *(p.readers[index] for p in dict.fromkeys(self.programs))
                )
                local = self.rows(passed, stages, Place(0, 1, sum(passed)), 1).to_program(tensor)
                cut = rank // size in stages and len(given) > 1
                parts = local.split(self.lengths[rank % size]) if cut else [local] * len(given)
            elif index in self.cut_inputs:
                parts = tensor.split(self.sizes)
            for each, part in zip(given, parts):
                each.append(part)
        weights = [1.0]
        if self.division:
            weights = [share ** (1 - self.division.degree) for share in shares]
            buffers = state[len(graph.parameters) :]
            with torch.no_grad():
                counted = run(self.counting, buffers, inputs, counts, seed) if self.counting else []
            for total, count in zip(self.division.totals, counted):
                for each, share in zip(given, shares):
                    each.append((count * share if total.degree else count).to(total.dtype))
        for each, weight in zip(given, weights):
            like = graph.tangents.values()
            each += (filled(weight * scale, v.dtype, v.device).repeat(v.shape) for v in like)
        if self.is_random:
            take_seed()
        outcome = self.runner.run(seed, list(map(current_local, state)), given, weights)
        with torch.no_grad():
            for at, update in outcome.updates.items():
                state[at].copy_(update)
        outputs = []
        for key, value in graph.outputs.items():
            output = outcome.outputs.get(key)
            if place := self.programs[0].output_rows[key]:
                whole = self.programs[0].output_shapes[key]
                if output is None:
                    shape = (*whole[: place.dim], 0, *whole[place.dim + 1 :])
                    output = torch.empty(shape, dtype=value.dtype, device=value.device)
                home = frozenset([self.programs[0].cut.homes[key]])
                inner = whole[place.dim] // max(place.outer * place.size, 1)
                passed = counts_of(graph, key, place, counts)
                output = self.rows(passed, home, place, inner).to_caller(output)
            assert output is not None
            outputs.append(output.to(value.dtype))
        return outcome, outputs


class StepBuilder:
    """Prepares the steps of one program at any of its points."""

    def __init__(self, plan: Plan, task: Task, traces: Traces, variants: Variants) -> None:
        self._plan, self._task, self._traces, self._variants = plan, task, traces, variants
        self._divisions, self._runners = Recent(_MOST_ROW_COUNTS), Recent(_MOST_ROW_COUNTS)

    def at(self, point: Point, count: int | None, may_build: bool) -> PreparedStep:
        """A step of `count` micro-batches. Without a count, the batch is only evaluated.

        Unless it `may_build`, which is collective, it may raise `OutOfRange`.
        """
        whole = self._traces.obtain(point, may_build)
        rows, cut_inputs = rows_to_cut(point.shapes, self._traces.row_inputs)
        if count is None:
            # Nothing is saved for backward, so the batch goes through the stages whole.
            return self._step([self._micro_program(*whole, None, None, may_build)], [rows])
        graph = whole[0].capture.graph
        if any(value in graph.gradients for value in graph.inputs):
            raise ValueError(
                "With pipeline stages or accumulated gradients no argument may require a "
                "gradient; detach it, or move what computes it into the model"
            )

        def part(rows: int) -> tuple[Range, Sizes]:
            return self._traces.obtain(with_rows(point, cut_inputs, rows), may_build)

        sizes, division = micro_rows(rows, count), None
        if len(sizes) > 1:
            if not set(self._traces.row_inputs) <= set(cut_inputs):
                raise ValueError(
                    "The batch cannot be cut into micro-batches, as its inputs have different "
                    "numbers of rows; set grad_accumulation_step=1"
                )
            division = self._division(whole, part(compared_rows(sizes)), sizes)
        programs = {
            each: self._micro_program(*part(each), division, len(sizes), may_build)
            for each in dict.fromkeys(sizes)
        }
        step = self._step([programs[each] for each in sizes], sizes)
        step.division, step.cut_inputs = division, cut_inputs
        if division and division.totals:
            build = partial(self._counting, division, whole[1]) if may_build else None
            name = whole[0], "counting", division.totals
            step.counting = self._variants.obtain(name, whole[1], build)
        return step

    def _division(
        self, whole: tuple[Range, Sizes], other: tuple[Range, Sizes], sizes: list[int]
    ) -> Division:
        def divided() -> Division:
            graphs = [loss_only(found.graph(at)) for found, at in (whole, other)]
            division = divide(graphs[0], graphs[1], compared_rows(sizes) / sum(sizes))
            if division.inexact is not None:
                warnings.warn(
                    f"The experts' balancing loss ({division.inexact}) is computed for each "
                    "micro-batch and averaged, which differs from that of the whole batch. "
                    "Set grad_accumulation_step=1 for the whole batch's.",
                    stacklevel=2,
                )
            return division

        return self._divisions.obtain((whole[0], other[0], tuple(sizes)), divided)

    def _step(self, programs: list[MicroProgram], sizes: list[int]) -> PreparedStep:
        holders = list(self._plan._holders.values())
        lowered = tuple(program.cut for program in programs)  # resizing keeps it
        runner = self._runners.obtain(lowered, partial(Runner, programs, holders, job.rank()))
        return PreparedStep(programs, sizes, runner.running(programs))

    def _counting(
        self, division: Division, sizes: Sizes
    ) -> tuple[Executable, Task, Plan, Schedule]:
        """Lower the graph that counts the loss's divisors, before the rows go to the stages."""
        like = self._task
        demands = Demands(memory_limit=sys.maxsize, alltoall=like.demands.alltoall)
        where = job.world_mesh(), like.device, like.links[:1]
        task = Task(sizes.graph(division.counting), *where, demands, like.row_inputs)
        plan = on_first_rank(partial(search, [task]))
        schedule = schedule_of(task, plan)
        return Executable(frozenset(), task, schedule, job.rank()), task, plan, schedule

    def _micro_program(
        self,
        found: Range,
        sizes: Sizes,
        division: Division | None,
        count: int | None,
        may_build: bool,
    ) -> MicroProgram:
        def build() -> tuple[MicroProgram, Task, Plan, Schedule]:
            graph = loss_only(found.graph(sizes)) if count else found.graph(sizes)
            graph = division.rewired(graph) if division else graph
            return _lowered(self._plan, self._task, graph, count or 1)

        name = found, count, division and division.totals
        return self._variants.obtain(name, sizes, build if may_build else None)


def _lowered(
    plan: Plan, task: Task, graph: Graph, count: int
) -> tuple[MicroProgram, Task, Plan, Schedule]:
    assert plan._pipeline is not None
    task = replace(task, graph=graph, pipeline=replace(plan._pipeline, micro_batches=count))
    # An evaluation's logits would have to be made from weights that another stage holds.
    forms = [each for each in forms_of(task) if not each.graph.logits] or [task]
    index, adapted = on_first_rank(partial(adapt_first, forms, plan))
    task = forms[index]
    recomputing = task.recomputing(adapted._recompute)
    schedule = schedule_of(recomputing, replace(adapted, _recompute="none"))
    program = MicroProgram(recomputing, schedule, adapted._regather, job.rank())
    for name, value in graph.parameters.items():
        for index, stage in enumerate(program.cut.stages):
            if value in stage.parameters and index not in plan._holders[name]:
                raise RuntimeError(
                    f"This call uses {name} on stage {index}, but the example put it on stage "
                    f"{plan._holders[name][0]}; parallelize with an example like this call"
                )
    return program, task, adapted, schedule
