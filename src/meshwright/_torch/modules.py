"""The insides of `nn.Module`."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import itemgetter
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils import _pytree

# The attributes in which a module keeps what is registered with it.
REGISTERED_TABLES = ("_parameters", "_buffers", "_modules")
CALL_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
)
HOOK_TABLES = frozenset(
    name for name in vars(torch.nn.Module()) if "ward_" in name and "_hooks" in name
)

# The code that runs a module's hooks and its `forward`. Each has the module as `self`.
_CALL = torch.nn.Module._call_impl.__code__
MODULE_CALL_CODE = frozenset(
    {_CALL, torch.nn.Module._wrapped_call_impl.__code__}
    | {inner for inner in _CALL.co_consts if getattr(inner, "co_name", "") == "inner"}
)
# The parts of torch that implement fake tensors and symbolic sizes, as paths in its folder.
TRACING_INTERNALS = (("_subclasses",), ("fx", "experimental"), ("utils", "_sympy"))
# The files whose code runs on the way to a dispatch mode.
DISPATCH_WRAPPERS = (
    ("_compile.py",),
    ("_dynamo", "eval_frame.py"),
    ("_library", "simple_registry.py"),
    ("compiler", "__init__.py"),
)


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers


def submodule_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def all_tensor_tables(modules: Sequence[torch.nn.Module]) -> list[dict[str, Any]]:
    """Every module's parameters, and then every module's buffers."""
    attributes = list(map(vars, modules))
    return [*map(itemgetter("_parameters"), attributes), *map(itemgetter("_buffers"), attributes)]


def global_hook_tables() -> list[dict[int, Any]]:
    """The hooks that run for every module."""
    return [getattr(torch.nn.modules.module, f"_global{name}") for name in CALL_HOOK_TABLES]


def derived_attributes(module: torch.nn.Module) -> tuple[str, ...]:
    """Attributes in which torch lists the module's parameters again, and which it keeps current."""
    return ("_flat_weights", "_flat_weight_refs") if isinstance(module, torch.nn.RNNBase) else ()


def share_module_tables(owner: torch.nn.Module, other: torch.nn.Module) -> None:
    """Give `other` the very submodules, parameters and buffers of `owner`."""
    for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(other)[table] = vars(owner)[table]


def set_parameter_table(module: torch.nn.Module, table: dict[str, Any]) -> None:
    module._parameters = table


BatchNorm, NormBase = _BatchNorm, _NormBase


pytree = _pytree


def has_call_hooks(module: torch.nn.Module, ignored: type) -> bool:
    """Whether a hook, other than an `ignored` one, sees the module's output or its gradient."""
    tables = [*(getattr(module, name) for name in CALL_HOOK_TABLES[1:]), *global_hook_tables()[1:]]
    return any(not isinstance(hook, ignored) for table in tables for hook in table.values())


def after_pre_hooks(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Run the module's own pre-hooks as a call would. Returns the arguments that they leave."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (result := hook(module, args)) is not None:
            args = result if isinstance(result, tuple) else (result,)
    return args, kwargs


def has_output_hooks(module: torch.nn.Module, but: Collection[int]) -> bool:
    """Whether the module has a hook on its output or its gradient, besides those of these ids."""
    return any(key not in but for name in CALL_HOOK_TABLES[1:] for key in vars(module)[name])


@contextmanager
def lending_output_hooks(
    owner: torch.nn.Module, other: torch.nn.Module, but: Collection[int]
) -> Iterator[None]:
    """Inside, `other` has the hooks on `owner`'s output and gradient, and `owner` has not."""
    with ExitStack() as undo:
        for name in HOOK_TABLES:
            own, theirs = vars(owner)[name], vars(other)[name]
            if not name.startswith("_forward_pre"):
                lent = {key: hook for key, hook in own.items() if key not in but}
                theirs.update(lent)
                for key in lent:
                    undo.callback(theirs.pop, key, None)
                # Handles refer to the table itself, so it is set aside and not emptied.
                vars(owner)[name] = OrderedDict({key: own[key] for key in but if key in own})
                undo.callback(vars(owner).update, {name: own})
        if other._is_full_backward_hook is None:
            other._is_full_backward_hook = owner._is_full_backward_hook
            undo.callback(setattr, other, "_is_full_backward_hook", None)
        yield


def backward_hooks_of(module: torch.nn.Module) -> list[Any]:
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]
