"""One program: the captures of one state of the model, and what is lowered from them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from meshwright.comm import job
from meshwright.comm.consensus import alike_on_every_rank, on_first_rank
from meshwright.comm.objects import all_gather_object
from meshwright.graph.graph import CaptureError, Graph
from meshwright.graph.ranges.range import Point, Range
from meshwright.graph.ranges.sizes import OutOfRange, Sizes
from meshwright.program.executable import Executable
from meshwright.search.fusion import adapt_first, forms_of
from meshwright.search.plan.plan import Plan
from meshwright.search.planner import schedule_of
from meshwright.search.problem.task import Task
from meshwright.search.schedule.schedule import Schedule
from meshwright.train.inputs.call import checksum
from meshwright.train.planned.pipeline import PreparedStep, StepBuilder
from meshwright.train.planned.ragged import Proofs
from meshwright.train.planned.staging import loss_only
from meshwright.train.planned.traces import Tangents, Traces
from meshwright.train.planned.variants import Variants

GRAPHS_DIFFER = (
    "Rank {rank} and rank 0 run different computations. Every rank must have the same model, "
    "in the same state (train or eval, autocast, frozen parameters), with the same loss_fn, and "
    "with equal values in any tensor that is neither a parameter nor a buffer."
)


class Family(NamedTuple):
    """What calls have in common if they differ only in their shapes and their numbers."""

    outline: Hashable
    mode: Hashable
    grad_enabled: bool
    predicts: bool
    """A plain call does not return loss_fn's result, and may lack the labels that it needs."""


@dataclass(eq=False)
class RangeProgram:
    """One state of the model over a range of points, and all that was built for them."""

    number: int
    family: Family
    types: Hashable
    traces: Traces
    proofs: Proofs
    variants: Variants = field(default_factory=Variants)
    steps: StepBuilder | None = None
    """What runs it with stages or micro-batches."""
    tangents: Tangents = None
    """The outputs from which the last backward started."""

    @property
    def graph(self) -> Graph:
        return self.traces.main.capture.graph

    @cached_property
    def is_random(self) -> bool:
        return any(node.stream for node in self.graph.nodes)

    @property
    def side_effect(self) -> str | None:
        return self.traces.main.capture.side_effect

    def failed_guard(self) -> str | None:
        return self.traces.main.capture.guards.failure()

    def executable(
        self, plan: Plan, task: Task, point: Point, stepping: bool, may_build: bool
    ) -> Executable:
        """The lowered code for this point. Collective if it `may_build`.

        Otherwise it raises `OutOfRange` where it would have to capture or plan.
        """
        traces, tangents = self.traces, None if stepping else self.tangents

        def trace() -> tuple[Range, Sizes]:
            if not may_build:
                raise OutOfRange("backward from these outputs was not captured at these sizes")
            if change := self.failed_guard():
                raise RuntimeError(f"{change} between forward and backward")
            return traces.trace(point, tangents)

        def build() -> tuple[Executable, Task, Plan, Schedule]:
            graph = loss_only(found.graph(sizes)) if stepping else found.graph(sizes)
            own = replace(task, graph=graph, row_inputs=traces.row_inputs)
            forms = forms_of(own)
            index, adapted = on_first_rank(partial(adapt_first, forms, plan))
            own = forms[index]
            schedule = schedule_of(own, adapted)
            made = Executable(found.capture.differentiable, own, schedule, job.rank())
            return made, own, adapted, schedule

        known = traces.find(point, tangents)
        found, sizes = known or alike_on_every_rank(trace, digest, GRAPHS_DIFFER)
        return self.variants.obtain((found, stepping), sizes, build if may_build else None)

    def step(
        self, plan: Plan, task: Task, point: Point, count: int, may_build: bool
    ) -> PreparedStep:
        """Like `executable`, for a step with stages or with `count` micro-batches."""
        if self.steps is None:
            own = replace(task, row_inputs=self.traces.row_inputs)
            self.steps = StepBuilder(plan, own, self.traces, self.variants)
        return self.steps.at(point, count if self.family.grad_enabled else None, may_build)


def require_alike(traced: tuple[Range, Sizes]) -> None:
    """Raise on every rank unless all have captured the same."""
    digests, effects = zip(*all_gather_object((digest(traced), traced[0].capture.side_effect)))
    for rank, theirs in enumerate(digests):
        if theirs == digests[0]:
            continue
        # Ranks may draw other numbers from NumPy, or only one may log or fill a cache.
        if all(effects) or all(each[:-1] == digests[0][:-1] for each in digests):
            raise CaptureError.because(next(filter(None, effects)))
        raise ValueError(GRAPHS_DIFFER.format(rank=rank))


def digest(traced: tuple[Range, Sizes]) -> tuple[object, ...]:
    """What ranks compare of their captures. The last part tells whether a program may serve."""
    found, captured = traced[0], traced[0].capture
    constants = [checksum(tensor) for tensor in captured.graph.constants.values()]
    symbols = repr((found.entries, found.conditions))
    return captured.graph.fingerprint(), constants, symbols, captured.side_effect is None
