"""Taking the tensors out of nested arguments or results, and putting others in their place."""

from __future__ import annotations

import copy
import enum
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

MAX_DEPTH = 32

_ABSENT = object()
_Build = Callable[[Sequence[torch.Tensor]], Any]
# These have attributes, but are referred to rather than taken apart.
_OPAQUE = (type, enum.Enum, types.FunctionType, types.MethodType, types.ModuleType, torch.nn.Module)
# Two of these can print alike and still compute different things.
_AMBIGUOUS = (type, types.MethodType, torch.nn.Module, partial, deque)
_PRINTED_IN_FULL = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)
# A subclass of these has a value besides its attributes.
_VALUES = (str, bytes, int, float, complex, set, frozenset)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Structure:
    """Everything about an object except its tensors."""

    # `build(tensors)` is a new object like the first, around these tensors.
    build: _Build
    # The keys that lead to each tensor.
    paths: tuple[tuple[Hashable, ...], ...]
    # Equal for objects that differ only in their tensors, also on other ranks and in other runs.
    signature: tuple[Hashable, ...]
    # The Python numbers in it, by their place in the signature.
    numbers: dict[int, Any] = field(default_factory=dict)
    # Tells apart the modules and the like in it, which the signature knows only as they print.
    local_keys: tuple[Hashable, ...] = ()

    @property
    def outline(self) -> tuple[Hashable, ...]:
        """Equal, in one process, for objects that differ only in tensors and numbers' values."""
        kinds = [type(number) for number in self.numbers.values()]
        return self._signature_with(kinds) + self.local_keys

    def with_numbers(self, values: Sequence[Any]) -> Structure:
        """The structure of an object like the first, with these values for its numbers."""
        numbers, build = dict(zip(self.numbers, values, strict=True)), self.build
        changed = {at: value for at, value in numbers.items() if value is not self.numbers[at]}
        if not changed:
            return self

        def rebuild(tensors: Sequence[torch.Tensor]) -> Any:
            given = _WithNumbers(tensors)
            given.numbers = changed | getattr(tensors, "numbers", {})
            return build(given)

        signature = self._signature_with(map(repr, values))
        return Structure(rebuild, self.paths, signature, numbers, self.local_keys)

    def _signature_with(self, words: Iterable[object]) -> tuple[Hashable, ...]:
        signature: list[Any] = list(self.signature)
        for at, word in zip(self.numbers, words):
            signature[at] = signature[at][0], word
        return tuple(signature)


class _WithNumbers(list[torch.Tensor]):
    """The tensors to build around, and the numbers that differ from the first object's."""

    numbers: dict[int, Any]


def flatten(root: Any) -> tuple[list[torch.Tensor], Structure]:
    """Split an object into its tensors and the rest.

    It looks inside tuples, lists, dicts and objects' attributes (a Hugging Face cache, say).
    """
    tensors: list[torch.Tensor] = []
    paths: list[tuple[Hashable, ...]] = []
    signature: list[Hashable] = []
    numbers: dict[int, Any] = {}
    local_keys: list[Hashable] = []
    open_objects: set[int] = set()

    def visit(item: Any, path: tuple[Hashable, ...]) -> _Build:
        if isinstance(item, torch.Tensor):
            index = len(tensors)
            tensors.append(item)
            paths.append(path)
            signature.append(path)
            return lambda given: given[index]
        start = len(signature)
        if type(item) in _NUMBERS:
            numbers[start] = item
            signature.append((path, repr(item)))
            return lambda given: getattr(given, "numbers", {}).get(start, item)
        entries, attributes = _parts(item)
        if isinstance(item, _AMBIGUOUS):
            local_keys.append(_local_key(item))
        if not (entries or attributes) or id(item) in open_objects:
            signature.append((path, _leaf_signature(item)))
            return lambda given: item
        if len(path) >= MAX_DEPTH:
            raise ValueError(
                f"An argument or result of the model is nested more than {MAX_DEPTH} deep, at "
                f"{'.'.join(map(str, path[:6]))}...; pass and return its tensors directly."
            )
        open_objects.add(id(item))
        is_value = isinstance(item, _VALUES)
        signature.append((path, _leaf_signature(item) if is_value else type(item).__qualname__))
        found = len(tensors)
        by_key = {key: visit(part, (*path, key)) for key, part in entries.items()}
        by_name = {
            # A model output holds each field twice: as an entry and as an attribute.
            name: by_key[name] if entries.get(name, _ABSENT) is part else visit(part, (*path, name))
            for name, part in attributes.items()
        }
        open_objects.remove(id(item))
        if len(tensors) > found:
            return _builder(item, by_key, by_name)
        inside = range(start, len(signature))

        def same_or_copy(given: Sequence[torch.Tensor]) -> Any:
            changed = any(at in inside for at in getattr(given, "numbers", ()))
            return _builder(item, by_key, by_name)(given) if changed else item

        return same_or_copy

    build = visit(root, ())
    # `visit` refers to itself, and that cycle must not keep the tensors alive.
    flat, tensors = tensors, []
    return flat, Structure(build, tuple(paths), tuple(signature), numbers, tuple(local_keys))


def _parts(item: Any) -> tuple[dict[Any, Any], dict[str, Any]]:
    if type(item) in (tuple, list):
        return dict(enumerate(item)), {}
    if isinstance(item, _OPAQUE):
        return {}, {}
    attributes = dict(getattr(item, "__dict__", {}))
    for owner in type(item).__mro__:
        slots = [n for n, s in vars(owner).items() if isinstance(s, types.MemberDescriptorType)]
        if "__slots__" in vars(owner):
            attributes.update((name, getattr(item, name)) for name in slots if hasattr(item, name))
    if isinstance(item, (tuple, list)):
        return dict(enumerate(item)), attributes
    return dict(item) if isinstance(item, dict) else {}, attributes


def _leaf_signature(item: Any) -> Hashable:
    if hasattr(item, "tobytes"):  # the repr of a NumPy array leaves elements out
        return repr(item), item.tobytes()
    if type(item) not in _PRINTED_IN_FULL and isinstance(item, (*_VALUES, tuple, list)):
        # A subclass may print as its base does, or leave its value out.
        base = next(each for each in (*_VALUES, tuple, list) if isinstance(item, each))
        if base is not type(item):
            return f"{type(item).__qualname__}({base.__repr__(item)})"
    return repr(item)


class _Identical:
    """Compares an object by identity, and keeps it alive so that its id is not reused."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identical) and self.item is other.item

    def __hash__(self) -> int:
        return id(self.item)


def _local_key(item: Any, outer: tuple[int, ...] = ()) -> Hashable:
    """A key that is equal for objects of equal settings around the very same tensors.

    So a loss module that is built anew for each call needs no new program.
    """
    parts: Iterable[Any]
    if type(item) in _PRINTED_IN_FULL:
        return repr(item)
    if id(item) in outer:  # a cycle
        return outer.index(id(item))
    if isinstance(item, torch.nn.Module):
        parts = (vars(item),)
    elif isinstance(item, types.MethodType):
        parts = item.__func__, item.__self__
    elif isinstance(item, partial):
        parts = item.func, item.args, item.keywords
    elif type(item) in (dict, OrderedDict):
        parts = *item, *item.values()
    elif type(item) in (tuple, list, set, deque):
        parts = item
    else:
        return _Identical(item)
    return type(item), *(_local_key(part, (*outer, id(item))) for part in parts)


def _builder(item: Any, by_key: dict[Any, _Build], by_name: dict[str, _Build]) -> _Build:
    kind = type(item)
    if isinstance(item, (tuple, list)):
        if by_name:
            return partial(_sequence_with_attributes, kind, by_key, by_name)
        make = getattr(kind, "_make", kind)
        return lambda given: make([build(given) for build in by_key.values()])
    # The template keeps none of the first object's tensors alive.
    template = copy.copy(item)
    # A UserDict cannot be copied without the dict that holds its entries.
    blanks: dict[str, Any] = {
        name: {} if type(getattr(item, name)) is dict else None for name in by_name
    }
    _fill(template, dict.fromkeys(by_key), blanks)

    def rebuild(given: Sequence[torch.Tensor]) -> Any:
        result = copy.copy(template)
        entries = {key: build(given) for key, build in by_key.items()}
        attributes = {
            name: entries[name] if build is by_key.get(name) else build(given)
            for name, build in by_name.items()
        }
        _fill(result, entries, attributes)
        return result

    return rebuild


def _sequence_with_attributes(
    kind: Any, by_key: dict[Any, _Build], by_name: dict[str, _Build], given: Sequence[torch.Tensor]
) -> Any:
    """Its constructor is passed over, since that may take other arguments than the entries."""
    entries = [build(given) for build in by_key.values()]
    if issubclass(kind, tuple):
        result: Any = tuple.__new__(kind, entries)
    else:
        result = list.__new__(kind)
        list.extend(result, entries)
    _fill(result, {}, {name: build(given) for name, build in by_name.items()})
    return result


def _fill(target: Any, entries: dict[Any, Any], attributes: dict[str, Any]) -> None:
    for key, part in entries.items():
        target[key] = part
    for name, part in attributes.items():
        object.__setattr__(target, name, part)
