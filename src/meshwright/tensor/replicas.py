"""Noticing a tensor that counts as replicated, but whose values differ between the ranks.

An op on shards needs no other rank, and a check must not change that. So each rank only notes a
fingerprint, and the ranks compare their notes when an op next makes them communicate.
"""

from __future__ import annotations

import math
import warnings
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from meshwright.comm import job
from meshwright.comm.objects import all_gather_object
from meshwright.comm.transport.calls import Group
from meshwright.mesh.mesh import Mesh

# A group compares at each of its first so many transfers, and then at one in so many.
_TRANSFERS = 32
_MOST_NOTES = 1024
_MOST_ELEMENTS = 1 << 16
# Of the tensor's norm. GPU kernels may round the same work differently.
TOLERANCE = 1e-3

Key = TypeVar("Key")


class Source(NamedTuple):
    """Where a replicated tensor came up. Ranks that name the same one must have equal values."""

    problem: str
    """The warning, with a place for the two ranks."""
    detail: Hashable


class _Note(NamedTuple):
    number: int
    source: Source
    use: int
    fingerprint: torch.Tensor


class _Notes:
    """One rank's notes on the tensors of one mesh."""

    def __init__(self) -> None:
        self.uses: dict[Source, int] = {}
        self.next_use: dict[Source, float] = {}
        self.notes: deque[_Note] = deque(maxlen=_MOST_NOTES)
        self.taken = 0
        self.transfers: dict[Group, int] = {}
        self.compared: dict[Group, int] = {}
        self.reported: set[str] = set()


def note(tensor: torch.Tensor, source: Source, mesh: Mesh) -> None:
    """Call at each use. It looks at the first few, and then at ever fewer."""
    if job.running() is None or tensor.is_meta or tensor.layout is not torch.strided:
        return
    own = _notes_on(mesh)
    use = own.uses[source] = own.uses.get(source, 0) + 1
    if use >= own.next_use.get(source, 0):
        own.next_use[source], own.taken = 1.25 * use, own.taken + 1
        own.notes.append(_Note(own.taken, source, use, fingerprint_of(tensor)))


def compare(mesh: Mesh, group: Group) -> None:
    """Collective. Call before these ranks combine shards of a tensor on the mesh."""
    own = _notes_on(mesh)
    transfer = own.transfers[group] = own.transfers.get(group, 0) + 1
    if transfer > _TRANSFERS and transfer % _TRANSFERS:
        return
    seen, own.compared[group] = own.compared.get(group, 0), own.taken
    # If one rank alone ran a line, its uses no longer pair with the others'. So the total counts.
    mine = {
        (each.source, each.use, own.uses[each.source]): each.fingerprint.tolist()
        for each in own.notes
        if each.number > seen
    }
    for key, first, second in differences(zip(group, all_gather_object(mine, group))):
        if (problem := key[0].problem) not in own.reported:
            own.reported.add(problem)
            ranks = f"rank {first} and rank {second}"
            warnings.warn(problem.replace("{ranks}", ranks), RuntimeWarning, stacklevel=2)


def _notes_on(mesh: Mesh) -> _Notes:
    state, key = job.current().state, (_Notes, mesh)
    found: _Notes = state.get(key) or state.setdefault(key, _Notes())
    return found


def fingerprint_of(tensor: torch.Tensor, most: int = _MOST_ELEMENTS) -> torch.Tensor:
    """The norm, and a projection that also tells apart two orders of the same values."""
    flat = tensor.detach().reshape(-1)
    flat = flat[:: math.ceil(len(flat) / most) or 1]
    flat = torch.view_as_real(flat.resolve_conj()).reshape(-1) if flat.is_complex() else flat
    values = flat.float().nan_to_num().clamp(-1e12, 1e12)  # masks hold huge numbers
    weights = torch.arange(len(values), dtype=values.dtype, device=values.device).cos()
    return torch.stack([values.norm(), (values * weights).sum()])


def differences(
    by_rank: Iterable[tuple[int, Mapping[Key, Sequence[float]]]], tolerance: float = TOLERANCE
) -> Iterator[tuple[Key, int, int]]:
    """Each key whose fingerprints differ, with the first rank that has it and one that differs."""
    first: dict[Key, tuple[int, Sequence[float]]] = {}
    for rank, fingerprints in by_rank:
        for key, found in fingerprints.items():
            other, expected = first.setdefault(key, (rank, found))
            if math.dist(found, expected) > tolerance * max(found[0], expected[0]):
                yield key, other, rank
