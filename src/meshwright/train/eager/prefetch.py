"""ZeRO-3's gathers in an order that the ranks have learned, each a layer ahead of its use.

At first the ranks meet for every layer. A stretch of meetings in which all wanted the same layers
is kept as an order. When all next want its first layer, they make all of its gathers, and start
the buckets of gradients between them, without meeting. A rank that skips a layer gathers it anyway.
One that needs a layer out of turn goes through the rest at once, and then asks as before.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from meshwright._torch import no_function_modes, real_tensors
from meshwright.comm.reshard.transfer import InFlight
from meshwright.train.eager.rendezvous import Need, Rendezvous, Request

_MOST_ORDERS, _MOST_TURNS = 64, 4096
_MOST_MISSES = 2  # An order is dropped once it has suited no rank so many times in a row.


class _Turn(NamedTuple):
    layer: str
    filled: int
    """How many buckets have started by then."""


class _Start(NamedTuple):
    """How an order is recognised."""

    after: Hashable
    """The topic of the last meeting that was not for a layer."""
    phase: Hashable
    layer: str


@dataclass
class _Order:
    start: _Start
    turns: list[_Turn] = field(default_factory=list)
    misses: int = 0


class Prefetcher:
    """Learns orders from the meetings. All ranks hear the same ones, so their orders agree."""

    def __init__(self, rendezvous: Rendezvous, start: Callable[[str], InFlight]) -> None:
        self._rendezvous, self._start = rendezvous, start
        self._orders: dict[_Start, _Order] = {}
        self._after: Hashable = None
        self._recording: _Order | None = None
        self.abandon()
        rendezvous.gather, rendezvous.after_meeting = self._serve, self._learn

    @property
    def phase(self) -> Hashable:
        """That of the order which the ranks have followed since they last met, or None."""
        return self._followed and self._followed.start.phase

    def abandon(self) -> None:
        """Forget an order that an exception cut short."""
        self._followed: _Order | None = None
        self._left: deque[_Turn] = deque()
        self._ahead: InFlight | None = None
        self._served: list[Tensor] = []
        self._strayed = False

    def gather(self, layer: str, phase: Hashable) -> list[Tensor]:
        """The layer's whole parameters. An order holds for one `phase`, such as backward."""
        with no_function_modes(), real_tensors():
            is_ahead = phase == self.phase and any(turn.layer == layer for turn in self._left)
            if not (is_ahead or self._enter_order(layer, phase)):
                self._rendezvous.ask(Need.GATHER, layer, phase)
                served, self._served = self._served, []
                return served
            while self._left[0].layer != layer:
                self._skip()
            return self._advance()

    def catch_up(self) -> bool:
        """Go through the rest of the order. Returns whether it did not suit this rank."""
        while self._left:
            self._skip()
        return self._strayed

    def _enter_order(self, layer: str, phase: Hashable) -> bool:
        def start() -> None:
            self._ahead = self._start(layer)

        order = self._orders.get(_Start(self._after, phase, layer))
        # The meeting may yet add a miss to the order that has just ended.
        trusted = order and order.misses + (order is self._followed) < _MOST_MISSES
        return bool(trusted) and self._rendezvous.assume(Need.GATHER, layer, phase, start)

    def _skip(self) -> None:
        self._strayed = True
        self._advance()

    def _advance(self) -> list[Tensor]:
        turn, flight, self._ahead = self._left.popleft(), self._ahead, None
        wholes = (flight or self._start(turn.layer)).wait()
        if self._left:
            self._ahead = self._start(self._left[0].layer)
        self._strayed |= self._rendezvous.filled() < turn.filled
        self._rendezvous.start_buckets(turn.filled)
        return wholes

    def _serve(self, layer: str, mine: bool) -> None:
        wholes = self._advance() if self._left else self._start(layer).wait()
        if mine:
            self._served = wholes

    def _learn(self, heard: Sequence[Request]) -> None:
        if followed := self._followed:
            followed.misses = (followed.misses + 1) * all(each.strayed for each in heard)
        self._followed, self._strayed = None, False
        need, topic, phase = first = heard[0][:3]
        if need != Need.GATHER or any(each[:3] != first for each in heard):
            self._stop_recording()
            if all(each.need != Need.GATHER for each in heard):
                self._after = topic
            return
        start = _Start(self._after, phase, str(topic))
        order = self._orders.get(start)
        if order and order.misses < _MOST_MISSES:
            self._followed, self._left = order, deque(order.turns)
            self._stop_recording()
            return
        if self._recording and self._recording.start.phase != phase:
            self._stop_recording()
        self._recording = self._recording or _Order(start)
        self._recording.turns.append(_Turn(start.layer, min(each.filled for each in heard)))
        if len(self._recording.turns) == _MOST_TURNS:
            self._stop_recording()

    def _stop_recording(self) -> None:
        order, self._recording = self._recording, None
        if order is None:
            return
        # Where an order has failed, the next must come twice before it is trusted.
        if (old := self._orders.pop(order.start, None)) and old.turns != order.turns:
            order.misses = _MOST_MISSES
        self._orders[order.start] = order
        if len(self._orders) > _MOST_ORDERS:
            del self._orders[next(iter(self._orders))]
