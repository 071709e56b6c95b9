"""Python's rules for attributes and items, applied without running any of an object's code."""

from __future__ import annotations

import array
import contextvars
import ctypes
import mmap
import queue
import threading
from collections import deque, namedtuple
from collections.abc import Callable
from functools import partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from meshwright import _torch
from meshwright.graph.capture.tracing import state
from meshwright.graph.capture.tracing.objects import (
    LRU_CACHE,
    has_member,
    inside,
    is_huge,
    is_plain_key,
    read_index,
    read_variable,
    referent_of,
)
from meshwright.graph.capture.tracing.owners import Owner, class_owner, namespace_owner
from meshwright.graph.capture.tracing.reads import Reads
from meshwright.graph.capture.tracing.state import ATOMS, CONTAINERS, MISSING
from meshwright.graph.graph import CaptureError

# A value that cannot be worked out. It may be any object that has escaped.
UNKNOWN: Any = object()

_FIELD = type(vars(namedtuple("_", "field"))["field"])
_METADATA = frozenset({"shape", "dtype", "device", "ndim", "dim", "size", "numel", "requires_grad"})
_VALUE_READERS = frozenset({"tolist", "numpy", "item", "data_ptr", "__array__", "__dlpack__"})
_BUFFERS = (array.array, memoryview, mmap.mmap, queue.SimpleQueue, ctypes.Array)
_C_FUNCTIONS = frozenset(
    {"method_descriptor", "getset_descriptor", "instancemethod", "builtin_function_or_method"}
)
_MUTABLE = 1 << 9  # the flag of a class that was made at run time
_COPIERS = frozenset({"__reduce_ex__", "__reduce__", "__getstate__"})


class Super(NamedTuple):
    """What `super()` gives."""

    cls: type
    instance: Any


class Lookups:
    """Looks things up as the running code does, and records that in `reads`.

    An object *escapes* when it goes where it cannot be followed, such as into a function written
    in C. All of an escaped container counts as read. An attribute that is read from an unknown
    object counts as read from every escaped object.
    """

    def __init__(self, reads: Reads, line: Callable[[], str], note: Callable[[str], None]) -> None:
        """`line` tells where the code is, and `note` is told of what cannot be guarded."""
        self.reads, self._line, self._note = reads, line, note
        # The plain tensors that were used, and those whose values Python may have read.
        self.used_tensors: set[int] = set()
        self.read_tensors: set[int] = set()
        self._escaped: dict[int, Any] = {}
        # The names that were read from unknown objects, and so act as wildcards.
        self._wild: set[str] = set()
        # Those among them whose absence the code allows for.
        self._optional: set[str] = set()
        self._everything_is_wild = False
        # What Python functions returned, and the names that were read straight from a call.
        self._returned: dict[int, Any] = {}
        self._read_of_results: set[str] = set()
        # The escaped iterators that are written in C, of which no copy can be taken.
        self.iterators: dict[int, Any] = {}
        self._classes: list[type] = []
        self._class_attributes: dict[tuple[int, int, str], dict[str, Any] | None] = {}

    def attribute(self, holder: Any, name: str, *, optional: bool = False) -> Any:
        """Read `holder.name`. It is `optional` if the code allows for its absence."""
        if holder is UNKNOWN:
            if name not in (self._optional if optional else self._wild):
                self._wild.add(name)
                self._optional.update([name] if optional else [])
                for escaped in list(self._escaped.values()):
                    self._read_wild(escaped, name)
            return UNKNOWN
        after = None
        if type(holder) is Super:
            after, holder = holder
        if type(holder) in ATOMS:
            return UNKNOWN
        holder = referent_of(holder)
        self.reads.meet(holder, type(holder).__name__)
        value = self._find(holder, name, after)
        if name == "__getattribute__" and type(value) is not MethodType:
            return getattr if isinstance(holder, type) else MethodType(getattr, holder)
        if name in _COPIERS:
            self.all_attributes(holder)
        if (
            after is None
            and type(self._inherited(type(holder), "__getattribute__")) is FunctionType
        ):
            return UNKNOWN  # that function is traced, and its result escapes
        return UNKNOWN if value is MISSING else value

    def attribute_of_result(self, name: str) -> Any:
        """The code reads an attribute of what a Python function is going to return."""
        if name not in self._read_of_results:
            self._read_of_results.add(name)
            for result in list(self._returned.values()):
                self._read_wild(result, name)
        return UNKNOWN

    def returned(self, result: Any) -> None:
        """Note a Python function's result, of which its caller may read attributes."""
        if type(result) is ModuleType:
            self.reads.meet_root(result, "")
        if not self.reads.is_watched(result):
            # A new object still gets attributes from its class.
            result = type(result)
            if class_owner(result) is Owner.RUNTIME:
                return
        if self.reads.is_watched(result) and id(result) not in self._returned:
            self._returned[id(result)] = result
            for name in list(self._read_of_results):
                self._read_wild(result, name)

    def _find(self, holder: Any, name: str, after: type | None) -> Any:
        kind, reads = type(holder), self.reads
        attributes = state.attributes_of(holder)
        if issubclass(kind, nn.Module):
            reads.read(getattr, holder, "__class__")  # patches often give a module a new class
        if issubclass(kind, threading.local):
            reads.read(getattr, holder, "__dict__")  # a call from another thread finds another
        if name in ("__class__", "__dict__"):
            return kind if name == "__class__" else attributes
        if issubclass(kind, type):
            reads.meet_class(holder)
            found = self._inherited(holder, name, after)
            if found is MISSING:  # the metaclass may have it
                return self.escape(self._inherited(kind, name))
            return self._bound(found, MISSING, holder)
        if id(holder) in reads.fakes and not hasattr(torch.Tensor, name):
            return reads.read_mark(holder, name)
        found = self._inherited(kind, name, after)
        if type(found) is MemberDescriptorType:
            return reads.read(state.read_slot, holder, found)
        if type(found) is _FIELD:
            return found.__get__(holder)
        if attributes is not None and after is None and not hasattr(type(found), "__set__"):
            if issubclass(kind, ModuleType):
                reads.meet_root(holder, name)
                if namespace_owner(attributes) is Owner.RUNTIME:
                    reads.add_old([attributes.get(name)])
            if (value := reads.read(dict.get, attributes, name)) is not MISSING:
                return value
        if found is MISSING and issubclass(kind, nn.Module):
            return self.registered(holder, name)
        if issubclass(kind, dict) and found is MISSING:
            return self.escape(reads.read(dict.get, holder, name))  # a dict that allows dots
        if reads.is_watched(holder) and not issubclass(kind, (torch.Tensor, ModuleType)):
            self._check_extension(holder, name, found)
        if type(found) not in (FunctionType, property):
            self._c_attribute(holder, name)
        return found if found is MISSING else self._bound(found, holder, kind)

    def registered(self, module: nn.Module, name: str) -> Any:
        """Read a parameter, a buffer or a submodule, as `nn.Module.__getattr__` does."""
        for key in _torch.REGISTERED_TABLES:
            table = vars(module).get(key, {})
            if name in table:
                self.reads.meet(table, self.reads.name(module))
                return (
                    self.reads.read(dict.get, table, name) if isinstance(table, dict) else UNKNOWN
                )
        if isinstance(table, dict):
            self.reads.read(dict.get, table, name)
        return MISSING

    def _check_extension(self, holder: Any, name: str, found: Any) -> None:
        """An object of an extension module keeps its state where no copy shows it."""
        if type(found) is GetSetDescriptorType and type(getattr(holder, name, ())) in ATOMS:
            self.reads.read(getattr, holder, name)
            return
        function = found.fget if type(found) is property else found
        if type(function).__name__ in _C_FUNCTIONS and type(found) is not BuiltinFunctionType:
            definer = next(base for base in type(holder).__mro__ if name in vars(base))
            if class_owner(getattr(function, "__objclass__", definer)) is not Owner.RUNTIME:
                self._note(f"it uses `{self.reads.name(holder)}`, whose state cannot be watched")

    def _c_attribute(self, holder: Any, name: str) -> None:
        """A method or a property that is written in C can see all of its object."""
        kind = type(holder)
        if issubclass(kind, torch.Tensor):
            if name in _VALUE_READERS:
                self.read_tensors.add(id(holder))
            if name not in _METADATA:
                self.escape(holder)
        elif kind is contextvars.ContextVar:
            self.reads.meet_variable(holder, self._line())
            self.escape(self.reads.read(read_variable, holder, None))
        elif issubclass(kind, (*CONTAINERS, tuple, *state.GENERATORS, np.ndarray)) or (
            not kind.__flags__ & _MUTABLE
            and kind not in (ModuleType, SimpleNamespace, threading.local)
        ):
            self.escape(holder)

    def _inherited(self, cls: type, name: str, after: type | None = None) -> Any:
        """A class's attribute, before it is bound."""
        key = id(cls), id(after), name
        if key not in self._class_attributes:
            self._class_attributes[key] = None
            bases = cls.__mro__
            self._classes.append(cls)  # so that its id stays its own
            for base in bases[bases.index(after) + 1 :] if after in bases else bases:
                attributes = state.attributes_of(base) or {}
                # Classes of the runtime are patched, but seldom given new attributes.
                if name in attributes or class_owner(base) is not Owner.RUNTIME:
                    self.reads.meet_class(base)
                    if name != "__getattribute__" and base.__flags__ & _MUTABLE:
                        is_counter = type(attributes.get(name)) is int
                        if not (is_counter and class_owner(base) is Owner.RUNTIME):
                            self.reads.read(dict.get, attributes, name)
                if name in attributes:
                    self._class_attributes[key] = attributes
                    break
        found = self._class_attributes[key]
        return MISSING if found is None else found.get(name, MISSING)

    def _bound(self, found: Any, instance: Any, cls: type) -> Any:
        kind = type(found)
        if kind is FunctionType:
            return found if instance is MISSING else MethodType(found, instance)
        if kind is staticmethod:
            return found.__func__
        if kind is classmethod:
            return MethodType(found.__func__, cls)
        if kind is not property and hasattr(kind, "__get__"):
            self.escape(found)
            return found if instance is MISSING else UNKNOWN
        return UNKNOWN if kind is property else found

    def all_attributes(self, holder: Any) -> None:
        """The code reads an attribute whose name cannot be worked out."""
        if holder is UNKNOWN:
            if not self._everything_is_wild:
                self._everything_is_wild = True
                for escaped in list(self._escaped.values()):
                    self._read_all_wild(escaped)
            return
        holder = referent_of(holder)
        if type(holder) is ModuleType:
            self.reads.meet_root(holder, "")
        self.escape(holder)
        if self.reads.is_watched(holder):
            for slot in state.slots_of(type(holder)):
                self.escape(self.reads.read(state.read_slot, holder, slot))
            classes = (holder if isinstance(holder, type) else type(holder)).__mro__
            for each in (holder, *(cls for cls in classes if class_owner(cls) is Owner.USER)):
                attributes = state.attributes_of(each) or {}
                if isinstance(each, ModuleType) and namespace_owner(attributes) is not Owner.USER:
                    continue
                self.escape(attributes)

    def item(self, holder: Any, key: Any, method: str = "__getitem__") -> Any:
        """`holder[key]`, or what `get` or `in` reads."""
        kind, reads = type(holder), self.reads
        if holder is UNKNOWN or kind in ATOMS:
            self.escape(key)
            return UNKNOWN
        reads.meet(holder, kind.__name__)
        if is_plain_key(key):
            if kind in (nn.ModuleList, nn.Sequential, nn.ModuleDict):
                children = _torch.submodule_table(holder)
                if type(key) is int and -len(children) <= key < len(children):
                    key = list(children)[key]
                return children.get(key, UNKNOWN)  # its traced code reads the table
            if type(self._inherited(kind, method)) is FunctionType:
                return UNKNOWN
            if issubclass(kind, dict):
                value = reads.read(dict.get, holder, key)
                return UNKNOWN if value is MISSING else value
            if method == "__contains__" and issubclass(kind, set):
                return reads.read(has_member, holder, key)
            if method == "__getitem__" and type(key) is int and kind in (list, tuple, deque):
                value = reads.read(read_index, holder, key)
                return UNKNOWN if value is MISSING else value
        self.escape(key)
        self.escape(holder)
        return UNKNOWN

    def escape(self, value: Any, depth: int = 2) -> Any:
        """Record that the code may do anything with this object. Returns UNKNOWN."""
        kind, reads = type(value), self.reads
        if kind in ATOMS or value is UNKNOWN:
            return UNKNOWN
        if not reads.is_old(value):
            # A call packs its arguments into new containers without letting them escape.
            if depth and kind in (tuple, dict, list, Super, MethodType, partial):
                for member in inside(value):
                    self.escape(member, depth - 1)
            return UNKNOWN
        reads.meet(value, kind.__name__)
        if issubclass(kind, (*CONTAINERS, *state.GENERATORS, np.ndarray)):
            reads.lines[id(value), MISSING] = self._line()
        if id(value) not in self._escaped and reads.is_watched(value):
            self._escaped[id(value)] = value
            self._first_escape(value)
        return UNKNOWN

    def _first_escape(self, value: Any) -> None:
        kind, reads = type(value), self.reads
        if type(getattr(type(referent_of(value)), "__next__", None)) is WrapperDescriptorType:
            self.iterators[id(value)] = value
        if issubclass(kind, torch.Tensor):
            self.used_tensors.add(id(value))
        if is_huge(value) or issubclass(kind, _BUFFERS):
            self._note(f"it uses `{reads.name(value)}`, whose state cannot be watched")
        elif issubclass(kind, (*CONTAINERS, np.ndarray)):
            reads.whole[id(value)] = value
        if issubclass(kind, dict):
            for key, member in list(dict.items(value)):
                reads.meet(member, reads.spell(value, key))
        if kind is not FunctionType and kind is not LRU_CACHE:
            for index, member in enumerate(inside(value)):
                if type(member) not in ATOMS:
                    reads.meet(member, reads.spell(value, index))
                    self.escape(member)
        elif kind is LRU_CACHE:
            # Its results may be read. That its table grows changes nothing.
            reads.used_caches.append(value)
            for member in inside(value):
                for result in list(member.values()) if type(member) is dict else [member]:
                    reads.meet_root(result, f"{reads.name(value)}()")
                    self.escape(result)
        for name in list(self._wild):
            self._read_wild(value, name)
        if self._everything_is_wild:
            self._read_all_wild(value)

    def _read_all_wild(self, holder: Any) -> None:
        if not issubclass(type(holder), (type, ModuleType, FunctionType)):
            self.all_attributes(holder)

    def _read_wild(self, holder: Any, name: str) -> None:
        holder = referent_of(holder)
        if issubclass(type(holder), torch.Tensor) and name in _VALUE_READERS:
            self.read_tensors.add(id(holder))
        attributes = state.attributes_of(holder) or {}
        cls = holder if isinstance(holder, type) else type(holder)
        is_there = name in attributes or any(
            name in vars(base) for base in cls.__mro__ if class_owner(base) is not Owner.RUNTIME
        )
        if issubclass(type(holder), nn.Module):
            is_there |= name == "forward" or name in _torch.submodule_table(holder)
        is_there |= type(getattr(cls, name, None)) is MemberDescriptorType
        if is_there or name in self._optional or name == "__dict__":
            self.escape(self.attribute(holder, name))


def outside_write(name: str) -> CaptureError:
    return CaptureError(
        f"it writes to the tensor `{name}`, which is not one of the model's buffers"
    )
