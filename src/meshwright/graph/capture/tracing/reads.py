"""The record of what a forward pass read and changed among the objects that were there before it.

An object is *old* if it was found in an old object, starting from the model and from globals.
Its contents are copied when the code first meets it, which is before the code can change them.
Objects that forward made itself are never old, and so are neither guarded nor restored.
"""

from __future__ import annotations

import contextvars
import gc
import io
import logging
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from types import (
    CellType,
    FunctionType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from meshwright import _torch
from meshwright._torch import OP_CACHES
from meshwright.graph.capture.tracing import state
from meshwright.graph.capture.tracing.objects import (
    LRU_CACHE,
    WRAPPERS,
    Getter,
    cells_of,
    inside,
    is_huge,
    read_variable,
)
from meshwright.graph.capture.tracing.owners import Owner, class_owner, namespace_owner
from meshwright.graph.capture.tracing.state import ATOMS, CONTAINERS, GENERATORS, MISSING


class Read(NamedTuple):
    getter: Getter
    holder: Any
    key: Any
    name: str


class Change(NamedTuple):
    holder: Any
    name: str
    value: Any
    # The "file:line" that last wrote to it, or might have.
    line: str


class Registered(NamedTuple):
    """Where a parameter or a buffer is kept."""

    module: nn.Module
    key: str
    name: str
    real: torch.Tensor


class Reads:
    """What one run of a model read, with copies from which its changes are found and undone."""

    def __init__(self, model: nn.Module) -> None:
        self.single: dict[tuple[int, Hashable], Read] = {}
        # Containers and arrays of which everything may have been read, by id.
        self.whole: dict[int, Any] = {}
        self.hook_tables: dict[int, Any] = {}
        self.tensors: dict[int, torch.Tensor] = {}
        # Old functions that have not run yet, by their code's id, which is all that a frame tells.
        self.functions: dict[int, list[FunctionType]] = defaultdict(list)
        # Old functions under `lru_cache`, by their code's id, and those that may have been called.
        self.caches: dict[int, Any] = {}
        self.used_caches: list[Any] = []
        # The qualified names of the classes that forward itself defined.
        self.new_classes: set[str] = set()
        # Who wrote, by the holder's id (0 if unknown) and the key (MISSING if unknown).
        self.lines: dict[tuple[int, Hashable], str] = {}
        # What each fake parameter and buffer stands for, by the fake's id.
        self.fakes: dict[int, Registered] = {}
        self._registered: list[Registered] = []
        self._context = contextvars.copy_context()
        self._variables: dict[contextvars.ContextVar[Any], str] = {}
        self._old: dict[int, Any] = {}
        self._names: dict[int, str] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._passed: set[int] = set()
        # Dicts that hold attributes or variables, and so are spelled with dots.
        self._namespaces: set[int] = set()
        # Parameters, buffers and hooks have guards of their own, which allow for parallelising.
        self._exempt: set[int] = set()
        self._exempt_keys: set[tuple[int, Hashable]] = set()
        self._scratch: set[tuple[int, Hashable]] = set()
        self.add_old(self._context.values())
        for generator, name in zip(state.global_generators(), ("random", "numpy.random")):
            self.meet_root(generator, name)
        self.meet_root(torch.default_generator, "torch.default_generator")
        for name, module in model.named_modules():
            self._meet_module(module, name)
        for table in _torch.global_hook_tables():
            self.meet_root(table, "torch.nn's global hooks")
            self.hook_tables[id(table)] = table

    def _meet_module(self, module: nn.Module, name: str) -> None:
        # Capture itself is about to put fakes and hooks into these tables.
        self.meet_root(module, name)
        tensors = _torch.tensor_tables(module)
        for table in (*tensors, _torch.submodule_table(module)):
            self._namespaces.add(id(table))
            self.meet(table, name)
        self._exempt.update(map(id, tensors))
        for key, real in chain.from_iterable(map(dict.items, tensors)):
            if real is not None:
                self._registered.append(Registered(module, key, f"{name}.{key}".lstrip("."), real))
        attributes = vars(module)
        for key, value in attributes.items():
            if key in _torch.derived_attributes(module):
                self.ignore(attributes, key)
                self._exempt.add(id(value))
            if id(value) in self._exempt:
                self._exempt_keys.add((id(attributes), key))
            elif key in _torch.HOOK_TABLES:
                self.meet(value, self.spell(attributes, key))
                self._exempt.add(id(value))

    def meet_fakes(self) -> None:
        self.fakes = {id(_registered(each.module, each.key)): each for each in self._registered}

    def read_mark(self, fake: torch.Tensor, name: str) -> Any:
        """Read a custom attribute of a parameter or a buffer, and give it to the fake too."""
        module, key, path, real = self.fakes[id(fake)]
        place = id(module), (key, name)
        if place not in self.single:
            self.single[place] = Read(_read_mark, module, (key, name), f"{path}.{name}")
            if name in vars(real):
                self.meet_root(vars(fake).setdefault(name, vars(real)[name]), f"{path}.{name}")
        return vars(fake).get(name, MISSING)

    def meet_variable(self, variable: contextvars.ContextVar[Any], line: str) -> None:
        if self.is_old(variable):
            self._variables[variable] = line
            self.add_old([self._context.run(read_variable, variable, None, MISSING)])

    def _changed_variables(self) -> Iterator[tuple[contextvars.ContextVar[Any], Any]]:
        for variable in self._variables:
            old = self._context.run(read_variable, variable, None, MISSING)
            if not state.same(old, read_variable(variable, None, MISSING)):
                yield variable, old

    def is_old(self, value: Any) -> bool:
        return id(value) in self._old

    def is_watched(self, value: Any) -> bool:
        """Whether reads of this object's contents are recorded."""
        return id(value) in self._names and id(value) not in self._exempt

    def ignore(self, holder: Any, key: Hashable) -> None:
        """Treat an attribute as scratch space: restored, but neither guarded nor reported."""
        self._scratch.add((id(holder), key))
        self._exempt_keys.add((id(holder), key))
        self.single.pop((id(holder), key), None)

    def exempt_keys(self, holder: Any) -> list[Hashable]:
        return [key for owner, key in self._exempt_keys if owner == id(holder)]

    def name(self, value: Any) -> str:
        return self._names.get(id(value), "")

    def spell(self, holder: Any, key: Any) -> str:
        name = self.name(holder)
        if key is MISSING or type(holder) is CellType:
            return name
        if id(holder) in self._namespaces or not issubclass(type(holder), (*CONTAINERS, tuple)):
            return f"{name}.{getattr(key, '__name__', key)}".lstrip(".")
        return f"{name}[{key!r}]" if type(key) in ATOMS else f"{name}[...]"

    def add_old(self, values: Iterable[Any]) -> None:
        for value in values:
            kind = type(value)
            if kind not in ATOMS and id(value) not in self._old:
                self._old[id(value)] = value
                if kind is FunctionType:
                    self.functions[id(value.__code__)].append(value)
                elif kind is LRU_CACHE and type(value.__wrapped__) is FunctionType:
                    self.caches[id(value.__wrapped__.__code__)] = value
                elif kind in (staticmethod, classmethod, property):
                    self.add_old(gc.get_referents(value))

    def pass_through(self, value: Any) -> None:
        """Mark an object's contents as old, since Meshwright's code may hand them to the user's."""
        if id(value) in self._old and id(value) not in self._passed:
            self._passed.add(id(value))
            if not issubclass(type(value), (type, ModuleType, nn.Module, torch.Tensor)):
                attributes = state.attributes_of(value) or {}
                self.add_old([*inside(value), *attributes.values()])
                if type(value) is FunctionType:
                    self.add_old(state.read_slot(c, state.CELL_CONTENTS) for c in cells_of(value))
                elif issubclass(type(value), WRAPPERS):
                    self._pass_through_parts(value)

    def _pass_through_parts(self, wrapper: Any) -> None:
        """Calling a `partial` hands on its arguments, and no line of code shows that."""
        for part in inside(wrapper):
            self.pass_through(part)

    def meet_root(self, value: Any, name: str) -> None:
        self.add_old([value])
        self.meet(value, name)

    def meet_class(self, cls: type) -> None:
        if id(cls) not in self._names and cls.__qualname__ not in self.new_classes:
            self.meet_root(cls, cls.__name__)

    def meet_namespace(self, namespace: dict[str, Any], name: str) -> None:
        self._namespaces.add(id(namespace))
        self.meet_root(namespace, name)

    def meet(self, value: Any, name: str) -> None:
        """Name an old object and copy its contents, the first time that the code comes upon it."""
        if id(value) in self._names or id(value) not in self._old or value is sys.modules:
            return
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            self.tensors[id(value)] = value
        elif issubclass(kind, (logging.Logger, io.IOBase, *OP_CACHES)):
            return
        elif class_owner(kind) is Owner.MESHWRIGHT and not issubclass(kind, dict):
            return self.pass_through(value)
        self._names[id(value)] = name
        attributes = state.attributes_of(value)
        if issubclass(kind, (type, ModuleType)) and attributes is not None:
            return self._meet_definition(value, attributes)
        is_runtimes = kind is FunctionType and namespace_owner(value.__globals__) is Owner.RUNTIME
        if attributes is not None and not is_runtimes:
            self.meet_namespace(attributes, name)
        if issubclass(kind, (*CONTAINERS, *GENERATORS, np.ndarray, CellType)) or (
            hasattr(kind, "__slots__") and state.slots_of(kind)
        ):
            self._copy(value)
        self.add_old(inside(value))
        self.meet_class(kind)

    def _meet_definition(self, value: Any, attributes: dict[str, Any]) -> None:
        """Of the runtime's classes and modules, reads are recorded and changes are not."""
        is_class = isinstance(value, type)
        owner = class_owner(value) if is_class else namespace_owner(attributes)
        name = value.__name__ if is_class else str(attributes.get("__name__"))
        self._names[id(value)] = name
        if owner is not Owner.MESHWRIGHT:
            self._names.setdefault(id(attributes), name)
            self._namespaces.add(id(attributes))
            self._old[id(attributes)] = attributes
        if owner in (Owner.USER, Owner.LIBRARY):
            self._copy(value if is_class else attributes)
        for base in value.__mro__[1:] if is_class else ():
            self.meet_class(base)

    def _copy(self, holder: Any) -> None:
        if id(holder) not in self._copies and not is_huge(holder):
            copy = state.contents(holder)
            self._copies[id(holder)] = holder, copy
            self.add_old(state.members(copy))

    def read(self, getter: Getter, holder: Any, key: Any) -> Any:
        """Record that the code read one attribute, item or variable, and give its value."""
        value = getter(holder, key, MISSING)
        place = id(holder), key
        if place not in self.single and self.is_watched(holder) and place not in self._exempt_keys:
            self.single[place] = Read(getter, holder, key, self.spell(holder, key))
        if id(value) in self._old and id(value) not in self._names:
            self.meet(value, self.spell(holder, key))
        return value

    def accept_others_changes(self) -> None:
        """Update the copies with what imports, warnings and other threads have changed."""
        for holder, copy in self._copies.values():
            is_globals = id(holder) in self._namespaces and "__builtins__" in copy
            if is_globals or isinstance(holder, type):
                now = state.contents(holder)
                for key in list(state.changed_keys(holder, copy)):
                    places = (id(holder), key), (0, key), (0, MISSING)
                    is_ours = id(holder) in self.whole or any(p in self.lines for p in places)
                    if _is_pythons_own(key, now.get(key)) or (is_globals and not is_ours):
                        copy.update({key: now[key]}) if key in now else copy.pop(key)

    def changes(self) -> Iterator[Change]:
        """All that no longer has the value that it had."""
        for variable, _ in self._changed_variables():
            yield Change(variable, variable.name, variable.get(None), self._variables[variable])
        for holder, copy in self._copies.values():
            owner = state.attributes_of(holder) if isinstance(holder, type) else holder
            for key in state.changed_keys(holder, copy):
                value = holder if key is MISSING else state.contents(holder).get(key, MISSING)
                if (id(holder), key) in self._scratch:
                    continue
                places = (id(owner), key), (0, key), (id(owner), MISSING)
                line = next(filter(None, map(self.lines.get, places)), "")
                yield Change(holder, self.spell(holder, key), value, line)

    def restore(self, but: Iterable[Change] = ()) -> None:
        """Undo the changes, except in the objects that `but` were made to."""
        kept = {id(change.holder) for change in but}
        for variable, old in self._changed_variables():
            if id(variable) not in kept:
                variable.set(None if old is MISSING else old)  # a variable cannot be emptied
        for holder, copy in self._copies.values():
            if id(holder) not in kept:
                state.put_back(holder, copy)

    def forget(self) -> None:
        """Let go of everything now. The garbage collector may not come before memory runs out."""
        vars(self).clear()


def _registered(module: nn.Module, key: str) -> Any:
    parameters, buffers = _torch.tensor_tables(module)
    return dict.get(parameters, key, buffers.get(key))


def _read_mark(module: nn.Module, keys: tuple[str, str], default: Any) -> Any:
    return getattr(_registered(module, keys[0]), "__dict__", {}).get(keys[1], default)


def _is_pythons_own(key: Any, value: Any) -> bool:
    """Whether an import, a warning or `copy` put this into a module or a class."""
    notes = ("__warningregistry__", "__slotnames__", "__annotations__")
    return type(key) is str and (key in notes or issubclass(type(value), ModuleType))
