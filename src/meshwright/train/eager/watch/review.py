"""Checking what a watched call returned and left behind, and keeping what it showed."""

from __future__ import annotations

import warnings
from typing import Any

from torch import Tensor

from meshwright._torch import pytree, storage_id
from meshwright.graph.structure import flatten
from meshwright.train.eager.engine import Engine
from meshwright.train.eager.watch import backward
from meshwright.train.eager.watch.counts import Count, Derived
from meshwright.train.eager.watch.rows import PartialOverRows, RowDim, is_local
from meshwright.train.eager.watch.watch import Watch


def review(watch: Watch, engine: Engine, output: Any, loss: Tensor | None, has_graph: bool) -> None:
    """Sets `watch.problem` if a result is this rank's own, and notes the outputs' row dims."""
    sites, tags, escapes = watch.sites, watch.tags, watch.escapes
    parameters = [(state.name, state.parameter) for state in engine.store.states]
    for name, tensor in (*parameters, *engine.model.named_buffers()):
        if is_local(tags.get(tensor)):
            escapes.complain(f"`{name}` is updated from the rows")
    if loss is not None and is_local(tags.get(loss)):
        escapes.complain("the loss is no sum or mean over the rows that could be followed")
    tensors, structure = flatten(output)
    watch.tracker.choices.require_none(tensors)
    for path, tensor in zip(structure.paths, tensors):
        if isinstance(tag := tags.get(tensor), RowDim):
            sites.outputs[path] = tag.dim
        elif isinstance(tag, PartialOverRows) and tag.op:
            sites.outputs[path] = tag.op
        elif isinstance(tag, PartialOverRows) and not tensor.ndim:
            escapes.complain("an output is reduced over the rows in a way that cannot be joined")
    # A count beside nothing but rows is their size, and so rightly this rank's.
    only_rows = bool(tensors) and all(isinstance(tags.get(each), RowDim) for each in tensors)
    numbers = (each for each in pytree.tree_leaves(output) if isinstance(each, Derived))
    if not all(only_rows and isinstance(each, Count) and each.total for each in numbers):
        _number_in_output(watch, has_graph)
    ends = [each for each in (*tensors, loss) if each is not None and each.requires_grad]
    if any(map(tags.get, ends)):
        escapes.problem = escapes.problem or backward.in_backward(engine.model, ends)
    watch.problem = watch.problem or escapes.problem
    # Only a watched call can take back a write to an input or a parameter.
    buffers = set(map(storage_id, engine.store.buffers))
    writes = any(storage_id(t) not in buffers for t, _ in watch.tracker.backups.values())
    sites.is_ambiguous |= watch.is_ambiguous or watch.counting.is_ambiguous or writes
    sites.must_watch = sites.is_ambiguous


def _number_in_output(watch: Watch, has_graph: bool) -> None:
    what = "a Python number in the model's output counts over the rows"
    if has_graph:
        watch.escapes.complain(what)
    else:  # it changes no weight, and is not worth computing the whole batch on every rank
        warnings.warn(
            f"Only this rank's rows count where {what}. Return a tensor, without `.item()`, to "
            "get the global value.",
            stacklevel=2,
        )
