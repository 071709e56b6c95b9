"""Sharded parameters under torch's optimizers and `GradScaler`.

The user's optimizer runs as it is, and holds sharded state. Elementwise ones do their arithmetic
on local shards (see `updates`); others (Muon, Adafactor, LBFGS) work on the sharded tensors.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from meshwright._frames import user_line
from meshwright._torch import after_overflow_check, copy_hooks, tensor_tables, wrap_update
from meshwright.comm import job
from meshwright.comm.reshard.transfer import move, take_shard
from meshwright.comm.trace import Label
from meshwright.layout.sharding import Sharding
from meshwright.tensor.sharded import ShardedTensor, current_local, wrap
from meshwright.train.layerwise import declared_layout
from meshwright.train.updates import PARALLELISED, update_shards

_UPDATES = "SGD Adam Adamax Adagrad Adadelta ASGD NAdam RAdam RMSprop Rprop".split()  # noqa: SIM905
_ELEMENTWISE = frozenset(getattr(optim, name) for name in (*_UPDATES, "AdamW"))


class _Replaced(nn.Parameter):
    """A parameter that has left its model. An older optimizer may still hold it."""

    successor: ShardedTensor

    # Until that optimizer's first step, its zero_grad must reach the successor.
    @property
    def grad(self) -> Tensor | None:
        return self.successor.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.successor.grad = value


def shard_parameter(model: nn.Module, parameter: Tensor, sharding: Sharding) -> nn.Parameter:
    """Replace a whole parameter, under all its names, by one that owns only this rank's shard."""
    install_optimizer_hooks()
    sharded = nn.Parameter(_cut(parameter, sharding), parameter.requires_grad)
    vars(sharded)[PARALLELISED] = True
    if parameter.requires_grad:
        copy_hooks(parameter, sharded)
    if parameter.grad is not None:
        sharded.grad = _cut(parameter.grad, sharding)
        parameter.grad = None
    for module in model.modules():
        table = tensor_tables(module)[0]
        table.update({name: sharded for name, held in table.items() if held is parameter})
    parameter.__class__ = _Replaced
    vars(parameter)["successor"] = sharded
    return sharded


def _cut(whole: Tensor, sharding: Sharding) -> ShardedTensor:
    if job.rank() not in sharding.mesh:  # another pipeline stage's
        return wrap(whole.new_empty(0), sharding)
    shard = take_shard(whole.detach(), sharding, sharding.mesh.coordinate(job.rank()))
    return wrap(shard.clone(memory_format=torch.contiguous_format), sharding)


def watch_optimizers(model: nn.Module) -> None:
    """Let optimizers and scalers know the model's plain parameters too."""
    install_optimizer_hooks()
    for parameter in model.parameters():
        vars(parameter)[PARALLELISED] = True


@cache
def install_optimizer_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    after_overflow_check(_share_overflow)
    for name in _UPDATES:
        wrap_update(name.lower(), update_shards)


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    parameters = _parameters(optimizer)
    if _Replaced in map(type, parameters):
        adopt_successors(optimizer)
        parameters = _parameters(optimizer)
    sharded = [parameter for parameter in parameters if type(parameter) is ShardedTensor]
    if type(optimizer) in _ELEMENTWISE and not optimizer.defaults.get("differentiable"):
        for parameter in sharded:
            _lay_out_state(optimizer.state.get(parameter, {}), parameter._spec.sharding)
    else:
        # These may read a parameter's values, which only its own pipeline stage can.
        for parameter in sharded:
            if job.rank() not in parameter.mesh:
                parameter.grad = None


def _lay_out_state(state: dict[str, Any], sharding: Sharding) -> None:
    """Shard optimizer state like its parameter. After `load_state_dict` it may not be."""
    for key, value in state.items():
        if type(value) is not ShardedTensor:
            if _spans(value, sharding):
                state[key] = _cut(value, sharding)
        elif value._spec.sharding is not sharding and _spans(value, sharding):
            shard = move(current_local(value), value._sharding, sharding)
            state[key] = wrap(shard.contiguous(), sharding)


def _share_overflow(optimizer: Optimizer, found: dict[torch.device, Tensor], zero: Tensor) -> None:
    """Make all ranks skip the step after an overflow on one stage, or in a declared shard.

    The op that finds overflows has already told the other ranks of the gradient's own mesh.
    """
    parameters = [getattr(each, "successor", each) for each in _parameters(optimizer)]
    if any(PARALLELISED in vars(each) and _is_hidden_from_some(each) for each in parameters):
        total = sum((flag.to(zero.device) for flag in found.values()), zero)
        own, label = job.current(), Label("GradScaler", user_line())
        own.transport.all_reduce(own.world, [total], [total], "max", label).wait()
        found.clear()
        found[zero.device] = total


def _is_hidden_from_some(parameter: Tensor) -> bool:
    if isinstance(parameter, ShardedTensor) and parameter.mesh.size < job.world_size():
        return True
    return declared_layout(parameter) is not None


def _spans(value: object, sharding: Sharding) -> bool:
    """Whether a piece of optimizer state has an element for each of its parameter's."""
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape == sharding.shape


def adopt_successors(optimizer: Optimizer) -> None:
    """Point an optimizer made before `parallelize` at the parameters that the model has now."""
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if isinstance(parameter, _Replaced):
                successor = group["params"][index] = parameter.successor
                for key, value in optimizer.state.pop(parameter, {}).items():
                    whole = _spans(value, successor._sharding)
                    state = optimizer.state[successor]
                    state[key] = _cut(value, successor._sharding) if whole else value
