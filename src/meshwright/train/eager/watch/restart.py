"""Taking back an eager call that has to start over, or to run another way."""

from functools import partial

import torch
from torch import Tensor

from meshwright._torch import no_function_modes
from meshwright.graph.capture.snapshot import Snapshot
from meshwright.train.eager.engine import Engine
from meshwright.train.eager.watch.interception import Interceptor, Sites
from meshwright.train.eager.watch.watch import Watch
from meshwright.train.inputs.call import ModelCall


class Restart:
    """Restores the model's state to what it was before the call.

    A snapshot takes milliseconds, so a model that has been seen to change nothing goes without.
    That is checked again at calls 1, 2, 4, 8 and so on.
    """

    def __init__(self, engine: Engine, call: ModelCall, sites: Sites) -> None:
        self._engine, self._sites = engine, sites
        self._take = partial(Snapshot, engine.model, engine.loss_fn, call.arguments, buffers=True)
        sites.calls += 1
        self._checks = sites.checks_this_call
        self._snapshot: Snapshot | None = None
        self._buffers: list[tuple[Tensor, Tensor]] = []
        self._generator = torch.get_rng_state()
        if sites.leaves_traces or self._checks or sites.must_watch:
            self._snapshot = self._take()

    def save_buffers(self) -> None:
        """Copies the buffers, as the call has reached unwatched code that may write to them."""
        if self._snapshot is None:
            with no_function_modes():
                self._buffers = [(each, each.clone()) for each in self._engine.store.buffers]

    def undo(self, mode: Interceptor) -> None:
        written = list(mode.tracker.backups.values()) if isinstance(mode, Watch) else []
        for tensor, before in reversed([*self._buffers, *written]):
            tensor.data.copy_(before)
        if self._snapshot is not None:
            self._snapshot.restore()
        torch.set_rng_state(self._generator)
        self._snapshot = self._snapshot or self._take()

    def learn(self) -> None:
        """After a call that succeeded, notes whether it changed any state."""
        if self._checks and self._snapshot is not None:
            self._sites.leaves_traces = self._snapshot.differs()
