"""Turning writes, also those through views, into pure ops."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from meshwright._torch import OpOverload, real_tensors
from meshwright.graph.capture.builder import RESHAPES, Builder
from meshwright.graph.graph import Value
from meshwright.rules.operands import flat_outputs

aten = torch.ops.aten

_REGROUPING = RESHAPES | {
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
}
# These views change values or types, and move no element.
_INVERSES = {
    aten._conj.default: aten._conj_physical.default,
    aten._neg_view.default: aten.neg.default,
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
}
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}


@dataclass
class View:
    """`op(parent, *args, **kwargs)[position]`."""

    parent: Cell
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: tuple[Value | None, ...]
    position: int
    # The parent's value when the view's was last computed.
    seen: Value


@dataclass(eq=False)
class Cell:
    """What a tensor of the model's code holds now."""

    value: Value
    view: View | None = None

    @property
    def base(self) -> Cell:
        return self.view.parent.base if self.view else self

    def read(self, builder: Builder) -> Value:
        """The present value. A view is computed again if its parent was written to since."""
        view = self.view
        if view and (parent := view.parent.read(builder)) is not view.seen:
            fresh = [output and replace(output) for output in view.outputs]
            value = builder.emit(view.op, (parent, *view.args), view.kwargs, fresh)[view.position]
            assert value is not None
            self.value, view.seen = value, parent
        return self.value

    def viewed(self, builder: Builder, shape: tuple[int, ...], op: OpOverload, *args: Any) -> Cell:
        parent = self.read(builder)
        value = builder.emit_one(op, replace(parent, shape=shape), parent, *args)
        return Cell(value, View(self, op, args, {}, (value,), 0, parent))

    def write(self, builder: Builder, value: Value) -> None:
        """Replace the value, and through a view, that part of its parent too."""
        self.value = value
        if view := self.view:
            view.seen = _scatter(builder, view, view.parent.read(builder), value)
            view.parent.write(builder, view.seen)


def _scatter(builder: Builder, view: View, parent: Value, part: Value) -> Value:
    """The parent, with `part` in place of the elements that the view shows."""
    op, args = view.op, view.args
    if op in _REGROUPING:
        return builder.reshape(part, parent.shape)
    if op in (aten.t.default, aten.transpose.int):
        return builder.emit_one(op, parent, part, *args)
    if op is aten.permute.default:
        order = [dim % len(parent.shape) for dim in args[0]]
        return builder.emit_one(op, parent, part, [order.index(dim) for dim in range(len(order))])
    if op in _SCATTERS:
        return builder.emit_one(_SCATTERS[op], parent, parent, part, *args, **view.kwargs)
    if op is aten.index.Tensor:
        return builder.emit_one(aten.index_put.default, parent, parent, *args, part)
    if op in _INVERSES:
        return builder.emit_one(_INVERSES[op], parent, part)
    if op is aten.view.dtype:
        return builder.emit_one(op, parent, part, parent.dtype)
    # Any other view is applied to the parent's flat indices, which shows where `part` belongs.
    size = math.prod(parent.shape)
    with real_tensors():
        numbers = torch.arange(size, device=parent.device).view(parent.shape)
        shown = flat_outputs(op(numbers, *args, **view.kwargs))[view.position].contiguous()
    flat, index = builder.reshape(parent, (size,)), builder.constant(shown, literal=True)
    written = builder.emit_one(aten.index_put.default, flat, flat, [index], part)
    return builder.reshape(written, parent.shape)
