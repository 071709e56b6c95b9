"""Nets, which join a value's producer to its users, and what it costs to move a value along one."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from meshwright.layout.sharding import Sharding
from meshwright.search.cost.costs import Costs
from meshwright.search.problem.task import Task
from meshwright.search.solvers.elimination import Array

# Seconds charged for breaking a demand: more than any plan that keeps them all takes.
FORBIDDEN = 1e6


class Port(NamedTuple):
    """One input or output of a variable."""

    variable: int
    position: int


class Net(NamedTuple):
    """A value on its way from its producer to its users."""

    producer: Port
    users: tuple[Port, ...]
    itemsize: int
    # Parameters and gradients travel in buckets.
    bucketed: bool
    # For a parameter, the mesh axes on which it must be stored as it is used.
    stays: tuple[int, ...]
    # It cannot move at all: see `Rule.private`.
    private: bool = False


class NetCosts:
    """Prices the moves of nets as the solvers see them, with `FORBIDDEN` for a broken demand."""

    def __init__(self, task: Task, costs: Costs) -> None:
        self._task, self._costs = task, costs
        self._tables: dict[Hashable, tuple[Array, Array]] = {}

    def share_prices(self, other: NetCosts) -> None:
        self._tables = other._tables

    def seconds(self, net: Net, source: Sharding, target: Sharding) -> tuple[float, float]:
        """The seconds of a move that the step waits for, and those that compute may hide."""
        if source is target:
            return 0.0, 0.0
        if net.private:
            return FORBIDDEN, 0.0
        gathered = net.stays and _cut_dims(source, net.stays) - _cut_dims(target, net.stays)
        if gathered and self._costs.communicates(source, target):
            return FORBIDDEN * len(gathered), 0.0
        if net.bucketed:
            waited, hidden = self._costs.in_bucket(source, target, net.itemsize)
            pipeline, once = self._task.pipeline, self._task.once_per_step
            accumulates = once < 1 and source.partial
            if pipeline and accumulates and not pipeline.reduces_each(source, target):
                # It is reduced once, after the last backward, when no compute is left to hide it.
                return (waited + hidden) * once, 0.0
            return waited, hidden
        return self._costs.move(source, target, net.itemsize), 0.0

    def table(
        self, net: Net, sources: tuple[Sharding, ...], targets: tuple[Sharding, ...], exposed: float
    ) -> Array:
        """Seconds to take the net's value from each source to each target."""
        key = (sources, targets, net[2:])  # the ports do not change the price
        if (table := self._tables.get(key)) is None:
            both = np.array([[self.seconds(net, s, t) for t in targets] for s in sources])
            table = self._tables[key] = both[..., 0], both[..., 1]
        return table[0] + exposed * table[1] if net.bucketed else table[0]


def _cut_dims(sharding: Sharding, axes: tuple[int, ...]) -> set[tuple[int, int]]:
    """Which dim each of these axes cuts."""
    dims = enumerate(sharding.dims) if axes else ()
    return {(a.position, dim) for dim, split in dims for a in split.axes if a.position in axes}
