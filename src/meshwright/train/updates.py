"""The arithmetic of torch's elementwise optimizers, on local shards.

Such a step issues hundreds of small ops, and each would pay for a trip through ShardedTensor. So
the function that the optimizer hands its lists of tensors to gets the shards instead. The
optimizer itself, with its hooks, groups and state, is never touched.
"""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from meshwright.comm.reshard.transfer import move
from meshwright.tensor.sharded import ShardedTensor, current_local, is_mirrored, mark_written, wrap

PARALLELISED = "_parallelised"
"""Marks the parameters of a parallelised model."""

_SHAPE, _DTYPE, _IS_CPU = attrgetter("shape"), attrgetter("dtype"), attrgetter("is_cpu")


def update_shards(update: Callable[..., None], *lists: Any, **options: Any) -> None:
    """Run an optimizer's functional update, such as `adam`, on the local shards.

    `lists` are the parameters, their gradients, and one list for each kind of state.
    """
    if len(lists) < 2 or set(map(type, lists)) != {list} or options.get("differentiable"):
        return update(*lists, **options)
    parameters, gradients, *states = lists
    sharded = [index for index, each in enumerate(parameters) if type(each) is ShardedTensor]
    if not sharded and not any(PARALLELISED in vars(each) for each in parameters):
        return update(*lists, **options)
    local = _local_lists(lists, sharded)
    if local is None:  # Ops on the sharded tensors themselves are slower, and always right.
        return update(*lists, **options)

    for index in sharded:
        gradient, sharding = gradients[index], parameters[index]._spec.sharding
        shard = current_local(gradient)
        if gradient._spec.sharding is not sharding:
            shard = move(shard, gradient._spec.sharding, sharding)
        local[1][index] = shard.contiguous() if options.get("fused") else shard
    fuse = update.__name__ == "adam" and _fused_adam_is_the_same(local, options)
    update(*local, **options | {"fused": True} if fuse else options)

    if fuse:  # That kernel does not tell autograd what it overwrote.
        torch.autograd.graph.increment_version(local[0])
    for index in sharded:
        mark_written(parameters[index])
    for state, shards in zip(states, local[2:]):
        for index, value in enumerate(state):
            if value is None and (made := shards[index]) is not None:  # SGD's first momentum
                owner = parameters[index]
                state[index] = wrap(made, owner._sharding) if type(owner) is ShardedTensor else made
    return None


def _local_lists(lists: tuple[Any, ...], sharded: list[int]) -> list[list[Any]] | None:
    """Copies of the lists with local shards. None if any state is sharded unlike its parameter."""
    parameters, gradients, *states = local = [list(each) for each in lists]
    states = [state for state in states if state]
    for index in sharded:
        parameter = parameters[index]
        sharding = parameter._spec.sharding
        if sharding.partial or is_mirrored(parameter):
            return None
        if type(gradients[index]) is not ShardedTensor:
            return None
        parameters[index] = parameter._local
        for state in states:
            value = state[index]
            if type(value) is ShardedTensor and value._spec.sharding is sharding:
                state[index] = value._local
            elif value is None:
                # A load restores no other stage's momentum, and fused SGD takes all or none.
                if not parameter._local.numel() and any(each is not None for each in state):
                    state[index] = torch.empty_like(parameter._local)
            elif value.ndim or type(value) is ShardedTensor:
                return None
    return local


def _fused_adam_is_the_same(lists: list[list[Any]], options: dict[str, Any]) -> bool:
    """Whether Adam's fused CPU kernel can replace the ten ops a parameter that torch would run.

    That kernel walks through memory, so it pairs the right elements only where all strides agree.
    """
    if len(lists) != 6 or options.get("fused") is not None or options.get("foreach") is not None:
        return False
    parameters, gradients, *averages, steps = lists
    if options.get("capturable") or any(isinstance(value, Tensor) for value in options.values()):
        return False
    averages, shapes = list(filter(None, averages)), list(map(_SHAPE, parameters))
    tensors = list(chain(parameters, gradients, *averages))
    return (
        all(map(_IS_CPU, chain(parameters, steps)))
        and set(map(_DTYPE, chain(tensors, steps))) == {torch.float32}
        and ShardedTensor not in set(map(type, tensors))
        and all(map(Tensor.is_contiguous, tensors))
        and all(list(map(_SHAPE, average)) == shapes for average in averages)
    )
