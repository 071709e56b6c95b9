"""Outputs that other outputs are computed from, such as hidden states beside the logits.

A program is one node of autograd's graph, so such an output sees only the gradient that the loop
sends it directly. That is right for the parameters, but not for whoever looks at that gradient.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Collection, Sequence
from functools import partial

from torch import Tensor

from meshwright import _torch
from meshwright._frames import user_line
from meshwright.graph.graph import Graph, Value

Readers = dict[int, frozenset[int]]


def readers_of(graph: Graph, differentiable: Collection[int]) -> Readers:
    """For each of those outputs, the others that follow from it. Later values come first."""
    outputs = {key: value for key, value in graph.outputs.items() if key in differentiable}
    if len(outputs) < 2:
        return {}
    reaching: dict[Value, frozenset[int]] = {}
    for key, value in outputs.items():
        reaching[value] = reaching.get(value, frozenset()) | {key}
    for node in reversed(graph.nodes):
        if keys := frozenset[int]().union(*(reaching.get(value, ()) for value in node.results)):
            for at, value in enumerate(node.inputs):
                if at not in node.rule.unread:
                    reaching[value] = reaching.get(value, keys) | keys
    found = {key: reaching[value] - {key} for key, value in outputs.items()}
    return dict(sorted(found.items(), key=lambda item: len(item[1]))) if any(found.values()) else {}


class GradientWatch:
    """Warns in backward if the loop sees a part of an output's gradient as the whole."""

    def __init__(self, readers: Readers, outputs: Sequence[Tensor]) -> None:
        self._readers = readers
        self._outputs = {key: weakref.ref(outputs[key]) for key in readers}
        self._reached: set[int] = set()
        self.has_run = False
        """Whether this backward pass has gone on into the program."""
        # Hooks run in this order, and before those that the loop adds.
        for key in readers:
            _torch.hook_once(outputs[key], partial(self._arrive, key))

    def _arrive(self, key: int, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if not self._reached:
            _torch.after_backward(self._end)
        self._reached.add(key)
        for source, readers in self._readers.items():
            output = self._outputs[source]() if key in readers else None
            if output is not None and (output.retains_grad or _torch.count_hooks(output) > 1):
                _warn("A hook or retain_grad", source)

    def _end(self) -> None:
        reached, has_run = self._reached, self.has_run
        self._reached, self.has_run = set(), False
        for source in () if has_run else reached:
            if self._readers[source] & reached:
                _warn("torch.autograd.grad", source)


def _warn(asker: str, source: int) -> None:
    warnings.warn(
        f"{asker} gets only a part of the gradient of the model's output tensor {source} "
        f"({user_line()}): a captured program keeps to itself what comes through the model's "
        "other outputs. Register a hook inside forward, or in a forward hook of the module that "
        'makes the tensor; or pass parallel_mode="data_parallel".',
        stacklevel=1,
    )
