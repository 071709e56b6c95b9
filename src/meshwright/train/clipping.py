"""Gradient clipping where torch would take a rank's part of the model for the whole."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import wrap_total_norm
from meshwright.comm import job
from meshwright.comm.collectives.collectives import all_reduce
from meshwright.tensor.sharded import current_local, mark_written

_COPIES, _DECLARED = "_copies", "_of_a_declared_shard"


def clip_copies_(
    parameters: Sequence[tuple[Tensor, int]], max_norm: float, norm_type: float
) -> Tensor:
    """Clip by the norm over all ranks, in which copies count once. Returns that norm."""
    gradients = [(p.grad, copies) for p, copies in parameters if p.grad is not None]
    total = _norm(gradients, norm_type, parameters[0][0])
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for gradient, _ in gradients:
        current_local(gradient).mul_(factor)
        mark_written(gradient)
    return total


def note_copies(gradient: Tensor, copies: int, declared: bool) -> None:
    """Mark a gradient for torch's own clipping, to which hybrid mode's shards look whole."""
    vars(gradient).update({_COPIES: copies, _DECLARED: declared})
    if declared:
        _patch_total_norm()


def _norm(gradients: Sequence[tuple[Tensor, int]], order: float, like: Tensor) -> Tensor:
    largest = math.isinf(order)
    parts = [torch.zeros((), dtype=torch.float64, device=like.device)]
    for gradient, copies in gradients:
        if (local := current_local(gradient)).numel():
            norm = torch.linalg.vector_norm(local, order).double()
            parts.append(norm if largest else norm**order / copies)
    total: Tensor = (
        all_reduce(torch.stack(parts).max(), "max")
        if largest
        else all_reduce(torch.stack(parts).sum()) ** (1 / order)
    )
    return total if like.dtype == torch.float64 else total.float()


@cache
def _patch_total_norm() -> None:
    def total_norm(
        own: Callable[..., Tensor], tensors: Iterable[Tensor], order: float, *options: Any
    ) -> Tensor:
        tensors = list(tensors)
        if any(vars(tensor).get(_DECLARED) for tensor in tensors):
            counted = [(each, vars(each).get(_COPIES, job.world_size())) for each in tensors]
            tensors = [_norm(counted, float(order), tensors[0])]
        return own(tensors, order, *options)

    wrap_total_norm(total_norm)
