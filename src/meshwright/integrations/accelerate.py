"""Accelerate's `Accelerator`, given a parallelised model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.checkpoint.gathering import (
    cut_optimizer_state,
    gathered,
    gathered_optimizer_state,
    has_shards,
)
from meshwright.comm import job
from meshwright.comm.consensus import on_every_rank
from meshwright.integrations.patches import around, overriding
from meshwright.integrations.pretrained import is_sharded
from meshwright.tensor.sharded import ShardedTensor
from meshwright.train.clipping import clip_copies_
from meshwright.train.module import ParallelModule
from meshwright.train.optimizers import shard_earlier_state
from meshwright.train.updates import PARALLELISED

Method = Callable[..., Any]

_RIVALS = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def patch_accelerator(module: ModuleType) -> None:
    methods: dict[str, Method] = {
        "prepare": _prepare,
        "prepare_model": _prepare_model,
        "clip_grad_norm_": _clip_grad_norm,
        "get_state_dict": _get_state_dict,
        "save": _save,
        "save_model": _save_model,
        "save_state": _save_state,
        "load_state": _load_state,
    }
    for name, method in methods.items():
        around(module.Accelerator, name, method)


def require_no_rival(accelerator: Any) -> None:
    """Refuse the settings under which Accelerate would split or compile the model as well."""
    state, split = accelerator.state, accelerator.parallelism_config
    rival = _RIVALS.get(accelerator.distributed_type.name)
    if getattr(state, "deepspeed_plugin", None) or getattr(state, "fsdp_plugin", None):
        rival = "FSDP" if getattr(state, "fsdp_plugin", None) else "DeepSpeed"
    if split is not None and split.total_size > split.dp_replicate_size:
        rival = rival or "parallelism_config"
    if rival:
        raise ValueError(
            f"{rival} is switched on, and would split the model as Meshwright does. Switch it off; "
            "for sharded state, pass Meshwright enable_parallel_optimizer=True"
        )
    if state.dynamo_plugin.backend.name != "NO":
        raise ValueError(
            "torch_compile (Accelerate's dynamo_backend) cannot wrap a parallelised model. "
            "Switch it off, and pass Meshwright compile=True"
        )
    if accelerator.mixed_precision == "fp8":
        raise ValueError("mixed_precision='fp8' is not supported; use 'bf16' or 'fp16'")


def _is_ours(model: object) -> bool:
    if isinstance(model, ParallelModule):
        return model.context.parallel_mode != "stand_alone"
    parameters = list(model.parameters()) if isinstance(model, nn.Module) else []
    return bool(parameters) and all(PARALLELISED in vars(each) for each in parameters)


def _prepare(prepare: Method, accelerator: Any, *objects: Any, **options: Any) -> Any:
    if any(map(_is_ours, objects)):
        require_no_rival(accelerator)
    for each in objects:
        if isinstance(each, torch.optim.Optimizer):
            shard_earlier_state(each)
    return prepare(accelerator, *objects, **options)


def _prepare_model(prepare: Method, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_ours(model):
        return prepare(accelerator, model, *args, **kwargs)
    require_no_rival(accelerator)
    device = next(model.parameters(), torch.empty(0, device=accelerator.device)).device
    if device.type != accelerator.device.type:
        raise ValueError(
            f"The model was parallelised on {device}, but the accelerator uses "
            f"{accelerator.device}; move the model and the example there before mw.parallelize"
        )
    if accelerator.num_processes != job.world_size():
        warnings.warn(
            f"The job has {job.world_size()} ranks, but Accelerate sees {accelerator.num_processes}"
            ", so it will not share out the data. On CPUs, pass Accelerator(cpu=True)",
            stacklevel=4,
        )
    # This mode adds autocast, and leaves out DDP.
    return prepare(accelerator, model, device_placement=False, evaluation_mode=True)


def _clip_grad_norm(
    clip: Method,
    accelerator: Any,
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2,
) -> Any:
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    models = [each for each in accelerator._models if isinstance(each, ParallelModule)]
    copies = {id(s.parameter): s.copies for each in models for s in each._engine.store.states}
    is_hybrid = any(each.context.parallel_mode == "hybrid_parallel" for each in models)
    if not (is_hybrid or has_shards(parameters)):
        return clip(accelerator, parameters, max_norm, norm_type)
    accelerator.unscale_gradients()
    counted = [(each, copies.get(id(each)) or _copies(each)) for each in parameters]
    return clip_copies_(counted, max_norm, float(norm_type))


def _copies(parameter: Tensor) -> int:
    if not isinstance(parameter, ShardedTensor):
        return job.world_size()
    return parameter.layout.repeat_num


def _writes(accelerator: Any) -> bool:
    on_each_node = accelerator.project_configuration.save_on_each_node
    return bool(accelerator.is_local_main_process if on_each_node else job.rank() == 0)


def _get_state_dict(get: Method, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """As under FSDP, the rank that writes gets the whole state, and the others an empty one."""
    state = get(accelerator, *args, **kwargs)
    if not has_shards(state):
        return state
    doing = "the accelerator's get_state_dict, save_model or save_state"
    return gathered(state, doing, _writes(accelerator)) or {}


def _save(save: Method, accelerator: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
    if has_shards(obj):
        obj = gathered(obj, "accelerator.save", _writes(accelerator))
    save(accelerator, obj, *args, **kwargs)


def _save_model(save: Method, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    write = partial(save, accelerator, model, *args, **kwargs)
    return on_every_rank(write) if is_sharded(model) else write()  # type: ignore[no-any-return]


def _sharded_optimizers(accelerator: Any) -> list[Any]:
    return [each for each in accelerator._optimizers if has_shards(each.param_groups)]


def _save_state(save: Method, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    optimizers = _sharded_optimizers(accelerator)
    if not optimizers and not any(map(is_sharded, accelerator._models)):
        return save(accelerator, *args, **kwargs)
    doing, writes = "accelerator.save_state", _writes(accelerator)
    with ExitStack() as stack:
        for each in optimizers:
            state = gathered_optimizer_state(each.optimizer, doing, writes)
            stack.enter_context(overriding(each, "state_dict", partial(dict, state or {})))
        return on_every_rank(partial(save, accelerator, *args, **kwargs))


def _load_state(load: Method, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if any(map(_is_ours, accelerator._models)):
        accelerator.wait_for_everyone()  # Rank 0 may still be writing.
    optimizers = _sharded_optimizers(accelerator)
    if not optimizers and not any(map(is_sharded, accelerator._models)):
        return load(accelerator, *args, **kwargs)

    def stand_in(models: list[Any], folder: str) -> None:
        models[:] = [_Receiver(each) if is_sharded(each) else each for each in models]

    with ExitStack() as stack:
        stack.enter_context(accelerator.register_load_state_pre_hook(stand_in))
        for each in optimizers:
            hook = each.optimizer.register_load_state_dict_pre_hook(cut_optimizer_state)
            stack.enter_context(hook)
        return load(accelerator, *args, **{"map_location": "cpu"} | kwargs)


class _Receiver:
    """Stands in for a sharded model in safetensors' `load_model`, which finds ties by address."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.load_state_dict = model, model.load_state_dict

    def state_dict(self) -> dict[str, Tensor]:
        held = self._model.state_dict(keep_vars=True)
        marks = {id(each): torch.zeros(1) for each in held.values()}
        return {name: marks[id(each)] for name, each in held.items()}
