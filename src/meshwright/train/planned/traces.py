"""The captures behind one program, and the choice of what in them is a symbol."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from meshwright import _torch
from meshwright.graph.capture.capture import Capture, InputSpec
from meshwright.graph.capture.guards import Autocast
from meshwright.graph.follow import follow
from meshwright.graph.graph import CaptureError
from meshwright.graph.ranges.range import Point, Range
from meshwright.graph.ranges.sizes import OutOfRange, Sizes
from meshwright.graph.structure import Structure
from meshwright.train.inputs.returned_sizes import possible_sizes
from meshwright.train.planned.capture_config import CaptureConfig

Tangents = frozenset[int] | None  # the outputs that backward starts from, if not the usual ones

_MOST_RANGES = 16
# A trace with symbols costs several plain ones, so they stop once this many have held for one
# size only, as where the model calls `range(length)`.
_MOST_WASTED = 3

_log = logging.getLogger("meshwright.capture")


@dataclass
class History:
    """The points at which calls of one family have needed a program. Alike on all ranks."""

    points: list[Point] = field(default_factory=list)
    fixed_numbers: bool = False
    fixed_sizes: str | None = None
    """Why sizes cannot be symbols."""
    wasted: int = 0

    def note(self, points: Sequence[Point]) -> None:
        """Keep those that show a size to vary, or two sizes to differ."""
        for point in points:
            if _pattern([*self.points, point]) != _pattern(self.points):
                self.points.append(point)

    def others(self, point: Point) -> list[Point]:
        """The points whose differences from this one should be symbols."""
        if self.wasted >= _MOST_WASTED:
            self.give_up("the model's Python depends on each exact size")
        found = [] if self.fixed_sizes else list(self.points)
        if self.fixed_numbers:
            found = [other._replace(numbers=point.numbers) for other in found]
        return [other for other in found if other != point]

    def give_up(self, why: str) -> None:
        """Use fewer symbols: first none for the numbers among the arguments, then none at all."""
        _log.info("A capture does not carry over to other sizes or numbers, because %s", why)
        self.wasted = 0
        if not self.fixed_numbers and len({point.numbers for point in self.points}) > 1:
            self.fixed_numbers = True
        else:
            self.fixed_sizes = why


def _pattern(points: Sequence[Point]) -> list[tuple[bool, int]]:
    """For each size or number: whether it varies, and the first one that it always equals."""
    columns = [tuple(map(repr, column)) for column in zip(*(point.flat for point in points))]
    return [(len(set(column)) > 1, columns.index(column)) for column in columns]


@dataclass(eq=False)
class Traces:
    """Captures of one state of the model: for whole batches, micro-batches and other tangents."""

    config: CaptureConfig
    structure: Structure
    specs: tuple[InputSpec, ...]
    row_inputs: tuple[int, ...]
    grad_enabled: bool
    use_loss_fn: bool
    history: History | None
    """Without one, every capture is for one point."""
    autocast: Autocast = field(default_factory=Autocast.now)
    _ranges: list[tuple[Tangents, Range]] = field(default_factory=list)
    _returned_sizes: set[int] | None = None

    @property
    def main(self) -> Range:
        """The range of whole batches, which decides the calls that the program serves."""
        return self._ranges[0][1]

    def find(self, point: Point, tangents: Tangents = None) -> tuple[Range, Sizes] | None:
        for theirs, found in self._ranges:
            if theirs == tangents and (sizes := found.sizes(point)) is not None:
                return found, sizes
        return None

    def trace(self, point: Point, tangents: Tangents = None) -> tuple[Range, Sizes]:
        """Capture at this point, with symbols if other points are known and the model allows."""
        specs = [spec._replace(shape=shape) for spec, shape in zip(self.specs, point.shapes)]
        capture = partial(self._capture, tangents)
        plain = capture(specs, point.numbers, None)
        found, history = Range.exact(plain, point), self.history
        while history and not plain.side_effect and (others := history.others(point)):
            try:
                found = Range.traced(capture, plain, specs, point, others, self.row_inputs)
                history.wasted += found.is_narrow
                break
            except OutOfRange as why:
                history.give_up(str(why))
        self._ranges.append((tangents, found))
        del self._ranges[1:-_MOST_RANGES]
        return found, found.example

    def returned_sizes(self, point: Point, returned: Structure) -> set[int]:
        """The places of the numbers in the output that count its rows.

        Where one might, a capture with twice the rows decides.
        """
        if self._returned_sizes is None:
            rows = point.shapes[self.row_inputs[0]][0]
            places, doubled = possible_sizes(returned, rows, only_rows=True), {}
            if places and not self._returns_only_rows(returned):
                places = possible_sizes(returned, rows, only_rows=False)
            if places:
                shapes = with_rows(point, self.row_inputs, 2 * rows).shapes
                specs = [spec._replace(shape=shape) for spec, shape in zip(self.specs, shapes)]
                with suppress(CaptureError, RuntimeError, ValueError):  # it is made for these rows
                    doubled = self._capture((), specs, point.numbers, None).structure.numbers
            numbers = returned.numbers
            self._returned_sizes = {at for at in places if doubled.get(at) == 2 * numbers[at]}
        return self._returned_sizes

    def _returns_only_rows(self, returned: Structure) -> bool:
        graph = self.main.capture.graph
        trail = follow(graph, {graph.inputs[at]: 0 for at in self.row_inputs})
        own = (graph.outputs.get(key) for key in range(len(returned.paths)))
        return bool(returned.paths) and all(value in trail.places for value in own)

    def _capture(
        self,
        tangents: Collection[int] | None,
        specs: Sequence[InputSpec],
        numbers: Sequence[Any],
        symbols: _torch.Symbols | None,
    ) -> Capture:
        given = self.structure.with_numbers(numbers), specs, tangents, self.grad_enabled
        with self.autocast.restored():
            return self.config.capture(*given, use_loss_fn=self.use_loss_fn, symbols=symbols)

    def obtain(self, point: Point, may_trace: bool) -> tuple[Range, Sizes]:
        if found := self.find(point):
            return found
        if not may_trace:
            raise OutOfRange("no capture holds at these sizes")
        return self.trace(point)


def with_rows(point: Point, inputs: Sequence[int], rows: int) -> Point:
    shapes = [(rows, *s[1:]) if at in inputs else s for at, s in enumerate(point.shapes)]
    return point._replace(shapes=tuple(shapes))
