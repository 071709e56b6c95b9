"""What each input is to the batch: rows along some dim, shared by all rows, or local to a rank.

A role is fixed when the input is first seen, and no later batch changes it.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from torch import nn

from meshwright.graph.structure import Structure
from meshwright.train.config.options import unknown

Role = int | str | None  # the dim of its rows, or one of these two
SHARED, LOCAL = None, "local"

Name = tuple[Hashable, ...]  # an argument's name, and the keys that lead to a tensor inside it

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Passed(NamedTuple):
    """One tensor of one rank, as the others hear of it."""

    shape: tuple[int, ...]
    kind: str
    checksum: int | None
    """Of all its values, where every rank may have to pass the same."""


Inputs = Mapping[Name, Passed]


class Roles:
    def __init__(self, model: nn.Module, batch_dims: Mapping[Any, Role] | None) -> None:
        self._positional = _positional_names(model)
        self._declared = _checked(batch_dims)
        self.fixed: dict[Name, Role] = {}
        self.main: Name | None = None
        """The input whose rows are the batch's."""
        self.lists: set[Name] = set()
        """The lists that have one entry for each row, such as a detector's images and targets."""

    def names(self, structure: Structure) -> list[Name]:
        """An input has one name, whether it is passed by position or by keyword."""
        by_position: dict[Hashable, Hashable] = dict(enumerate(self._positional))
        return [(by_position.get(key, key), *rest) for _, key, *rest in structure.paths]

    def dims(self, structure: Structure) -> list[int]:
        """Each tensor's row dim; 0 where it has none."""
        roles = map(self.fixed.get, self.names(structure))
        return [role if isinstance(role, int) else 0 for role in roles]

    def is_declared(self, name: Name) -> bool:
        return bool(self._keys(name))

    def require_declared_among(self, names: Sequence[Name]) -> None:
        """Raises if a key of `batch_dims` fits no argument, which is likely a typo."""
        known = {
            *self._positional,
            *(name[0] for name in names),
            *(key for name in names for key in self._keys(name)),
        }
        for key in self._declared:
            if key not in known and key not in range(len(self._positional)):
                raise unknown("input in batch_dims", key, sorted(map(str, known)))

    def learn(self, ranks: Sequence[Inputs]) -> None:
        """Fix the roles of inputs that are new. Every rank has heard the same of all ranks."""
        new = {name: None for inputs in ranks for name in inputs if name not in self.fixed}
        if not new:
            return
        columns = {name: [inputs.get(name) for inputs in ranks] for name in new}
        self.lists |= _lists_of_rows(ranks, [name for name in new if not self.is_declared(name)])
        for name, column in columns.items():
            ndim = min(len(passed.shape) for passed in column if passed)
            if keys := self._keys(name):
                self.fixed[name] = _wrapped(self._declared[keys[0]], ndim, keys[0])
            elif self.row_of(name) is not None:
                self.fixed[name] = LOCAL
            elif not ndim:
                self.fixed[name] = SHARED
            elif len(set(column)) > 1:
                self.fixed[name] = 0
        open_names = [name for name in new if name not in self.fixed]
        with_rows = [name for name, role in self.fixed.items() if isinstance(role, int)]
        counts = {name: self.counts(name, ranks) for name in (*with_rows, *open_names)}
        counts = {name: each for name, each in counts.items() if set(each) != {None}}
        if self.main is None and counts:
            self.main = self._likeliest([n for n in with_rows if n in counts] or open_names, counts)
        sure = [each for name, each in counts.items() if name in with_rows or name == self.main]
        if not sure and open_names:
            sure = [counts[self._likeliest(open_names, counts)]]
        for name in open_names:
            self.fixed[name] = 0 if counts[name] in sure else SHARED

    def counts(self, name: Name, ranks: Sequence[Inputs]) -> tuple[int | None, ...]:
        """The rows that each rank passes of this input."""
        dim = role if isinstance(role := self.fixed.get(name), int) else 0
        shapes = [inputs[name].shape if name in inputs else () for inputs in ranks]
        return tuple(shape[dim] if dim < len(shape) else None for shape in shapes)

    def row_of(self, name: Name) -> int | None:
        """The row that this tensor belongs to, if it is in a list of rows."""
        entry = _entry(name)
        return entry.index if entry and entry.list in self.lists else None

    def _likeliest(self, names: Sequence[Name], counts: Mapping[Name, Hashable]) -> Name:
        """The likeliest main input: of those with the commonest rows, forward's first."""
        votes = Counter(counts.values())
        place = {name: index for index, name in enumerate(self._positional)}
        return min(names, key=lambda name: (-votes[counts[name]], place.get(name[0], len(place))))

    def _keys(self, name: Name) -> list[Hashable]:
        """The keys of `batch_dims` that mean this input, the most specific first."""
        keys: list[Hashable] = [name[-1]] if isinstance(name[-1], str) else []
        keys.append(name[0])
        if name[0] in self._positional:
            keys.append(self._positional.index(name[0]))
        return [key for key in keys if key in self._declared]


def label(name: Name) -> str:
    """The input as the user would write it."""
    return str(name[0]) + "".join(f"[{key!r}]" for key in name[1:])


class _Entry(NamedTuple):
    list: Name
    index: int  # type: ignore[assignment]
    field: Name


def _entry(name: Name) -> _Entry | None:
    for at, key in enumerate(name):
        if at and isinstance(key, int):
            return _Entry(name[:at], key, name[at + 1 :])
    return None


def _lists_of_rows(ranks: Sequence[Inputs], names: Sequence[Name]) -> set[Name]:
    """The lists that are as long as the batch, and whose entries differ only in their lengths."""
    found: dict[Name, list[list[tuple[_Entry, Passed]]]] = {}
    for rank, inputs in enumerate(ranks):
        for name in filter(inputs.__contains__, names):
            if entry := _entry(name):
                found.setdefault(entry.list, [[] for _ in ranks])[rank].append(
                    (entry, inputs[name])
                )
    plain = {name for inputs in ranks for name in inputs if not _entry(name)}
    columns = ([inputs.get(name) for inputs in ranks] for name in plain)
    rows = {
        tuple(each.shape[0] if each and each.shape else 0 for each in column)
        for column in columns
        if len(set(column)) > 1
    }
    lengths, ragged = {}, set()
    for name, held in found.items():
        kinds = {(entry.field, p.kind, len(p.shape)) for each in held for entry, p in each}
        length = tuple(len({entry.index for entry, _ in each}) for each in held)
        firsts = [{(entry.field, p.shape[:1]) for entry, p in each} for each in held]
        # The entries of a list of layers or scales have the rows inside them.
        inside = {tuple(p.shape[0] if p.shape else 0 for _, p in column) for column in zip(*held)}
        is_alike = len(kinds) == len({field for field, _, _ in kinds})
        if is_alike and (len(set(length)) > 1 or not (inside and inside <= rows)):
            lengths[name] = length
            ragged |= {length} if any(len(each) > len(kinds) for each in firsts) else set()
    return {name for name, length in lengths.items() if length in (rows or ragged)}


def _positional_names(model: nn.Module) -> list[Hashable]:
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError):  # TorchScript has none
        return []
    return [each.name for each in parameters if each.kind in _BY_POSITION]


def _checked(batch_dims: Mapping[Any, Role] | None) -> dict[Hashable, Role]:
    if batch_dims is not None and not isinstance(batch_dims, Mapping):
        raise TypeError(
            f"batch_dims must map inputs' names or positions to dims, such as {{'x': 1}}, "
            f"not be {batch_dims!r}"
        )
    for key, role in (batch_dims or {}).items():
        is_dim = isinstance(role, Integral) and not isinstance(role, bool)
        if not is_dim and role not in (SHARED, LOCAL):
            raise (ValueError if isinstance(role, str) else TypeError)(
                f"batch_dims[{key!r}] must be the dim of the input's rows, None for an input that "
                f"all rows share, or 'local', not {role!r}"
            )
    return dict(batch_dims or {})


def _wrapped(role: Role, ndim: int, key: Hashable) -> Role:
    if role is SHARED or isinstance(role, str):
        return role
    if not -ndim <= role < ndim:
        raise ValueError(f"batch_dims[{key!r}] is {role}, but that input has {ndim} dims")
    return int(role) % ndim
