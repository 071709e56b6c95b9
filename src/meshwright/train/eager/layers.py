"""Recomputing and compiling a model layer by layer, in eager calls."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from meshwright._torch import checkpoints_around, tensor_tables
from meshwright.graph.capture.snapshot import Snapshot
from meshwright.graph.layers import layers
from meshwright.train.config.context import ParallelContext

_COSTLY = ("aten.mm.", "aten.addmm.", "aten.bmm.", "aten.convolution.", "aten._scaled_dot_product")

_UNSET = object()

Contexts = tuple[AbstractContextManager[Any], AbstractContextManager[Any]]


def require_layers(model: nn.Module, option: str) -> list[nn.Module]:
    found = [layer for layer in layers(model).values() if any(True for _ in layer.parameters())]
    if not found:
        raise ValueError(
            f"In the eager modes {option} acts on each layer in a ModuleList, ModuleDict or "
            "Sequential, and this model has none; leave it out"
        )
    return list(dict.fromkeys(found))


def compile_layers(model: nn.Module, context: ParallelContext) -> None:
    """Layer by layer, so that buckets still overlap backward and the loss shows its labels."""
    if context.enable_parallel_optimizer or context.param_dtype:
        raise NotImplementedError(
            f"In {context.parallel_mode} mode this release does not implement compile=True "
            "together with enable_parallel_optimizer or param_dtype; leave one out"
        )
    for layer in require_layers(model, "compile"):
        layer.compile()


class Recomputation:
    """`recompute_layers` for single calls, so that a capture still sees the model as it is."""

    def __init__(self, model: nn.Module, policy: str) -> None:
        snapshot = Snapshot(model)
        before = [(vars(module), dict(vars(module))) for module in model.modules()]
        if any(any(True for _ in layer.parameters()) for layer in layers(model).values()):
            recompute_layers(model, policy, nests=False)
        self._changes = [
            (now, name, value)
            for now, old in before
            for name, value in now.items()
            if old.get(name, _UNSET) is not value and "hook" not in name
        ]
        snapshot.restore()

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as undo:
            for attributes, name, value in self._changes:
                if name in attributes:
                    undo.callback(attributes.__setitem__, name, attributes[name])
                else:
                    undo.callback(attributes.pop, name)
                attributes[name] = value
            yield


def recompute_layers(model: Any, policy: str, nests: bool = True) -> None:
    """Keep only each layer's inputs for backward, and the matrix products that `policy` keeps.

    Unless it `nests`, a layer that the model checkpoints itself is left to that.
    """
    if getattr(model, "supports_gradient_checkpointing", False):
        # Hugging Face's own switch knows not to fill the attention cache twice.
        enable = getattr(model, "activation_checkpointing_enable", None)  # its newer name
        options = {"use_reentrant": False, "context_fn": partial(_contexts, None, policy)}
        (enable or model.gradient_checkpointing_enable)(options)
        return
    for layer in require_layers(model, "recompute"):
        contexts = partial(_contexts, layer, policy)
        layer.forward = partial(_recomputed, layer.forward, contexts, nests)


def _recomputed(
    forward: Callable[..., Any], contexts: Any, nests: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled() or (not nests and inside_checkpoint()):
        return forward(*args, **kwargs)

    def run(keywords: dict[str, Any], *positional: Any) -> Any:
        return forward(*positional, **keywords)

    # Torch restores the generators of only those devices that its positional arguments are on.
    return checkpoint(run, kwargs, *args, use_reentrant=False, context_fn=contexts)


def inside_checkpoint() -> bool:
    """Whether the calling code runs inside an activation checkpoint."""
    return any(checkpoints_around(sys._getframe()))


def _contexts(layer: nn.Module | None, policy: str) -> Contexts:
    """What surrounds a layer's first run, and its second."""
    first: Any = nullcontext()
    second: Any = nullcontext()
    if policy != "full":
        counts = Counter[bool]() if policy == "alternate" else None
        first, second = create_selective_checkpoint_contexts(partial(_keep_costly, counts))
    tables = [tensor_tables(module)[1] for module in layer.modules()] if layer is not None else []
    return first, _Replay([(table, _copies(table)) for table in tables if table], second)


def _keep_costly(
    counts: Counter[bool] | None, context: Any, op: object, *args: Any, **kwargs: Any
) -> CheckpointPolicy:
    """With `counts`, of each run's products so far, every second one is not kept."""
    keep = str(op).startswith(_COSTLY)
    if counts is not None and str(op).startswith(_COSTLY[:2]):
        counts[context.is_recompute] += 1
        keep = counts[context.is_recompute] % 2 == 1
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def _copies(buffers: dict[str, Any]) -> dict[str, Tensor]:
    return {name: buffer.clone() for name, buffer in buffers.items() if buffer is not None}


class _Replay(ExitStack):
    """The second run sees the buffers as the first did, and its writes to them are dropped."""

    def __init__(self, before: list[tuple[dict[str, Any], dict[str, Tensor]]], inner: Any) -> None:
        super().__init__()
        self._before, self._inner = before, inner

    def __enter__(self) -> "_Replay":
        for table, buffers in self._before:
            self.callback(table.update, dict(table))
            table.update(_copies(buffers))
        self.enter_context(self._inner)
        return self
