"""What happens when a Hugging Face trainer is made, in a process that uses Meshwright."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from meshwright.comm import job
from meshwright.integrations.patches import around, overriding
from meshwright.train.config.context import get_parallel_context
from meshwright.train.module import ParallelModule

EVERY_TRAINER = "parallelize every trainer"
"""A key in the job's state. It holds a list, which gets the name of each trainer's class."""


def patch_trainer(module: ModuleType) -> None:
    around(module.Trainer, "__init__", _construct)


def _construct(construct: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(construct).bind(trainer, *args, **kwargs)
    model, own = call.arguments.get("model"), job.running()
    inside = model.modules() if isinstance(model, nn.Module) else ()
    parallel = next((each for each in inside if isinstance(each, ParallelModule)), None)
    made = own.state.get(EVERY_TRAINER) if own else None
    if parallel is None and made is None:
        with overriding(trainer, "_move_model_to_device", partial(_move_if_possible, trainer)):
            return construct(trainer, *args, **kwargs)
    if parallel is not None and parallel is not model:
        raise ValueError(
            f"The trainer's {type(model).__name__} wraps a parallelised model. Give the trainer "
            "the plain model, and then call mw.parallelize_trainer(trainer)"
        )

    from meshwright.integrations.trainer import Setup, check, convert

    if parallel is not None:
        call.arguments["model"] = parallel.module
    if made is not None:
        made.append(type(trainer).__name__)
    if parallel is not None:
        convert(trainer, Setup(parallel.context, parallel=parallel))
    elif not hasattr(trainer, "_meshwright"):
        convert(trainer, Setup(get_parallel_context()))
    construct(*call.args, **call.kwargs)
    return check(trainer)


def _move_if_possible(trainer: Any, model: nn.Module, device: torch.device) -> None:
    """A model without values, or larger than the card, waits for `parallelize_trainer`.

    Should that call never come, the trainer tries again when training starts.
    """
    weights = list(model.parameters())
    size = sum(each.nbytes for each in weights if each.is_cpu)
    is_too_large = device.type == "cuda" and size > torch.cuda.mem_get_info(device)[0]
    if not is_too_large and not any(each.is_meta for each in weights):
        type(trainer)._move_model_to_device(trainer, model, device)
