"""Running a call in the planned modes: as a program where that pays, and otherwise eagerly.

All ranks decide from what all have reported, so they take the same way.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from meshwright._frames import user_line
from meshwright.comm.scalars import Scalar
from meshwright.comm.transport.calls import CollectiveError
from meshwright.graph.capture.snapshot import Snapshot
from meshwright.graph.graph import CaptureError
from meshwright.graph.structure import flatten
from meshwright.program.executable import Executable
from meshwright.rules.fallback import FallbackError
from meshwright.rules.operands import Arguments
from meshwright.train.choice import CallCounts
from meshwright.train.eager.engine import Engine, Result, Unproven
from meshwright.train.eager.memory import Budget
from meshwright.train.eager.per_rank import LocalBatch
from meshwright.train.eager.ways import EagerWays, Findings
from meshwright.train.inputs.batch import Batch
from meshwright.train.inputs.call import ModelCall
from meshwright.train.planned.example import as_capture_error
from meshwright.train.planned.program import RangeProgram
from meshwright.train.planned.programs import Programs
from meshwright.train.planned.ragged import Declined, PaddingError, PaddingShows
from meshwright.train.stats import Stats
from meshwright.train.steady import Choice, Steady

_MOST_KINDS = 256


class Dispatcher:
    def __init__(
        self,
        engine: Engine,
        per_rank: LocalBatch,
        programs: Programs,
        budget: Budget,
        counts: CallCounts,
        stats: Stats,
        agree: Callable[[str, Arguments, int], ModelCall],
    ) -> None:
        self._engine, self.programs, self.counts = engine, programs, counts
        self._stats, self._agree = stats, agree
        parts = max(engine.context.grad_accumulation_step, programs.plan.micro_batches)
        self.eager = EagerWays(engine, per_rank, budget, parts)
        self.steady = Steady(engine)
        self._findings: dict[Hashable, Findings] = {}
        self.failure: CaptureError | None = None
        """Why the example could not be captured, which is taken to hold until a capture works."""
        self.disabled: str | None = None
        """Why no program may run any more."""
        self._always = engine.context.capture == "always"
        # The user has asked for a kind of parallelism that eager calls lack.
        layouts = programs.config.layouts
        self._prefers_programs = programs.plan.pipeline_stages > 1 or any(vars(layouts).values())
        self._prefers_programs |= bool((asked := engine.context.degrees) and asked.splits_model)

    def for_copy(
        self, model: nn.Module
    ) -> tuple[Programs, Budget, CallCounts, CaptureError | None]:
        """What a copy of the model starts with: the plan, and no program."""
        old = self.programs
        programs = Programs(replace(old.config, model=model), self._engine.context, old._padding)
        programs.plan, programs.task, programs.example_paths = old.plan, old.task, old.example_paths
        counts = CallCounts(self.counts.threshold, self.counts.range_pays)
        return programs, self.eager.budget, counts, self.failure

    def cannot_capture(self, failure: CaptureError) -> None:
        self.eager.warn(
            f"The model runs eagerly, without a captured program, because {_described(failure)}. "
            "The result is the same; `model.stats` counts such calls.",
            topic="eager",
        )

    def run_as_before(self, call: ModelCall, scale: Scalar) -> Result | None:
        """Run the last call's program without meeting first. None unless all repeat that call."""

        def run(heard: ModelCall, last: Choice) -> Result:
            return self._run_program(last.program, last.batch, heard, scale)

        result = self.steady.repeat(call, self._circumstances, run)
        self._stats.program_calls += result is not None
        return result

    def _circumstances(self, digest: str) -> Hashable:
        """What decides, besides the ranks' reports, whether a call runs as a program."""
        return self.disabled, self._engine.reducer.defers, self.counts.has_program(digest)

    def run(self, call: ModelCall, scale: Scalar) -> Result:
        """Run a call as a program or eagerly. A step differentiates `scale` times the loss."""
        self.steady.hear(call)
        findings = self._findings_for(call)
        signatures = [report.signature for report in call.reports]
        steady, findings.signatures = findings.signatures in (None, signatures), signatures
        while True:
            try:
                program, batch = self._program(call, findings, steady)
            except Declined as why:
                reason = str(why)
            else:
                self._stats.program_calls += 1
                if not self.programs.is_pipelined(call.doing):
                    circumstances = self._circumstances(call.digest)
                    self.steady.note(call, Choice(program, batch, call.digest, circumstances))
                return self._run_program(program, batch, call, scale)
            self._require_room(call, findings, reason)
            try:
                result = self.eager.run(call, findings, scale)
            except Unproven:
                continue  # more is known now, so a program may be the next best way
            self._stats.count_eager(reason if reason.endswith(")") else f"{reason} ({user_line()})")
            self.counts.missed(call.digest)
            return result

    def _findings_for(self, call: ModelCall) -> Findings:
        if len(self._findings) > _MOST_KINDS:
            self._findings.clear()
        return self._findings.setdefault((call.kind, bool(call.ragged)), Findings(self.failure))

    def _program(
        self, call: ModelCall, findings: Findings, steady: bool
    ) -> tuple[RangeProgram, Batch]:
        """The program to run. Raises Declined, with the reason, if the call is to run eagerly."""
        counts, reducer = self.counts, self._engine.reducer
        known = counts.has_program(call.digest)
        # Three strengths of need: no other way is allowed; an eager call would be wrong or would
        # not fit; or programs are wanted for all shapes, so that one should serve a range.
        only_way = self._always or bool(call.windows)
        must = only_way or bool(findings.unproven) or not (known or self.eager.fits(call, findings))
        for_range = must or self._prefers_programs or bool(findings.undivided)
        if self.disabled and not only_way:
            raise Declined(self.disabled)
        if reducer.defers and reducer.may_defer and not for_range:
            raise Declined("no_sync keeps the gradients on each rank")
        trains = call.grad_enabled and not (for_range or known or findings.failure)
        may_range = trains and counts.wants_range(call.kind_digest)
        if not (for_range or known or may_range or counts.pays(call.digest)):
            raise Declined(_described(findings.failure) or "its shapes are new")
        batch = self._batch(call, findings, only_way)
        if call.doing == "forward" and batch.reshapes_empty_ranks and not must:
            raise Declined("a rank without rows passes other lengths than the rest")
        for_range = for_range or (may_range and self.programs.takes_sizes(call, batch))
        try:
            return self._obtain(call, batch, findings, steady, must, for_range), batch
        except PaddingShows as why:
            if not must:
                raise
            if not findings.unproven:
                self.eager.warn(
                    f"The loss is that of the batch padded to one length, because {why}, and this "
                    "call cannot run eagerly. Pad the batches alike on all ranks to choose how."
                )
        batch = replace(batch, forced=True)
        return self._obtain(call, batch, findings, steady, must, for_range), batch

    def _batch(self, call: ModelCall, findings: Findings, only_way: bool) -> Batch:
        try:
            batch = self.programs.batch(call, force_padding=False)
        except ValueError:
            # Rows that meet at different lengths mean nothing until the user says how to pad.
            unpadded = findings.unproven and call.differs_in_shapes_only and not findings.failure
            if only_way or unpadded:
                raise
            raise Declined("the ranks pass different arguments or lengths") from None
        totals = {sum(each) for each in batch.counts if each}
        if len(totals) > 1 and self.programs.is_pipelined(call.doing) and not only_way:
            raise Declined("its inputs have different numbers of rows, which a pipeline cannot cut")
        return batch

    def _obtain(
        self,
        call: ModelCall,
        batch: Batch,
        findings: Findings,
        steady: bool,
        must: bool,
        for_range: bool,
    ) -> RangeProgram:
        """Find the program, or build it if that is due. Otherwise raises Declined."""
        counts = self.counts
        program, change = self.programs.find(call, batch)
        if program:
            counts.found(call.digest)
            return program
        # State or numbers that change at every step would cost a capture at every step.
        steady = steady or self.programs.takes_numbers(call, batch)
        can_wait = not must or (bool(findings.unproven) and self.eager.can_replicate(call))
        urgent = for_range and not findings.failure and (not can_wait or (steady and not change))
        # Where one program serves all shapes, the calls of all shapes count towards it.
        if for_range and counts.pays(call.kind_digest):
            counts.attempted(call.kind_digest, built=False)
        elif not (self._always or call.windows or urgent or counts.pays(call.digest)):
            if for_range:
                counts.missed(call.kind_digest)
            other = "its shapes are new" if steady else "a number among its arguments changed"
            raise Declined(_described(findings.failure) or change or other)
        return self._build(call, batch, findings, for_range)

    def _build(
        self, call: ModelCall, batch: Batch, findings: Findings, for_range: bool
    ) -> RangeProgram:
        started = time.perf_counter()
        try:
            program = self.programs.build(call, batch, for_range)
        except (Declined, CollectiveError, FallbackError, PaddingError):
            self.counts.attempted(call.digest, built=False)
            raise
        except Exception as error:
            if self._always or call.windows:
                raise
            findings.failure = as_capture_error(error)
            self.counts.attempted(call.digest, built=False)
            if isinstance(error, CaptureError):
                self.cannot_capture(error)
            raise Declined(_described(findings.failure)) from None
        finally:
            self._stats.capture_seconds += time.perf_counter() - started
        findings.failure = None
        self._stats.captures += 1
        self.counts.attempted(call.digest, built=True)
        return program

    def _require_room(self, call: ModelCall, findings: Findings, reason: str) -> None:
        """Raise if an eager call would not fit. Without a graph that is too rough to say."""
        if self._prefers_programs and not self.failure and not self.eager.fits(call, findings):
            raise CaptureError(
                f"This call cannot run as a program, because {reason}, and gathering each layer "
                "to run it eagerly would not fit memory_limit. Raise the limit, or pass fewer rows."
            )

    def _run_program(
        self, program: RangeProgram, batch: Batch, call: ModelCall, scale: Scalar
    ) -> Result:
        store, reducer = self._engine.store, self._engine.reducer
        state, caller = [*store.parameters, *store.buffers], _Caller(self, program, call, batch)
        if call.doing == "forward":
            return Result(*self.programs.forward(program, call, batch, state, caller))
        try:
            reducer.begin()
            loss = self.programs.step(program, call, batch, state, caller, scale)
            reducer.finish(compare=any(tensor.requires_grad for tensor in call.tensors))
            reducer.commit()
        finally:
            reducer.reset()
        return Result(None, loss)

    def for_second_derivatives(
        self, first: ModelCall, inputs: list[Tensor], seed: int
    ) -> list[Tensor]:
        """The outputs of a call that ran as a program, computed again by the model's code."""
        if self._always:
            raise RuntimeError(
                "A captured model has first derivatives only; for create_graph=True leave "
                '`capture` at "auto"'
            )
        dims = first.roles.dims(first.structure)
        inputs = [each.movedim(0, dim) if dim else each for each, dim in zip(inputs, dims)]
        call = self._agree("forward", first.structure.build(inputs), seed)
        failure = CaptureError.because("the loop takes second derivatives", user_line())
        self.disabled = _described(failure)
        self.cannot_capture(failure)
        findings, snapshot = self._findings_for(call), Snapshot(self._engine.model, buffers=True)
        try:
            result = self.eager.run(call, findings, 1.0)
        except Unproven:
            result = self.eager.run(call, findings, 1.0)
        finally:
            snapshot.restore()
        return flatten(result.output)[0]


@dataclass
class _Caller:
    """What a program's backward needs from the model: the other ranks, and the reducer."""

    dispatcher: Dispatcher
    program: RangeProgram
    call: ModelCall
    batch: Batch

    def expect_backward(self, node: Any) -> None:
        self.dispatcher._engine.rendezvous.expect(node)

    def at_end_of_pass(self, work: Callable[[], None]) -> None:
        self.dispatcher._engine.reducer.at_end(work)

    def meet(self, message: Any) -> list[Any]:
        return self.dispatcher.steady.meet_in_backward(message)

    def assume(self, message: Any, work: Callable[[], None]) -> bool:
        return self.dispatcher.steady.assume_in_backward(message, work)

    def for_tangents(self, tangents: frozenset[int]) -> Executable:
        return self.dispatcher.programs.for_tangents(self.program, self.batch.point, tangents)

    def accumulate(self, position: int, shard: Tensor) -> None:
        self.dispatcher._engine.reducer.add_reduced(position, shard)

    def eagerly(self, inputs: list[Tensor], seed: int) -> list[Tensor]:
        with self.program.traces.autocast.restored():
            return self.dispatcher.for_second_derivatives(self.call, inputs, seed)


def _described(failure: CaptureError | None) -> str:
    if failure is None:
        return ""
    return f"{failure.reason} ({failure.line})" if failure.line else failure.reason
