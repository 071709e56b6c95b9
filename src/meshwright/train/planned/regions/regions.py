"""Choosing a model's regions: around each failure, the smallest call that can be one."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Callable

from torch import nn

from meshwright import _torch
from meshwright.graph.capture.capture import Capture
from meshwright.graph.capture.failures import refusal
from meshwright.graph.capture.observer import TooManyOps
from meshwright.graph.graph import CaptureError, Graph
from meshwright.train.config.context import ParallelContext
from meshwright.train.planned.regions.callee import Unsuited
from meshwright.train.planned.regions.recording import Recording
from meshwright.train.planned.regions.region import FORWARD, Region
from meshwright.train.planned.regions.sites import Boundary, boundaries_around
from meshwright.train.planned.variants import Recent

_MOST_KINDS = 4096
_NO_BOUNDARY = "it is in no submodule, nor in a function that is called by its global name"
_ADVICE = "move that code into a small submodule whose results have fixed shapes"

_log = logging.getLogger("meshwright.capture")


class Regions:
    """What the captures of one model have found out."""

    def __init__(self, most_bytes: float = math.inf) -> None:
        """A region is run to be captured, so its parameters may take `most_bytes` at most."""
        self._most_bytes = most_bytes
        self.failure: CaptureError | None = None
        """What first made a region necessary."""
        self._boundaries: list[Boundary] = []
        self._probed = Recent(_MOST_KINDS)

    def capture(
        self,
        model: nn.Module,
        attempt: Callable[[Recording], Capture],
        symbols: _torch.Symbols | None,
    ) -> Capture:
        """Attempts the capture until it works. If it never does, raises the first error."""
        boundaries, unsuited = list(self._boundaries), set[Boundary]()
        first: CaptureError | None = None
        why = ""
        while True:
            recording = Recording(model, boundaries, self._probed, symbols, self._most_bytes)
            try:
                with recording:
                    found = attempt(recording)
                break
            except CaptureError as error:
                cause = error.__cause__
                if symbols or cause is None or not _region_may_help(cause):
                    raise
                first, why = first or error, error.reason if recording.unsuited else why
                around = boundaries_around(cause, model)
                # A boundary that the failure got past was reached in a way that cannot be seen.
                unsuited.update(
                    [recording.unsuited] if recording.unsuited else set(around) & {*boundaries}
                )
                around = [each for each in around if each not in unsuited]
                boundaries = [each for each in boundaries if each not in unsuited]
                if not around:
                    raise _explained(first, why, unsuited) from cause
                boundaries += [each for each in around[:1] if each not in boundaries]
                _log.info("Capturing again with an opaque region in %s", around[0].target)
        self._boundaries, self.failure = boundaries, self.failure or first
        for region in regions_in(found.graph) if first else ():
            if region.rows_meet:
                warnings.warn(
                    f"{region.callee.name} cannot be captured, and runs as an opaque region. Every "
                    f"rank runs it on the whole batch, because {region.rows_meet}.",
                    stacklevel=2,
                )
                break
        return found


def regions_for(
    context: ParallelContext, placed: bool, most_bytes: float = math.inf
) -> Regions | None:
    """None, unless the user asks for a split that eager calls lack, as `placed` layouts do.

    Eager calls are otherwise faster than regions, since they run no code twice.
    """
    splits = context.pipeline_stages != 1 or bool(context.degrees and context.degrees.splits_model)
    return Regions(most_bytes) if splits or placed or context.strategy_ckpt_load_file else None


def regions_in(graph: Graph) -> list[Region]:
    return [node.args[0] for node in graph.nodes if node.op is FORWARD]


def _region_may_help(cause: BaseException) -> bool:
    if isinstance(cause, CaptureError):
        return isinstance(cause, (Unsuited, TooManyOps))
    return isinstance(cause, Exception) and refusal(cause) is not None


def _explained(error: CaptureError, why: str, tried: set[Boundary]) -> CaptureError:
    why = why if tried else _NO_BOUNDARY
    reason = f"{error.reason}, and it cannot be an opaque region, as {why}" if why else error.reason
    if all(each.is_plain_function for each in tried):
        reason += f"; {_ADVICE}"
    return CaptureError.because(reason, error.line)
