"""Using a trainer's plain model while its parameters are sharded: `generate`, and callbacks."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from meshwright.comm import job
from meshwright.comm.objects import all_gather_object
from meshwright.train.eager.engine import Footprint
from meshwright.train.module import ParallelModule

_IN_CALLBACK = "a trainer's callback is running"
# Only these are sure to happen on every rank. `on_log`, say, follows any rank's `trainer.log`.
_EVENTS = (
    *(f"on_{span}_{end}" for span in ("train", "epoch", "step") for end in ("begin", "end")),
    *("on_evaluate", "on_predict", "on_save"),
)


def route_generate(parallel: ParallelModule) -> None:
    """Replace the plain model's `generate`, so that ranks that finish early serve the others."""
    model: Any = parallel.module
    own, engine = model.generate, parallel._engine

    def generate(caller: Any, *args: Any, **kwargs: Any) -> Any:
        if caller is not model:  # a copy
            return type(caller).generate(caller, *args, **kwargs)
        if engine.zero.is_running:
            return own(*args, **kwargs)
        if not job.current().state.get(_IN_CALLBACK):
            return parallel.generate(*args, **kwargs)
        # This rank may be here alone, so it asks for each layer.
        with torch.no_grad(), engine.running(Footprint(reshard=True)):
            generated = own(*args, **kwargs)
        engine.rendezvous.serve_others()
        return generated

    model.generate = MethodType(generate, model)


def serve_callbacks(handler: Any, parallel: ParallelModule) -> None:
    """Let a user's callback run the model on one rank, as under DDP, while the others serve it."""
    own = {event for event in _EVENTS for each in handler.callbacks if _is_users(each, event)}
    events = set().union(*all_gather_object(own))
    call: Callable[..., Any] = MethodType(type(handler).call_event, handler)

    def call_event(event: str, *args: Any, **kwargs: Any) -> Any:
        state = job.current().state
        if event not in events or state.get(_IN_CALLBACK):
            return call(event, *args, **kwargs)
        state[_IN_CALLBACK] = True
        try:
            control = call(event, *args, **kwargs)
        finally:
            del state[_IN_CALLBACK]
        parallel._engine.rendezvous.require(f"the end of the callbacks' {event}")
        return control

    handler.call_event = call_event


def _is_users(callback: object, event: str) -> bool:
    module = getattr(getattr(callback, event, None), "__module__", None) or ""
    return not module.startswith(("transformers.", "meshwright."))
