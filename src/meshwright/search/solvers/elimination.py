"""Minimising a sum of small tables by eliminating their variables one at a time."""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from itertools import compress

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[np.float64]
Table = tuple[tuple[int, ...], Array]  # variables, and a cost for each combination of their values

MAX_TABLE = 1 << 17


def minimize(
    sizes: Sequence[int], tables: Sequence[Table], incumbent: Sequence[int], cap: int = MAX_TABLE
) -> list[int]:
    """A value below `sizes[v]` for each variable v.

    The result is the optimum unless a table would pass `cap` entries. Then the most entangled
    variable keeps its value in `incumbent`, so the result is never worse than that.
    """
    network = Network(sizes, tables)
    network.drop_dominated(incumbent)
    queue = [(network.rank(variable), variable) for variable in network.neighbours]
    heapq.heapify(queue)
    while queue:
        rank, variable = heapq.heappop(queue)
        if variable not in network.neighbours:
            continue
        if rank != (current := network.rank(variable)):
            heapq.heappush(queue, (current, variable))
            continue
        if network.table_size(variable) > cap:
            heapq.heappush(queue, (rank, variable))
            around = sorted(network.neighbours[variable])
            variable = max(around or [variable], key=lambda other: len(network.neighbours[other]))
            changed = set(network.neighbours[variable])
            network.fix(variable, network.values[variable].index(incumbent[variable]))
        else:
            changed = set(network.neighbours[variable])
            network.eliminate(variable)
        for other in changed:
            heapq.heappush(queue, (network.rank(other), other))
    return network.answer({})


def total(tables: Sequence[Table], values: Sequence[int]) -> float:
    return float(sum(costs[tuple([values[v] for v in scope])] for scope, costs in tables))


class Network:
    """Tables by their sorted variables, and who shares a table with whom."""

    def __init__(self, sizes: Sequence[int], tables: Sequence[Table]) -> None:
        self.values = [list(range(size)) for size in sizes]
        self.neighbours: dict[int, set[int]] = {variable: set() for variable in range(len(sizes))}
        self._scopes: list[dict[tuple[int, ...], None]] = [{} for _ in sizes]
        self.tables: dict[tuple[int, ...], Array] = {}
        self._fixed = [0] * len(sizes)
        self._eliminated: list[tuple[int, list[Table]]] = []
        for variable, size in enumerate(sizes):
            self._add((variable,), np.zeros(size))
        for scope, costs in tables:
            if len(scope) == 2 and scope[0] >= scope[1]:
                same = scope[0] == scope[1]
                scope, costs = (scope[:1], costs.diagonal()) if same else (scope[::-1], costs.T)
            self._add(scope, costs)
        for variable, size in enumerate(sizes):
            if size == 1:
                self.fix(variable, 0)

    def table_size(self, variable: int) -> int:
        return math.prod(len(self.values[v]) for v in (variable, *self.neighbours[variable]))

    def rank(self, variable: int) -> tuple[int, int]:
        """Order by the links that eliminating a variable adds (min-fill), then by table size."""
        around, size = self.neighbours[variable], self.table_size(variable)
        if size > MAX_TABLE:
            return size, size
        return sum(len(around - self.neighbours[other]) - 1 for other in around), size

    def drop_dominated(self, spared: Sequence[int], untouched: Collection[int] = ()) -> None:
        """Drop each value that another beats whatever the neighbours do."""
        for variable in [other for other in self.neighbours if other not in untouched]:
            size = len(self.values[variable])
            margin = np.zeros((size, size))
            for scope in self._scopes[variable]:
                rows = self.tables[scope].swapaxes(0, scope.index(variable)).reshape(size, -1)
                margin += (rows[:, None] - rows[None]).min(axis=2)
            useful = np.asarray(margin.max(axis=1) <= 0)
            useful[self.values[variable].index(spared[variable])] = True
            if not useful.all():
                self.values[variable] = list(compress(self.values[variable], useful))
                for scope in self._scopes[variable]:
                    self.tables[scope] = self.tables[scope].compress(useful, scope.index(variable))
            if len(self.values[variable]) == 1:
                self.fix(variable, 0)

    def fix(self, variable: int, value: int) -> None:
        self._fixed[variable] = value
        for scope, costs in self._take(variable):
            rest = tuple(other for other in scope if other != variable)
            self._add(rest, np.asarray(costs.take(value, scope.index(variable))))

    def eliminate(self, variable: int) -> None:
        """Replace its tables by their best sum. `answer` finds its own value from them."""
        rest = tuple(sorted(self.neighbours[variable]))
        taken = sorted(self._take(variable), key=lambda table: table[1].size)
        summed: Array = np.zeros(())
        for scope, costs in taken:
            shape = [len(self.values[other]) if other in scope else 1 for other in rest]
            own = scope.index(variable)
            first = costs.transpose(own, *range(own), *range(own + 1, len(scope)))
            summed = summed + np.ascontiguousarray(first).reshape(-1, *shape)
        self._add(rest, summed.min(axis=0))
        self._eliminated.append((variable, taken))

    def answer(self, places: Mapping[int, int]) -> list[int]:
        """Every variable's value, given the place in `values` of each that is left."""
        values = [places.get(variable, fixed) for variable, fixed in enumerate(self._fixed)]
        for variable, tables in reversed(self._eliminated):
            lines = (
                costs[tuple([slice(None) if v == variable else values[v] for v in scope])]
                for scope, costs in tables
            )
            values[variable] = int(reduce(np.add, lines).argmin())
        return [self.values[variable][value] for variable, value in enumerate(values)]

    def _add(self, scope: tuple[int, ...], costs: Array) -> None:
        if scope in self.tables:
            self.tables[scope] = self.tables[scope] + costs
        elif scope:
            self.tables[scope] = costs
            for variable in scope:
                self._scopes[variable][scope] = None
                self.neighbours[variable].update(other for other in scope if other != variable)

    def _take(self, variable: int) -> list[Table]:
        taken = [(scope, self.tables.pop(scope)) for scope in self._scopes[variable]]
        for scope, _ in taken:
            for other in scope:
                del self._scopes[other][scope]
        for other in self.neighbours.pop(variable):
            self.neighbours[other].remove(variable)
        return taken
