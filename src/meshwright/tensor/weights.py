"""Ops on a parallelised model's sharded parameters, outside the model.

Other sharded tensors take a plain operand as equal on all ranks. Beside a model's weights it is
this rank's data instead, as in `F.linear(x, model.head.weight)`. So such an op gathers the weights
and gives a plain result, whose gradient comes back to the parameter as this rank's own. Ops on
weights alone, and writes to them, stay sharded.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from meshwright._frames import user_line
from meshwright._torch import OpOverload, written_arguments
from meshwright.comm import job
from meshwright.comm.reshard.transfer import move
from meshwright.comm.roll_call import roll_call
from meshwright.comm.trace import Label
from meshwright.layout.sharding import Sharding
from meshwright.rules.operands import flat_outputs, substitute
from meshwright.tensor.request import Args, Kwargs, Runner, tensors_in
from meshwright.tensor.sharded import ShardedTensor, current_local
from meshwright.tensor.stages import is_stage


def dispatch(sharded: Callable[..., Any], op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run an op that has a weight among its arguments; `sharded` runs it on shards."""
    tensors: list[torch.Tensor] = []
    substitute(args, kwargs, torch.Tensor, tensors.append)
    spread = [each for each in tensors if isinstance(each, ShardedTensor)]
    written = flat_outputs(written_arguments(op, args, kwargs))
    # A plain scalar beside a weight is a factor. Beside a scalar, it is a rank's loss.
    scalars = not any(each.ndim for each in spread)
    plain = (each for each in tensors if not isinstance(each, ShardedTensor))
    meets_data = any(each.ndim or scalars or each.requires_grad for each in plain)
    if meets_data and not any(isinstance(each, ShardedTensor) for each in written):
        args, kwargs = substitute(args, kwargs, ShardedTensor, lambda each: _whole(each, op))
        return op(*args, **kwargs)
    result = sharded(op, args, kwargs)
    for each in () if written else flat_outputs(result):
        if isinstance(each, ShardedTensor):
            each._is_weight = True
    return result


def across_stages(op: OpOverload, args: Args, kwargs: Kwargs) -> Runner | None:
    """For an op on tensors of several pipeline stages: all ranks get those that it reads."""
    spread = [t for t in tensors_in([*args, *kwargs.values()]) if isinstance(t, ShardedTensor)]
    written = flat_outputs(written_arguments(op, args, kwargs))
    homes = {each.mesh for each in written if isinstance(each, ShardedTensor)}
    if len(homes) > 1 or not any(is_stage(each.mesh) for each in spread):
        return None

    def read(tensor: ShardedTensor) -> torch.Tensor:
        return tensor if tensor.mesh in homes else _whole(tensor, op)

    def run(tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = substitute(args, kwargs, ShardedTensor, read)
        return op(*args, **kwargs)

    return run


def for_file(tensor: ShardedTensor) -> Any:
    """The whole weight on the CPU. A file of one rank's shards would be a lost model."""
    if len(set(roll_call("torch.save", tuple(tensor.shape)))) > 1:
        raise ValueError(
            "The ranks gave torch.save different parts of a parallelised model's state; "
            "pass the same on all, or use mw.save"
        )
    whole = _whole(tensor, "torch.save").detach().cpu()
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(whole, tensor.requires_grad)
    return whole


def _whole(tensor: ShardedTensor, op: OpOverload | str) -> torch.Tensor:
    held = tensor._sharding
    # A pipeline stage holds its weights for all ranks.
    mesh = held.mesh if held.mesh.size == job.world_size() else job.world_mesh()
    target = Sharding.replicated(mesh, held.shape)
    return move(current_local(tensor), held, target, Label(str(op), user_line(), by_user=True))
