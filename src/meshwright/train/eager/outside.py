"""Noticing a loss that the loop computes from the outputs, as a mean over unequal counts.

Parameters get the mean of the ranks' gradients of such a loss, as under DDP. That is one device's
gradient only if each rank's loss is a mean over equally many terms. The ranks cannot be weighted
instead, because the loop may have done so already.
"""

from __future__ import annotations

import math
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import _torch
from meshwright._frames import user_line
from meshwright.train.config.context import ParallelContext
from meshwright.train.eager.rendezvous import Rendezvous
from meshwright.train.inputs.share import output_tensors
from meshwright.train.loss import (
    autograd_nodes,
    is_arithmetic,
    is_mean,
    is_one_for_each_row,
    operand_shape,
)

_TOPIC = "the terms of a loss"
# The note on an autograd node that gives a model's own loss, which is weighted as it should be.
_WEIGHTED = "meshwright.weighted"


class _Mean(NamedTuple):
    kind: str
    terms: int
    has_class_weights: bool = False


class OutsideLoss:
    """Reads the autograd graph of training calls 1, 2, 4 and so on.

    Calls whose ranks have different numbers of rows are counted apart, since they may be rare.
    """

    def __init__(self, rendezvous: Rendezvous, context: ParallelContext) -> None:
        self._rendezvous = rendezvous
        self._calls = Counter[bool]()
        # In hybrid mode the user decides what the ranks hold, and a sum needs no equal counts.
        own_rows = rendezvous.ranks > 1 and not context.full_batch
        averages = context.gradients_mean or context._is_planned
        self._is_on = own_rows and averages and context.parallel_mode != "hybrid_parallel"
        rendezvous.comparisons[_TOPIC] = self._compare

    def after_call(self, output: Any, loss: Tensor | None, rows: Sequence[int | None]) -> None:
        """Call at the end of a forward pass with gradients. `rows` has the ranks', if they met."""
        self._rendezvous.samples.pop(_TOPIC, None)
        mark_weighted(loss)
        uneven = len(set(rows)) > 1
        self._calls[uneven] += 1
        if not self._is_on or self._calls[uneven].bit_count() != 1:
            return
        tensors = output_tensors(output)
        own_rows = next((each.shape[0] for each in tensors if each.ndim), None)
        waiting = [threading.get_ident()]  # on a GPU, another thread runs the hook

        def on_gradients(gradients: Sequence[Tensor | None]) -> None:
            if waiting and (roots := _torch.backward_roots(waiting[0])):
                waiting.clear()
                if means := _means(roots, own_rows):
                    self._rendezvous.samples[_TOPIC] = [_mean(node, gradients) for node in means]

        for node in {each.grad_fn for each in tensors}:
            if node is not None:
                node.register_prehook(on_gradients)

    def _compare(self, everyones: list[list[_Mean]]) -> None:
        if len({tuple(mean.kind for mean in each) for each in everyones}) > 1:
            return  # the ranks have written different losses
        for rank, theirs in enumerate(everyones):
            for first, mean in zip(everyones[0], theirs):
                if mean.has_class_weights:
                    return self._warn("the class weights of each rank's own labels")
                if mean.terms != first.terms:
                    return self._warn(
                        f"{first.terms} terms on rank 0 and {mean.terms} on rank {rank}"
                    )

    def _warn(self, what: str) -> None:
        self._is_on = False
        warnings.warn(
            f"The loss that is differentiated at or before {user_line()} is computed outside the "
            f"model, as a mean over {what}. The ranks count equally, as under DDP, so the gradient "
            "is not one device's unless you have scaled each rank's loss by its share. Compute "
            "the loss inside the model, or pass it to parallelize as loss_fn and call model.step",
            stacklevel=2,
        )


def mark_weighted(loss: Tensor | None) -> None:
    node: Any = None if loss is None else loss.grad_fn
    if node is not None:
        node.metadata[_WEIGHTED] = True


def _is_weighted(node: Any) -> bool:
    return _WEIGHTED in node.metadata


def _means(roots: list[Any], rows: int | None) -> list[Any]:
    """The nodes of the means that make up the loss, but for those within single rows."""
    nodes = autograd_nodes(roots, _combines_losses)
    means = [node for node in nodes if is_mean(node) and not _is_weighted(node)]
    inner = [node for node in means if not _combines_losses(node)]
    return (
        [each for each in means if each not in inner] if is_one_for_each_row(inner, rows) else means
    )


def _combines_losses(node: Any) -> bool:
    """Whether a node only combines losses, as `a + b / 2`, `a.sqrt()` and `stack(...).sum()` do."""
    operands = [(each, at) for each, at in node.next_functions if each]
    of_scalars = all(
        each.name() == "StackBackward0" or not _torch.gradient_shape(each, at)
        for each, at in operands
    )
    return (is_arithmetic(node) or of_scalars) and not _is_weighted(node)


def _mean(node: Any, gradients: Sequence[Tensor | None]) -> _Mean:
    """What a mean was over. Backward has freed its labels, but left the gradients of the logits."""
    kind, shape = node.name(), operand_shape(node)
    if not kind.startswith("NllLoss"):
        return _Mean(kind, math.prod(shape))
    classes = shape[1] if len(shape) > 1 else shape[0]
    labels, has_weights = math.prod(shape) // classes, _torch.has_saved(node, "weight")
    # An ignored label leaves its logits no gradient. In float16 others may have none too.
    for logits in gradients:
        if logits is None or logits.ndim < 2 or logits.dtype == torch.float16:
            continue
        dim = 1 if logits.shape == shape else -1
        if logits.shape[dim] == classes and (kept := int(logits.any(dim).sum())) <= labels:
            return _Mean(kind, kept, has_weights)
    return _Mean(kind, labels, has_weights)
