"""Fake tensors, on which a model is captured."""

import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import _disable_current_modes

from meshwright._torch.compiler import uncompiled
from meshwright._torch.symbols import Symbols

DATA_DEPENDENT_ERRORS = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
_MOST_FAKE_RESULTS = 4096
_pretence = threading.local()


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def fake_like(like: torch.Tensor) -> torch.Tensor:
    """A new contiguous fake of this one's shape and type, made without dispatching an op."""
    assert isinstance(like, fake_tensor.FakeTensor)
    with torch._C._DisableTorchDispatch():
        meta = torch.empty(like.shape, dtype=like.dtype, device="meta")
    return fake_tensor.FakeTensor(like.fake_mode, meta, like.fake_device)


def needs_real_values(error: Exception) -> bool:
    """Whether this is how a fake tensor refuses to give its values."""
    refusals = ("not supported for tensor subclasses", "Cannot access data pointer")
    return isinstance(error, DATA_DEPENDENT_ERRORS) or any(text in str(error) for text in refusals)


@contextmanager
def faking(symbols: Symbols | None = None) -> Iterator[None]:
    """New tensors are fake, and torch picks ops that can be split. The random state is kept."""
    environment = symbols.environment if symbols else None
    with (
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
        # Backward of a write through a view then repeats the view, instead of using as_strided.
        torch.autograd.grad_mode._force_original_view_tracking(True),
        # Dispatch modes and hooks belong to one thread.
        torch.autograd.set_multithreading_enabled(False),
        _without_vendor_ops(),
        uncompiled(),
    ):
        warnings.filterwarnings("ignore", message="Accessing the data pointer of FakeTensor")
        torch.default_generator.manual_seed(0)
        _bound_fake_cache()
        mode = _SymbolicMode if symbols else fake_tensor.FakeTensorMode
        with mode(allow_non_fake_inputs=True, shape_env=environment):
            yield


class _SymbolicMode(fake_tensor.FakeTensorMode):
    """Caches the model's ops, but not those that torch decomposes them into.

    With symbols an entry costs as much as its op, and those of inner ops are seldom used again.
    """

    def _dispatch_impl(self, *args: Any, **kwargs: Any) -> Any:
        before, self.cache_enabled = self.cache_enabled, False
        try:
            return super()._dispatch_impl(*args, **kwargs)
        finally:
            self.cache_enabled = before


def _bound_fake_cache() -> None:
    """Clear torch's cache of fake results when it is large, since torch never does."""
    if len(fake_tensor.FakeTensorMode.cache) > _MOST_FAKE_RESULTS:
        fake_tensor.FakeTensorMode.cache_clear()


@contextmanager
def _without_vendor_ops() -> Iterator[None]:
    """Batch norm and RNNs are traced as native ops. Convolutions pick their kernel as they run."""
    cudnn, mkldnn = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)
        torch._C._set_mkldnn_enabled(mkldnn)


def real_tensors() -> AbstractContextManager[Any]:
    """Step outside a capture, so that ops compute real values."""
    modes: AbstractContextManager[Any] = _disable_current_modes()
    return modes


def run_fake(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run an op on fake tensors, which gives the shapes and types of its results."""
    if op is torch.ops.aten._grouped_mm.default and args[0].dtype != torch.bfloat16:
        # The real kernels take float32 too; only the shape function insists on bfloat16.
        left, right = args[0].shape, args[1].shape
        offsets = args[2] if len(args) > 2 else kwargs.get("offs")
        grouped = len(left) == len(right)
        groups = () if not grouped else (left[0] if offsets is None else offsets.shape[0],)
        return args[0].new_empty((*groups, left[-2], right[-1]))
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    if mode is not None and mode.shape_env is not None:
        # Only the shape functions written in Python keep sizes symbolic.
        with enable_python_dispatcher():
            return op(*args, **kwargs)
    return op(*args, **kwargs)


@contextmanager
def shapes_only() -> Iterator[None]:
    """New tensors are fake, whatever dispatch modes were active."""
    _bound_fake_cache()
    with _disable_current_modes(), fake_tensor.FakeTensorMode(), torch.no_grad():
        yield


def is_capturing() -> bool:
    faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return faking or getattr(_pretence, "capturing", False)


@contextmanager
def as_if_capturing() -> Iterator[None]:
    """Make `is_capturing` true, so that eager calls' hooks ignore the code that a program runs."""
    before, _pretence.capturing = getattr(_pretence, "capturing", False), True
    try:
        yield
    finally:
        _pretence.capturing = before


def distributions_validate() -> bool:
    return bool(torch.distributions.Distribution._validate_args)


def prepare_for_threads() -> None:
    """Make fake tensors safe to use from threads that this one outlives.

    In a CUDA build without a GPU, the first thread to use them installs a device guard that dies
    with it, and the next thread crashes.
    """
    if torch.backends.cuda.is_built() and not torch.cuda.is_available():
        torch._C._ensureCUDADeviceGuardSet()


def without_data_pointers() -> AbstractContextManager[Any]:
    """Fake tensors raise when a kernel asks for their address, instead of giving a null pointer."""
    from torch._functorch import config

    settings: Any = config
    patch: AbstractContextManager[Any] = settings.patch(
        fake_tensor_allow_unsafe_data_ptr_access=False
    )
    return patch


def fake_device(tensor: torch.Tensor) -> torch.device | None:
    """The device that a fake tensor reports, without the way through the dispatcher."""
    if type(tensor) is fake_tensor.FakeTensor and not tensor.fake_mode.in_kernel_invocation:
        return tensor.fake_device
    return None


def lacks_shape_function(error: Exception) -> bool:
    """Whether this is how fake tensors refuse an op that they cannot follow."""
    texts = ("no fake impl", "with Meta tensors", "from the 'Meta' backend")
    return isinstance(error, fake_tensor.UnsupportedOperatorException) or any(
        text in str(error) for text in texts
    )
