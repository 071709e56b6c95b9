"""Stepping in where an eager call reduces over the rows or draws random numbers.

A watched call (`watch.py`) finds those places in the model's code. Later calls only look each
torch function's call site up in what it found, which costs a few microseconds.
"""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright._frames import is_user_file, user_line
from meshwright._torch import FORWARDS_TO_MODES, checkpoint_at, uncompiled
from meshwright.comm.scalars import Scalar
from meshwright.train.eager.draws import Draw, Drawing, Draws
from meshwright.train.eager.joins import Joined, Joins
from meshwright.train.eager.rendezvous import Need
from meshwright.train.eager.watch import reductions
from meshwright.train.eager.watch.counts import in_users_code

Function = Callable[..., Any]
Site = tuple[int, int, Function]  # the caller's code and line, and what it calls

TALLY = "tally"
_MOST_DIMS = 6


class Action(NamedTuple):
    """What one call of a torch function needs, beyond running."""

    operands: tuple[tuple[int, str, Need], ...] = ()
    """The arguments to join first: their position, the op, and how much it matters."""
    result: str | None = None
    """The op that joins the result, a key of `reductions.FROM_MEANS`, or `TALLY`."""
    draws: tuple[Draw, ...] = ()


NOTHING = Action()


@dataclass
class Sites:
    """What watching has found out about one kind of call."""

    acts: dict[Site, bool | set[Hashable]] = field(default_factory=dict)
    """Whether any call from this site needs an action. A set has the `settings` that need none."""
    actions: dict[Hashable, Action] = field(default_factory=dict)
    """By the whole stack, since one helper may serve rows and weights alike, and by the
    function's `settings`."""
    outputs: dict[Hashable, int | str] = field(default_factory=dict)
    """By an output's path: its row dim, or the op that joins it."""
    probed: set[Hashable] = field(default_factory=set)
    """The lines whose Python values were seen not to change with the number of rows."""
    must_watch: bool = True
    is_ambiguous: bool = False
    """The sites do not tell what a call needs, so every call is watched."""
    draws_natively: bool = False
    leaves_traces: bool = True
    """Whether a call changes buffers or Python state, which starting over must take back."""
    calls: int = 0
    codes: dict[int, CodeType] = field(default_factory=dict)
    """Keeps the code objects, and so their ids."""

    @property
    def checks_this_call(self) -> bool:
        """Checks that are too slow for every call are made at calls 1, 2, 4, 8 and so on."""
        return not self.calls & (self.calls - 1)


class Entry(NamedTuple):
    """One action as it ran, for an activation checkpoint to repeat."""

    action: Action
    first_draw: int
    joined: list[Joined | None]


Log = dict[Site, list[Entry]]


def caller() -> FrameType:
    """The frame that called a torch function, seen from `__torch_function__`."""
    frame = sys._getframe(2)
    return frame.f_back.f_back if frame.f_code is FORWARDS_TO_MODES else frame  # type: ignore[union-attr, return-value]


def settings(args: Sequence[Any], kwargs: Any) -> Hashable:
    """What a function's arguments say of its work, such as a dim, a reduction or a flag.

    A model may take those from an attribute or from its data, and so change what a line does.
    Numbers too large to be a dim count by their type alone, since sizes change all the time.
    """
    found = tuple(map(_setting, args))
    return (found, *kwargs, *map(_setting, kwargs.values())) if kwargs else found


def _setting(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return Tensor
    if isinstance(value, int):
        number = int.__index__(value)
        return number if -_MOST_DIMS <= number <= _MOST_DIMS else int
    if isinstance(value, tuple | list):
        return tuple(map(_setting, value)) if len(value) <= _MOST_DIMS else list
    if isinstance(value, slice):
        return slice, _setting(value.start), _setting(value.stop), _setting(value.step)
    if isinstance(value, float):  # of any subclass
        return float
    return value if isinstance(value, str) else type(value).__name__


class Interceptor(TorchFunctionMode):
    """Runs the model's code on what an earlier, watched call has found."""

    def __init__(self, sites: Sites, joins: Joins, draws: Draws, may_branch_alike: bool) -> None:
        """`may_branch_alike` says that a rank can follow a condition on the global batch."""
        super().__init__()
        self.sites, self.joins, self.draws = sites, joins, draws
        self.is_new_path = False
        """The model ran code that was never watched, so this call is to be done again."""
        self.on_new_path: Callable[[], None] = lambda: None
        self.problem: str | None = None
        """Why this call does not give one device's result."""
        self._acts, self._may_branch_alike = sites.acts, may_branch_alike
        self._entry = Entry(NOTHING, 0, [])
        self._root: FrameType | None = None

    def run(self, function: Callable[[], Any]) -> Any:
        self._root = sys._getframe()
        try:
            with uncompiled(), self:
                return function()
        finally:
            self._root = None

    def __torch_function__(
        self, function: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        frame = caller()
        site = id(frame.f_code), frame.f_lineno, function
        acts = self._acts.get(site)
        if acts is False or self.is_new_path or self.problem:
            return function(*args, **kwargs) if kwargs else function(*args)
        given = settings(args, kwargs)
        if type(acts) is set and given in acts:
            return function(*args, **kwargs) if kwargs else function(*args)
        stack, checkpoints = self._stack(frame, function)
        if (action := self.sites.actions.get((stack, given))) is None:
            self.is_new_path, action = True, NOTHING
            self.on_new_path()
        self._entry = Entry(action, self.draws.count, [])
        self._log(site, checkpoints)
        return self._perform(action, function, args, kwargs or {})

    def _stack(self, first: FrameType, function: Function) -> tuple[Hashable, list[Any]]:
        """Where the model's code is, and the activation checkpoints that it is in."""
        places, checkpoints = [], []
        frame: FrameType | None = first
        while frame is not None and frame is not self._root:
            code = frame.f_code
            if frame is first or is_user_file(code.co_filename):
                self.sites.codes[id(code)] = code
                places.append((id(code), _position(id(code), frame.f_lasti, _Held(code))))
            elif found := checkpoint_at(frame):
                checkpoints.append(found)
            frame = frame.f_back
        return (function, *places), checkpoints

    def _log(self, site: Site, checkpoints: list[Any]) -> None:
        """Records the action in each activation checkpoint, whose second run must repeat it."""
        for holder, attribute in checkpoints:
            notes = vars(holder)
            log = notes.setdefault("meshwright_log", defaultdict(list))
            log[site].append(self._entry)
            if self._entry.action != NOTHING and not notes.get("meshwright_replays"):
                again = partial(_replay, getattr(holder, attribute), log, self.joins, self.draws)
                notes.update({attribute: again, "meshwright_replays": True})

    def _perform(self, action: Action, function: Function, args: Any, kwargs: Any) -> Any:
        args = self._join_operands(action.operands, args)
        if from_means := reductions.FROM_MEANS.get(action.result or ""):
            return from_means(self._mean, *args, **kwargs)
        if action.result == TALLY:
            return self._tally(function, args, kwargs)
        if action.draws:
            with Drawing(self.draws, action.draws):
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        if action.result and (op := reductions.joining_op(function.__name__, kwargs)):
            return self._join_result(op, function.__name__, args, kwargs, result)
        return result

    def _join_operands(self, operands: Sequence[tuple[int, str, Need]], given: Any) -> list[Any]:
        args = list(given)
        for position, op, need in operands:
            if isinstance(args[position], Tensor):
                args[position] = self._join(args[position], op, need)
            else:
                kind = torch.int64 if isinstance(args[position], int) else torch.float64
                number = torch.tensor([args[position]], dtype=kind, device="cpu")
                args[position] = self._join(number, op, need).item()
        return args

    def _join_result(self, op: str, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        if isinstance(result, bool):
            return bool(self._join(torch.tensor(result, device="cpu"), op, Need.OPTIONAL))
        if op == "mean":
            return self._join(result, op, Need.WANTED, reductions.terms(name, args, kwargs, result))
        is_optional = op in ("any", "all") or (op != "sum" and not result.is_floating_point())
        return self._join(result, op, Need.OPTIONAL if is_optional else Need.WANTED)

    def _tally(self, function: Function, args: Any, kwargs: Any) -> Tensor:
        """A `scatter_add` or `index_add` of the rows into bins that all ranks share."""
        added = function(torch.zeros_like(args[0]), *args[1:], **kwargs)
        total = self._join(added, "sum", Need.WANTED)
        result: Tensor = args[0].add_(total) if function.__name__.endswith("_") else args[0] + total
        return result

    def _mean(self, part: Tensor, terms: float) -> tuple[Tensor, float]:
        mean, joined = self._join(part, "mean", Need.WANTED, terms), self._entry.joined[-1]
        return mean, float((joined and joined.terms) or max(terms, 2))

    def _join(self, part: Tensor, op: str, need: Need, terms: Scalar | None = None) -> Tensor:
        joined, line = None, user_line()
        if need is Need.WANTED or self._may_branch_alike:
            joined = self.joins.join(part, op, os.path.basename(line), need, terms)
        self._entry.joined.append(joined)
        if need is Need.WANTED and joined:
            self.joins.made.append(joined)
        elif need is Need.WANTED:
            self.problem = self.problem or f"only some ranks take the {op} over their rows ({line})"
        elif in_users_code():
            self.joins.condition = line
        return self.joins.attached(part, joined) if joined else part


class _Replayer(Interceptor):
    """Runs a checkpointed function again, without communication."""

    def __init__(self, log: Log, joins: Joins, draws: Draws) -> None:
        super().__init__(Sites(), joins, replace(draws), True)
        self._entries = {site: iter(entries) for site, entries in log.items()}
        self._recorded: Iterator[Joined | None] = iter(())

    def __torch_function__(
        self, function: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        frame = caller()
        site = id(frame.f_code), frame.f_lineno, function
        if site not in self._entries or (entry := next(self._entries[site], None)) is None:
            return function(*args, **(kwargs or {}))
        self._entry, self._recorded = entry, iter(entry.joined)
        self.draws.count = entry.first_draw
        self._log(site, self._stack(frame, function)[1])
        return self._perform(entry.action, function, args, kwargs or {})

    def _join(self, part: Tensor, op: str, need: Need, terms: Scalar | None = None) -> Tensor:
        joined = next(self._recorded, None)
        return self.joins.attached(part, joined, first_time=False) if joined else part


def _replay(function: Function, log: Log, joins: Joins, draws: Draws, *args: Any) -> Any:
    return _Replayer(log, joins, draws).run(partial(function, *args))


class _Held(NamedTuple):
    """A code object in a cache's key, where hashing it would be slow."""

    code: CodeType

    def __hash__(self) -> int:
        return 0


@lru_cache(maxsize=1 << 14)
def _position(identity: int, offset: int, held: _Held) -> Hashable:
    """Lines and columns. The offset itself moves when Python specialises an instruction."""
    return next(islice(held.code.co_positions(), offset // 2, None))
