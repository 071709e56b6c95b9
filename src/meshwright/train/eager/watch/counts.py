"""Python numbers that count one rank's rows, such as `x.shape[0]`, and what is made of them.

On one device they would count the global batch. They are plain numbers to the model's code, but
keep their class through arithmetic, so that a sum that is divided by one can be put right.
"""

from __future__ import annotations

import builtins
import dis
import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from meshwright._frames import is_user_file, user_line
from meshwright.graph.capture.tracing.owners import Owner, file_owner


@dataclass
class Escapes:
    """Where counts were used in ways that cannot be followed."""

    numbers: set[float] = field(default_factory=set)
    """Counts that became plain integers, as `int(x.shape[0])` makes them."""
    sizes: set[float] = field(default_factory=set)
    """Sizes that may have been made of the largest value in this rank's rows."""
    has_tested_zero: bool = False
    """Whether the user's code has found a count of picked rows to be zero."""
    problem: str | None = None

    def complain(self, what: str, line: str | None = None) -> None:
        """Notes why the call may not give one device's result. The first reason is kept."""
        self.problem = self.problem or f"{what} ({line or user_line()})"


class Derived:
    """A number that depends on a count, but whose global value is not the sum of the ranks'."""

    escapes: Escapes

    def __reduce__(self) -> tuple[Any, ...]:
        return _plain_type(self), (_plain(self),)


class DerivedInt(Derived, int):
    def __int__(self) -> int:
        self.escapes.numbers.add(_plain(self))
        return int.__int__(self)


class Remainder(DerivedInt):
    """Such as `len(x) % 2`. Even to ask whether it is zero is to branch on the count."""

    def __bool__(self) -> bool:
        _branched(self, sys._getframe(1).f_code)
        return int.__bool__(self)


class DerivedFloat(Derived, float):
    pass


class Count(DerivedInt):
    """A count over this rank's rows, whose global value is the sum of the ranks'."""

    total: int | None
    """That sum, if the number of rows alone tells it."""

    def __bool__(self) -> bool:
        _note_test(self, sys._getframe(1).f_code)
        return int.__bool__(self)

    def __float__(self) -> float:
        if is_user_file(sys._getframe(1).f_code.co_filename):
            self.escapes.complain("a float is made of the number of rows")
        return int.__float__(self)


def count(value: int, total: int | None, escapes: Escapes) -> Count:
    made = Count(value)
    made.total, made.escapes = total, escapes
    return made


def derived(value: float, escapes: Escapes) -> Any:
    made = DerivedInt(value) if isinstance(value, int) else DerivedFloat(value)
    made.escapes = escapes
    return made


def is_users(code: CodeType) -> bool:
    """Whether this is the user's own code, and not an installed library's."""
    return file_owner(code.co_filename) is Owner.USER


def in_users_code() -> bool:
    """Whether the code that has called torch is the user's own."""
    return file_owner(user_line().rpartition(":")[0]) is Owner.USER


def counting_len(sized: Any, /) -> int:
    return sized.__len__() if isinstance(sized, Tensor) else _LEN(sized)


_LEN = builtins.len
_watching: list[None] = []  # simulated ranks enter and leave in any order


@contextmanager
def len_keeping_counts() -> Iterator[None]:
    """Replaces `builtins.len`, which would turn a tensor's `Count` into a plain integer."""
    _watching.append(None)
    builtins.len = counting_len
    try:
        yield
    finally:
        _watching.pop()
        if not _watching:
            builtins.len = _LEN


def _plain_type(number: object) -> type:
    return int if isinstance(number, int) else float


def _plain(number: Any) -> Any:
    if not isinstance(number, Derived):
        return number
    return int.__int__(number) if isinstance(number, int) else float.__float__(number)  # type: ignore[arg-type]


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        operands = _plain(self), _plain(other)
        result = function(*(operands[::-1] if reflected else operands))
        if type(self) is Count and function is operator.mul and type(other) is int:
            return count(result, self.total and self.total * other, self.escapes)
        if type(self) is type(other) is Count and function is operator.add:
            return count(result, None, self.escapes)
        if function is operator.mod and isinstance(result, int) and not reflected:
            remainder = Remainder(result)
            remainder.escapes = self.escapes
            return remainder
        return derived(result, self.escapes)

    return method


def _note_test(number: Any, code: CodeType) -> None:
    if not _plain(number) and is_users(code):
        number.escapes.has_tested_zero = True


def _branched(number: Derived, code: CodeType) -> None:
    if is_users(code):
        number.escapes.complain("the model branches on a count over the rows")


def _is_a_branch(
    number: Any, function: Callable[..., bool], other: float, frame: FrameType
) -> bool:
    """Whether one device might get another answer to this comparison, and act on it.

    Sizes are checked against each other, and code asks whether there are any rows to skip work.
    """
    if isinstance(number, Remainder) or isinstance(other, Derived):
        return isinstance(number, Remainder)
    if function in (operator.eq, operator.ne):
        return abs(other) > 1 and other in frame.f_code.co_consts
    # With `max(1, count)` the count itself is lost, even where it is zero.
    is_operator = frame.f_code.co_code[frame.f_lasti] == dis.opmap["COMPARE_OP"]
    flips = function(_plain(number), other) != function(math.inf, other)
    return abs(other) > 1 or (
        flips and isinstance(number, Count) and not (is_operator and other < 1)
    )


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        result, frame = function(_plain(self), _plain(other)), sys._getframe(1)
        _note_test(self, frame.f_code)
        if _is_a_branch(self, function, other, frame):
            total = getattr(self, "total", None)
            if total is None or function(total, other) != result:
                _branched(self, frame.f_code)
        return result

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Derived, f"__{_name}__", _arithmetic(getattr(operator, _name), reflected=False))
    setattr(Derived, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Derived, f"__{_name}__", _comparison(getattr(operator, _name)))
Derived.__hash__ = lambda self: hash(_plain(self))  # type: ignore[method-assign]
