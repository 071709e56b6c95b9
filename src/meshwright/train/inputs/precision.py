"""A warning for inputs that `param_dtype` would change by more than a rounding error."""

import warnings

import torch

from meshwright.train.inputs.call import ModelCall
from meshwright.train.inputs.roles import label

# Reading the values waits for the device, so only so many calls do.
_CHECKED_CALLS = 32


class RoundingCheck:
    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype, self._left = dtype, _CHECKED_CALLS if dtype else 0

    def check(self, call: ModelCall) -> None:
        """Warn once if the cast moves a value by 0.5 or more, as bfloat16 does to 257."""
        if not self._left:
            return
        self._left -= 1
        for name, tensor in zip(call.names, call.tensors):
            if tensor.is_floating_point() and tensor.dtype != self._dtype:
                tensor = tensor.detach()
                moved = (tensor.to(self._dtype).to(tensor.dtype) - tensor).abs() >= 0.5
                # A mask's -3e38 may be rounded as it likes.
                if len(spoilt := tensor[moved & (tensor.abs() < 1e8)]):
                    self._left = 0
                    warnings.warn(
                        f"param_dtype={self._dtype} casts the input {label(name)!r}, which turns "
                        f"{spoilt[0].item():g} into {spoilt[0].to(self._dtype).item():g}. Pass it "
                        "as integers, or use torch.autocast instead of param_dtype",
                        stacklevel=2,
                    )
