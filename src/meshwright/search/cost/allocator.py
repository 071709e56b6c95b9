"""What torch's CUDA allocator reserves to serve a schedule, found by replaying its rules.

It keeps the memory that it has once asked the driver for, and gives each tensor the smallest free
block that is large enough. Free blocks merge only within one reservation.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Collection, Sequence

from meshwright.search.cost.estimate import holdings, lifetimes
from meshwright.search.schedule.schedule import Slot, Step

# The constants of c10/core/AllocatorConfig.h. Small tensors have a pool that hardly wastes any.
_MIB = 1 << 20
_SMALL, _SHARES_BELOW, _SHARED_SEGMENT, _ROUNDING = _MIB, 10 * _MIB, 20 * _MIB, 2 * _MIB
# The second step starts with the blocks that the first has left, and later ones repeat it.
_STEPS = 2

Block = tuple[int, int]  # its size and address


class _Pool:
    def __init__(self) -> None:
        self.reserved = 0
        self._free: list[Block] = []
        self._starting: dict[int, Block] = {}
        self._ending: dict[int, Block] = {}

    def allocate(self, size: int) -> Block:
        if (at := bisect_left(self._free, (size, 0))) < len(self._free):
            room, address = self._take(self._free[at])
        else:
            room = _SHARED_SEGMENT if size < _SHARES_BELOW else -(-size // _ROUNDING) * _ROUNDING
            address = 2 * self.reserved  # which leaves a gap after the last reservation
            self.reserved += room
        if room - size <= _SMALL:
            return room, address
        self.release((room - size, address + size))
        return size, address

    def release(self, block: Block) -> None:
        size, address = block
        if after := self._starting.get(address + size):
            size += self._take(after)[0]
        if before := self._ending.get(address):
            size, address = size + self._take(before)[0], before[1]
        self._starting[address] = self._ending[address + size] = size, address
        insort(self._free, (size, address))

    def _take(self, block: Block) -> Block:
        del self._free[bisect_left(self._free, block)]
        del self._starting[block[1]], self._ending[sum(block)]
        return block


def slack(steps: Sequence[Step], kept: Collection[Slot]) -> int:
    """The bytes that are reserved beyond the most that the steps' tensors ever take."""
    pool, changes = _Pool(), list(lifetimes(steps, kept))
    for _ in range(_STEPS):
        blocks: dict[Slot, Block] = {}
        for made, freed in changes:
            blocks.update((s, pool.allocate(s.nbytes)) for s in made if s.nbytes > _SMALL)
            for slot in filter(blocks.__contains__, freed):
                pool.release(blocks.pop(slot))
        for block in blocks.values():
            pool.release(block)
    return max(pool.reserved - max(holdings(steps, changes), default=0), 0)
