"""Sharded parameters under torch's optimizers and `GradScaler`.

The user's optimizer runs as it is, and holds sharded state. Elementwise ones do their arithmetic
on local shards (see `updates`); others (Muon, Adafactor, LBFGS) work on the sharded tensors.
"""

from __future__ import annotations

import warnings
from contextlib import suppress
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from meshwright._frames import user_line
from meshwright._torch import after_overflow_check, become, wrap_update
from meshwright.comm import job
from meshwright.comm.reshard.transfer import move, take_shard
from meshwright.comm.trace import Label
from meshwright.layout.sharding import Sharding
from meshwright.tensor.sharded import ShardedTensor, current_local, wrap
from meshwright.tensor.stages import is_stage
from meshwright.train.layerwise import declared_layout
from meshwright.train.updates import PARALLELISED, update_shards

_UPDATES = "SGD Adam Adamax Adagrad Adadelta ASGD NAdam RAdam RMSprop Rprop".split()  # noqa: SIM905
_ELEMENTWISE = frozenset(getattr(optim, name) for name in (*_UPDATES, "AdamW"))


# Marks on the parameters of a model whose ranks pass their own rows, and on those of its loss_fn.
_OWN_ROWS, _OF_LOSS_FN = "_trained_on_own_rows", "_of_loss_fn"
# Notes on an optimizer.
_SHARDED, _WARNED, _LISTED = "_sharded_parameters", "_warned_of", "_listed_as_outside"


def shard_parameter(parameter: Tensor, sharding: Sharding, name: str) -> None:
    """Turn a whole parameter into a sharded one, so that every reference to it stays good."""

    def stale(gradient: Tensor) -> None:
        raise RuntimeError(
            f"Backward at {user_line()} reached a view or a result of {name} from before "
            "parallelize sharded it. Compute that from the parameter again, after parallelize"
        )

    install_optimizer_hooks()
    gradient, parameter.grad = parameter.grad, None
    become(parameter, nn.Parameter(_cut(parameter, sharding), parameter.requires_grad), stale)
    vars(parameter).pop("__deepcopy__", None)  # see `layerwise_parallel`
    vars(parameter)[PARALLELISED] = True
    if gradient is not None:
        parameter.grad = _cut(gradient, sharding)


def _cut(whole: Tensor, sharding: Sharding) -> ShardedTensor:
    if job.rank() not in sharding.mesh:  # another pipeline stage's
        return wrap(whole.new_empty(0), sharding)
    shard = take_shard(whole.detach(), sharding, sharding.mesh.coordinate(job.rank()))
    return wrap(shard.clone(memory_format=torch.contiguous_format), sharding)


def watch_optimizers(model: nn.Module, own_rows: bool) -> None:
    """Let optimizers and scalers know the model's plain parameters too."""
    install_optimizer_hooks()
    for parameter in model.parameters():
        vars(parameter).update({PARALLELISED: True, _OWN_ROWS: own_rows})


def watch_loss_fn(loss_fn: object) -> dict[str, Tensor]:
    """The parameters outside the model that `loss_fn` refers to. Optimizers refuse its own."""
    owner = getattr(loss_fn, "__self__", loss_fn)
    holders = [owner]
    if isinstance(loss_fn, partial):
        holders += [loss_fn.func, *loss_fn.args, *loss_fn.keywords.values()]
    for cell in getattr(loss_fn, "__closure__", None) or ():
        with suppress(ValueError):  # a variable that has no value yet
            holders.append(cell.cell_contents)
    found: dict[str, Tensor] = {}
    for holder in (each for each in holders if isinstance(each, nn.Module)):
        has_ddp = any(isinstance(each, DistributedDataParallel) for each in holder.modules())
        for name, parameter in holder.named_parameters(f"loss_fn's {type(holder).__name__}"):
            if _is_outside(parameter):
                found[name] = parameter
                if holder is owner and not has_ddp:
                    vars(parameter)[_OF_LOSS_FN] = name
    return found


@cache
def install_optimizer_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    after_overflow_check(_share_overflow)
    for name in _UPDATES:
        wrap_update(name.lower(), update_shards)


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    parameters = _parameters(optimizer)
    _check_outsiders(optimizer, parameters)
    sharded = [parameter for parameter in parameters if type(parameter) is ShardedTensor]
    if type(optimizer) in _ELEMENTWISE and not optimizer.defaults.get("differentiable"):
        for parameter in sharded:
            _lay_out_state(optimizer.state.get(parameter, {}), parameter._spec.sharding)
        return
    shard_earlier_state(optimizer)
    # A step that calls the model, as SAM's does, works on all stages' gradients together.
    if any(map(callable, (*args[1:], *kwargs.values()))):
        return
    # The others may read a parameter's values, which only its own pipeline stage can.
    for parameter in sharded:
        if job.rank() not in parameter.mesh:
            parameter.grad = None
    is_known = type(optimizer).step.__module__.startswith(("torch.", "transformers."))
    if not is_known and len({each.mesh for each in sharded if is_stage(each.mesh)}) > 1:
        _warn_once(
            optimizer,
            "stages",
            f"With pipeline stages, {type(optimizer).__name__}.step at {user_line()} sees only "
            "the gradients of this rank's stage. That is right if it updates each parameter by "
            "itself. If it takes a norm over all of them, compute that before the step",
        )


def _is_outside(parameter: Tensor) -> bool:
    return PARALLELISED not in vars(parameter) and type(parameter) is not ShardedTensor


def _check_outsiders(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """Speak up about parameters that train with a model's, but whose gradients nothing reduces."""
    outside = [each for each in parameters if _is_outside(each) and each.requires_grad]
    if not outside or job.running() is None or job.world_size() == 1:
        return
    for parameter in outside:
        if name := vars(parameter).get(_OF_LOSS_FN):
            raise RuntimeError(
                f"The optimizer at {user_line()} trains {name}, which is not the model's, so its "
                "gradient is each rank's own. Before parallelize, make it part of the model, as "
                "in `model.criterion = criterion`, and pass the same loss_fn"
            )
    trained = next((each for each in outside if each.grad is not None), None)
    if trained is not None and any(vars(each).get(_OWN_ROWS) for each in parameters):
        _warn_once(
            optimizer,
            "outsiders",
            f"The optimizer at {user_line()} also trains a parameter of shape "
            f"{tuple(trained.shape)} that is in no parallelised model. Unless you average its "
            "gradient over the ranks, their copies drift apart. Make it part of the model, or "
            "pass its module to parallelize too",
        )
    elif trained is not None and not vars(optimizer).get(_LISTED):
        vars(optimizer)[_LISTED], line = True, user_line()
        for number, parameter in enumerate(outside):
            outsiders()[f"Parameter {number} of the optimizer at {line}"] = parameter


def outsiders() -> WeakValueDictionary[str, Tensor]:
    """By name, the parameters that this rank trains apart from any parallelised model."""
    state = job.current().state
    found: WeakValueDictionary[str, Tensor] = state.setdefault(outsiders, WeakValueDictionary())
    return found


def _warn_once(optimizer: Optimizer, topic: str, message: str) -> None:
    if topic not in (warned := vars(optimizer).setdefault(_WARNED, set())):
        warned.add(topic)
        warnings.warn(message, stacklevel=2)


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
    parameters = _parameters(optimizer)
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


def shard_earlier_state(optimizer: Optimizer) -> None:
    """Shard the state that an optimizer had before `parallelize` sharded its parameters."""
    sharded = [each for each in _parameters(optimizer) if type(each) is ShardedTensor]
    if vars(optimizer).get(_SHARDED, 0) == len(sharded):
        return  # whole state that it has made since is whole on purpose
    vars(optimizer)[_SHARDED] = len(sharded)
    for parameter in sharded:
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if type(value) is not ShardedTensor and _spans(value, parameter._sharding):
                state[key] = _cut(value, parameter._sharding)
