"""A model's captured programs: finding the one that serves a call, building one, and running it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from meshwright.comm import job
from meshwright.comm.consensus import meet, on_every_rank
from meshwright.comm.scalars import Scalar
from meshwright.graph.graph import CaptureError, Graph
from meshwright.graph.ranges.range import Point
from meshwright.graph.ranges.sizes import OutOfRange, Sizes
from meshwright.graph.structure import Structure
from meshwright.program.backward import Caller
from meshwright.program.executable import Executable, run, trimmed
from meshwright.search.plan.plan import Plan
from meshwright.search.problem.task import Task
from meshwright.train.config.context import ParallelContext
from meshwright.train.inputs.batch import Batch, global_batch, rows_first
from meshwright.train.inputs.call import ModelCall
from meshwright.train.inputs.padding import Padding
from meshwright.train.inputs.returned_sizes import with_own_rows
from meshwright.train.planned.capture_config import CaptureConfig
from meshwright.train.planned.pipeline import PreparedStep
from meshwright.train.planned.program import Family, RangeProgram, require_alike
from meshwright.train.planned.ragged import PaddingShows, Proofs, Trim
from meshwright.train.planned.staging import MicroBatches
from meshwright.train.planned.traces import History, Traces
from meshwright.train.planned.variants import Recent

MAX_PROGRAMS = 32
# The points at which programs stay bound. Binding one again takes some milliseconds.
MAX_BOUND = 128


@dataclass
class _Bound:
    """A program at one point."""

    sizes: Sizes
    structure: Structure
    """The structure of what the model returns."""
    runnables: dict[Hashable, Any] = field(default_factory=dict)
    graph: Graph | None = None


class Programs:
    """The programs of one model. All ranks build and drop them alike, so their numbers agree."""

    plan: Plan
    task: Task
    """The plan's task, with the parameters pinned where they are stored."""

    def __init__(self, config: CaptureConfig, context: ParallelContext, padding: Padding) -> None:
        self.config, self._context, self._padding = config, context, padding
        self.example_paths: tuple[Hashable, ...] = ()
        self._programs: OrderedDict[int, RangeProgram] = OrderedDict()
        self._latest: dict[Family, RangeProgram] = {}
        self._histories, self._bound = Recent(MAX_PROGRAMS), Recent(MAX_BOUND)
        self._numbers = count()

    def expected(self, call: ModelCall) -> int | None:
        """The number of the program that last ran such a call, if its guards hold on this rank."""
        program = self._latest.get(self._family(call))
        return None if program is None or program.failed_guard() else program.number

    def batch(self, call: ModelCall, force_padding: bool) -> Batch:
        """The call's global batch. If there is none, every rank raises ValueError."""
        return global_batch(call, self._padding, force_padding)

    def takes_numbers(self, call: ModelCall, batch: Batch) -> bool:
        """Whether one program may yet serve such calls whatever numbers they pass."""
        history = self._histories.get((self._family(call), batch.types))
        return bool(history and not history.fixed_numbers and not history.fixed_sizes)

    def takes_sizes(self, call: ModelCall, batch: Batch) -> bool:
        """Whether one program may yet serve such calls whatever their shapes."""
        history = self._histories.get((self._family(call), batch.types))
        return not (history and history.fixed_sizes)

    def find(self, call: ModelCall, batch: Batch) -> tuple[RangeProgram | None, str | None]:
        """The program that serves this call. Failing that, what changed if one did.

        Collective. It runs none of the model's code, and raises Declined on every rank or on none.
        """
        program, change = self._covering(call, batch)
        if program is None:
            return None, change
        self._trim(program, batch, call.doing)
        if not program.traces.main.example.key:
            # A program for one point is lowered at its first call, as the example's is.
            self.lower(program, batch.point, call.doing)
        else:
            try:
                self._runnable(program, batch.point, call.doing, may_build=False)
            except (OutOfRange, ValueError):  # `build` meets the same error, and reports it
                return None, None
        self._keep(program)
        return program, None

    def build(self, call: ModelCall, batch: Batch, for_range: bool) -> RangeProgram:
        """Capture and lower. Collective, and so are its CaptureError and its Declined.

        A program is `for_range` where other shapes would need one too.
        """
        program = known = self._covering(call, batch)[0]
        if program is None:
            history = self._history(self._family(call), batch)
            if batch.own_points and not batch.forced and history.fixed_sizes:
                raise PaddingShows(f"the ranks' lengths differ, and {history.fixed_sizes}")
            program = self.capture(call, batch, history if for_range or batch.own_points else None)
            if program.side_effect:
                raise CaptureError.because(program.side_effect)
            self._keep(program)  # if it declines, it will do so again without a capture
        self._trim(program, batch, call.doing)
        try:
            self.lower(program, batch.point, call.doing)
        except Exception:
            if known is None:
                self._drop(program)
            raise
        self._keep(program)
        return program

    def capture(
        self, call: ModelCall, batch: Batch, history: History | None = None
    ) -> RangeProgram:
        family = self._family(call)
        inputs = call.structure, batch.specs, batch.row_inputs
        traces = Traces(self.config, *inputs, family.grad_enabled, not family.predicts, history)
        require_alike(on_every_rank(partial(traces.trace, batch.point)))
        no_symbols = history.fixed_sizes if history else None
        return RangeProgram(
            next(self._numbers), family, batch.types, traces, Proofs(traces.main, no_symbols)
        )

    def keep_example(self, program: RangeProgram, call: ModelCall) -> None:
        self._history(program.family, self.batch(call, force_padding=True))
        self._keep(program)

    def lower(self, program: RangeProgram, point: Point, doing: str) -> None:
        self._runnable(program, point, doing, may_build=True)

    def forward(
        self,
        program: RangeProgram,
        call: ModelCall,
        batch: Batch,
        state: list[Tensor],
        caller: Caller,
    ) -> tuple[Any, Tensor | None]:
        """The model's own output, for the rows that this rank passed, and its loss."""
        inputs, graph = batch.padded(rows_first(call, call.tensors)), program.graph
        runnable = self._runnable(program, batch.point, "forward", may_build=True)
        if isinstance(runnable, PreparedStep):
            outputs = runnable.run(state, inputs, batch.counts, 1.0, call.seed)[1]
        else:
            outputs = run(runnable, state, inputs, batch.counts, call.seed, caller)
        bound = self._bind(program, batch.point)
        structure = bound.structure
        loss = None if graph.loss is None else outputs[list(graph.outputs).index(graph.loss)]
        if trim := self._trim(program, batch, "forward"):
            outputs = list(map(trim, graph.outputs, outputs))
            structure = program.traces.main.structure(trim.own)
        elif structure.numbers and batch.row_inputs:
            counts = batch.counts[batch.row_inputs[0]] or ()
            sizes = program.traces.returned_sizes(batch.point, structure)
            structure = with_own_rows(structure, sizes, counts, job.rank())
        if call.windows:
            bound.graph = bound.graph or program.traces.main.graph(bound.sizes)
            outputs = trimmed(bound.graph, outputs, call.windows)
        return structure.build(outputs), loss

    def step(
        self,
        program: RangeProgram,
        call: ModelCall,
        batch: Batch,
        state: list[Tensor],
        caller: Caller,
        scale: Scalar,
    ) -> Tensor:
        """The loss. The gradients of `scale` times it go to the `caller`."""
        inputs = batch.padded(rows_first(call, call.tensors))
        runnable = self._runnable(program, batch.point, "step", may_build=True)
        if isinstance(runnable, Executable):
            (loss,) = run(runnable, state, inputs, batch.counts, call.seed, caller, loss_only=True)
            loss.backward(torch.empty_like(loss).fill_(scale))
            return loss.detach().reshape(())
        outcome, (loss,) = runnable.run(state, inputs, batch.counts, scale, call.seed)
        for at in runnable.runner.differentiated:
            # On other stages a gradient is empty, as its parameter is.
            nothing = torch.empty(0, dtype=state[at].dtype, device=state[at].device)
            caller.accumulate(at, outcome.gradients.pop(at, nothing))
        return loss.reshape(())

    def for_tangents(
        self, program: RangeProgram, point: Point, tangents: frozenset[int]
    ) -> Executable:
        """The executable for a backward from these outputs, which later calls then expect too."""
        program.tangents = None if tangents == frozenset(program.graph.tangents) else tangents
        found = self._runnable(program, point, "forward", may_build=True)
        assert isinstance(found, Executable)
        return found

    def micro_batches(self, program: RangeProgram) -> MicroBatches:
        traces = program.traces
        return MicroBatches(
            self.config, traces.structure, traces.specs, program.graph, traces.row_inputs
        )

    def is_pipelined(self, doing: str) -> bool:
        return self.plan.pipeline_stages > 1 or (doing == "step" and bool(self.plan._pipeline))

    def _covering(self, call: ModelCall, batch: Batch) -> tuple[RangeProgram | None, str | None]:
        """The program whose capture holds for this call, or else what changed. Collective."""

        def covers(program: RangeProgram) -> bool:
            if program.types != batch.types or not program.proofs.can_judge(batch):
                return False
            is_bound = (program.number, batch.point) in self._bound
            return is_bound or program.traces.main.sizes(batch.point) is not None

        expected = {report.program for report in call.reports}
        found = self._programs.get(call.report.program) if len(expected) == 1 else None  # type: ignore[arg-type]
        if found is not None and covers(found):
            return found, None
        family = self._family(call)
        fitting = [p for p in self._programs.values() if p.family == family and covers(p)]
        if not fitting:
            return None, None
        heard = meet("a step (checking guards)", [each.failed_guard() for each in fitting])
        failures = [next(filter(None, column), None) for column in zip(*heard)]
        return (fitting[failures.index(None)], None) if None in failures else (None, failures[-1])

    def _history(self, family: Family, batch: Batch) -> History:
        history = self._histories.obtain((family, batch.types), History)
        history.note([batch.point, *batch.own_points])
        return history

    def _keep(self, program: RangeProgram) -> None:
        self._programs[program.number] = self._latest[program.family] = program
        self._programs.move_to_end(program.number)
        if len(self._programs) > MAX_PROGRAMS:
            self._drop(next(iter(self._programs.values())))

    def _drop(self, program: RangeProgram) -> None:
        del self._programs[program.number]
        if self._latest.get(program.family) is program:
            del self._latest[program.family]
        for key in [key for key in self._bound if key[0] == program.number]:  # type: ignore[index]
            del self._bound[key]

    def _family(self, call: ModelCall) -> Family:
        unlike = not call.grad_enabled or call.structure.paths != self.example_paths
        predicts = call.doing == "forward" and self.config.loss_fn is not None and unlike
        return Family(call.structure.outline, call.report.mode, call.grad_enabled, predicts)

    def _trim(self, program: RangeProgram, batch: Batch, doing: str) -> Trim | None:
        if not batch.own_points:
            return None
        graph = program.graph
        loss = [] if graph.loss is None else [graph.loss]
        return program.proofs.check(batch, loss if doing == "step" else list(graph.outputs))

    def _bind(self, program: RangeProgram, point: Point) -> _Bound:
        def bound() -> _Bound:
            sizes = program.traces.main.bind(point)
            assert sizes is not None
            return _Bound(sizes, program.traces.main.structure(sizes))

        return self._bound.obtain((program.number, point), bound)

    def _runnable(
        self, program: RangeProgram, point: Point, doing: str, may_build: bool
    ) -> Executable | PreparedStep:
        """The program lowered at this point. Collective if it `may_build`.

        Otherwise it raises `OutOfRange` where it would have to capture or plan.
        """
        runnables, stepping = self._bind(program, point).runnables, doing == "step"
        key = doing if stepping else program.tangents
        if key not in runnables:
            if self.is_pipelined(doing):
                parts = max(self._context.grad_accumulation_step, self.plan.micro_batches)
                runnables[key] = program.step(self.plan, self.task, point, parts, may_build)
            else:
                runnables[key] = program.executable(
                    self.plan, self.task, point, stepping, may_build
                )
        found: Executable | PreparedStep = runnables[key]
        return found
