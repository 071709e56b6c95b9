"""Pinning a value inside the model's code to a layout."""

from __future__ import annotations

import json
from functools import lru_cache, partial

import torch

from meshwright import _torch
from meshwright.graph.graph import Node
from meshwright.layout.layout import Layout
from meshwright.layout.sharding import Sharding
from meshwright.rules.invocation import REGISTRY, Invocation
from meshwright.rules.local import LocalCall
from meshwright.rules.rule import Rule

# This op only tells the recorder to add a node for the pin. The layout is passed as JSON.
_library = torch.library.Library("meshwright", "FRAGMENT")
_library.define("pin(Tensor value, str layout) -> Tensor")
_library.impl("pin", lambda value, layout: value.clone(), "CompositeExplicitAutograd")
PIN = torch.ops.meshwright.pin.default


def annotate(t: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Pin a value inside a model's code, and its gradient, to a layout.

    It acts in the programs of auto and semi-auto mode. Anywhere else it returns its argument, so
    the model still runs on one device.

    Args:
        t: The value, with its global shape. Go on with the result in its place.
        layout: A layout on the plan's mesh.

    Raises:
        TypeError: The arguments are not a tensor and a layout.
        ValueError: In a capture, the layout does not suit the shape, or is partial but no sum.

    Examples:
        >>> mesh = mw.Mesh((2,), ("tp",))
        >>> class Projection(nn.Linear):
        ...     def forward(self, x):
        ...         return mw.annotate(super().forward(x), mesh.layout(None, "tp")).sum()
        >>> mw.plan(Projection(4, 4), torch.ones(2, 4), "cpu:2").mesh
        Mesh((2,), ('tp',))
    """
    if not isinstance(t, torch.Tensor) or not isinstance(layout, Layout):
        raise TypeError(
            f"annotate takes a tensor and a mesh.layout(...), not a {type(t).__name__} "
            f"and a {type(layout).__name__}"
        )
    if not _torch.is_fake(t):
        return t
    shape = tuple(map(_torch.example_of, t.shape))
    if layout.is_partial and layout.bind(shape).op != "sum":
        raise ValueError(f"Only sums can stay partial inside a model, unlike {layout}")
    layout.bind(shape)  # raises if it does not fit
    # A parameter or an input keeps its own sharding; its view takes the new one.
    return _pinned(t.view_as(t) if t.is_leaf else t, layout)


def _pinned(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    with torch.no_grad():
        PIN(tensor, json.dumps(layout.to_dict()))
    if tensor.requires_grad:
        tensor.register_hook(partial(_pinned_gradient, layout=layout.without_partial()))
    return tensor


def _pinned_gradient(gradient: torch.Tensor, layout: Layout) -> torch.Tensor:
    # The same tensor may be another value's gradient too.
    return _pinned(gradient.view_as(gradient), layout)


def pinned_sharding(node: Node) -> Sharding | None:
    return _parse(node.args[1]).bind(node.inputs[0].shape) if node.op is PIN else None


@lru_cache(maxsize=256)
def _parse(text: str) -> Layout:
    return Layout.from_dict(json.loads(text))


def _identity(call: Invocation) -> Rule:
    sizes = {f"d{dim}": length for dim, length in enumerate(call.first.shape)}
    dims = (tuple((name,) for name in sizes),)
    same = LocalCall(torch.ops.aten.alias.default, (call.first,))
    return Rule(dims, dims, sizes, local=lambda site: same, view=True, handles_empty=True)


REGISTRY[PIN.name()] = _identity
