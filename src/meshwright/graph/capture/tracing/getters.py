"""The runtime's functions that only tell a setting, and that a guard can therefore call again."""

from __future__ import annotations

import logging
import re
import sys
import threading
from collections.abc import Sequence
from types import BuiltinFunctionType, CodeType
from typing import Any

import torch

from meshwright.graph.capture.tracing.owners import NUMPY, TORCH
from meshwright.graph.capture.tracing.state import ATOMS

# Getters are known by their names, since torch has hundreds and adds more.
_GETTER = re.compile(
    r"(^|_)(get|is_|are_|has_|current_|initial_)|_(enabled|available|count|allocated|reserved)$"
)
# Special methods, setters, and what all programs depend on: gradient mode, autocast and dtype.
_NO_GETTER = re.compile(r"^__|set_|is_grad_enabled|autocast|default_dtype")
_METHODS: dict[str, type] = {
    "initial_seed": torch.Generator,
    "isEnabledFor": logging.Logger,
    "getEffectiveLevel": logging.Logger,
    "locked": type(threading.Lock()),
}


def is_c_getter(function: Any, arguments: Sequence[Any]) -> bool:
    """Whether this is a call such as `torch.get_num_threads()` or `os.getcwd()`."""
    module = c_module(function)
    if module.partition(".")[0] == "torch":
        is_op = function.__self__ is None
        return not is_op and _has_getters_name(function.__name__) and are_constants(arguments)
    is_pythons = module in sys.stdlib_module_names and module != "builtins"
    return is_pythons and not arguments and function.__name__.startswith(("get", "is", "cpu_count"))


def is_python_getter(code: CodeType) -> bool:
    """Whether this is the code of a function such as `torch.cuda.is_available`."""
    return code.co_filename.startswith((TORCH, NUMPY)) and _has_getters_name(code.co_name)


def is_getter_method(holder: Any, name: str, arguments: Sequence[Any]) -> bool:
    return issubclass(type(holder), _METHODS.get(name, ())) and are_constants(arguments)


def is_setting(holder: Any, name: str) -> bool:
    """Whether this attribute is a getter in disguise, as `torch.backends.cudnn.benchmark` is."""
    if issubclass(type(holder), logging.Logger):
        return name in ("level", "disabled")
    return str(type(holder).__module__).startswith("torch.backends")


def are_constants(arguments: Sequence[Any]) -> bool:
    return all(type(each) in ATOMS for each in arguments)


def answer(getter: Any, arguments: tuple[Any, ...], default: Any) -> Any:
    """What a getter says now, in a form that can be compared with what it says later."""
    try:
        value = getter(*arguments)
    except Exception as error:  # as when it asks about a device that is not there
        return type(error)
    # Objects such as streams are made anew for each answer. A tensor's text leaves values out.
    return value if type(value) in ATOMS or isinstance(value, torch.Tensor) else repr(value)


def c_module(function: Any) -> str:
    """The name of the module of a function that is written in C. Empty for anything else."""
    return (function.__module__ or "") if type(function) is BuiltinFunctionType else ""


def _has_getters_name(name: str) -> bool:
    return bool(_GETTER.search(name)) and not _NO_GETTER.search(name)
