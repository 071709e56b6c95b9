"""Whole copies of a parallelised model's state."""

from typing import Any

import torch
from torch import Tensor, nn

from meshwright.comm import job
from meshwright.comm.consensus import meet
from meshwright.comm.reshard.transfer import move
from meshwright.layout.sharding import Sharding
from meshwright.tensor.convert import from_local
from meshwright.tensor.sharded import ShardedTensor
from meshwright.train.layerwise import declared_layout
from meshwright.train.store import ON_STAGE


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Copy every parameter and buffer, whole and plain, to every rank. Every rank must call it.

    Args:
        model: A model, parallelised or not.

    Returns:
        The copies, by their names in `state_dict`. Tied weights stay tied.

    Raises:
        CollectiveError: The model is sharded, and another rank is doing something else.

    Examples:
        >>> def main():
        ...     options = {"parallel_mode": "data_parallel", "enable_parallel_optimizer": True}
        ...     model = mw.parallelize(nn.Linear(256, 256), **options)
        ...     return model.weight.to_local().shape, mw.full_state_dict(model)["weight"].shape
        >>> mw.simulate(main, 2)[0]
        (torch.Size([128, 256]), torch.Size([256, 256]))
    """
    state: dict[str, Any] = model.state_dict(keep_vars=True)
    if any(map(_needs_other_ranks, state.values())):
        meet("mw.full_state_dict", None)
    whole: dict[int, Tensor] = {}
    with torch.no_grad():
        for name, value in state.items():
            if isinstance(value, Tensor):
                if id(value) not in whole:
                    whole[id(value)] = whole_copy(value)
                state[name] = whole[id(value)]
    return state


def _needs_other_ranks(value: object) -> bool:
    if isinstance(value, ShardedTensor) and not value._sharding.is_replicated:
        return True
    return isinstance(value, Tensor) and (ON_STAGE in vars(value) or bool(declared_layout(value)))


def whole_copy(tensor: Tensor) -> Tensor:
    """A plain copy of the whole tensor. Collective if other ranks hold parts of it."""
    layout = declared_layout(tensor)
    if isinstance(tensor, ShardedTensor) and ON_STAGE in vars(tensor):
        everywhere = Sharding.replicated(job.world_mesh(), tensor.shape)
        tensor = move(tensor._local, tensor._sharding, everywhere)
    elif isinstance(tensor, ShardedTensor):
        tensor = tensor.full_tensor()
    if layout is not None:
        tensor = from_local(tensor, layout).full_tensor()
    return tensor.detach().clone()
