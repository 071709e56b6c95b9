"""Steady calls, whose programs start without waiting for the other ranks.

When the ranks have made the same call twice, each takes the others to repeat it, and computes at
once. That claim is checked by the program's first collective, before anything has moved or changed.
If it fails, the ranks meet as for any other call. A program's backward starts in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from meshwright.comm import job
from meshwright.comm.consensus import Streak
from meshwright.train.eager.engine import Engine, Result
from meshwright.train.eager.rendezvous import Need
from meshwright.train.inputs.batch import Batch
from meshwright.train.inputs.call import ModelCall, Report
from meshwright.train.planned.program import RangeProgram

_BACKWARD = "backward of a program"


class Choice(NamedTuple):
    """How a call was served."""

    program: RangeProgram
    batch: Batch
    digest: str
    circumstances: Hashable


class Steady:
    def __init__(self, engine: Engine) -> None:
        self._rendezvous, self._reducer = engine.rendezvous, engine.reducer
        self._calls, self._backwards = Streak(), Streak()
        self._topic, self._meeting = "", 0
        self._reports: Sequence[Report] = ()
        self._choice: Choice | None = None

    def hear(self, call: ModelCall) -> None:
        """Note the reports of a call for which the ranks have met."""
        reports = [report._replace(seed=0) for report in call.reports]
        is_alike = call.topic == self._topic
        self._calls.note(
            [is_alike and new == old for new, old in zip_longest(reports, self._reports)]
        )
        self._topic, self._reports, self._choice = call.topic, reports, None
        self._meeting = self._rendezvous.meetings

    def note(self, call: ModelCall, choice: Choice) -> None:
        """Keep the program that serves this call, if a repeat could start it without a meeting."""
        shares_seed = len({report.seed for report in call.reports}) == 1
        needs_more = call.windows or any(tensor.requires_grad for tensor in call.tensors)
        if not needs_more and (shares_seed or not choice.program.is_random):
            self._choice = choice

    def repeat(
        self,
        call: ModelCall,
        circumstances: Callable[[str], Hashable],
        run: Callable[[ModelCall, Choice], Result],
    ) -> Result | None:
        """Run the last call's program again. None if the ranks must meet after all."""
        last, rank = self._choice, job.rank()
        if last is None or not self._calls or last.circumstances != circumstances(last.digest):
            return None
        if (call.topic, call.report._replace(seed=0)) != (self._topic, self._reports[rank]):
            return None
        seed = call.report.seed if last.program.is_random else 0
        first, *others = self._reports
        heard, results = replace(call, reports=[first._replace(seed=seed), *others]), []

        def work() -> None:
            results.append(run(heard, last))

        held = self._rendezvous.assume(Need.REQUIRED, call.topic, (self._meeting, seed), work)
        return results[0] if held else None

    def meet_in_backward(self, message: Any) -> list[Any]:
        self._reducer.join_backward()
        heard = self._rendezvous.require(_BACKWARD, (message, self._reducer.has_nothing_of_its_own))
        self._backwards.note([each == heard[0] for each in heard])
        self._after_agreement(all(nothing for _, nothing in heard))
        return [theirs for theirs, _ in heard]

    def assume_in_backward(self, message: Any, work: Callable[[], None]) -> bool:
        if not self._backwards:
            return False
        self._reducer.join_backward()
        nothing = self._reducer.has_nothing_of_its_own
        if held := self._rendezvous.assume(Need.REQUIRED, _BACKWARD, (message, nothing), work):
            self._after_agreement(nothing)
        return held

    def _after_agreement(self, only_programs_ran: bool) -> None:
        # The program reduces its own gradients, so only buckets that hold others need be sent.
        self._rendezvous.overlap, self._reducer.only_programs_ran = False, only_programs_ran
