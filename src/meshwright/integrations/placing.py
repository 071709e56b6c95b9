"""Parallelising a model that waits on the host, so that no card ever holds all of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from meshwright.comm import job
from meshwright.comm.reshard.transfer import take_shard
from meshwright.mesh.cluster.cluster import Cluster
from meshwright.tensor.sharded import ShardedTensor
from meshwright.train.config.context import ParallelContext
from meshwright.train.module import ParallelModule
from meshwright.train.parallelize import parallelize
from meshwright.train.setup import agree_on_setup, broadcast_state
from meshwright.train.updates import PARALLELISED


def must_wait_on_host(model: nn.Module, device: torch.device, context: ParallelContext) -> bool:
    """Whether the model has no values yet, or would take over half of the device."""
    parameters = list(model.parameters())
    if any(each.is_meta for each in parameters):
        return True
    memory = context.memory_limit or Cluster.detect(device.type).device.memory
    return bool(memory) and sum(each.nbytes for each in parameters) > memory / 2


def parallelize_onto(
    device: torch.device, model: nn.Module, example: Any, context: ParallelContext, **arguments: Any
) -> ParallelModule:
    """`parallelize`, with the shards on `device` wherever the model is now."""
    if any(each.is_meta for each in model.parameters()) or arguments.get("weights"):
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data if tensor.is_meta else tensor.data.to(device)
        return parallelize(model, example, context, **arguments)
    if not must_wait_on_host(model, device, context):
        return parallelize(model.to(device), example, context, **arguments)
    if context.parameter_broadcast and context.parallel_mode != "stand_alone":
        agree_on_setup(model, context)
        broadcast_state(model.parameters())  # `parallelize` will only see their stand-ins
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    # The plan needs only shapes, so meanwhile each parameter owns one element of the device.
    values = {name: parameter.data for name, parameter in model.named_parameters()}
    for parameter in model.parameters():
        parameter.data = parameter.new_zeros((), device=device).expand(parameter.shape)
    try:
        return parallelize(model, example, context, **arguments)
    except BaseException:  # Put the weights back where they were.
        device = next(iter(values.values())).device
        raise
    finally:
        for name, parameter in model.named_parameters():
            _fill(parameter, values.pop(name), device)


def shard_frozen(device: torch.device, model: nn.Module, context: ParallelContext) -> None:
    """Shard a reference or reward model in place, if it is large or the user asks for shards.

    Each call of it then gathers one layer at a time.
    """
    is_taken = any(PARALLELISED in vars(each) or each.is_meta for each in model.parameters())
    if job.world_size() == 1 or is_taken or getattr(model, "quantization_method", None):
        return
    if context.enable_parallel_optimizer or must_wait_on_host(model, device, context):
        sharded = ParallelContext(
            parallel_mode="data_parallel",
            enable_parallel_optimizer=True,
            parallel_optimizer_threshold=context.parallel_optimizer_threshold,
        )
        parallelize_onto(device, model, None, sharded)


def _fill(parameter: torch.Tensor, whole: torch.Tensor, device: torch.device) -> None:
    """Give a parameter its values back: all of them, or this rank's shard."""
    if not isinstance(parameter, ShardedTensor):
        parameter.data = whole.to(device)
    elif job.rank() in parameter.mesh:
        place = parameter.mesh.coordinate(job.rank())
        parameter._local.copy_(take_shard(whole, parameter._sharding, place))
