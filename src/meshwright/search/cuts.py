"""Choosing a pipeline's chunks: by time, and by memory as well where that is short."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from meshwright.search.cost.bounds import least_state_bytes
from meshwright.search.plan.plan import Plan
from meshwright.search.planner import MemoryLimitError, search
from meshwright.search.problem.task import Task
from meshwright.search.schedule.balance import Units
from meshwright.search.schedule.pipeline_order import Pipeline

# From cuts by time alone, at 0, to cuts by memory alone. Each may cost a search.
_MEMORY_WEIGHTS = (1.0, 0.5)
# A graph with more ops is cut anew only if nothing fits.
_LARGE_GRAPH = 10_000


def cut_by_time(task: Task, shape: Pipeline, chunks_a_stage: int | None) -> Pipeline:
    """Cut into chunks of equal time. By default, `zero_bubble` tries one and two a stage."""

    def cut(each: int) -> tuple[float, Pipeline]:
        units = Units.for_chunks(task, each * shape.stages)
        found = units.balanced(shape, each * shape.stages)
        return units.makespan(found) if shape.splits_backward else 0.0, found

    options = [cut(chunks_a_stage or 1 + (shape.schedule == "interleaved"))]
    if shape.splits_backward and not chunks_a_stage:
        with suppress(ValueError):  # too few modules
            options.append(cut(2))
    return min(options, key=lambda option: option[0])[1]


def search_with_cuts(tasks: Sequence[Task], deadline: float) -> Plan:
    """As `search`, but where memory is short, moves layers from the fuller stages to the others."""
    started, task, first = time.perf_counter(), tasks[0], tasks[0].pipeline
    limit = task.demands.memory_limit
    if first is None or first.stages == 1 or least_state_bytes(task) > limit:
        return search(tasks, deadline)
    best, asked = None, task.demands.recompute
    try:
        best = search(tasks, deadline)
    except MemoryLimitError as error:
        too_large = error
    if best and (asked or best._recompute == "none" or len(task.graph.nodes) > _LARGE_GRAPH):
        return best
    # If nothing fits, balance memory as under full recomputation. If something does, look for
    # cuts that need no recomputation.
    policy = asked or ("none" if best or task.demands.follow_layouts else "full")
    units, tried = Units.for_chunks(task, first.chunks), {first.cuts}
    for weight in _MEMORY_WEIGHTS:
        if best and time.monotonic() > deadline:
            break
        pipeline = units.balanced(first, first.chunks, weight, policy)
        # If cuts by memory alone did not fit, no others will.
        if pipeline.cuts in tried or (best is None and len(tried) > 1):
            continue
        tried.add(pipeline.cuts)
        alike = [each for each in tasks if best is None or each.mesh == best.mesh]
        with suppress(MemoryLimitError):
            found = search([replace(each, pipeline=pipeline) for each in alike], deadline)
            if best is None or found.step_seconds < best.step_seconds:
                best = replace(found, baselines=(best or found).baselines)
    if best is None:
        raise too_large
    return replace(best, search_seconds=time.perf_counter() - started)
