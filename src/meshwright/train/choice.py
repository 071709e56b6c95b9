"""When a program pays for its capture. It depends on counts and predictions, never on a clock."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import astuple, dataclass

from meshwright.search.plan.plan import Plan

# For each op of the graph: what a capture and its lowering cost, and what a program saves of the
# Python around an eager op. Both as measured on a CPU.
_CAPTURE_SECONDS, _SAVED_SECONDS = 1e-3, 2e-5
# A shape whose program was lost to a failed guard or a failed capture waits this much longer.
_BACKOFF, _MOST_ATTEMPTS = 4, 16
_MOST_SHAPES = 512
# A trace with symbols costs so many captures, and its program these seconds at each new shape.
_CAPTURES_PER_RANGE, _BINDING_SECONDS = 4, 0.03
# Training is taken to last this many calls at least. A smaller share of a step may be an error
# of the prediction.
_HORIZON, _LEAST_GAIN = 500, 0.05
# So many eager calls show that the shapes keep changing.
_CALLS_BEFORE_RANGE = 2


def calls_per_capture(plan: Plan, ops: int, is_cut: bool) -> int:
    """After so many eager calls, a program would have saved what it costs."""
    return max(round(ops * _CAPTURE_SECONDS / (ops * _SAVED_SECONDS + _gain(plan, is_cut))), 2)


def range_pays(plan: Plan, ops: int, is_cut: bool) -> bool:
    """Whether the plan is so much faster than eager calls that it should serve all shapes."""
    gain, cost = _gain(plan, is_cut), ops * _CAPTURE_SECONDS * _CAPTURES_PER_RANGE
    return gain >= _LEAST_GAIN * plan.step_seconds and (gain - _BINDING_SECONDS) * _HORIZON >= cost


def _gain(plan: Plan, is_cut: bool) -> float:
    eager = plan.baselines.get("fsdp" if is_cut else "data_parallel")
    return max(eager.step_seconds - plan.step_seconds, 0) if eager else 0


@dataclass
class _Counts:
    misses: int = 0
    """Eager calls since the last attempt to capture."""
    attempts: int = 0
    built: int = 0


class CallCounts:
    """By the digest of a call's shapes: how often it ran eagerly, and whether it has a program.

    A checkpoint holds these, so that a resumed run makes the same choices and gets the same bits.
    """

    def __init__(self, threshold: int, range_pays: bool) -> None:
        self.threshold, self.range_pays = threshold, range_pays
        self._entries: OrderedDict[str, _Counts] = OrderedDict()
        self._owed: set[str] = set()
        """The shapes that had programs when the run was saved, and are captured at first sight."""

    def has_program(self, digest: str) -> bool:
        if (entry := self._entries.get(digest)) is None:
            return False
        self._entries.move_to_end(digest)
        return bool(entry.built)

    def pays(self, digest: str) -> bool:
        """Whether to capture now."""
        entry = self._entries.get(digest)
        due = entry and entry.misses >= self.threshold * _BACKOFF**entry.attempts
        return bool(due) or digest in self._owed

    def wants_range(self, kind: str) -> bool:
        """Counts a training call of this kind that has no program. Whether a range is now due."""
        if not self.range_pays:
            return False
        entry = self._entry(f"range {kind}")
        self._entries.move_to_end(f"range {kind}")
        entry.misses = min(entry.misses + 1, _CALLS_BEFORE_RANGE + 1)
        return entry.misses > _CALLS_BEFORE_RANGE

    def missed(self, digest: str) -> None:
        self._entry(digest).misses += 1

    def attempted(self, digest: str, built: bool) -> None:
        entry = self._entry(digest)
        entry.built |= built
        if digest in self._owed:  # the run that was saved has counted this one
            self._owed.remove(digest)
        else:
            entry.misses, entry.attempts = 0, min(entry.attempts + 1, _MOST_ATTEMPTS)

    def start_with(self, digest: str) -> None:
        """Note the example's shapes, whose program `parallelize` has built."""
        self._entry(digest).built = True

    def to_json(self) -> str:
        return json.dumps({key: list(map(int, astuple(e))) for key, e in self._entries.items()})

    @staticmethod
    def parse(text: str) -> dict[str, _Counts]:
        entries = {key: _Counts(*map(int, each)) for key, each in dict(json.loads(text)).items()}
        if any(not 0 <= entry.attempts <= _MOST_ATTEMPTS for entry in entries.values()):
            raise ValueError("its counts of calls are out of range")
        return entries

    def resume(self, entries: Mapping[str, _Counts]) -> None:
        self._entries = OrderedDict(entries)
        self._owed = {digest for digest, entry in entries.items() if entry.built}

    def found(self, digest: str) -> None:
        """Note that a program already serves these shapes, so a resumed run need not capture."""
        self._owed.discard(digest)

    def _entry(self, digest: str) -> _Counts:
        entry = self._entries.setdefault(digest, _Counts())
        if len(self._entries) > _MOST_SHAPES:
            # Shapes that come once must not push out those that have programs.
            unbuilt = (
                key for key, each in self._entries.items() if not each.built and key != digest
            )
            del self._entries[next(unbuilt, next(iter(self._entries)))]
        return entry
