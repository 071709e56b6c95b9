"""The example that a trainer's model is planned for: the trainer's own first call of it."""

from __future__ import annotations

import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from meshwright.comm import job

_PROMPT_TOKENS = 64


class _Called(BaseException):
    """Ends the trainer's code at its first call of the model, past its own `except` clauses."""


def first_call(trainer: Any, loader: Any) -> dict[str, Any] | None:
    """The keywords with which the trainer calls the model for the loader's first batch.

    The model does not run. None if the trainer only calls parts of it.
    """
    with keeping_random_state(trainer.args.device):
        batch = _first_batch(loader)
        if not isinstance(batch, Mapping):
            return _made_up(trainer)
        with trainer.model.register_forward_pre_hook(_stop, prepend=True, with_kwargs=True):
            try:
                items = trainer._get_num_items_in_batch([batch], trainer.args.device)
                inputs = trainer._prepare_inputs(batch)
                trainer.compute_loss(trainer.model, inputs, num_items_in_batch=items)
            except _Called as called:
                return called.args[0]  # type: ignore[no-any-return]
    return None


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _first_batch(loader: Any) -> Any:
    """The loader's first batch. Accelerate's loader is left with no pass under way."""
    batch = next(iter(loader), None)
    if batch is None:
        raise ValueError("The trainer's dataset gives no batch; add rows, or lower the batch size")
    if hasattr(loader, "end"):
        loader.end()
    return batch


def _stop(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    raise _Called(dict(zip(inspect.signature(model.forward).parameters, args)) | kwargs)


def _made_up(trainer: Any) -> dict[str, Any] | None:
    """Random tokens for a trainer such as GRPO's, whose batches hold only prompts."""
    args, config = trainer.args, getattr(trainer.model, "config", None)
    if config is None or not getattr(args, "max_completion_length", None):
        return None
    config = config.get_text_config()
    length = _PROMPT_TOKENS + args.max_completion_length
    length = min(length, getattr(config, "max_position_embeddings", None) or length)
    generator = torch.Generator().manual_seed(job.rank())
    shape = args.per_device_train_batch_size, length
    tokens = torch.randint(config.vocab_size, shape, generator=generator).to(args.device)
    return {"input_ids": tokens, "labels": tokens.clone(), "use_cache": False}
