"""Finding the loss in a model's output, and how many labels it is a mean over."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from meshwright._torch import gradient_shape, saved_by_node, zero_gradients_for
from meshwright.comm.scalars import Scalar, if_zero, scalar
from meshwright.rules.operands import flat_outputs

LossFn = Callable[..., Tensor]

NO_LOSS = (
    "The model's output has no loss: it is not a scalar and has no `loss`. Pass the labels that "
    "the model needs, or give parallelize a loss_fn(output, *args, **kwargs)."
)

_MEAN_REDUCTION = 1
_SUMS = ("SumBackward0", "SumBackward1", "NllLossBackward0", "NllLoss2DBackward0")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "ToCopy", "Clone", "Alias")
_MEANS = ("MeanBackward0", "MeanBackward1")
_ENTRYWISE_LOSSES = frozenset(
    f"{name}Backward0"
    for name in (
        "MseLoss",
        "SmoothL1Loss",
        "HuberLoss",
        "SoftMarginLoss",
        "BinaryCrossEntropy",
        "BinaryCrossEntropyWithLogits",
    )
)
_PICKS = ("IndexBackward0", "IndexSelectBackward0", "MaskedSelectBackward0")
_NEAR = 8  # how many ops behind a sum or a mean its mask is looked for, at every step
# The count of a clamped mean over nothing. With 0, a batch without any labels would give 0 / 0.
_NEXT_TO_NOTHING = 1e-9


def find_loss(
    output: Any, loss_fn: LossFn | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Tensor | None:
    """What `loss_fn` returns; without one, `output.loss`, or the output if it is a scalar."""
    loss: object
    if loss_fn is not None:
        loss, source = loss_fn(output, *args, **kwargs), "loss_fn must return"
    elif isinstance(output, Tensor):
        return output if output.ndim == 0 else None
    else:
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        source = "output.loss must be"
        if loss is None:
            return None
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"{source} a scalar tensor, such as a mean, but has {found}")
    return loss


def label_counts(loss: Tensor, rows: int | None, in_doubt: Callable[[], None]) -> list[Scalar]:
    """The different divisors of the means that `loss` is made of, read from its autograd graph.

    A mean cross-entropy records the total weight of its valid labels. Failing that, a mean
    written as `masked.sum() / count` shows its count, and `x[mask].mean()` has it as a size. A
    single count stays on its device. `in_doubt` is called if a count of 1 may be a clamped 0.
    """
    cross_entropies, quotients, means = [], [], []
    for node in autograd_nodes([loss.grad_fn], is_arithmetic):
        kind = node.name()
        if kind.startswith("NllLoss") and is_mean(node):
            cross_entropies.append(scalar(saved_by_node(node, "total_weight")))
        elif kind == "DivBackward0":
            (above, _), (below, _) = node.next_functions
            if below is None and above.name() in _SUMS:
                divisor = saved_by_node(node, "other")
                count = scalar(divisor)
                node.register_hook(partial(_nothing_if_empty, count))
                if isinstance(count, Tensor) or count == 1:
                    # A Python number may just as well count this rank's single row.
                    counts_rows = rows == 1 and not isinstance(divisor, Tensor)
                    count, is_sure = _unclamped(count, above, counts_rows)
                    if not is_sure and not isinstance(count, Tensor) and scalar(loss) == 0:
                        in_doubt()
                quotients.append(count)
        elif is_mean(node):
            means += [_entries(*each) for each in node.next_functions[:1] if each[0]]
    counts = cross_entropies or quotients
    if any(picked for _, picked in means):
        # Other means, such as penalties on weights, are the same on all ranks.
        counts += [float(length) for length, picked in means if picked or length == rows]
    return counts if len(counts) < 2 else list({float(count) for count in counts})


def _entries(operand: Any, number: int) -> tuple[int, bool]:
    """The first size of what a mean is over, and whether indexing gave it that size.

    The size is -1 for a scalar, and for a penalty that is computed entry by entry from weights.
    """
    shape, nodes, entrywise = gradient_shape(operand, number), [operand], True
    if not shape:
        return -1, False
    for _ in range(_NEAR):
        if any(node.name() in _PICKS for node in nodes):
            return shape[0], True
        behind = {n: gradient_shape(n, at) for each in nodes for n, at in each.next_functions if n}
        entrywise &= all(each == shape for each in behind.values())
        nodes = [node for node, each in behind.items() if each[:1] == shape[:1]]
    return -1 if entrywise and not nodes else shape[0], False


def _unclamped(count: Scalar, total: Any, counts_rows: bool) -> tuple[Scalar, bool]:
    """Undoes `count.clamp(min=1)` if the sum's mask keeps nothing. Says whether that is certain."""
    masks = list(_masks(total))
    if not masks:
        return count, counts_rows
    kept: Any = math.prod(map(scalar, masks))
    if counts_rows:
        return count, isinstance(kept, Tensor) or kept != 0
    return if_zero(kept + (count != 1), _NEXT_TO_NOTHING, count), True


def _masks(node: Any) -> Iterator[Scalar]:
    """For each mask just behind a sum, whether it keeps any entry."""
    for _ in range(_NEAR):
        kind = node.name().partition("Backward")[0]
        operands = [each for each, _ in node.next_functions]
        if node.name() in _PICKS:
            yield float(0 not in gradient_shape(node, 0))
        elif kind.startswith("NllLoss"):
            yield (saved_by_node(node, "target") != saved_by_node(node, "ignore_index")).any()
            return
        elif kind == "MaskedFill":
            yield ~saved_by_node(node, "mask").all()
        elif kind == "Where" and not all(operands):
            condition = saved_by_node(node, "condition")
            yield condition.any() if operands[0] else ~condition.all()
        elif kind == "Mul" and not all(operands):
            factor = saved_by_node(node, "other" if operands[0] else "self")
            if isinstance(factor, Tensor) and factor.ndim:
                yield factor.any()
        if len(following := [each for each in operands if each]) != 1:
            return
        node = following[0]


def _nothing_if_empty(count: Scalar, gradients: tuple[Any, ...], _: object) -> Any:
    """A hook that zeroes the gradient of a mean over no labels, which would be 0 / 0."""
    if gradients[0] is None or not (isinstance(count, Tensor) or count == 0):
        return None
    return if_zero(count, torch.zeros_like(gradients[0]), gradients[0]), None


def is_divided_by(loss: Tensor, number: Scalar) -> bool:
    """Whether a term of `loss` was divided by this number, which has no gradient."""
    nodes = autograd_nodes([loss.grad_fn], is_arithmetic)
    quotients = (n for n in nodes if n.name() == "DivBackward0" and not n.next_functions[1][0])
    divisors = [saved_by_node(node, "other") for node in quotients]
    if isinstance(number, Tensor) and any(_is_same(number, each) for each in divisors):
        return True
    return float(scalar(number)) in [float(scalar(each)) for each in divisors]


def _is_same(one: Tensor, other: object) -> bool:
    return isinstance(other, Tensor) and one.data_ptr() == other.data_ptr()


def injected_gradient(loss: Tensor) -> str | None:
    """An autograd function that gives a scalar a gradient whatever the loss's own is.

    That is how some models add an auxiliary loss without returning it.
    """
    for node in autograd_nodes([loss.grad_fn], lambda node: True):
        inputs = node.next_functions if isinstance(node, FunctionCtx) else ()  # type: ignore[attr-defined]
        if any(n and n.next_functions and not gradient_shape(n, at) for n, at in inputs):
            with torch.no_grad():
                found = node.apply(*zero_gradients_for(node))
            tensors = [each for each in flat_outputs(found) if isinstance(each, Tensor)]
            if any(not each.ndim and each != 0 for each in tensors):
                return str(node.name()).removesuffix("Backward")
    return None


def graph_signature(outputs: Iterable[Tensor], names: Mapping[int, str]) -> bytes:
    """A digest that is equal on ranks whose backward passes take the same course."""
    steps = [
        names.get(id(getattr(node, "variable", None))) or node.name()
        for node in autograd_nodes([each.grad_fn for each in outputs], lambda node: True)
    ]
    return hashlib.blake2b(" ".join(steps).encode(), digest_size=8).digest()


def leaves(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors whose gradients backward from this one would reach."""
    nodes = autograd_nodes([tensor.grad_fn], lambda node: True)
    return (node.variable for node in nodes if hasattr(node, "variable"))


def is_arithmetic(node: Any) -> bool:
    return node.name().partition("Backward")[0] in _ARITHMETIC


def autograd_nodes(starts: Iterable[Any], passes: Callable[[Any], bool]) -> Iterator[Any]:
    """These nodes and those behind them, looking further only through the ones that pass."""
    pending = list(starts)
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            if passes(node):
                pending += [operand for operand, _ in node.next_functions]


def is_mean(node: Any) -> bool:
    """Whether an autograd node is that of a mean, or of one of torch's losses that takes one."""
    kind = node.name()
    is_loss = kind in _ENTRYWISE_LOSSES or kind.startswith("NllLoss")
    return kind in _MEANS or (is_loss and saved_by_node(node, "reduction") == _MEAN_REDUCTION)


def operand_shape(node: Any) -> tuple[int, ...]:
    """The shape of a node's first operand that has a gradient."""
    return gradient_shape(*next(each for each in node.next_functions if each[0]))


def is_one_for_each_row(means: Sequence[Any], rows: int | None) -> bool:
    """Whether these nodes look like a loop's means of single rows, whose lengths may differ."""
    return len(means) == rows != 1 and len({node.name() for node in means}) == 1


def terms_of_means(loss: Tensor, rows: int | None) -> tuple[int, ...]:
    """How many terms each of the means that make up `loss` is over."""
    means = list(filter(is_mean, autograd_nodes([loss.grad_fn], is_arithmetic)))
    if is_one_for_each_row(means, rows):
        return ()
    return tuple(math.prod(operand_shape(node)) for node in means)
