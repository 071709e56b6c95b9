"""Planning with stages and micro-batches, whether the user gives their numbers or not."""

from __future__ import annotations

import logging
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from meshwright.graph.capture.capture import InputSpec
from meshwright.graph.graph import Graph
from meshwright.graph.passes.micro_batches import Division, divide
from meshwright.graph.passes.stages import checked_cuts
from meshwright.graph.structure import Structure
from meshwright.layout.layout import Layout
from meshwright.layout.placements import Replicate
from meshwright.mesh.cluster.cluster import Cluster
from meshwright.mesh.mesh import Mesh
from meshwright.search.cost.bounds import least_state_bytes
from meshwright.search.cuts import cut_by_time, search_with_cuts
from meshwright.search.plan.plan import Plan
from meshwright.search.plan.rival import Rival
from meshwright.search.planner import MemoryLimitError, challenge, search
from meshwright.search.problem.task import Task
from meshwright.search.schedule.balance import Units
from meshwright.search.schedule.pipeline_order import Pipeline, stage_mesh
from meshwright.search.solvers.shortlist import width_of
from meshwright.train.config.context import ParallelContext
from meshwright.train.loss import NO_LOSS
from meshwright.train.planned.capture_config import CaptureConfig

Shape = tuple[int, int]  # stages and micro-batches

# The options that mean nothing once there turns out to be one stage.
NO_SCHEDULE: dict[str, Any] = dict.fromkeys(
    ("pipeline_schedule", "pipeline_chunks", "pipeline_cuts")
)

_MOST_STAGES = 16
# Every trial costs a search, and most cost a capture.
_TRIALS, _LARGE_GRAPH = 2, 10_000  # a graph with more ops gets one
_TRIALS_WHILE_NOTHING_FITS = 5
# More micro-batches would shrink the bubble by a few percent only, and make every op smaller.
_MICRO_BATCHES_PER_STAGE = 8
# Stages must be this much faster to be chosen.
_MARGIN = 0.97

_log = logging.getLogger("meshwright.search")


def rows_to_cut(
    shapes: Sequence[tuple[int, ...]], row_inputs: Sequence[int]
) -> tuple[int, list[int]]:
    """The batch's rows, and the inputs that have them. Without `row_inputs`, lengths tell."""
    rows = next((shapes[at][0] for at in row_inputs or range(len(shapes)) if shapes[at]), 1)
    return rows, [at for at in row_inputs or range(len(shapes)) if shapes[at][:1] == (rows,)]


def micro_rows(rows: int, count: int) -> list[int]:
    """The rows of each micro-batch. There are fewer micro-batches if rows run out."""
    count = max(min(count, rows), 1)
    return [rows // count + (index < rows % count) for index in range(count)]


def compared_rows(sizes: Sequence[int]) -> int:
    """The rows of the capture that shows, beside the whole batch's, how the loss divides."""
    # With one row, ops that do nothing are left out, so the graphs could not be compared.
    return sizes[0] if sizes[0] > 1 else 2 + (sum(sizes) == 2)


def loss_only(graph: Graph) -> Graph:
    if graph.loss is None:
        raise ValueError(NO_LOSS)
    return graph.keeping([graph.loss])


class MicroBatches:
    """The example's global batch, and the graphs of its parts, for the search to try."""

    def __init__(
        self,
        config: CaptureConfig,
        structure: Structure,
        specs: Sequence[InputSpec],
        whole: Graph,
        row_inputs: Sequence[int] = (),
    ) -> None:
        self._config, self._structure, self._specs, self.whole = config, structure, specs, whole
        self.rows, self.cut_inputs = rows_to_cut([spec.shape for spec in specs], row_inputs)
        self._graph, self.division = cache(self._capture), cache(self._divide)

    def sizes(self, count: int) -> list[int]:
        return micro_rows(self.rows, count)

    def graph(self, count: int, rows: int) -> Graph:
        """The training step for one of `count` micro-batches."""
        division = self.division(count)
        return division.rewired(self._graph(rows)) if division else self._graph(rows)

    def require_exact(self, count: int) -> None:
        """Micro-batches that the user did not ask for must give the whole batch's result."""
        if (division := self.division(count)) and division.inexact is not None:
            raise ValueError("micro-batches would change the balancing loss")

    def _divide(self, count: int) -> Division | None:
        if len(sizes := self.sizes(count)) == 1:
            return None
        other = compared_rows(sizes)
        return divide(self._graph(self.rows), self._graph(other), other / self.rows)

    def _capture(self, rows: int) -> Graph:
        graph, specs = self.whole, list(self._specs)
        if rows != self.rows:
            for index in self.cut_inputs:
                specs[index] = specs[index]._replace(shape=(rows, *specs[index].shape[1:]))
            graph = self._config.capture(self._structure, specs).graph
        return loss_only(graph)


# The tasks for a graph, on each mesh worth trying for one of that many stages.
Tasks = Callable[[Graph, int], list[Task]]


def staged_tasks(
    batches: MicroBatches, tasks: Tasks, context: ParallelContext, cluster: Cluster, shape: Shape
) -> list[Task]:
    stages, count = shape
    if shape == (1, 1):
        return tasks(batches.whole, 1)
    sizes = batches.sizes(count)
    found = tasks(batches.graph(count, sizes[0]), stages)
    link = cluster.links(Mesh((stages, found[0].mesh.size), ("stage", "place")))[0]
    schedule, shard = context.pipeline_schedule or "1f1b", context.grad_accumulation_shard
    pipeline = Pipeline(stages, len(sizes), schedule, (), shard, link.latency, link.bandwidth)
    if context.pipeline_cuts:
        cuts = checked_cuts(found[0].graph, context.pipeline_cuts)
        pipeline = Units(found[0], cuts).cut(pipeline)
    elif stages > 1:
        pipeline = cut_by_time(found[0], pipeline, context.pipeline_chunks)
    return [replace(task, pipeline=pipeline) for task in found]


def search_staged(tasks: Sequence[Task], context: ParallelContext, deadline: float) -> Plan:
    return (search if context.pipeline_cuts else search_with_cuts)(tasks, deadline)


def search_shapes(
    batches: MicroBatches, tasks: Tasks, context: ParallelContext, cluster: Cluster, deadline: float
) -> Plan:
    """The plan for one stage, unless one of the few most promising pipelines beats it."""
    started, asked = time.perf_counter(), context.grad_accumulation_step
    best: Plan | None = None
    whole = staged_tasks(batches, tasks, context, cluster, (1, asked))
    try:
        best = search(whole, deadline)
    except MemoryLimitError as error:
        if least_state_bytes(whole[0]) > whole[0].demands.memory_limit:
            raise
        too_large = error
    plain, trials, enough = best, 0, 1 if len(batches.whole.nodes) > _LARGE_GRAPH else _TRIALS
    rivals, late, winner = list(plain._rivals if plain else ()), False, None
    for shape in _promising(batches, context, cluster, plain):
        if trials >= (enough if best else _TRIALS_WHILE_NOTHING_FITS):
            break
        to_beat = best.step_seconds * _MARGIN if best else math.inf
        if plain and _floor(plain, shape) >= to_beat:
            continue
        if late := bool(best) and time.monotonic() > deadline:
            break
        trials += 1
        _log.info("Trying a pipeline (stages %s, micro-batches %s)", *shape)
        try:
            if shape[1] != asked:
                batches.require_exact(shape[1])
            found = staged_tasks(batches, tasks, context, cluster, shape)
        except ValueError as error:  # too few modules, coupled rows, or the user's layouts
            why = re.split(r"\. |; |: ", str(error))[0]
            rivals.append(Rival("pipeline", {"pp": shape[0]}, shape[1], "none", 0, 0, 0, {}, why))
            continue
        # A stage splits its weights as widely as the plain plan does, or half as widely.
        alike = [t for t in found if plain and width_of(plain.mesh) / width_of(t.mesh) in (1, 2)]
        candidate, rival = challenge(alike or found, to_beat, deadline)
        rivals.append(rival)
        if candidate:
            best, winner = candidate, rival
            rivals += candidate._rivals
    if best is None:
        raise too_large
    if plain and winner:
        rivals.append(plain._as_rival("one stage", winner.memory_limit))
    return replace(
        best,
        search_seconds=time.perf_counter() - started,
        baselines=(plain or best).baselines,
        _rivals=tuple(each for each in rivals if each is not winner),
        _cut_short=late or (plain or best)._cut_short,
    )


def search_micro_batches(
    batches: MicroBatches, tasks: Tasks, context: ParallelContext, cluster: Cluster, deadline: float
) -> Plan:
    """The plan for given degrees, with enough micro-batches to fill the stages."""
    assert context.degrees is not None
    stages = context.degrees.of("pp")
    count = min(batches.rows // context.degrees.of("dp"), _MICRO_BATCHES_PER_STAGE * stages)
    # Each data-parallel rank should get equally many rows of each micro-batch.
    whole = (n for n in range(count, 1, -1) if batches.rows % (n * context.degrees.of("dp")) == 0)
    count = next(whole, max(count, 1))
    try:
        batches.require_exact(count)
    except ValueError:  # the rows affect each other, or there is no loss
        count = 1
    found = staged_tasks(batches, tasks, context, cluster, (stages, count))
    return search_staged(found, context, deadline)


def _promising(
    batches: MicroBatches, context: ParallelContext, cluster: Cluster, plain: Plan | None
) -> list[Shape]:
    """The pipelines to try: by their best possible time, or without a `plain` plan by stages."""
    if batches.whole.loss is None:
        return []
    asked, shapes = context.grad_accumulation_step, []
    for stages in (s for s in range(1 + bool(plain), _MOST_STAGES + 1) if cluster.size % s == 0):
        # Each data-parallel rank should still get a row.
        fitting = (
            batches.rows * stages * width_of(plain.mesh) // cluster.size if plain else batches.rows
        )
        count = min(max(fitting, stages), _MICRO_BATCHES_PER_STAGE * stages, batches.rows)
        fewer = [count // 4] if plain and count // 4 >= stages else []
        shapes += [(stages, each) for each in ([asked] if asked > 1 else [count, *fewer])]
    return sorted(shapes, key=lambda shape: _floor(plain, shape)) if plain else shapes


def _floor(plain: Plan, shape: Shape) -> float:
    """About the best that this pipeline could do: each stage moves its own parameters only."""
    (stages, count), cost = shape, plain._estimate
    # It may not have to recompute, nor to repeat work on several ranks.
    compute = cost.compute_seconds / (4 / 3 if "full" in plain._recompute else 1)
    compute *= 1 - max(work.get("repeated", 0.0) for work in plain._work) * (1 - 1 / stages)
    return compute * (count + stages - 1) / count + cost.communication_seconds / stages


def on_first_stage(mesh: Mesh, stages: int, ranks: int) -> Mesh:
    """The first stage's mesh, given any stage's, or the job's with the stages as its first axis."""
    size = ranks // stages
    if mesh.size == ranks > size and mesh.shape[0] == stages and mesh.axis_sizes[1:]:
        first = Mesh(mesh.shape[1:], mesh.names[1:], mesh.ranks[0] % size)
        if all((mesh.ranks[s] == stage_mesh(first, [s]).ranks).all() for s in range(stages)):
            return first
    elif mesh.size == size and len(set((mesh.ranks // size).flat)) == 1:
        return Mesh(mesh.shape, mesh.names, mesh.ranks % size)
    raise ValueError(
        f"With pipeline_stages={stages}, each stage is {size} consecutive ranks. Give the mesh of "
        f"one stage, or one of all {ranks} ranks with the stages as its first axis, not {mesh}."
    )


def for_stages(
    mesh: Mesh | None, layouts: Mapping[str, Layout] | None, context: ParallelContext, ranks: int
) -> tuple[Mesh | None, Mapping[str, Layout] | None, ParallelContext]:
    """The user's mesh and layouts on the first stage. Under "auto" their size sets the stages."""
    if degrees := context.degrees:
        if why := degrees.misfit(ranks):
            raise degrees.refusal(why, ranks)
        degrees = degrees.on(ranks)
        context = context.replace(degrees=degrees, **{} if degrees.of("pp") > 1 else NO_SCHEDULE)
    given = dict(layouts) if isinstance(layouts, Mapping) else {}
    given = {pattern: each for pattern, each in given.items() if isinstance(each, Layout)}
    named = next(filter(None, [mesh, *(each.mesh for each in given.values())]), None)
    if named and context.pipeline_stages == "auto":
        fitting = max(ranks // named.size, 1)
        context = context.replace(pipeline_stages=fitting, **{} if fitting > 1 else NO_SCHEDULE)
    if isinstance(stages := context.pipeline_stages, str) or stages == 1:
        return mesh, layouts, context
    if ranks % stages:
        raise ValueError(f"pipeline_stages={stages} must divide the {ranks} ranks")
    for pattern, layout in given.items():
        first = on_first_stage(layout.mesh, stages, ranks)
        dropped = len(layout.mesh.shape) - len(first.shape)
        if dropped and layout.placements[0] != Replicate():
            raise ValueError(
                f"layouts[{pattern!r}] uses the axis {layout.mesh.names[0]!r}, which holds the "
                "stages; pipeline_cuts says which stage has which modules"
            )
        given[pattern] = Layout.from_placements(
            first, layout.placements[dropped:], len(layout.tensor_map)
        )
    return (
        mesh and on_first_stage(mesh, stages, ranks),
        {**layouts, **given} if layouts and given else layouts,
        context,
    )
