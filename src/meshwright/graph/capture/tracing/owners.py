"""Whose code a file, a class or a function is."""

from __future__ import annotations

import os
import sys
import sysconfig
from enum import Enum, auto
from functools import lru_cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from meshwright._frames import is_meshwright_file


class Owner(Enum):
    MESHWRIGHT = auto()
    # Python's standard library, torch and NumPy. Their global state is no part of a model.
    RUNTIME = auto()
    # Any other installed package.
    LIBRARY = auto()
    USER = auto()


def _folder(module: ModuleType) -> str:
    return os.path.dirname(module.__file__ or "") + os.sep


STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
TORCH, NUMPY = _folder(torch), _folder(np)


@lru_cache(maxsize=4096)
def file_owner(file: str) -> Owner:
    if is_meshwright_file(file):
        return Owner.MESHWRIGHT
    if file.startswith((TORCH, NUMPY, "<frozen ")):
        return Owner.RUNTIME
    if "site-packages" in file or "dist-packages" in file:
        return Owner.LIBRARY
    return Owner.RUNTIME if file.startswith(STANDARD_LIBRARY) else Owner.USER


def namespace_owner(namespace: dict[str, Any]) -> Owner:
    """The owner of the Python module that has these globals."""
    if isinstance(file := namespace.get("__file__"), str):
        return file_owner(file)
    package = str(namespace.get("__name__")).partition(".")[0]
    is_runtime = package in sys.stdlib_module_names or package in ("torch", "numpy")
    return Owner.RUNTIME if is_runtime else Owner.USER


@lru_cache(maxsize=4096)
def module_owner(name: str) -> Owner:
    module = sys.modules.get(name)
    return namespace_owner(vars(module) if module else {"__name__": name})


def class_owner(cls: type) -> Owner:
    name = getattr(cls, "__module__", None)
    return module_owner(name) if isinstance(name, str) else Owner.USER


def is_meshwrights(value: Any) -> bool:
    """Whether this is one of Meshwright's own objects, functions or hooks."""
    kind = type(value)
    if kind is partial:
        return is_meshwrights(value.func)
    if kind is MethodType:
        return is_meshwrights(value.__func__)
    if kind is FunctionType:
        return file_owner(value.__code__.co_filename) is Owner.MESHWRIGHT
    return class_owner(kind) is Owner.MESHWRIGHT
