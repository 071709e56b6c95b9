"""Telling whether all that a captured forward pass read still has the value that it had."""

from __future__ import annotations

import gc
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, compress, islice, repeat
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from meshwright import _torch
from meshwright.graph.capture.tracing import state
from meshwright.graph.capture.tracing.objects import Getter
from meshwright.graph.capture.tracing.owners import Owner, file_owner, is_meshwrights
from meshwright.graph.capture.tracing.reads import Read, Reads
from meshwright.graph.capture.tracing.state import MISSING, same

_type_of = operator.attrgetter("shape", "dtype", "device", "requires_grad")
# Clearing a cache removes every entry, so a few of them are enough to notice it.
_GUARDED_RESULTS = 4


class Autocast(NamedTuple):
    """The dtype that autocast gives on each kind of device, if it is on."""

    cpu: torch.dtype | None
    cuda: torch.dtype | None

    @staticmethod
    def now() -> Autocast:
        enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
        return Autocast(*(dtype(kind) if enabled(kind) else None for kind in Autocast._fields))

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind, wanted, current in zip(self._fields, self, Autocast.now()):
                if wanted or current:
                    # The cache would keep casts of fake parameters past the capture.
                    stack.enter_context(
                        torch.autocast(kind, wanted, bool(wanted), cache_enabled=False)
                    )
            yield


class Guards:
    """The conditions under which a graph does what the model's Python would do.

    They are checked before every call, so each kind first compares identities in one pass of C
    code, and looks closer only at what differs.
    """

    def __init__(self, model: nn.Module, reads: Reads, valued: Collection[int]) -> None:
        """`valued` has the ids of the plain tensors whose values Python read."""
        by_getter: dict[Getter, list[Read]] = defaultdict(list)
        absent: list[Read] = []
        for read in chain(reads.single.values(), *map(_cached_results, reads.used_caches)):
            is_absent = read.getter is dict.get and not dict.__contains__(read.holder, read.key)
            (absent if is_absent and read.key != "forward" else by_getter[read.getter]).append(read)
        self._autocast, self._default_dtype = Autocast.now(), torch.get_default_dtype()
        registered = set(map(id, chain(model.parameters(), model.buffers())))
        plain = [tensor for key, tensor in reads.tensors.items() if key not in registered]
        whole = [value for key, value in reads.whole.items() if key not in reads.hook_tables]
        self._checks: list[Callable[[], str | None]] = [
            *(_Values(getter, group).failure for getter, group in by_getter.items()),
            _Absent(absent).failure,
            _Hooks([(reads.name(table), table) for table in reads.hook_tables.values()]).failure,
            _Registered(model).failure,
            *(_Contents(reads.name(v), v, reads.exempt_keys(v)).failure for v in whole),
            *(_Tensor(reads.name(t), t, id(t) in valued).failure for t in plain),
        ]

    def failure(self) -> str | None:
        """What has changed since the capture, or None if the graph is still right."""
        if Autocast.now() != self._autocast:
            return "autocast changed"
        if torch.get_default_dtype() != self._default_dtype:
            return "the default dtype changed"
        for check in self._checks:
            if (failure := check()) is not None:
                return failure
        return None


def _cached_results(cache: Any) -> list[Read]:
    """List the entries of a user's `lru_cache`, so that `cache_clear()` fails a guard."""
    function, usage = cache.__wrapped__, cache.cache_info()
    if type(function) is not FunctionType:
        return []
    code = function.__code__
    # A full cache also loses entries to calls with other arguments.
    evicts = usage.currsize == usage.maxsize and code.co_argcount + code.co_kwonlyargcount > 0
    if evicts or file_owner(code.co_filename) is not Owner.USER:
        return []
    held = gc.get_referents(cache)
    tables = (each for each in held if type(each) is dict and each is not vars(cache))
    name = f"{function.__name__}()"
    return [
        Read(dict.get, table, key, name)
        for table in tables
        for key in islice(table, _GUARDED_RESULTS)
    ]


class _Values:
    """Single attributes, items or variables that are all read in the same way."""

    def __init__(self, getter: Getter, reads: list[Read]) -> None:
        self._getter, self._reads = getter, reads
        self._holders, self._keys = [r.holder for r in reads], [r.key for r in reads]
        self._values = self._now()

    def _now(self) -> list[Any]:
        return list(map(self._getter, self._holders, self._keys, repeat(MISSING)))

    def failure(self) -> str | None:
        now = self._now()
        if all(map(operator.is_, now, self._values)):
            return None
        for index in compress(range(len(now)), map(operator.is_not, now, self._values)):
            old, new, read = self._values[index], now[index], self._reads[index]
            if not same(old, new) and not (read.key == "forward" and _only_wraps(new, old)):
                return f"`{read.name}` changed"
        return None


def _only_wraps(new: Any, old: Any) -> bool:
    """Whether `new` is Meshwright's wrapper around the `forward` that a module had."""
    if type(new) is not partial or not is_meshwrights(new):
        return False
    if old is not MISSING:
        return any(same(old, inner) for inner in new.args)
    methods = (inner for inner in new.args if type(inner) is MethodType)
    return any(m.__func__ is getattr(type(m.__self__), "forward", None) for m in methods)


class _Absent:
    """Attributes and items that were looked for and not found. Most reads are of this kind."""

    def __init__(self, reads: list[Read]) -> None:
        by_holder = defaultdict(list)
        for read in reads:
            by_holder[id(read.holder)].append(read)
        self._reads = reads
        self._tests = [dict.keys(group[0].holder).isdisjoint for group in by_holder.values()]
        self._keys = [[read.key for read in group] for group in by_holder.values()]

    def failure(self) -> str | None:
        if all(map(operator.call, self._tests, self._keys)):
            return None
        found = (read for read in self._reads if dict.__contains__(read.holder, read.key))
        return f"`{next(found).name}` changed"


class _Contents:
    """A container or an array, all of which may have been read, except at the keys `exempt`."""

    def __init__(self, name: str, holder: Any, exempt: list[Hashable]) -> None:
        self._name, self._holder, self._exempt = name, holder, exempt
        self._copy = self._look()

    def _look(self) -> Any:
        now = state.contents(self._holder)
        for key in self._exempt:
            now.pop(key, None)
        return now

    def failure(self) -> str | None:
        old, now = self._copy, self._look()
        if not isinstance(now, np.ndarray) and state.identical(old, now):
            return None
        if type(old) is not dict or list(old) != list(now):
            return None if same(old, now) else f"`{self._name or 'an attribute'}` changed"
        changed = (key for key in old if not same(old[key], now[key]))
        return next((f"`{self._name}[{key!r}]` changed" for key in changed), None)


class _Hooks:
    """The user's hooks on the modules that were called."""

    def __init__(self, tables: list[tuple[str, dict[int, Any]]]) -> None:
        self._names, self._tables = zip(*tables)
        self._expected = [self._users(table) for table in self._tables]
        self._accepted = self._look()

    def _look(self) -> tuple[list[int], list[Any]]:
        filled = filter(None, self._tables)
        return list(map(len, self._tables)), list(chain.from_iterable(map(dict.values, filled)))

    @staticmethod
    def _users(table: dict[int, Any]) -> list[Any]:
        return [hook for hook in table.values() if not is_meshwrights(hook)]

    def failure(self) -> str | None:
        now = self._look()
        if now[0] != self._accepted[0] or not state.identical(now[1], self._accepted[1]):
            for name, table, expected in zip(self._names, self._tables, self._expected):
                if not same(self._users(table), expected):
                    return f"`{name}` changed"
            self._accepted = now
        return None


class _Registered:
    """The names, types and ties of parameters and buffers. It keeps none of them alive."""

    def __init__(self, model: nn.Module) -> None:
        self._prefixes, self._modules = zip(*model.named_modules())
        self._expected = self._look()

    def _look(self) -> tuple[list[Any], ...]:
        tables = _torch.all_tensor_tables(self._modules)
        filled = list(filter(None, tables))
        tensors = list(chain.from_iterable(map(dict.values, filled)))
        types = [None if tensor is None else _type_of(tensor) for tensor in tensors]
        ids = list(map(id, tensors))
        ties = list(map(dict(zip(ids, range(len(ids)))).get, ids))
        return list(map(len, tables)), list(chain.from_iterable(filled)), types, ties

    def failure(self) -> str | None:
        now = self._look()
        if now == self._expected:
            return None
        old, new = self._by_name(*self._expected), self._by_name(*now)
        changed = [name for name in old | new if old.get(name, [])[:1] != new.get(name, [])[:1]]
        if changed:
            return f"`{changed[0]}` changed"
        return "the sharing or the order of parameters changed"

    def _by_name(self, lengths: list[int], names: list[str], *rest: list[Any]) -> dict[str, Any]:
        prefixes = chain.from_iterable(map(repeat, self._prefixes * 2, lengths))
        return {f"{p}.{name}".lstrip("."): about for p, name, *about in zip(prefixes, names, *rest)}


class _Tensor:
    """A plain tensor. Programs see its present values, so those matter only if Python read them."""

    def __init__(self, name: str, tensor: torch.Tensor, by_value: bool) -> None:
        self._name, self._tensor, self._type = name, tensor, _type_of(tensor)
        has_values = type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_meta
        self._values = self._bytes().clone() if by_value and has_values else None

    def _bytes(self) -> torch.Tensor:
        return (
            self._tensor.detach().to_dense().resolve_conj().flatten().contiguous().view(torch.uint8)
        )

    def failure(self) -> str | None:
        if _type_of(self._tensor) != self._type:
            return f"`{self._name}` changed"
        if self._values is not None and not torch.equal(self._bytes(), self._values):
            return f"the values of `{self._name}` changed"
        return None
