"""The model's own loss, as a trainer's code expects to see it on each rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.trainer_pt_utils import find_batch_size

from meshwright.comm import job
from meshwright.comm.collectives.collectives import all_reduce
from meshwright.train.module import ParallelModule

_ITEMS = "num_items_in_batch"


def as_mean_of_ranks(model: ParallelModule, args: Any, kwargs: Any, output: Any) -> Any:
    """A forward hook that divides the loss by the number of ranks, given `num_items_in_batch`.

    The trainer then multiplies by that number, as it expects a rank's own part of the sum.
    Meshwright's loss is the whole sum already.
    """
    if kwargs.get(_ITEMS) is None:
        return output
    return _with_loss(output, lambda loss: loss / job.world_size())


def with_global_loss(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a model in data mode, and make its loss the global one under `no_grad` too."""
    if torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if isinstance(items := kwargs.get(_ITEMS), Tensor):
        kwargs[_ITEMS] = items.as_subclass(_Items)
    with _LabelCounts() as counts:
        output = forward(*args, **kwargs)
    rows = find_batch_size(kwargs) if kwargs else find_batch_size(args)

    def of_all_ranks(loss: Tensor) -> Tensor:
        is_part, weight = isinstance(loss, _Items), counts.of(loss, 1 if rows is None else rows)
        loss = loss.as_subclass(Tensor)
        # A rank without rows has computed a made-up one, and one without labels has 0 / 0.
        weight = 0 if rows == 0 else 1 if is_part else weight
        own = loss.float() * weight if weight else loss.new_zeros((), dtype=torch.float32)
        total, weights = all_reduce(torch.stack([own, torch.full_like(own, weight)]))
        whole: Tensor = total if is_part else total / weights
        return whole.to(loss.dtype)

    return _with_loss(output, of_all_ranks)


class _Items(Tensor):
    """`num_items_in_batch`, and whatever is computed from it. Many models accept and ignore it."""


class _LabelCounts(TorchFunctionMode):
    """Notes the total weight of the labels in each mean cross-entropy."""

    def __init__(self) -> None:
        super().__init__()
        self._means: list[tuple[Tensor, float]] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        is_loss = function in (nn.functional.cross_entropy, nn.functional.nll_loss)
        if is_loss and kwargs["reduction"] == "mean" and not args[1].is_floating_point():
            labels, weights = args[1][args[1] != kwargs["ignore_index"]], kwargs["weight"]
            count = len(labels) if weights is None else float(weights[labels].sum())
            self._means.append((result, count))
        return result

    def of(self, loss: Tensor, otherwise: float) -> float:
        return next((count for mean, count in self._means if mean is loss), otherwise)


def _with_loss(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(output, Mapping):
        if output.get("loss") is not None:
            output["loss"] = change(output["loss"])  # type: ignore[index]
    elif isinstance(output, tuple) and isinstance(output[0], Tensor) and not output[0].ndim:
        return change(output[0]), *output[1:]
    return output
