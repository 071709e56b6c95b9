"""From a task to a plan: the fastest solution that fits the memory limit, on the best mesh."""

from __future__ import annotations

import gc
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from meshwright.mesh.cluster.presets import is_gpu
from meshwright.search.cost.allocator import slack
from meshwright.search.cost.bounds import product_seconds
from meshwright.search.cost.breakdown import itemise
from meshwright.search.plan.plan import Baseline, Plan
from meshwright.search.plan.rival import Rival
from meshwright.search.problem.decisions import recall, spell_out
from meshwright.search.problem.problem import Problem
from meshwright.search.problem.task import Task
from meshwright.search.recomputation import recompute_just_enough
from meshwright.search.refusal import MemoryLimitError as MemoryLimitError
from meshwright.search.refusal import too_large
from meshwright.search.rivals import bound_of, degrees_of, rival_of
from meshwright.search.schedule.schedule import Schedule, schedule
from meshwright.search.schedule.stages import StagedSchedule
from meshwright.search.solvers.candidate import Candidate, Leader
from meshwright.search.solvers.fitting import fit, thriftiest
from meshwright.search.solvers.search import Search, first_goal, solver


@contextmanager
def collector_paused() -> Iterator[None]:
    """A search makes millions of objects and no cycles, and Python would keep scanning them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def search(tasks: Iterable[Task], deadline: float = math.inf) -> Plan:
    """The best plan for one graph, given as a task for each mesh to try.

    Past the `deadline`, on the clock of `time.monotonic`, it is the first that fits.
    """
    started = time.perf_counter()
    searching = Search(list(tasks), deadline=deadline)
    if (best := searching.run()) is None:
        best = searching.smallest()
        if not best.fits(searching.leader.limit):
            raise too_large(best)
    plan = _with_baselines(best, searching)
    return replace(plan, search_seconds=time.perf_counter() - started)


@collector_paused()
def challenge(tasks: Iterable[Task], to_beat: float, deadline: float) -> tuple[Plan | None, Rival]:
    """A plan that fits and is faster than `to_beat` seconds, if any is; and the best attempt."""
    searching = Search(tasks := list(tasks), to_beat, deadline)
    # The first plan that fits is shown beside its baselines.
    best, leader = searching.run(with_baselines=to_beat == math.inf), searching.leader
    if leader.has_any:
        found = _with_baselines(best, searching) if best else None
        return found, rival_of("pipeline", leader.best)
    return None, bound_of("pipeline", tasks[0])


def adapt(task: Task, plan: Plan) -> Plan:
    """The plan for another capture of its model, whose task pins the parameters where they are.

    Ops keep their decisions; only new ones are chosen, unless the result does not fit.
    """
    problem, policy = Problem(task.recomputing(plan._recompute)), plan._recompute
    goal = first_goal(problem)._replace(regather=plan._regather)
    best = solver(problem, policy, recall(problem, plan._decisions))(goal, None)
    leader = Leader(_limit(best))
    if leader.offer(best):
        solve = solver(problem, policy, {})
        recompute_just_enough(task.graph, leader)
        fit(solve, solve(goal, best.solution), leader)
    if leader.winner is None:
        smallest = thriftiest(solver(problem, policy, {}), goal, problem)[0]
        leader.offer(smallest)
        if leader.winner is None:
            raise too_large(min(smallest, leader.best, key=lambda each: each.estimate.peak_bytes))
    return replace(_to_plan(leader.best), search_seconds=plan.search_seconds)


def peak_of(task: Task, plan: Plan) -> int | None:
    """The peak on another capture with all of the plan's decisions, if they apply and fit."""
    problem = Problem(task.recomputing(plan._recompute))
    known = recall(problem, plan._decisions)
    if len(known) < len(problem.variables):
        return None
    goal = first_goal(problem)._replace(regather=plan._regather)
    found = Candidate(problem, [known[index] for index in sorted(known)], goal, plan._recompute)
    return found.estimate.peak_bytes if found.fits(_limit(found)) else None


def _limit(candidate: Candidate) -> int:
    """The memory limit, raised by the outputs: they are the caller's, and no plan avoids them."""
    task, steps = candidate.problem.task, candidate.schedule
    # A head's weight does count. It is returned as a copy, for logits that may never be read.
    heads = {key for each in task.graph.logits.values() for key in (each.weight, each.bias)}
    limit = task.demands.memory_limit
    for key, slot in steps.outputs.items():
        if key not in heads:
            limit += 2 * slot.nbytes
        elif slot is steps.sources.get(slot.value):
            limit -= slot.nbytes
    return limit


def schedule_of(task: Task, plan: Plan) -> Schedule:
    """The steps of a plan that was made for this very graph."""
    problem = Problem(task.recomputing(plan._recompute))
    known = recall(problem, plan._decisions)
    solution = [known[index] for index in range(len(problem.variables))]
    spare = task.demands.memory_limit - plan.peak_bytes
    return replace(schedule(problem, solution, plan._regather), spare_bytes=spare)


def _with_baselines(best: Candidate, searching: Search) -> Plan:
    compared, seen = searching.compared(), [degrees_of(best)]
    rivals = [rival_of(name, leader.best) for name, leader in compared.items()]
    seen += [dict(each.degrees) for each in rivals]
    for rival in (rival_of("another mesh", each) for each in searching.runners_up(best)):
        if rival.degrees not in seen:
            rivals.append(rival)
            seen.append(dict(rival.degrees))
    return replace(
        _to_plan(best),
        reserved_bytes=_reserved(best),
        baselines={name: _to_baseline(leader) for name, leader in compared.items()},
        _rivals=tuple(rivals),
        _product_seconds=product_seconds(searching.first_task),
        _cut_short=searching.was_cut_short,
    )


def _reserved(candidate: Candidate) -> int | None:
    task, steps = candidate.problem.task, candidate.schedule
    if task.pipeline or not is_gpu(task.device):
        return None
    kept = {*steps.outputs.values(), *steps.gradients.values()}
    return candidate.estimate.peak_bytes + slack([*steps.forward, *steps.backward], kept)


def _to_baseline(leader: Leader) -> Baseline:
    best, cost = leader.best, leader.best.estimate
    setup = best.problem.task.mesh.shape, best.recompute
    return Baseline(cost.step_seconds, cost.peak_bytes, best.fits(leader.limit), *setup)


def _to_plan(candidate: Candidate) -> Plan:
    problem, steps = candidate.problem, candidate.schedule
    task = problem.task
    cut = StagedSchedule(task, steps, candidate.goal.regather) if task.pipeline else None
    storage = {name: steps.sources[v].sharding for name, v in task.graph.parameters.items()}
    decisions = spell_out(problem, candidate.solution)
    work = tuple(_work(problem, decisions, axis) for axis in range(len(task.links)))
    setup = candidate.goal.regather, candidate.recompute
    cost, (module_costs, traffic) = candidate.estimate, itemise(problem, steps, cut)
    plan = Plan(task.mesh, 0.0, storage, decisions, *setup, cost, module_costs, traffic, work)
    plan = replace(plan, degrees=degrees_of(candidate))
    if cut is None:
        return plan
    holders = cut.holders(task.graph.parameters.values())
    return replace(plan, _pipeline=task.pipeline, _holders=dict(zip(storage, holders)))


def _work(
    problem: Problem, decisions: Mapping[str, tuple[str, ...]], axis: int
) -> dict[str, float]:
    kinds = {"rows": "split by batch", "divide": "split by features or positions"}
    kinds |= {"positions": "split by positions", "mirror": "split by positions, mirrored"}
    amounts: Counter[str] = Counter()
    for vertex in problem.vertices:
        if (node := vertex.node) and not node.rule.view:
            word = decisions[vertex.name][axis].partition(" ")[0]
            size = node.rule.flops + sum(value.nbytes for value in node.results)
            amounts[kinds.get(word, "repeated")] += int(size)
    return {kind: amount / max(amounts.total(), 1) for kind, amount in amounts.most_common()}
