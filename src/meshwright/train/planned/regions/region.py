"""A region as two ops of the graph: their rules, and what a rank runs for them.

Backward runs the code again and differentiates that, so a region keeps only its inputs.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.graph.structure import Structure
from meshwright.rules.invocation import REGISTRY, Invocation
from meshwright.rules.local import KEY, LocalCall, Site
from meshwright.rules.noise import mix
from meshwright.rules.rule import Dims, Rule, Work
from meshwright.train.planned.regions.callee import Callee, Form, Returned

# These only name nodes, and are never dispatched. Forward's arguments are a `Region`, its number in
# the graph, [rows], the inputs, the results' shapes, and then the call's numbers. Backward has, in
# place of the shapes: the tangents, which results they are for, and which inputs want a gradient.
_library = torch.library.Library("meshwright", "FRAGMENT")
_library.define("region(Tensor[] inputs) -> Tensor[]")
_library.define("region_backward(Tensor[] inputs) -> Tensor[]")
FORWARD = torch.ops.meshwright.region.default
BACKWARD = torch.ops.meshwright.region_backward.default

SUM, MEAN, LABEL_MEAN = "sum", "mean", "mean over the labels"

_ROWS = "rows"
# Backward repeats forward, and then takes about twice as long.
_BACKWARD_COST = 3

Shape = Sequence[int]


class RegionOutput(NamedTuple):
    # With the shape that it has for one row.
    form: Form
    row_dim: int | None
    # A scalar that adds up over the rows in this way leaves the op as a share for each row.
    total: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        return (
            torch.promote_types(self.form.dtype, torch.float32) if self.total else self.form.dtype
        )


class Usage(NamedTuple):
    """What one forward took, as far as torch's ops showed it."""

    input_elements: int
    flops: float
    work: Work


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    callee: Callee
    # The rows of the call that `callee` describes, and the dim in which each input has them.
    rows: int
    row_dims: tuple[int | None, ...]
    results: tuple[RegionOutput, ...]
    structure: Structure
    draws: bool
    usage: Usage
    # For `LABEL_MEAN`: which input holds the labels, and the one that is ignored.
    labels: tuple[int, int] | None = None
    # Why the rows cannot be split, if so.
    rows_meet: str | None = None

    def __repr__(self) -> str:
        """It goes into the graph's fingerprint, and so is the same on all ranks."""
        results = [(each.row_dim, each.total) for each in self.results]
        return f"{self.callee.name}{self.row_dims}->{results}{' whole' * bool(self.rows_meet)}"

    def serves(self, shapes: Sequence[Shape], numbers: Sequence[Any], rows: int) -> bool:
        """Whether a call differs from the one that was probed in nothing but its rows."""
        own = zip(self.callee.inputs, self.row_dims)
        expected = [with_rows(form.shape, dim, self.rows, rows) for form, dim in own]
        knows_rows = self.rows > 1 or rows == 1 or any(dim is not None for dim in self.row_dims)
        return knows_rows and (expected, self.callee.numbers) == (list(shapes), list(numbers))

    def shapes(self, rows: Any) -> list[list[Any]]:
        """Those of the op's results."""
        return [
            [rows] if each.total else list(with_rows(each.form.shape, each.row_dim, 1, rows))
            for each in self.results
        ]

    def weight(self, result: RegionOutput, tensors: Sequence[Tensor], rows: int) -> Tensor | int:
        """What turns a scalar result for these rows into their sum."""
        if result.total == LABEL_MEAN and self.labels:
            return (tensors[self.labels[0]] != self.labels[1]).sum()
        return rows if result.total == MEAN else 1

    def share(
        self, result: RegionOutput, value: Tensor, tensors: Sequence[Tensor], rows: int
    ) -> Tensor:
        """A result as the op gives it."""
        if not result.total:
            return value.detach()
        weight = torch.as_tensor(self.weight(result, tensors, rows), device=value.device)
        total = torch.where(weight > 0, value.detach().to(result.dtype) * weight, 0)
        return (total / rows).expand(rows)

    def gradients(
        self, returned: Returned, tangents: Mapping[int, Tensor], wanted: Sequence[int], rows: int
    ) -> Sequence[Tensor | None]:
        ends, seeds = [], []
        for at, tangent in tangents.items():
            result, value = self.results[at], returned.results[at]
            weight = self.weight(result, returned.leaves, rows)
            if value.requires_grad and weight:
                ends.append(value)
                # All shares have one tangent, since the graph only adds them up.
                seed = tangent[0] * weight if result.total else tangent
                seeds.append(seed.to(value.dtype, copy=True, memory_format=torch.contiguous_format))
        leaves = [returned.leaves[at] for at in wanted]
        if not ends:
            return list(map(torch.zeros_like, leaves))
        with _torch.autocast_off():
            return torch.autograd.grad(ends, leaves, seeds, allow_unused=True)


def with_rows(shape: Shape, dim: int | None, old: int, new: Any) -> tuple[Any, ...]:
    return tuple(size // old * new if at == dim else size for at, size in enumerate(shape))


def _forward(
    region: Region, key: int, rows: range, tensors: list[Tensor], shapes: list[Shape], *numbers: Any
) -> list[Tensor]:
    callee, results = region.callee, region.results
    if not rows:
        return [
            torch.empty(shape, dtype=each.dtype, device=each.form.device)
            for shape, each in zip(shapes, results)
        ]
    before = None if region.draws else callee.random_state()
    with callee.running(_seed(region, key, rows)):
        values = callee(tensors, numbers).results
    found = [(tuple(value.shape), value.dtype) for value in values]
    expected = [(() if r.total else tuple(s), r.form.dtype) for r, s in zip(results, shapes)]
    if found != expected:
        raise _surprise(region, f"returned {found} where the program expects {expected}")
    if before and before != callee.random_state():
        raise _surprise(region, "drew random numbers, which it did not when it was captured")
    shares = (region.share(r, value, tensors, len(rows)) for r, value in zip(results, values))
    return _unaliased(list(shares), tensors)


def _backward(
    region: Region,
    key: int,
    rows: range,
    tensors: list[Tensor],
    tangents: list[Tensor],
    ends: list[int],
    wanted: list[int],
    *numbers: Any,
) -> list[Tensor]:
    if not rows:
        return [torch.zeros_like(tensors[at]) for at in wanted]
    with region.callee.running(_seed(region, key, rows)):
        returned = region.callee(tensors, numbers)
        found = region.gradients(returned, dict(zip(ends, tangents)), wanted, len(rows))
    if any(each is None and at in region.callee.weights for at, each in zip(wanted, found)):
        warnings.warn(
            f"{region.callee.name} runs as an opaque region, and has left a parameter unused. That "
            "gets a gradient of zeros. If no row of the batch uses it, one device would give None, "
            "and its optimizer would skip the parameter's momentum and weight decay for that step",
            stacklevel=1,
        )
    dense = [
        torch.zeros_like(tensors[at]) if each is None else each.to_dense()
        for at, each in zip(wanted, found)
    ]
    return _unaliased(dense, tensors)


def _seed(region: Region, key: int, rows: range) -> int | None:
    """Ranks that hold the same rows draw the same numbers, and so does backward."""
    return mix(key, rows.start) if region.draws else None


def _unaliased(results: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Copy the results that share memory, since a program takes each for a new tensor."""
    taken, alone = set(map(_torch.storage_id, inputs)), []
    for each in results:
        is_shared = _torch.storage_id(each) in taken
        taken.add(_torch.storage_id(each))
        dense = torch.contiguous_format
        alone.append(each.clone(memory_format=dense) if is_shared else each.contiguous())
    return alone


def _surprise(region: Region, what: str) -> RuntimeError:
    return RuntimeError(
        f"{region.callee.name} runs as an opaque region, but {what}. Make that independent of "
        "the data, or leave out stages and layouts so that the model runs eagerly."
    )


def _rule(call: Invocation) -> Rule:
    region, _, (rows,), operands, *rest = call.args
    is_backward, sizes = call.op is BACKWARD, {_ROWS: rows}

    def dims(name: str, shape: Shape, row_dim: int | None) -> Dims:
        found: list[tuple[str, ...]] = []
        for dim, length in enumerate(shape):
            own = length // rows if dim == row_dim else length
            has_own = dim != row_dim or own != 1
            sizes.update({f"{name}_{dim}": own} if has_own else {})
            found.append((_ROWS,) * (dim == row_dim) + (f"{name}_{dim}",) * has_own)
        return tuple(found)

    def result_dims(at: int, shape: Shape) -> Dims:
        result = region.results[at]
        return dims(f"out{at}", shape, 0 if result.total else result.row_dim)

    inputs = [dims(f"in{at}", each.shape, region.row_dims[at]) for at, each in enumerate(operands)]
    if is_backward:
        tangents, ends, wanted = rest[:3]
        outputs = [inputs[at] for at in wanted]
        inputs += [result_dims(at, each.shape) for at, each in zip(ends, tangents)]
    else:
        outputs = [result_dims(at, shape) for at, shape in enumerate(rest[0])]
    has_rows = any(dim is not None for dim in region.row_dims)

    def local(site: Site) -> LocalCall:
        held = range(*next(iter(site.intervals(_ROWS)), (0, 0)))
        common = region, KEY if region.draws else 0, held, operands
        if is_backward:
            return LocalCall(_backward, (*common, *rest), compiles=False)
        shapes = [site.output_shape(at) for at in range(len(outputs))]
        return LocalCall(_forward, (*common, shapes, *rest[1:]), compiles=False)

    usage, passes = region.usage, _BACKWARD_COST if is_backward else 1
    scale = row_elements([each.shape for each in operands], region.row_dims) / usage.input_elements

    def work(lengths: Mapping[str, int]) -> Work:
        share, (held, touched, launches) = scale * lengths[_ROWS] / rows, usage.work
        return Work(
            int(held * share * (1 + is_backward)), int(touched * share * passes), launches * passes
        )

    return Rule(
        tuple(inputs),
        tuple(outputs),
        sizes,
        whole=frozenset(sizes) - ({_ROWS} if has_rows and not region.rows_meet else set()),
        local=local,
        flops=usage.flops * scale * passes,
        work=work,
        random=region.draws,
        handles_empty=True,
    )


def row_elements(shapes: Sequence[Shape], row_dims: Sequence[int | None]) -> int:
    """The size of a call, which its cost is taken to follow."""
    return sum(math.prod(s) for s, dim in zip(shapes, row_dims) if dim is not None) or 1


REGISTRY[FORWARD.name()] = REGISTRY[BACKWARD.name()] = _rule
