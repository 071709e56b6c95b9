"""What is switched, in torch and in the model, while the model is captured."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from meshwright._torch import distributions_validate, is_fake, storage_id, tensor_tables
from meshwright.graph.graph import CaptureError

_attention = functional.scaled_dot_product_attention


@contextmanager
def swapped_tensors(model: nn.Module, fakes: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """The model has `fakes`, by the real tensors' ids, for its parameters and buffers."""
    tables = [table for module in model.modules() for table in tensor_tables(module)]
    reals = [{name: t for name, t in dict.items(table) if t is not None} for table in tables]
    swap_tensors: Any = torch.utils.swap_tensors

    def convert(old: torch.Tensor, new: torch.Tensor) -> None:
        """`module.to(x.device)` swaps each fake for a new one, even if nothing changes."""
        if not is_fake(old):
            swap_tensors(old, new)
        elif storage_id(old) != storage_id(new):
            raise CaptureError("it converts a module's parameters")

    try:
        torch.utils.swap_tensors = convert
        for table, real in zip(tables, reals):
            table.update({name: fakes[id(tensor)] for name, tensor in real.items()})
        yield
    finally:
        torch.utils.swap_tensors = swap_tensors
        for table, real in zip(tables, reals):
            table.update(real)


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Distributions' argument checks read values; transformers' inference kernels cannot split."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    validate = torch.distributions.Distribution.set_default_validate_args
    with ExitStack() as undo:
        undo.callback(validate, distributions_validate())
        validate(False)
        undo.enter_context(warning_of_fast_paths(model))
        undo.callback(torch.backends.mha.set_fastpath_enabled, was_enabled)
        torch.backends.mha.set_fastpath_enabled(False)
        yield


@contextmanager
def fusing_narrow_values() -> Iterator[None]:
    """Attention whose values are narrower than its keys gets the fused kernel on a CPU too.

    Otherwise it would build length² scores, and a plan for GPUs would be priced with those.
    """
    if functional.scaled_dot_product_attention is not _attention:  # someone else's patch
        yield
        return
    functional.scaled_dot_product_attention = _with_wide_values
    try:
        yield
    finally:
        functional.scaled_dot_product_attention = _attention


def _with_wide_values(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    if not (is_fake(value) and value.is_cpu and value.ndim == 4 and value.shape[3] < key.shape[-1]):
        return _attention(query, key, value, *args, **kwargs)
    wide = functional.pad(value, (0, key.shape[-1] - value.shape[3]))
    return _attention(query, key, wide, *args, **kwargs)[..., : value.shape[3]]


@contextmanager
def warning_of_fast_paths(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in model.modules() if torch.backends.mha.get_fastpath_enabled() else ():
            if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
                undo.enter_context(module.register_forward_pre_hook(_warn, with_kwargs=True))
        yield


def _warn(encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    padding = args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")
    learns = torch.is_grad_enabled() and any(p.requires_grad for p in encoder.parameters())
    if padding is not None and not (encoder.training or learns):
        warnings.warn(
            "In inference on one device, nn.TransformerEncoder may zero its padded positions. "
            "Here they keep the values that they have in training. Build it with "
            "enable_nested_tensor=False to get those everywhere.",
            stacklevel=2,
        )
