"""Following the rows through a region's ops, as an eager call does, to see whether they meet."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor

from meshwright import _torch
from meshwright._frames import user_line
from meshwright.comm.scalars import Scalar
from meshwright.train.eager.draws import ALIKE, Draws
from meshwright.train.eager.rendezvous import Need
from meshwright.train.eager.watch.counts import in_users_code
from meshwright.train.eager.watch.interception import Sites
from meshwright.train.eager.watch.rows import RowDim
from meshwright.train.eager.watch.watch import Watch
from meshwright.train.planned.regions.callee import Callee
from meshwright.train.planned.regions.trials import agree, tolerance_of

# Floats and integers with which to fill the rows, so that a router leaves experts empty.
_FILLS = ((1, 0), (-30, 1), (0, 0))
# A condition that is asked this often while it is forced heads a loop that would not end.
_MOST_FORCED = 2000
_MANY = 1 << 20


def why_rows_meet(
    callee: Callee, tensors: Sequence[Tensor], rowed: Mapping[int, int], free: Collection[int]
) -> str | None:
    """`tensors` have two rows, in the dims of `rowed`. Those in `free` may get other values.

    A condition on all rows, such as `if mask.any()`, is harmless if it only skips work: a rank
    whose own rows say no must get the same results when other ranks' rows say yes.
    """
    first = _Alone.call(callee, tensors, rowed)
    untested = set(first.conditions)
    for fills in (None, *_FILLS):
        if first.problem or not untested:
            break
        given = [
            torch.full_like(each, fills[not each.is_floating_point()])
            if fills and at in free
            else each
            for at, each in enumerate(tensors)
        ]
        with suppress(Exception):
            natural = _Alone.call(callee, given, rowed) if fills else first
            for line in sorted(line for line in untested if natural.conditions.get(line)):
                untested.remove(line)
                # If the other branch raises, it does so on one device too.
                with suppress(Exception):
                    forced = _Alone.call(callee, given, rowed, line)
                    pairs = zip(forced.results, natural.results)
                    if forced.endless or not all(agree(*p, tolerance_of(callee)) for p in pairs):
                        return f"its results depend on a condition on all rows ({line})"
    if untested and not first.problem:
        return f"its results may depend on a condition on all rows ({min(untested)})"
    return first.problem


class _Alone(Watch):
    """A watched call without other ranks, which notes where it would have needed them."""

    def __init__(self, numbers: Sequence[object], forced: str | None) -> None:
        nobody = cast(Any, None)
        super().__init__(
            Sites(), nobody, Draws(0, 0, 2), True, {}, 4, numbers, True, can_probe=False
        )
        # By line, whether other rows could have turned the answer.
        self.conditions: dict[str, bool] = {}
        self.results: list[Tensor] = []
        self._forced, self._times_forced = forced, 0

    @staticmethod
    def call(
        callee: Callee,
        tensors: Sequence[Tensor],
        rowed: Mapping[int, int],
        forced: str | None = None,
    ) -> _Alone:
        watch = _Alone(callee.numbers, forced)

        def watched(given: Sequence[Tensor], args: Any, kwargs: Any) -> Any:
            for at, dim in rowed.items():
                watch.tags[given[at]] = RowDim(dim, 2)
            with watch.tracker:
                return watch.run(lambda: callee.function(*args, **kwargs))

        with callee.running(seed=0):
            watch.results = callee(tensors, callee.numbers, watched).results
        watch.tracker.choices.require_none(watch.results)
        watch.problem = watch.problem or watch.escapes.problem
        if any(ALIKE in action.draws for action in watch.sites.actions.values()):
            watch.problem = watch.problem or "it draws random numbers that all rows share"
        return watch

    @property
    def endless(self) -> bool:
        return self._times_forced > _MOST_FORCED

    def _join(self, part: Tensor, op: str, need: Need, terms: Scalar | None = None) -> Tensor:
        line = user_line()
        self._entry.joined.append(None)
        is_users = in_users_code()
        if need is Need.WANTED or (is_users and op not in ("any", "all", "sum")):
            self.problem = self.problem or f"it takes the {op} over the rows ({line})"
        elif is_users:
            with _torch.real_tensors(), _torch.no_function_modes():
                could_turn = bool(part.all()) == (op == "all")
                self.conditions[line] = self.conditions.get(line, False) or could_turn
                self._times_forced += line == self._forced
                if line == self._forced and not self.endless:
                    return part + _MANY if op == "sum" else torch.full_like(part, op == "any")
        return part
