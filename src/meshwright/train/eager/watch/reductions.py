"""The torch functions whose result over a rank's rows can be joined with the other ranks'."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.comm.scalars import Scalar, scalar

# These give a Python bool, so no tag shows that it was reduced over the rows.
PREDICATES = {"equal": "all", "allclose": "all", "__contains__": "any"}
_OPS = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero", "bincount", "histc"), "sum"),
    **dict.fromkeys(("matmul", "__matmul__", "mm", "mv", "dot"), "sum"),
    **dict.fromkeys(("max", "amax"), "max"),
    **dict.fromkeys(("min", "amin"), "min"),
    **{name: name for name in ("mean", "any", "all")},
    **PREDICATES,
}
_CLASSIFYING = ("cross_entropy", "nll_loss")
_PER_ELEMENT = (
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "soft_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "poisson_nll_loss"),
    *("gaussian_nll_loss", "hinge_embedding_loss", "margin_ranking_loss"),
)
_PER_VECTOR = (
    *("cosine_embedding_loss", "triplet_margin_loss", "multi_margin_loss"),
    *("multilabel_margin_loss", "multilabel_soft_margin_loss"),
)


def joining_op(name: str, kwargs: Mapping[str, Any]) -> str | None:
    """How the ranks' results of this function combine, if they do."""
    if name not in (*_CLASSIFYING, *_PER_ELEMENT, *_PER_VECTOR, "ctc_loss"):
        return _OPS.get(name)
    old_style = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
    weighted = name in ("mse_loss", "l1_loss") and kwargs.get("weight") is not None
    if old_style or weighted:
        return None
    return {"sum": "sum", "mean": "mean", "batchmean": "mean"}.get(kwargs.get("reduction", "mean"))


def terms(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor) -> Scalar:
    """The number, or total weight, of what a mean is over."""
    first: Tensor = args[0] if args else kwargs["input"]
    if name == "mean":
        return first.numel() // max(result.numel(), 1)
    if name == "ctc_loss":
        return first.shape[1]
    if name in _PER_VECTOR:
        return math.prod(first.shape[:-1])
    if kwargs.get("reduction") == "batchmean":
        return len(first)
    target: Tensor = args[1]
    if name not in _CLASSIFYING:
        return int(torch.broadcast_shapes(first.shape, target.shape).numel())
    if target.is_floating_point():
        return target.numel() // target.shape[1]
    valid, weight = target != kwargs.get("ignore_index", -100), kwargs.get("weight")
    return scalar((valid if weight is None else weight[target * valid] * valid).sum())


def batch_norm(
    mean_of: Callable[[Tensor, float], tuple[Tensor, float]],
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`F.batch_norm` in training. `mean_of` joins a mean of so many terms, and counts them all."""
    dims, per_channel = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    wide, own = x.to(torch.promote_types(x.dtype, torch.float32)), x.numel() // x.shape[1]
    mean, count = mean_of(wide.mean(dims), own)
    if count == 1:
        raise ValueError("Expected more than 1 value per channel when training, over all ranks")
    centred = wide - mean.view(per_channel)
    variance, _ = mean_of(centred.square().mean(dims), own)
    with torch.no_grad():
        unbiased = variance * (count / (count - 1))
        for running, latest in ((running_mean, mean), (running_var, unbiased)):
            if running is not None:
                running.lerp_(latest.to(running.dtype), momentum)
    scale = (variance + eps).rsqrt()
    result = centred * (scale if weight is None else scale * weight).view(per_channel)
    return (result if bias is None else result + bias.view(per_channel)).to(x.dtype)


def spread_dims(x: Tensor, dim: Any = None, *_: Any, **__: Any) -> list[int]:
    """The dims that `var` or `std` reduces, given its arguments."""
    if dim is None or isinstance(dim, bool) or dim in ((), []):
        return list(range(x.ndim))
    return [each % x.ndim for each in ([dim] if isinstance(dim, int) else dim)]


def variance(
    mean_of: Callable[[Tensor, float], tuple[Tensor, float]],
    x: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """`torch.var`, with `mean_of` as in `batch_norm`."""
    dims, unbiased = spread_dims(x, dim), dim if isinstance(dim, bool) else unbiased
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    own = math.prod(x.shape[each] for each in dims)
    mean, count = mean_of(wide.mean(dims, keepdim=True), own)
    squares, _ = mean_of((wide - mean).square().mean(dims, keepdim=keepdim), own)
    lost = float(unbiased is not False) if correction is None else correction
    return (squares * count / max(count - lost, 0)).to(x.dtype)


def deviation(mean_of: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.std`, whose gradient is 0 where it is 0 itself."""
    squared = variance(mean_of, *args, **kwargs)
    return squared.masked_fill(squared == 0, 1).sqrt().masked_fill(squared == 0, 0)


def nanmean(mean_of: Callable[[Tensor, float], tuple[Tensor, float]], x: Tensor) -> Tensor:
    """`torch.nanmean` of all entries, with `mean_of` as in `batch_norm`."""
    own = int((~x.isnan()).sum())
    return mean_of(x.nansum() / max(own, 1), own)[0]


# The functions that are computed from joined means.
FROM_MEANS: Mapping[str, Callable[..., Tensor]] = {
    "batch_norm": batch_norm,
    "var": variance,
    "std": deviation,
    "nanmean": nanmean,
}
