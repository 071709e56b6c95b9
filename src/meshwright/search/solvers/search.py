"""Running the baselines and the chosen solver over every mesh and amount of recomputation."""

from __future__ import annotations

import logging
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from operator import itemgetter

from meshwright.graph.passes.recompute import POLICIES
from meshwright.rules.strategy import Choice, Strategy
from meshwright.search.cost.bounds import ideal_seconds, least_state_bytes
from meshwright.search.problem.objective import Allowed, Goal, sketch
from meshwright.search.problem.problem import Choices, Problem, Solution
from meshwright.search.problem.task import Task
from meshwright.search.recomputation import recompute_just_enough
from meshwright.search.solvers.baselines import BASELINES, BATCH_ONLY, baseline
from meshwright.search.solvers.candidate import Candidate, Leader
from meshwright.search.solvers.dynamic import dynamic, recursive
from meshwright.search.solvers.fitting import Solve, fit, thriftiest
from meshwright.search.solvers.integer import Limits, integer
from meshwright.search.solvers.propagation import propagated
from meshwright.search.solvers.shortlist import SMALL_GRAPH, for_features, for_rows, has_rows_for

# For all the integer programs of one search together.
INTEGER_SECONDS = 60.0
# A program looks for gains of this share of a step or more ...
_INTEGER_TOLERANCE = 1e-3
# ... and for answers no more than this far behind the leader, since the evaluator may differ.
_INTEGER_REACH = 1.02

# On a large graph, a solution is scheduled only if it may gain this share of a step.
_TOLERANCE = 0.02
# The solver takes one more mesh for each such share of the step that is not useful work.
_WASTE_PER_MESH = 0.2
# A solution that surely holds less than this share of the limit probably fits.
_ROOMY = 0.8

_log = logging.getLogger("meshwright.search")


class Search:
    """The candidates for one graph, given as a task for each mesh to try.

    Candidates that cannot be faster than `to_beat` seconds are passed over. After the `deadline`,
    on the clock of `time.monotonic`, the search ends as soon as something fits.
    """

    def __init__(
        self, tasks: Sequence[Task], to_beat: float = math.inf, deadline: float = math.inf
    ) -> None:
        self._tasks, self._demands, self._deadline = tasks, tasks[0].demands, deadline
        self._problems: dict[tuple[int, str], Problem] = {}
        self._tried: dict[Problem, list[Candidate]] = {}
        self._recomputing = cache(tasks[0].recomputing)
        self._is_thorough = (
            len(tasks[0].graph.nodes) <= SMALL_GRAPH
            or self._demands.search_mode == "integer_programming"
        )
        self._tolerance = 0.0 if self._is_thorough else _TOLERANCE
        self.leader = Leader(self._demands.memory_limit, self._tolerance, to_beat)
        self.baselines: dict[str, Leader] = {}
        self.was_cut_short = False

    def run(self, with_baselines: bool = True) -> Candidate | None:
        """The fastest candidate that fits, if it beats the time given."""
        mode, leader = self._demands.search_mode, self.leader
        if least_state_bytes(self._tasks[0]) > leader.limit:
            return None
        if with_baselines and not self._tasks[0].duties:
            self._run_baselines()
        if mode in ("dynamic_programming", "integer_programming"):
            for each in self.baselines.values():
                leader.offer(each.best)
        self._everywhere(mode, leader)
        if mode == "integer_programming" and not self._is_late():
            self._prove()
        if leader.has_any and not self._is_late():
            recompute_just_enough(self._tasks[0].graph, leader)
        return leader.winner

    def smallest(self) -> Candidate:
        """The candidate with the lowest peak, which a search with that limit finds again."""
        policy, found = self._policies[-1], []
        for index in range(len(self._tasks)) if self._is_thorough else self._thriftiest():
            problem = self._problem(index, policy)
            _log.info("Finding the smallest plan on the mesh %s", problem.task.mesh.shape)
            found += thriftiest(solver(problem, policy, {}), first_goal(problem), problem)
        found.sort(key=lambda each: (each.sketch.breaches, each.floor_bytes))
        tried = [each for some in self._tried.values() for each in some]
        rivals = [*found, *tried] if self._is_thorough else [*found[:1], *self.leader.scheduled]
        best = found[0]
        for each in sorted(rivals, key=lambda each: each.floor_bytes):
            breaks_more = each.sketch.breaches > best.sketch.breaches
            if not breaks_more and each.fits(best.estimate.peak_bytes - 1):
                best = each
        return best

    def compared(self) -> dict[str, Leader]:
        """The baselines. They are not held to the user's degrees, but use the same mesh."""
        if not self._tasks[0].duties:
            return self.baselines
        if self._is_late():
            return {}
        free = Search([replace(self._tasks[0], duties=())])
        free._run_baselines()
        return free.baselines

    @property
    def first_task(self) -> Task:
        return self._tasks[0]

    def runners_up(self, best: Candidate) -> list[Candidate]:
        """On each other mesh, the best of the candidates that surely lost."""
        limit, by_mesh = self.leader.limit, defaultdict(list)
        for problem, tried in self._tried.items():
            for each in tried if problem.task.mesh != best.problem.task.mesh else ():
                if each.is_scheduled:
                    cost = each.estimate.peak_bytes > limit, each.step_seconds()
                else:
                    cost = each.floor_bytes > limit, each.floor_seconds
                if cost[0] or cost[1] >= best.step_seconds():
                    by_mesh[problem.task.mesh].append((cost, each))
        return [min(found, key=itemgetter(0))[1] for found in by_mesh.values()]

    def _thriftiest(self) -> list[int]:
        """The first mesh, and another if that has more ranks than there are rows."""
        return [0] if has_rows_for(self._tasks[0]) else for_features(self._tasks)[:2]

    def _run_baselines(self) -> None:
        demands = self._demands
        if not demands.follow_layouts and not _has_layouts(self._problem(0, self._policies[0])):
            for name in BASELINES:
                if not self._is_late():
                    self.baselines[name] = Leader(demands.memory_limit, self._tolerance)
                    self._everywhere(name, self.baselines[name])

    def _is_late(self) -> bool:
        """Whether the time is up and there is a plan to return."""
        if time.monotonic() > self._deadline:
            leaders = [self.leader]
            if self._demands.search_mode in ("dynamic_programming", "integer_programming"):
                leaders += self.baselines.values()
            self.was_cut_short |= any(each.seconds < math.inf for each in leaders)
        return self.was_cut_short

    @property
    def _policies(self) -> Sequence[str]:
        if self._demands.recompute:
            return [self._demands.recompute]
        return POLICIES[:1] if self._demands.follow_layouts else POLICIES

    def _problem(self, index: int, policy: str) -> Problem:
        if (index, policy) not in self._problems:
            task, first = self._tasks[index], self._tasks[0]
            alike = not task.pinned and replace(task, mesh=first.mesh, links=first.links) == first
            if index and alike:
                problem = self._problem(0, policy).on(task.mesh, task.links)
            else:
                problem = Problem(task.recomputing(policy) if index else self._recomputing(policy))
            for (other, _), known in self._problems.items():
                if other == index:
                    problem.share_prices(known)
            self._problems[index, policy], self._tried[problem] = problem, []
        return self._problems[index, policy]

    def _meshes(self, name: str) -> list[int]:
        tasks = self._tasks
        if name in BATCH_ONLY:
            return for_rows(tasks, every=self._is_thorough)
        if self._is_thorough:
            return list(range(len(tasks)))
        if name in BASELINES or self.leader.seconds == math.inf or not self.baselines:
            return for_features(tasks)
        # The baselines have shown which meshes are promising, and how much is left to gain.
        floors: dict[int, float] = {}
        for (index, _), problem in self._problems.items():
            for each in self._tried[problem] if index else ():
                if each.state_bytes <= self.leader.limit:
                    floors[index] = min(floors.get(index, math.inf), each.floor_seconds)
        waste = 1 - ideal_seconds(self._tasks[0]) / self.leader.seconds
        return [0, *sorted(floors, key=floors.__getitem__)[: round(waste / _WASTE_PER_MESH)]]

    def _everywhere(self, name: str, leader: Leader) -> None:
        """On each mesh, recompute more for as long as memory is short."""
        # By mesh, the seconds that its first answer spends on anything but useful work.
        wasted = dict.fromkeys(self._meshes(name), 0.0)
        for policy in self._policies:
            if not wasted:
                return
            firsts: dict[int, tuple[Solve, Candidate]] = {}
            ideal = 0.0 if self._is_thorough else ideal_seconds(self._recomputing(policy))
            for index in wasted:
                if ideal + wasted[index] >= leader.worth_trying or self._gives_up(name, leader):
                    continue
                problem = self._problem(index, policy)
                shape = problem.task.mesh.shape
                _log.info("Trying %s on the mesh %s, recomputing %s", name, shape, policy)
                solve = partial(self._noting, self._solver(name, problem, policy))
                start = None if name in BASELINES else self._start(problem)
                firsts[index] = solve, solve(first_goal(problem), start)
                if self._is_past_best([first for at, (_, first) in firsts.items() if at]):
                    break
            # The likeliest goes first, so that its time rules out the others unscheduled.
            wasted = {
                index: 0.0 if self._is_thorough else first.floor_seconds - ideal
                for index, (solve, first) in sorted(firsts.items(), key=_first_floor)
                if not self._gives_up(name, leader)
                and fit(solve, first, leader, briefly=name in BASELINES)
            }

    def _gives_up(self, name: str, leader: Leader) -> bool:
        """A baseline that has begun gets one answer at least."""
        return (name not in BASELINES or leader.has_any) and self._is_late()

    def _is_past_best(self, firsts: Sequence[Candidate]) -> bool:
        """Whether the last mesh is slower than the one before it, which has memory to spare."""
        if self._is_thorough or len(firsts) < 2:
            return False
        before, last = firsts[-2:]
        regather_bytes = sketch(before.problem, before.solution, regather=True).held_bytes
        is_roomy = regather_bytes < _ROOMY * self.leader.limit
        return is_roomy and last.floor_seconds > before.floor_seconds

    def _solver(self, name: str, problem: Problem, policy: str) -> Solve:
        if name not in BASELINES:
            return solver(problem, policy, {})
        return partial(_solve, dynamic, problem, policy, baseline(problem, name))

    def _noting(self, solve: Solve, goal: Goal, start: Solution | None) -> Candidate:
        found = solve(goal, start)
        self._tried[found.problem].append(found)
        return found

    def _start(self, problem: Problem) -> Solution | None:
        """The best baseline on this mesh, or what follows from the user's layouts."""
        if self._demands.search_mode == "recursive_programming" or _propagates(problem):
            return None
        if _has_layouts(problem):
            return dynamic(problem, first_goal(problem), propagated(problem), None)
        tried = self._tried[problem]
        return min(tried, key=lambda each: each.floor_seconds).solution if tried else None

    def _prove(self) -> None:
        """Give each problem to the integer program, most promising first."""
        limit, deadline = self._demands.memory_limit, time.monotonic() + INTEGER_SECONDS
        deadline = min(deadline, self._deadline)
        fitting = ([each for each in tried if each.fits(limit)] for tried in self._tried.values())
        starts = [min(each, key=Candidate.step_seconds) for each in fitting if each]
        unfinished = []
        for start in sorted(starts, key=Candidate.step_seconds):
            problem, goal = start.problem, start.goal._replace(byte_price=0.0)
            binds = not all(each.fits(limit) for each in self._tried[problem])
            spare = limit - start.estimate.peak_bytes if binds else math.inf
            _log.info("Solving an integer program on the mesh %s", problem.task.mesh.shape)
            own, best = (each.sketch.seconds(goal.exposed) for each in (start, self.leader.best))
            gain = max(own * _INTEGER_TOLERANCE, own - best * _INTEGER_REACH)
            limits = Limits(deadline - time.monotonic(), spare, gain)
            if limits.seconds > 0 and (found := integer(problem, goal, start.solution, limits)):
                self.leader.offer(Candidate(problem, found, goal, start.recompute))
            else:
                unfinished.append(problem.task.mesh.shape)
        if unfinished and not self._is_late():
            warnings.warn(
                f"integer_programming reached its limit of {INTEGER_SECONDS:g} s. On the meshes "
                f"{sorted(set(unfinished))} it keeps what dynamic programming found; pass mesh= "
                "to give one of them all the time.",
                stacklevel=2,
            )


def _first_floor(entry: tuple[int, tuple[Solve, Candidate]]) -> float:
    return entry[1][1].floor_seconds


def first_goal(problem: Problem) -> Goal:
    demands = problem.task.demands
    regather = bool(demands.shard_storage) if demands.regather is None else demands.regather
    return Goal(regather, exposed=1 - problem.costs.overlap)


def solver(problem: Problem, policy: str, given: Mapping[int, Choices]) -> Solve:
    """The solver that the task asks for, choosing for every variable that is not `given`."""
    open_to: Allowed = propagated(problem) if _propagates(problem) else problem.options
    method = recursive if problem.task.demands.search_mode == "recursive_programming" else dynamic

    def allowed(variable: int, axis: int) -> Sequence[Choice]:
        return [given[variable][axis]] if variable in given else open_to(variable, axis)

    return partial(_solve, method, problem, policy, allowed)


def _solve(
    method: Callable[[Problem, Goal, Allowed, Solution | None], Solution],
    problem: Problem,
    policy: str,
    allowed: Allowed,
    goal: Goal,
    start: Solution | None,
) -> Candidate:
    return Candidate(problem, method(problem, goal, allowed, start), goal, policy)


def _propagates(problem: Problem) -> bool:
    demands = problem.task.demands
    return demands.follow_layouts or demands.search_mode == "sharding_propagation"


def _has_layouts(problem: Problem) -> bool:
    annotated = (v.node and isinstance(v.freedom, Strategy) for v in problem.vertices)
    return bool(problem.task.constraints) or any(annotated)
