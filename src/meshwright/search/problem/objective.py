"""What every solver minimises: a sum of small tables that stands in for the evaluator."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from meshwright.layout.sharding import Sharding
from meshwright.rules.strategy import Choice
from meshwright.search.problem.nets import FORBIDDEN
from meshwright.search.problem.problem import Choices, Problem, Solution
from meshwright.search.solvers.elimination import Table

# What a variable may do on a mesh axis.
Allowed = Callable[[int, int], Sequence[Choice]]
Domains = Sequence[Sequence[Choices]]

# Between equals the one that holds less wins: holding a byte costs this share of reading it.
_THRIFT = 0.01
# And then the earlier candidate: outer dims, whose shards are contiguous.
_TIE_BREAK = 1e-10


class Goal(NamedTuple):
    """Minimise seconds plus `byte_price` times the bytes held."""

    # Backward repeats the moves that it needs.
    regather: bool = False
    byte_price: float = 0.0
    # The share of the buckets' time on the links that counts, the rest being hidden by compute.
    exposed: float = 1.0


class Sketch(NamedTuple):
    """A solution's costs, summed without scheduling it."""

    # Compute, the optimizer, and the moves that an op waits for.
    busy_seconds: float
    bucket_seconds: float
    held_bytes: float
    # The bytes that `Goal.byte_price` is charged on: see `OwnCost`.
    weight: float
    # How often a parameter is gathered against the user's demands.
    breaches: int

    def seconds(self, exposed: float) -> float:
        return self.busy_seconds + exposed * self.bucket_seconds


def sketch(problem: Problem, solution: Solution, regather: bool) -> Sketch:
    own = [problem.own_cost(*decision) for decision in enumerate(solution)]
    busy, held, weight = map(math.fsum, zip(*own))
    strategies, buckets = problem.chosen(solution), 0.0
    breaches = 0
    for net, count in problem.nets(regather).items():
        source = strategies[net.producer.variable].outputs[net.producer.position]
        assert source is not None
        targets = dict.fromkeys(strategies[user].inputs[slot] for user, slot in net.users)
        targets.pop(source, None)
        if targets and not regather and (copies := problem.kept_for_backward(net)):
            kept = max(each.largest_numel for each in (source, *targets))
            held += copies * net.itemsize * (kept - source.largest_numel)
        if targets:
            # The value goes to one hub first, and from there to every target.
            ways = (
                [(source, hub), *((hub, target) for target in targets)]
                for hub in (source, *targets)
            )
            costs = ([problem.net_costs.seconds(net, *leg) for leg in way] for way in ways)
            for waited, hidden in min(costs, key=lambda legs: sum(map(sum, legs))):
                breaches += waited >= FORBIDDEN
                busy += count * (waited % FORBIDDEN)
                buckets += count * hidden
    return Sketch(busy, buckets, held, weight, breaches)


def cost_tables(
    problem: Problem, goal: Goal, domains: Domains, solution: Solution
) -> tuple[list[int], list[Table], list[int]]:
    """The goal over these candidates, up to a constant: sizes, tables, and `solution`'s values.

    A value with several users gets a hub: a further variable for the sharding that it is moved
    to once, and from which each user is served, so that a shared gather is charged once.
    """
    sizes = [len(domain) for domain in domains]
    values = [domain.index(choices) for domain, choices in zip(domains, solution)]
    tables: list[Table] = []
    strategies = []
    byte_price = goal.byte_price + _THRIFT / problem.task.device.bandwidth
    for variable, domain in enumerate(domains):
        if len(domain) > 1:
            own = enumerate(problem.own_cost(variable, choices) for choices in domain)
            costs = [c.seconds + byte_price * c.weight + _TIE_BREAK * place for place, c in own]
            tables.append(((variable,), np.array(costs)))
        strategies.append([s for choices in domain if (s := problem.strategy(variable, choices))])
    for net, count in problem.nets(goal.regather).items():
        producer, position = net.producer
        if sizes[producer] == 1 and all(sizes[user] == 1 for user, _ in net.users):
            continue
        sources = tuple(filter(None, [s.outputs[position] for s in strategies[producer]]))
        wanted = [(u, tuple([s.inputs[slot] for s in strategies[u]])) for u, slot in net.users]
        if len(wanted) > 1:
            hubs: tuple[Sharding, ...] = tuple(
                dict.fromkeys([*sources, *(target for _, targets in wanted for target in targets)])
            )
            arriving = problem.net_costs.table(net, sources, hubs, goal.exposed)
            so_far = arriving[values[producer]] + sum(
                problem.net_costs.table(net, hubs, targets, goal.exposed)[:, values[user]]
                for user, targets in wanted
            )
            tables.append(((producer, len(sizes)), count * arriving))
            producer, sources = len(sizes), hubs
            sizes.append(len(hubs))
            values.append(int(so_far.argmin()))
        for user, targets in wanted:
            moves = problem.net_costs.table(net, sources, targets, goal.exposed)
            tables.append(((producer, user), count * moves))
    return sizes, tables, values
