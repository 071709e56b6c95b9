"""Steering a solver to the fastest solution that fits, by putting a price on memory."""

from __future__ import annotations

from collections.abc import Callable

from meshwright.search.problem.objective import Goal
from meshwright.search.problem.problem import Problem, Solution
from meshwright.search.solvers.candidate import Candidate, Leader

# From a goal and perhaps a solution to start from.
Solve = Callable[[Goal, Solution | None], Candidate]

# What all the memory held is worth, in steps.
_PRICES = (1 / 64, 1 / 8, 1.0, 1000.0)
_REFINEMENTS = 3


def fit(solve: Solve, fast: Candidate, leader: Leader, briefly: bool = False) -> bool:
    """Offer the leader the solver's first answer, and smaller ones if that is too large.

    Returns whether recomputing more could help. `briefly` tries one price only.
    """
    if fast.goal.exposed < 1 and 2 * fast.sketch.bucket_seconds > fast.sketch.busy_seconds:
        # Compute cannot hide this much traffic.
        shares = (1.0,) if briefly else (0.5, 1.0)
        others = [solve(fast.goal._replace(exposed=share), fast.solution) for share in shares]
        fast, *others = sorted([fast, *others], key=lambda each: each.floor_seconds)
        for each in (fast, *others):
            leader.offer(each)
    if not leader.offer(fast):
        return False
    if not fast.goal.regather and fast.problem.task.demands.regather is None:
        fast = solve(fast.goal._replace(regather=True), fast.solution)
    could_fit = fast.problem.least_bytes <= leader.limit
    if briefly:
        if leader.offer(fast) and could_fit and fast.state_bytes <= leader.limit:
            leader.offer(_priced(solve, fast, _PRICES[1]))
        return fast.state_bytes <= leader.limit
    if leader.offer(fast) and could_fit:
        _squeeze(solve, fast, leader)
    return True


def thriftiest(solve: Solve, goal: Goal, problem: Problem) -> list[Candidate]:
    """The solution that surely holds least, however slow it is, and the fastest that regathers.

    The second one's peak can be lower, because it moves less.
    """
    fast = solve(goal._replace(regather=problem.task.demands.regather is not False), None)
    return [_priced(solve, fast, _PRICES[-1]), fast]


def _priced(solve: Solve, large: Candidate, price: float) -> Candidate:
    fair = large.sketch.seconds(large.goal.exposed) / max(large.sketch.weight, 1)
    return solve(large.goal._replace(byte_price=price * fair), large.solution)


def _squeeze(solve: Solve, large: Candidate, leader: Leader) -> None:
    """Raise the price until a solution is small enough, then look between the last two."""
    goal = large.goal
    for price in _PRICES:
        small = _priced(solve, large, price)
        if not leader.offer(small):
            break
        large = small
    for _ in range(_REFINEMENTS):
        saved = large.sketch.weight - small.sketch.weight
        lost = small.sketch.seconds(goal.exposed) - large.sketch.seconds(goal.exposed)
        if saved <= 0 or lost <= leader.tolerance * small.sketch.seconds(goal.exposed):
            return
        middle = solve(goal._replace(byte_price=lost / saved), large.solution)
        too_large = leader.offer(middle)
        if not small.sketch.weight < middle.sketch.weight < large.sketch.weight:
            return
        large, small = (middle, small) if too_large else (large, middle)
