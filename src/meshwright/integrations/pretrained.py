"""The models of transformers and of peft: `save_pretrained` on shards, and their hooks."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from meshwright.checkpoint.gathering import gathered, has_shards
from meshwright.comm import job
from meshwright.comm.consensus import on_every_rank
from meshwright.integrations.patches import around
from meshwright.train.updates import PARALLELISED

_GATHERED = "gathered an adapter"


def patch_transformers(module: ModuleType) -> None:
    around(module.PreTrainedModel, "save_pretrained", _save_model)
    around(module.PreTrainedModel, "enable_input_require_grads", _hook_inputs_once)


def patch_peft(module: ModuleType) -> None:
    around(module.PeftModel, "save_pretrained", _save_adapters)
    around(module, "get_peft_model_state_dict", _whole_adapter)


def is_sharded(model: nn.Module) -> bool:
    return has_shards(list(model.parameters()))


def _hook_inputs_once(add_hooks: Callable[[nn.Module], None], model: nn.Module) -> None:
    """Skip the hooks if they are there. TRL asks in each step, and new ones would fail a guard."""
    is_ours = any(PARALLELISED in vars(each) for each in model.parameters())
    if not (is_ours and getattr(model, "_require_grads_hooks", None)):
        add_hooks(model)


def _save_model(save: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    if not is_sharded(model):
        return save(model, *args, **kwargs)  # type: ignore[no-any-return]
    call = inspect.signature(save).bind(model, *args, **kwargs)
    state = call.arguments.get("state_dict")
    state = model.state_dict() if state is None else state
    writes = job.rank() == 0 and call.arguments.get("is_main_process", True)
    call.arguments["state_dict"] = gathered(state, "save_pretrained", writes)

    def write() -> None:
        if writes:
            save(*call.args, **call.kwargs)

    # A state that the caller has gathered needs no other rank.
    return on_every_rank(write) if has_shards(state) else write()


def _save_adapters(save: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    if not is_sharded(model):
        return save(model, *args, **kwargs)  # type: ignore[no-any-return]
    call = inspect.signature(save).bind(model, *args, **kwargs)
    call.arguments.setdefault("is_main_process", job.rank() == 0)
    # Only peft knows which tensors it will write. If none is sharded, a rank may be here alone.
    notes, failure = job.current().state, None
    notes[_GATHERED] = False
    try:
        save(*call.args, **call.kwargs)
    except OSError as error:
        failure = error

    def finish() -> None:
        if failure:
            raise failure

    return on_every_rank(finish) if notes.pop(_GATHERED) else finish()


def _whole_adapter(select: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state = select(*args, **kwargs)
    if not has_shards(state):
        return state
    job.current().state[_GATHERED] = True
    return gathered(state, "save_pretrained", wanted=True)
