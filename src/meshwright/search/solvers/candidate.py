"""Solutions on their way to becoming the plan.

Scheduling one walks the whole graph, so it is only done for those that cheap bounds leave in.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from meshwright.search.cost.estimate import Estimate, estimate
from meshwright.search.cost.pipeline import staged_estimate
from meshwright.search.problem.objective import Goal, Sketch, sketch
from meshwright.search.problem.problem import Problem, Solution
from meshwright.search.schedule.schedule import Schedule, schedule

# The share of what one solution held above its floor that another is taken to hold too.
_SURE_MARGIN = 0.7


@dataclass(frozen=True, eq=False)
class Candidate:
    problem: Problem
    solution: Solution
    goal: Goal
    recompute: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "solution", self.problem.agreed(self.solution))

    @cached_property
    def sketch(self) -> Sketch:
        return sketch(self.problem, self.solution, self.goal.regather)

    @cached_property
    def schedule(self) -> Schedule:
        return schedule(self.problem, self.solution, self.goal.regather)

    @cached_property
    def estimate(self) -> Estimate:
        if self.problem.task.pipeline:
            return staged_estimate(self.problem, self.schedule, self.goal.regather)
        return estimate(self.problem, self.schedule)

    @property
    def is_scheduled(self) -> bool:
        return "estimate" in vars(self)

    @property
    def floor_seconds(self) -> float:
        """The step's time if compute hid all that it can."""
        costs = self.sketch
        once = max(costs.seconds(1 - self.problem.costs.overlap), costs.bucket_seconds)
        pipeline = self.problem.task.pipeline
        if pipeline is None:
            return once
        # The first micro-batch must reach the last stage, and the last must come back from it.
        waits = (pipeline.stages - 1) * pipeline.stages / pipeline.chunks
        waits *= pipeline.schedule != "zero_bubble"
        return once * (pipeline.micro_batches + waits) / pipeline.stages

    @property
    def floor_bytes(self) -> float:
        return self.sketch.held_bytes

    @property
    def state_bytes(self) -> float:
        """The part of those that no recomputation would free."""
        return sum(
            self.problem.own_cost(index, self.solution[index]).held_bytes
            for index, variable in enumerate(self.problem.variables)
            if variable.vertices[0].node is None
        )

    def step_seconds(self) -> float:
        return self.estimate.step_seconds

    def fits(self, limit: int) -> bool:
        return self.floor_bytes <= limit and self.estimate.peak_bytes <= limit


class Leader:
    """The fastest candidate so far that fits the limit, or failing that the smallest.

    A candidate that cannot gain `tolerance` of the time to beat is not scheduled.
    """

    def __init__(self, limit: int, tolerance: float = 0.0, to_beat: float = math.inf) -> None:
        self.limit, self.tolerance, self._to_beat = limit, tolerance, to_beat
        self.seconds = to_beat
        self.winner: Candidate | None = None
        self._best: Candidate | None = None
        self._scheduled: dict[tuple[Problem, bool, Sketch], Candidate] = {}
        # All that lost only for their size.
        self.oversized: list[Candidate] = []

    @property
    def has_any(self) -> bool:
        return self._best is not None

    @property
    def best(self) -> Candidate:
        assert self._best is not None
        return self._best

    @property
    def worth_trying(self) -> float:
        """The seconds that a candidate's floor must be under."""
        return self.seconds * (1 - self.tolerance)

    @property
    def scheduled(self) -> list[Candidate]:
        return list(self._scheduled.values())

    def offer(self, candidate: Candidate) -> bool:
        """Returns whether it is only for its size that the candidate is of no use."""
        if self._best and candidate.sketch.breaches > self._best.sketch.breaches:
            return False
        if not self._best or candidate.sketch.breaches < self._best.sketch.breaches:
            self._best, self.winner, self.seconds = candidate, None, self._to_beat
            self.oversized = []
        # One that is already scheduled costs nothing to compare.
        bar = self.seconds if candidate.is_scheduled else self.worth_trying
        if candidate.floor_seconds >= bar:
            return False
        if self._may_fit(candidate):
            same = candidate.problem, candidate.goal.regather, candidate.sketch
            candidate = self._scheduled.setdefault(same, candidate)
            if candidate.fits(self.limit):
                if candidate.step_seconds() < self.seconds:
                    self._best = self.winner = candidate
                    self.seconds = candidate.step_seconds()
                return False
        self.oversized.append(candidate)
        if self.winner is None:
            both = self._best, candidate
            if all(each.is_scheduled for each in both):
                self._best = min(both, key=lambda each: each.estimate.peak_bytes)
            else:
                self._best = min(both, key=lambda each: each.floor_bytes)
        return True

    def _may_fit(self, candidate: Candidate) -> bool:
        """Whether it is worth scheduling, judged by how far similar peaks exceeded their floors."""
        margins = [
            each.estimate.peak_bytes - each.floor_bytes
            for (problem, regather, _), each in self._scheduled.items()
            if self.tolerance
            and problem is candidate.problem
            and regather >= candidate.goal.regather
        ]
        return candidate.floor_bytes + _SURE_MARGIN * min(margins, default=0) <= self.limit
