"""Noticing that routing sends a rank more tokens than its plan has memory for."""

from __future__ import annotations

import warnings
from itertools import accumulate

import torch

from meshwright.comm import job
from meshwright.mesh.cluster.units import format_bytes
from meshwright.rules.ops.routing import EXPERTS, ROUTE
from meshwright.search.cost.estimate import lifetimes
from meshwright.search.schedule.schedule import Run, Schedule, Slot, Step


class ExpertLoad:
    """A plan is priced for balanced routing, and the experts' activations grow with their rows."""

    def __init__(self, schedule: Schedule) -> None:
        steps = [*schedule.forward, *schedule.backward]
        routes = [step for step in steps if isinstance(step, Run) and sends_tokens(step)]
        self._spare = schedule.spare_bytes
        self._held = _most_routed_bytes(steps) if routes else 0
        # For each layer, its latest rows over those of the plan.
        self._loads = dict.fromkeys(routes, 1.0)
        self._warned = False

    def note(self, route: Run, ids: torch.Tensor) -> None:
        """`ids` has an entry for each row that the route has brought to this rank."""
        self._loads[route] = len(ids) / max(route.writes[-1].sharding.largest_numel, 1)
        mean = sum(self._loads.values()) / len(self._loads)
        if self._spare is None or self._warned or (mean - 1) * self._held <= self._spare:
            return
        self._warned, excess = True, round((mean - 1) * self._held - self._spare)
        warnings.warn(
            f"The experts of rank {job.rank()} ({route.node.origin.line}) get {mean:.1f} times the "
            f"tokens that were planned for, so it needs about {format_bytes(excess)} more than "
            "memory_limit. If it runs out of memory, lower the limit, or train with a balancing "
            "loss.",
            stacklevel=1,
        )


def sends_tokens(step: Run) -> bool:
    return step.node.op is ROUTE and bool(step.strategy.splits[EXPERTS].axes)


def _most_routed_bytes(steps: list[Step]) -> int:
    """The most that the values in the experts' order hold at once."""
    runs = (step for step in steps if isinstance(step, Run))
    routed = {run.results[at] for run in runs for at in run.node.rule.private}

    def size(slots: list[Slot]) -> int:
        return sum(slot.nbytes for slot in slots if slot in routed)

    return max(accumulate(size(made) - size(freed) for made, freed in lifetimes(steps, ())))
