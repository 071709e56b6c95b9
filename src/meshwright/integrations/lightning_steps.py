"""A Lightning module as a model whose forward pass is its `training_step`."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from meshwright.train.module import ParallelModule

_LOGGED = "meshwright_logged"
# By the id of a Lightning module, which may go on to another trainer.
_parallelised: WeakValueDictionary[int, ParallelModule] = WeakValueDictionary()


class LightningSteps(nn.Module):
    PREFIX = "inner."

    def __init__(self, module: nn.Module, defers_logs: bool) -> None:
        """With `defers_logs` a step returns what it would log, as it may be captured or rerun."""
        super().__init__()
        self.inner: Any = module
        self.defers_logs = defers_logs

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        logged: list[Any] = []
        if self.defers_logs:
            self.inner.log = lambda *args, **kwargs: logged.append((args, kwargs))
        try:
            output = self.inner.training_step(*args, **kwargs)
        finally:
            if self.defers_logs:
                del self.inner.log
        if output is None:
            raise ValueError(
                "training_step returned None, but every rank must take part in backward; to skip "
                "a batch, return its loss times 0"
            )
        return {**(output if isinstance(output, dict) else {"loss": output}), _LOGGED: logged}

    def finish(self, output: dict[str, Any]) -> dict[str, Any]:
        """Log what the step would have, and return its own output."""
        for args, kwargs in output.pop(_LOGGED):
            self.inner.log(*args, **kwargs)
        return output

    @staticmethod
    def remember(parallel: ParallelModule) -> None:
        # The parameters' hooks keep the engine for as long as the module lives.
        vars(parallel._engine)["owner"] = parallel
        _parallelised[id(parallel.module.inner)] = parallel


def parallel_steps(module: nn.Module) -> ParallelModule | None:
    """What an earlier run has made of this Lightning module."""
    return _parallelised.get(id(module))
