"""Turning a sum or a mean over one rank's rows into that over the global batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from meshwright._torch import no_function_modes, real_tensors
from meshwright.comm import scalars
from meshwright.comm.collectives.collectives import ReduceOp, all_reduce
from meshwright.comm.scalars import Scalar, filled, ratio
from meshwright.train.eager.reducer import Reducer
from meshwright.train.eager.rendezvous import Need, Rendezvous

_IN_A_MESSAGE = 16  # a tensor with no more elements travels in the control message
_COMBINED: Mapping[str, Callable[[Any], Any]] = {
    "sum": sum,
    # Python's own `max` and `min` skip a NaN unless it comes first.
    "max": lambda numbers: max(numbers, key=lambda n: (math.isnan(n), n)),
    "min": lambda numbers: min(numbers, key=lambda n: (not math.isnan(n), n)),
    "any": any,
    "all": all,
}


class Joined(NamedTuple):
    """The outcome of one join, which a recomputation uses again."""

    value: Tensor
    scale: Scalar
    """The derivative of the value by this rank's part."""
    terms: Scalar | None
    """For a mean, how many all ranks have together."""
    requires_grad: bool
    number: int


@dataclass
class Joins:
    """The joins of one forward pass."""

    rendezvous: Rendezvous
    reducer: Reducer
    has_rows: bool = True
    """False on a rank that runs on made-up rows, which count for nothing."""
    in_forward: bool = True
    made: list[Joined] = field(default_factory=list)
    condition: str | None = None
    """A line of the user's own that asks something of all rows. Libraries do so to skip work."""

    def join(
        self, part: Tensor, op: str, place: Hashable, need: Need, count: Scalar | None = None
    ) -> Joined | None:
        """Combines the ranks' parts by `op`. None if the other ranks are not at this place.

        For a mean, `count` is the number of terms in this rank's part.
        """
        with no_function_modes(), real_tensors():
            weight = (1.0 if count is None else count) * self.has_rows
            small = part.numel() <= _IN_A_MESSAGE and not part.is_complex()
            # Reading a device makes the host wait. A model that asks `any` or `all` does so itself.
            small &= scalars.is_on_host(part) or op not in ("sum", "mean")
            told = None if isinstance(weight, Tensor) else weight
            message = told, part.requires_grad, part.flatten().tolist() if small else None
            heard = self.rendezvous.ask(need, (place, op, tuple(part.shape)), message)
            if heard is None:
                return None
            weights, requires_grad, values = zip(*heard)
            if None in weights:
                mean = _mean_on_device(part.detach(), weight)
                return Joined(*mean, any(requires_grad), self.rendezvous.meetings)
            total = sum(weights) if op == "mean" else None
            scales = [each / total if total else each for each in weights]
            scale = float(weight) / (total or 1)
            if total == 0:
                value = torch.full_like(part, math.nan)
            elif None not in values:
                value = _combined(values, scales, op, part)
            else:
                value = _reduced(part.detach(), scale, op)
            return Joined(value, scale, total, any(requires_grad), self.rendezvous.meetings)

    def attached(self, part: Tensor, joined: Joined, first_time: bool = True) -> Tensor:
        """The joined value, with a gradient that goes back to every rank's part."""
        with no_function_modes(), real_tensors():
            if not (joined.requires_grad and torch.is_grad_enabled()):
                return joined.value.clone()
            part = part if part.requires_grad else part.detach().requires_grad_()
            result: Tensor = _Join.apply(part, joined, self)  # type: ignore[no-untyped-call]
            if first_time:
                self.rendezvous.expect(result.grad_fn)
            return result

    def averaging_gradient(self, tensor: Tensor) -> Tensor:
        """A tensor that all ranks share, whose gradient is the mean of theirs."""
        share = 1 / self.rendezvous.ranks
        joined = Joined(tensor.detach(), share, None, True, self.rendezvous.meetings)
        return self.attached(tensor, joined)


class _Join(torch.autograd.Function):
    """Backward is the adjoint, so the reducer's mean is the gradient of the ranks' mean loss."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, joined: Joined, joins: Joins) -> Tensor:
        ctx.joined, ctx.joins = joined, joins
        return joined.value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        joins: Joins = ctx.joins
        # Inside forward, all ranks differentiate the one global value, as `torch.autograd.grad`
        # does for a gradient penalty. That counts once.
        if not joins.in_forward:
            joins.reducer.join_backward()
            joins.rendezvous.arrive(ctx)
            back = Joins(joins.rendezvous, joins.reducer, in_forward=False)
            place = f"backward from the model's sum or mean number {ctx.joined.number}"
            total = back.join(gradient, "sum", place, Need.REQUIRED)
            assert total is not None
            gradient = back.attached(gradient, total)
        return (gradient * ctx.joined.scale).to(gradient.dtype), None, None


def joined_by(node: Any) -> Joined | None:
    """The join whose backward this autograd node is."""
    joined: Joined | None = getattr(node, "joined", None)
    return joined


def _combined(values: Sequence[Any], scales: Sequence[float], op: str, like: Tensor) -> Tensor:
    # A rank that has no terms has NaN for their mean.
    parts = [(each, scale) for each, scale in zip(values, scales) if scale] or [(values[0], 0.0)]
    if op == "mean":
        parts, op = [([number * scale for number in each], 1) for each, scale in parts], "sum"
    numbers = [_COMBINED[op](column) for column in zip(*(each for each, _ in parts))]
    if op == "sum" and not parts[0][1]:
        numbers = [0] * len(numbers)
    return torch.tensor(numbers, dtype=like.dtype, device=like.device).view(like.shape)


def _mean_on_device(part: Tensor, weight: Scalar) -> tuple[Tensor, Scalar, Scalar]:
    """The ranks' weighted mean, this rank's share of the weight, and the total weight."""
    own = filled(weight, torch.float64, part.device)
    terms = torch.where(own == 0, 0, part.double().flatten() * own)
    sums = all_reduce(torch.cat([terms, own.view(1)]))
    total = sums[-1]
    return (sums[:-1] / total).to(part.dtype).view(part.shape), ratio(own, total), total


def _neutral(op: str, dtype: torch.dtype) -> float:
    """The value that leaves a `max` or a `min` unchanged."""
    if dtype.is_floating_point:
        return -math.inf if op == "max" else math.inf
    if dtype == torch.bool:
        return op == "min"
    return torch.iinfo(dtype).min if op == "max" else torch.iinfo(dtype).max


def _reduced(part: Tensor, scale: float, op: str) -> Tensor:
    if op not in ("sum", "mean"):
        part = part if scale else torch.full_like(part, _neutral(op, part.dtype))
        return all_reduce(part, cast(ReduceOp, op))
    wide = part.to(torch.promote_types(part.dtype, torch.float32)) if op == "mean" else part
    scaled = torch.zeros_like(wide) if not scale else wide if scale == 1 else wide * scale
    return all_reduce(scaled).to(part.dtype)
