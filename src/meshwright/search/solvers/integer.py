"""The `integer_programming` solver: all axes at once, under a hard limit on memory, by HiGHS."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshwright.search.problem.objective import Goal, cost_tables
from meshwright.search.problem.problem import Problem, Solution
from meshwright.search.solvers.dynamic import domains_along
from meshwright.search.solvers.elimination import Array, Network, Table, total

# Sweeps of message passing, which tighten the bound that rules entries out.
_PASSES = 60
# The incumbent's cost is scaled to this, since HiGHS has absolute tolerances.
_SCALE = 1e4
_INFEASIBLE = 2  # a status of `scipy.optimize.milp`


class Limits(NamedTuple):
    seconds: float
    # The most bytes that the answer may hold beyond the incumbent, which is the solution so far.
    budget: float = math.inf
    # Answers that gain less than this on the incumbent are of no interest.
    least_gain: float = 0.0


def integer(problem: Problem, goal: Goal, start: Solution, limits: Limits) -> Solution | None:
    """The best solution that keeps to the budget of memory, or None if time runs out."""
    domains = domains_along(problem, problem.options, start, range(len(problem.task.links)))
    sizes, tables, incumbent = cost_tables(problem, goal, domains, start)
    weights = {}
    for variable, domain in enumerate(domains if limits.budget < math.inf else ()):
        held = np.array([problem.own_cost(variable, choices).held_bytes for choices in domain])
        if held.min() < held.max():
            weights[variable] = held - held[incumbent[variable]]
    values = optimum(sizes, tables, incumbent, weights, limits)
    return None if values is None else [each[value] for each, value in zip(domains, values)]


def optimum(
    sizes: Sequence[int],
    tables: Sequence[Table],
    incumbent: list[int],
    weights: Mapping[int, Array],
    limits: Limits,
) -> list[int] | None:
    """The values that minimise the sum of the tables, or None if time runs out.

    `weights` says how much of the budget each value takes. The incumbent's values take none.
    """
    network, count = Network(sizes, tables), 0
    # Eliminating a variable with two neighbours or fewer is exact, and keeps tables pairwise.
    while count != (count := len(network.neighbours)):
        network.drop_dominated(incumbent, untouched=weights)
        for variable in list(network.neighbours):
            if variable not in weights and len(network.neighbours[variable]) <= 2:
                network.eliminate(variable)
    left = _reduced_costs(network.tables)
    places = [kept.index(value) for kept, value in zip(network.values, incumbent)]
    cost = total(list(left.items()), places)
    so_far = network.answer({variable: places[variable] for variable in network.neighbours})
    gained = total(tables, incumbent) - total(tables, so_far)
    # Only entries this cheap can be part of an answer.
    most = cost - max(limits.least_gain - gained, 0.0)
    if most <= 0:
        return so_far
    entries = {scope: np.nonzero(costs <= most) for scope, costs in left.items()}
    ends = np.cumsum([0, *(len(found[0]) for found in entries.values())])
    columns = {scope: np.arange(*ends[at : at + 2]) for at, scope in enumerate(entries)}

    # Each entry is a column, which is 1 if it is chosen. Row 0 is the budget. The other rows say
    # that a variable takes one value, and that each pairwise table's entry agrees with that value.
    terms: list[Any] = []
    sums = [1.0 if limits.budget else 0.0]
    for scope, found in entries.items():
        if len(scope) == 1:
            terms.append((len(sums), columns[scope], 1.0))
            sums.append(1.0)
            if scope[0] in weights:
                terms.append((0, columns[scope], weights[scope[0]][found] / (limits.budget or 1)))
        for variable, values in zip(scope, found) if len(scope) == 2 else ():
            terms.append((len(sums) + entries[variable,][0], columns[variable,], -1.0))
            terms.append((len(sums) + values, columns[scope], 1.0))
            sums += [0.0] * len(network.values[variable])
    row, column, factor = map(np.concatenate, zip(*(np.broadcast_arrays(*t) for t in terms)))

    # SciPy takes half a second to import, and only this solver needs it.
    from scipy import optimize, sparse

    matrix = sparse.csr_array((factor, (row, column)), (len(sums), ends[-1]))
    result = optimize.milp(
        np.concatenate([left[scope][found] for scope, found in entries.items()]) * (_SCALE / cost),
        integrality=np.concatenate([[len(scope) == 1] * len(at) for scope, at in columns.items()]),
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(matrix, [-np.inf, *sums[1:]], sums),
        options={"time_limit": limits.seconds},
    )
    if not result.success:
        return so_far if result.status == _INFEASIBLE else None
    taken = {v: entries[v,][0][result.x[columns[v,]].argmax()] for v in network.neighbours}
    return network.answer(taken) if result.fun < _SCALE else so_far


def _reduced_costs(tables: Mapping[tuple[int, ...], Array]) -> dict[tuple[int, ...], Array]:
    """Rewrite the tables so that each has a least entry of zero, and their sum only shifts.

    Each variable in turn collects what its values must cost in the tables that it shares, and
    hands that on to the variables ahead of it (sequential tree-reweighted message passing).
    """
    left = {scope: costs.copy() for scope, costs in tables.items()}
    shared: dict[int, list[tuple[int, Array]]] = {s[0]: [] for s in sorted(left) if len(s) == 1}
    for (first, *others), costs in left.items():
        for second in others:
            shared[first].append((second, costs))
            shared[second].append((first, costs.T))
    for direction in [1, -1] * (_PASSES // 2):
        for variable in list(shared)[::direction]:
            own, edges = left[variable,], shared[variable]
            ahead = [costs for other, costs in edges if (other - variable) * direction > 0]
            for _, costs in edges:
                least = costs.min(axis=1)
                costs -= least[:, None]
                own += least
            own -= own.min()
            share = own / max(len(ahead), len(edges) - len(ahead), 1)
            for costs in ahead:
                costs += share[:, None]
                own -= share
    return {scope: costs - costs.min() for scope, costs in left.items()}
