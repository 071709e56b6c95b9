"""Gives each leaf its gradient in its own form: plain for plain, and in its layout for sharded.

Backward runs through the same dispatch as forward, so a gradient arrives laid out however its
last op left it. A hook, set when an op first meets the tensor, puts that right.
"""

from __future__ import annotations

from typing import Any, cast

import torch

from meshwright._frames import user_line
from meshwright._torch import hook_once, view_base
from meshwright.tensor import replicas
from meshwright.tensor.differentiable import move_to
from meshwright.tensor.memory import Mirror
from meshwright.tensor.sharded import ShardedTensor
from meshwright.tensor.spec import without_partial

_WATCHED = "meshwright"


def watch(tensor: torch.Tensor) -> None:
    """Call for each tensor that requires a gradient and enters a sharded op."""
    base = view_base(tensor)
    if isinstance(tensor, ShardedTensor):
        if tensor._watched:
            return
        tensor._watched = True
    if base is not None and base.requires_grad:
        watch(base)
    elif isinstance(tensor, ShardedTensor):
        if tensor.is_leaf:
            # The tensor's attributes, not the tensor: that would be a reference cycle.
            attributes = vars(tensor)
            source = None if tensor._is_weight else _as_replica(tensor)
            hook_once(tensor, lambda gradient: _in_layout(gradient, attributes, source))
    elif (node := tensor.grad_fn) is None:
        hook_once(tensor, _plain)
    elif _WATCHED not in (notes := cast(dict[str, bool], node.metadata)):
        notes[_WATCHED] = True
        node.register_prehook(lambda gradients: tuple(map(_plain, gradients)))


def _plain(gradient: Any) -> Any:
    return gradient.full_tensor() if isinstance(gradient, ShardedTensor) else gradient


def _as_replica(leaf: ShardedTensor) -> replicas.Source | None:
    """Replicas that each compute their gradient drift apart if the kernels add with atomics."""
    held, coordinate = leaf._sharding, leaf._spec.coordinate
    if coordinate is None or all(held.mesh.axis_sizes[a] == 1 for a in held.replica_axes):
        return None
    return replicas.Source(
        f"The replicas of a ShardedTensor of shape {list(held.shape)}, first used at "
        f"{user_line()}, differ between {{ranks}}. Start them with equal values, and on GPUs use "
        "torch.use_deterministic_algorithms(True) or mw.parallelize to keep them so.",
        tuple(at for axis, at in enumerate(coordinate) if axis not in held.replica_axes),
    )


def _in_layout(
    gradient: torch.Tensor | None, attributes: dict[str, Any], source: replicas.Source | None
) -> torch.Tensor | None:
    leaf = attributes["_spec"]
    if source is not None:
        replicas.note(attributes["_local"], source, leaf.sharding.mesh)
    if type(gradient) is ShardedTensor:
        found = gradient._spec
        right = found.sharding is leaf.sharding and not found.sharding.partial
        if right and type(gradient._memory) is not Mirror:
            if found.spelling is not leaf.spelling:
                # No one else's use of the gradient depends on its spelling.
                gradient._spec = without_partial(leaf, found.strides)
            return None
    elif gradient is None:
        return None
    elif gradient.is_sparse:
        raise RuntimeError("a ShardedTensor cannot take a sparse gradient; pass sparse=False")
    return move_to(gradient, without_partial(leaf))
