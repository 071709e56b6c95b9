"""What a job that cannot fit is told: the least memory that would do, or the fewest ranks."""

from __future__ import annotations

import math

from meshwright.mesh.checks import MAX_RANKS
from meshwright.mesh.cluster.units import format_bytes
from meshwright.search.cost.bounds import state_bytes
from meshwright.search.solvers.candidate import Candidate

# Ranks come in hosts of this many.
_HOST = 8


class MemoryLimitError(ValueError):
    """No plan fits the memory limit. The message gives the least memory that one would need.

    Examples:
        >>> model, batch = nn.Linear(64, 64), torch.ones(2, 64)
        >>> mw.plan(model, batch, "cpu:2", loss_fn=lambda y, x: y.sum(), memory_limit="1KiB")
        Traceback (most recent call last):
        MemoryLimitError: No plan fits ...
    """


def too_large(smallest: Candidate) -> MemoryLimitError:
    """The error for a search whose smallest plan does not fit, with what might help."""
    task, cost = smallest.problem.task, smallest.estimate
    demands = task.demands
    advice = [f"raise memory_limit to {cost.peak_bytes}", _more_ranks(smallest)]
    if task.duties:
        advice.append("change degrees, or leave them to the search")
    if cost.activation_bytes > cost.peak_bytes / 4:
        advice.append("pass a smaller batch, or raise grad_accumulation_step")
        if smallest.recompute == "none":
            advice.append("set recompute='full'")
    whole = [
        slot.nbytes
        for name, value in task.graph.parameters.items()
        if (slot := smallest.schedule.sources[value]).sharding.replica_axes
        and name not in task.pinned
    ]
    below_threshold = sum(size for size in whole if size < demands.storage_threshold)
    if demands.shard_storage is False and whole:
        advice.append("allow enable_parallel_optimizer")
    elif below_threshold > cost.parameter_bytes / 10:
        advice.append(f"lower parallel_optimizer_threshold from {demands.storage_threshold}")
    if demands.regather is False:
        advice.append("allow reshard_after_forward")
    advice.append("freeze some parameters")
    return MemoryLimitError(
        f"No plan fits memory_limit={format_bytes(demands.memory_limit)} per rank. The smallest "
        f"peak found is {format_bytes(cost.peak_bytes)}: {cost.memory_by_kind()}. "
        f"To fit, {', or '.join(advice)}."
    )


def _more_ranks(smallest: Candidate) -> str:
    task = smallest.problem.task
    advice = f"use more ranks than {task.ranks}"
    if task.demands.shard_storage is False:
        return advice
    least = math.ceil(state_bytes(task) / task.demands.memory_limit)
    remarks = [f"about {enough} would do"] if (enough := _enough_ranks(smallest)) else []
    if least > task.ranks:
        remarks.append(f"parameters, gradients and optimizer state alone need {least}")
    return f"{advice} ({'; '.join(remarks)})" if remarks else advice


def _enough_ranks(smallest: Candidate) -> int | None:
    """The fewest ranks on which this plan would fit, if they cut its state and rows further."""
    task, cost = smallest.problem.task, smallest.estimate
    size, parameters = task.mesh.size, task.graph.parameters.values()
    # However many ranks there are, each gathers whole parameters and computes their gradients.
    largest = max((task.stored(value).nbytes for value in parameters), default=0)
    gathered = 2 * largest + 3 * smallest.problem.costs.bucket_bytes(regather=True)
    rows = max(math.ceil(task.rows / size), 1)
    per_row = max(smallest.floor_bytes - smallest.state_bytes, 0) / rows
    per_row = max(per_row, (cost.activation_bytes - gathered - cost.gradient_bytes) / rows)
    state, ranks = state_bytes(task), task.ranks
    while ranks < MAX_RANKS:
        ranks = ranks + 1 if ranks < _HOST else (ranks // _HOST + 1) * _HOST
        own = math.ceil(task.rows * task.ranks / size / ranks)
        # The optimizer's temporaries are as large as a rank's gradients.
        scratch = cost.gradient_bytes * task.ranks / ranks
        if state / ranks + max(gathered + own * per_row, scratch) <= task.demands.memory_limit:
            return ranks
    return None
