"""What a rank communicated, and which line of the user's code caused it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from meshwright.mesh.cluster.files import write_config
from meshwright.mesh.cluster.units import format_bytes

CONTROL = "control"


class Label(NamedTuple):
    """The cause of a transport call, for traces and errors."""

    op: str = ""
    line: str = ""
    terms: str = ""
    """Anything more that the members must agree on, in words."""
    kind: str = ""
    """The kind to trace, where it is not the transport call's own."""
    extent: int | None = None
    """A length that the caller took to be the same on all members: see `UnevenError`."""
    doing: str = ""
    """What this call opens, in the user's words: "a step", "mw.save". The members must agree."""
    by_user: bool = False
    """Whether the user's own code made this call. A step's calls are agreed on when it opens."""


@dataclass(frozen=True)
class Event:
    """One call in a `Trace`.

    Attributes:
        kind: The collective, such as "all_gather".
        group: The global ranks that took part.
        bytes: The payload that this rank received from other ranks.
        op: The op or the call that needed it.
        line: Where your code caused it, as "file:line".

    Examples:
        >>> def main():
        ...     with mw.trace() as trace:
        ...         mw.broadcast(torch.ones(4), src=0)
        ...     return [(event.kind, event.group, event.bytes) for event in trace.events]
        >>> mw.simulate(main, 2)
        [[('broadcast', (0, 1), 0)], [('broadcast', (0, 1), 16)]]
    """

    kind: str
    group: tuple[int, ...]
    bytes: int
    op: str
    line: str


@dataclass(eq=False)
class Trace:
    """The calls that one rank made inside `with mw.trace()`. Prints as a table.

    Attributes:
        events: One `Event` for each call, in order.
        control: Whether `events` has the library's own small messages too, of the kind "control".

    Examples:
        >>> def main():
        ...     with mw.trace() as trace:
        ...         mw.all_gather(torch.ones(4))
        ...     return trace
        >>> first, second = mw.simulate(main, 2)
        >>> [event.kind for event in first.events]
        ['all_gather']
        >>> first.save_timeline("rank-0.json")
    """

    events: list[Event] = field(default_factory=list)
    control: bool = False
    _spans: list[dict[str, object]] = field(default_factory=list)

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """Write this rank's passes and calls in Chrome's trace format, for Perfetto and the like.

        The times are the host's: on a GPU, they show when work was queued.

        Args:
            path: The JSON file to write.

        Raises:
            OSError: The file cannot be written.
        """
        write_config(path, {"traceEvents": self._spans, "displayTimeUnit": "ms"}, "json")

    @property
    def bytes_received(self) -> int:
        """Tensor payload from other ranks. The library's own small messages do not count."""
        return sum(event.bytes for event in self.events if event.kind != CONTROL)

    def __str__(self) -> str:
        rows = [("kind", "group", "received", "op", "line")]
        rows += [
            (e.kind, format_ranks(e.group), format_bytes(e.bytes), e.op, e.line)
            for e in self.events
        ]
        rows.append(("total", "", format_bytes(self.bytes_received), "", ""))
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    __repr__ = __str__


@contextmanager
def span(traces: Sequence[Trace], rank: int, name: str, **details: object) -> Iterator[None]:
    """Puts what happens inside on the timeline of each trace."""
    start = time.time_ns()
    yield
    times = {"ts": start / 1e3, "dur": (time.time_ns() - start) / 1e3}
    for trace in traces:
        trace._spans.append(
            {"name": name, "ph": "X", "pid": rank, "tid": 0, "args": details} | times
        )


def format_ranks(ranks: tuple[int, ...]) -> str:
    shown = ranks if len(ranks) <= 8 else (*ranks[:3], "...", ranks[-1])
    return f"({', '.join(map(str, shown))})"
