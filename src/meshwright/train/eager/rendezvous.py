"""The one control message through which a model's ranks agree on what to do next.

Ranks that run their own Python need not run the same lines. So whenever one needs the others, it
says what it wants, and hears what they want. Wishes for a layer's parameters are served by all.
Otherwise, if the topics differ, the ranks that can best do without an answer go on alone.

In a steady step all say the same. A rank may then `assume` so, which needs no message of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple
from weakref import WeakSet

from meshwright._torch import in_backward, no_function_modes, real_tensors, will_run
from meshwright.comm.consensus import if_all_claim, meet_in_step, require_same_activity


class Need(IntEnum):
    """How much a rank needs an answer. Where topics differ, those that need it least go without."""

    GATHER = 0
    """The topic is a layer to gather."""
    OPTIONAL = 1
    WANTED = 2
    REQUIRED = 3


class Request(NamedTuple):
    need: int
    topic: Hashable
    message: Any
    filled: int
    """How many buckets of gradients the rank could send."""
    course: bytes | None
    """Equal on ranks that will communicate alike until backward ends. None if it cannot tell."""
    strayed: bool
    """Whether the layers gathered since the last meeting were not the ones that it needed."""
    samples: dict[str, Any]
    """What a few calls compare between the ranks, such as fingerprints of the parameters."""


class Rendezvous:
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.gather: Callable[[str, bool], None] = lambda layer, mine: None
        self.filled: Callable[[], int] = lambda: 0
        self.start_buckets: Callable[[int], None] = lambda count: None
        self.catch_up: Callable[[], bool] = lambda: False
        """Makes the collectives that are due before a meeting. Returns `Request.strayed`."""
        self.after_meeting: Callable[[Sequence[Request]], None] = lambda heard: None
        self.samples: dict[str, Any] = {}
        """Each goes along with every request, until all ranks' of that name arrive together."""
        self.comparisons: dict[str, Callable[[list[Any]], None]] = {}
        """By the same names, what is then called with all ranks' samples."""
        self.meetings = 0
        """How many there have been, which is the same number on all ranks."""
        self.overlap = False
        """Whether all have said that only gradients will travel until backward ends."""
        self.may_gather = False
        """Whether the latest forward has left layers for backward to gather."""
        self.course: bytes | None = b""
        self._expected: WeakSet[Any] = WeakSet()

    def ask(self, need: Need, topic: Hashable, message: Any = None) -> list[Any] | None:
        """Every rank's message on this topic, or None if this rank is to go on without."""
        with no_function_modes(), real_tensors():
            while True:
                heard = self._exchange(need, topic, message)
                least = min(request.need for request in heard)
                if least == Need.GATHER:
                    for layer in sorted({str(r.topic) for r in heard if r.need == least}):
                        self.gather(layer, need == least and layer == topic)
                elif all(request[:2] == (need, topic) for request in heard):
                    return [request.message for request in heard]
                elif least == Need.REQUIRED:
                    require_same_activity([str(request.topic) for request in heard])
                if need == least:
                    return None

    def require(self, doing: str, message: Any = None) -> list[Any]:
        """Every rank's message. It is an error on all ranks if some are doing something else."""
        heard = self.ask(Need.REQUIRED, doing, message)
        assert heard is not None
        return heard

    def assume(self, need: Need, topic: Hashable, message: Any, work: Callable[[], None]) -> bool:
        """Does `work` as if all ranks had asked this, with a message of the same `repr`.

        If they have not, it is cut short at its first collective, and the caller must `ask`.
        """
        mine = self._request(need, topic, message)._replace(filled=0)
        self.meetings += 1
        self.overlap, self.samples = mine.course is not None, {}
        if self.ranks == 1:
            work()
        elif not if_all_claim(mine, work):
            self.meetings -= 1
            self.samples = mine.samples
            return False
        self.after_meeting([mine])
        return True

    def serve_others(self) -> None:
        """Take part in gathers until no rank wants any more."""
        self.ask(Need.OPTIONAL, "idle")

    def expect(self, node: Any) -> None:
        """This autograd node or hook will meet the other ranks, so buckets must wait for it."""
        self._expected.add(node)
        self.overlap = False

    def arrive(self, node: Any) -> None:
        self._expected.discard(node)

    def forget(self) -> None:
        """Drop what the ranks have said about a backward pass that has ended."""
        self.overlap, self.course = False, b""

    def _request(self, need: Need, topic: Hashable, message: Any) -> Request:
        strayed, nodes = self.catch_up(), list(self._expected)
        if in_backward():
            nodes = [n for n in nodes if not hasattr(n, "next_functions") or will_run(n)]
        course = None if nodes or need is Need.GATHER else self.course
        return Request(int(need), topic, message, self.filled(), course, strayed, self.samples)

    def _exchange(self, need: Need, topic: Hashable, message: Any) -> list[Request]:
        mine = self._request(need, topic, message)
        everyone = meet_in_step(tuple(mine)) if self.ranks > 1 else [mine]
        heard = [Request(*each) for each in everyone]
        self.meetings += 1
        self.overlap = {request.course for request in heard} == {mine.course} != {None}
        # Buckets start here, so that all ranks start them between the same two gathers.
        self.start_buckets(min(request.filled for request in heard))
        self.after_meeting(heard)
        for name in [name for name in mine.samples if all(name in r.samples for r in heard)]:
            samples = [request.samples[name] for request in heard]
            del self.samples[name]
            self.comparisons[name](samples)
        return heard
