"""The ways to run a call of a planned model as its own Python, from the fastest down.

They are: on each rank's rows, in micro-batches if the step has those; the same in one piece; on
all rows on every rank; and, with a warning that results may differ, each rank by itself.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from meshwright.comm.scalars import Scalar
from meshwright.graph.capture.snapshot import Snapshot
from meshwright.graph.graph import CaptureError
from meshwright.train.eager.engine import Engine, Footprint, Result, Unproven
from meshwright.train.eager.global_batch import GlobalBatch
from meshwright.train.eager.joins import Joins
from meshwright.train.eager.memory import Activations, Budget
from meshwright.train.eager.per_rank import LocalBatch
from meshwright.train.inputs.call import ModelCall
from meshwright.train.inputs.roles import SHARED
from meshwright.train.inputs.share import Share

_MOST_WARNINGS = 16
_RANKS_DIFFER = (
    "the model uses Python state or random numbers that differ between the ranks (seed them alike)"
)


@dataclass
class Findings:
    """What is known of calls that differ only in shapes, numbers and text."""

    failure: CaptureError | None = None
    """Why the last capture failed."""
    unproven: str | None = None
    """Why the model's code cannot run on each rank's rows."""
    undivided: str | None = None
    """Why it cannot run on micro-batches."""
    ranks_differ: bool = False
    """Whether the ranks get different losses even from the same rows."""
    signatures: object = None
    """The last call's arguments, to see numbers change."""


class EagerWays:
    def __init__(self, engine: Engine, per_rank: LocalBatch, budget: Budget, parts: int) -> None:
        """`parts` is the number of micro-batches in a step."""
        self._engine, self._per_rank, self._global = engine, per_rank, GlobalBatch(engine)
        self.budget, self._parts = budget, parts
        self._measures = budget.activations is None
        self._warned: set[str] = set()

    def fits(self, call: ModelCall, findings: Findings) -> bool:
        """Whether running on each rank's rows stays inside the memory limit."""
        return self._footprint(call, findings)[1]

    def can_replicate(self, call: ModelCall) -> bool:
        joinable = call.whole or (call.differs_in_shapes_only and not call.ragged)
        return joinable and self.budget.footprint(call, self._engine.ranks)[1]

    def run(self, call: ModelCall, findings: Findings, scale: Scalar) -> Result:
        """Runs the call in the fastest way that `findings` allow.

        If that way does not serve, it notes so in `findings` and raises `Unproven`.
        """
        share = self._share(call)
        if findings.unproven and self.can_replicate(call) and not findings.ranks_differ:
            try:
                return self._on_all_rows(call, share, findings.unproven, scale)
            except Unproven:
                findings.ranks_differ = True
                findings.unproven = _RANKS_DIFFER
        if findings.unproven:
            return self._each_by_itself(call, share, findings.unproven, scale)
        if findings.undivided:
            self.warn(f"A step runs as one micro-batch, because {findings.undivided}.")
        count = self._micro_batches(call, findings)
        footprint, fits = self._footprint(call, findings)
        if not fits:
            self.warn("This eager call may not fit memory_limit; pass fewer rows, or raise it.")
        self._global.can_pad = findings.failure is None
        try:
            if call.doing == "forward":
                result = self._global.forward(call, share, footprint)
            else:
                result = self._step(call, share, count, footprint, scale)
        except Unproven as why:
            if count > 1:
                findings.undivided = str(why)
            else:
                findings.unproven = str(why)
            raise
        if self._measures and call.grad_enabled and (made := self._global.activation_bytes):
            self.budget.activations = Activations.measured(made, call, count)
        return result

    def warn(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(topic or message)
            warnings.warn(message, stacklevel=2)

    def _share(self, call: ModelCall) -> Share:
        engine = self._engine
        share = Share.of(call, engine.data_index)

        def averaged(at: int, tensor: Tensor) -> Tensor:
            if share.roles[at] is not SHARED or not tensor.requires_grad:
                return tensor
            joins = Joins(engine.rendezvous, engine.reducer, in_forward=False)
            return joins.averaging_gradient(tensor)

        spread = call.grad_enabled and engine.ranks > 1 and not call.whole
        return (share.map(averaged) if spread else share).to(engine.context.param_dtype)

    def _step(
        self, call: ModelCall, share: Share, count: int, footprint: Footprint, scale: Scalar
    ) -> Result:
        engine = self._engine
        share = self._global.own_part(share) if call.whole and engine.ranks > 1 else share
        if count > 1 and not all(engine.rendezvous.require("step", share.can_be_cut)):
            raise Unproven("the inputs have different numbers of rows")
        snapshot = Snapshot(engine.model, engine.loss_fn, buffers=True) if count > 1 else None
        numbers = iter(range(count))

        def run(part: Share) -> Result:
            call.micro_batch = next(numbers)
            return self._global.on_own_rows(call, part, footprint, True, count)

        try:
            return Result(None, engine.step(share, count, run, scale))
        except Unproven:
            call.micro_batch = 0
            if snapshot:
                snapshot.restore()
            raise

    def _on_all_rows(self, call: ModelCall, share: Share, why: str, scale: Scalar) -> Result:
        footprint = self.budget.footprint(call, self._engine.ranks)[0]
        run = partial(self._global.on_all_rows, call, footprint=footprint)
        stepping = call.doing != "forward"
        result = Result(None, self._engine.step(share, 1, run, scale)) if stepping else run(share)
        self.warn(
            f"Every rank computes the whole batch, because {why}, and no program can serve the "
            "call. The result is one device's, and so is the speed. If dim 0 of an input is not "
            "its rows, say so with batch_dims."
        )
        return result

    def _each_by_itself(self, call: ModelCall, share: Share, why: str, scale: Scalar) -> Result:
        self.warn(
            f"Results may differ from one device's, because {why}, and the ranks' rows cannot be "
            "joined into one batch. Each rank computes that from its own rows, as under DDP. To "
            "avoid it, pass the same arguments and lengths on every rank, name the rows' dims "
            "with batch_dims, or leave more memory."
        )
        engine, footprint = self._engine, self.budget.footprint(call)[0]
        if call.doing == "forward":
            return self._per_rank.forward(share, footprint)
        share = share.part(engine.data_index, engine.ranks) if call.whole else share
        run = partial(self._per_rank.micro_batch, footprint=footprint)
        return Result(None, engine.step(share, 1, run, scale))

    def _footprint(self, call: ModelCall, findings: Findings) -> tuple[Footprint, bool]:
        return self.budget.footprint(call, 1 / self._micro_batches(call, findings))

    def _micro_batches(self, call: ModelCall, findings: Findings) -> int:
        if call.doing != "step" or findings.undivided:
            return 1
        rows = max(filter(None, call.counts), default=1)
        return max(min(self._parts, -(-rows // self._engine.ranks) if call.whole else rows), 1)
