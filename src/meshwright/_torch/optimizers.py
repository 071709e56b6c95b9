"""The insides of torch's optimizers, of gradient clipping and of `GradScaler`."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch


def wrap_update(name: str, wrapper: Callable[..., None]) -> None:
    """Route the updates of an optimizer, such as "adam", through `wrapper`.

    It is called with torch's function, the lists of parameters, gradients and state, and options.
    """
    module = import_module(f"torch.optim.{name}")
    own = getattr(module, name)

    @functools.wraps(own)
    def update(*args: Any, **options: Any) -> None:
        if torch.compiler.is_compiling():
            own(*args, **options)
        else:
            wrapper(own, *args, **options)

    setattr(module, name, update)


def after_overflow_check(hook: Callable[..., None]) -> None:
    """Have `GradScaler` call `hook(optimizer, found, zero)` once it has checked the gradients.

    `found` has a scalar for each of their devices, and is what the scaler will act on.
    """
    scaler: Any = torch.amp.GradScaler
    own = scaler._unscale_grads_

    @functools.wraps(own)
    def unscale(self: Any, optimizer: Any, inv_scale: Any, found_inf: Any, *rest: Any) -> Any:
        found = own(self, optimizer, inv_scale, found_inf, *rest)
        hook(optimizer, found, torch.zeros_like(found_inf))
        return found

    scaler._unscale_grads_ = unscale


def wrap_total_norm(wrapper: Callable[..., torch.Tensor]) -> None:
    """`clip_grad_norm_` gets its norm from `wrapper(torch's function, gradients, order, ...)`."""
    module: Any = torch.nn.utils.clip_grad
    module._get_total_norm = functools.partial(wrapper, module._get_total_norm)
