"""What is lowered from one graph: a variant for each way in which its sizes divide."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self, TypeVar

from meshwright.graph.ranges.sizes import OutOfRange, Sizes
from meshwright.search.plan.plan import Plan
from meshwright.search.problem.task import Task
from meshwright.search.schedule.resize import Resized, Resizer
from meshwright.search.schedule.schedule import Schedule

_MOST_VARIANTS = 32


class Lowered(Protocol):
    def resized(self, resized: Resized) -> Self: ...


T = TypeVar("T")
L = TypeVar("L", bound=Lowered)
# Plans and lowers a graph at the sizes that are wanted. Collective.
Build = Callable[[], tuple[L, Task, Plan, Schedule]]


class Recent(OrderedDict[Hashable, Any]):
    """A bounded cache. Ranks use the same keys in the same order, so they miss together."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def obtain(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self:
            self[key] = make()
            if len(self) > self._size:
                self.popitem(last=False)
        self.move_to_end(key)
        found: T = self[key]
        return found


@dataclass
class _Variant:
    graph: Hashable
    sizes: Sizes
    lowered: Any
    task: Task
    plan: Plan
    schedule: Schedule

    @cached_property
    def resizer(self) -> Resizer:
        return Resizer(self.task, self.plan, self.schedule, self.sizes)


class Variants:
    """The lowered forms of a program's graphs.

    One usually serves a whole range. Another is needed where the rows stop dividing evenly among
    the ranks, or where memory calls for another plan.
    """

    def __init__(self) -> None:
        self._variants: list[_Variant] = []

    def obtain(self, graph: Hashable, sizes: Sizes, build: Build[L] | None) -> L:
        """The graph of this name at these sizes. Without `build`, it may raise `OutOfRange`."""
        fitting = [variant for variant in self._variants if variant.graph == graph]
        found: L
        for variant in fitting:
            if variant.sizes.key == sizes.key:
                found = variant.lowered
                return found
        for variant in fitting:
            with suppress(OutOfRange):
                found = variant.lowered.resized(variant.resizer.resized(sizes))
                return found
        if build is None:
            raise OutOfRange("no schedule carries over to these sizes")
        found, *made = build()
        self._variants.append(_Variant(graph, sizes, found, *made))  # type: ignore[arg-type]
        del self._variants[:-_MOST_VARIANTS]
        return found
