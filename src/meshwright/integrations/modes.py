"""Choosing the mode for a trainer or for Lightning, when the user has named none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from meshwright.mesh.cluster.cluster import Cluster
from meshwright.search.cost.costs import OPTIMIZER_STATES
from meshwright.train.config.context import ParallelContext, resolve_context

# The arguments of `parallelize` that are not options of the context.
ARGUMENTS = ("mesh", "cluster", "layouts", "weights", "pad_values", "batch_dims")
# The options that have a meaning only if the state is sharded.
_NEED_SHARDS = {
    "reshard_after_forward",
    "optimizer_weight_shard_size",
    "parallel_optimizer_threshold",
}


def context_and_arguments(
    context: ParallelContext | None, keywords: Mapping[str, Any]
) -> tuple[ParallelContext, dict[str, Any]]:
    """Sort an integration's keywords into a context and the other arguments of `parallelize`."""
    options = {name: value for name, value in keywords.items() if name not in ARGUMENTS}
    arguments = {name: keywords[name] for name in ARGUMENTS if keywords.get(name) is not None}
    return resolve_context(context, options), arguments


def is_mode_open(context: ParallelContext, arguments: Mapping[str, Any]) -> bool:
    """Whether the user has named no mode, and has asked for nothing that needs a plan."""
    if context._names_mode or arguments.keys() - {"weights", "batch_dims"}:
        return False
    # Data mode can neither compile sharded layers nor those that it casts.
    asks_for_shards = context.enable_parallel_optimizer or implies_shards(context)
    if context.compile and (asks_for_shards or context.param_dtype):
        return False
    try:
        context.replace(parallel_mode="data_parallel", enable_parallel_optimizer=True)
    except ValueError:
        return False
    return True


def implies_shards(context: ParallelContext) -> bool:
    """Whether it leaves sharding open, but sets an option that only sharded state heeds."""
    is_open = context.enable_parallel_optimizer is None
    return is_open and not _NEED_SHARDS.isdisjoint(context._changed())


def without_plan(
    context: ParallelContext, model: nn.Module, device: torch.device
) -> ParallelContext:
    """Data mode, sharded where that halves the optimizer's work or the memory calls for it.

    If the memory calls for shards and `compile` rules them out, the context keeps its planned mode.
    """
    weights = sum(each.nbytes for each in model.parameters())
    trained = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    memory = Cluster.detect(device.type).device.memory
    is_scarce = bool(memory) and weights + (1 + OPTIMIZER_STATES) * trained > memory / 2
    chosen: dict[str, Any] = {"parallel_mode": "data_parallel"}
    shards = context.enable_parallel_optimizer
    if shards is None:
        if is_scarce and context.compile:
            return context
        saves_work = trained > weights / 2 and not context.compile
        shards = is_scarce or saves_work or implies_shards(context)
        chosen["enable_parallel_optimizer"] = shards
    # On CPUs, gathering again in backward is only a copy. GPUs keep the weights if they fit.
    if shards and context.reshard_after_forward is None and device.type != "cpu":
        chosen["reshard_after_forward"] = weights > memory / 4
    return context.replace(**chosen)
