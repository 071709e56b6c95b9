"""Plain Python values that the model's code hands to torch, and which may be made of the rows.

`0.5 / x.shape[0]`, `math.log(len(x))` and `Counter(y.tolist())` keep no trace of where they came
from. So a watched call notes each such value, and a probe runs the call again on another number of
rows. A value that changes would be yet another on the global batch.
"""

from __future__ import annotations

import dis
import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import Tensor

from meshwright._frames import is_user_file
from meshwright._torch import real_tensors
from meshwright.graph.capture.tracing.owners import Owner, file_owner
from meshwright.train.eager.watch.counts import Derived, Escapes, is_users
from meshwright.train.inputs.call import checksum

DIVIDES = {"div", "truediv", "true_divide", "divide", "rdiv", "rtruediv", "idiv", "itruediv"}
SCALES = DIVIDES | {"mul", "rmul", "imul", "multiply"}
ADDS = {"add", "radd", "iadd", "sub", "rsub", "isub"}
CLAMPS = {"clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum"}
FROM_DATA = {"tensor", "as_tensor", "asarray", "scalar_tensor", "new_tensor"}
# In other functions an integer is a size, a dim or an index.
_TAKE_VALUES = SCALES | ADDS | CLAMPS | {"pow", "rpow", "lerp", "where", "linspace", "logspace"}
_END_IN_A_VALUE = {"full", "full_like", "new_full", "fill", "masked_fill", "setitem"}
_VALUE_KEYWORDS = {"alpha", "beta", "other", "value", "fill_value", "exponent", "min", "max"}
_BLANK = {"zeros", "empty", "new_zeros", "new_empty"}

Place = tuple[str, int]  # a file and a line
Seen = Mapping[Place, set[Hashable]]


class Numbers:
    def __init__(self, escapes: Escapes, given: Sequence[object], can_probe: bool) -> None:
        """`can_probe` says that the call's inputs allow another number of rows."""
        self._escapes, self.can_probe = escapes, can_probe
        self.given = list(given)
        """Those that are known to count no rows: the call's arguments, and global values."""
        self.seen: dict[Place, set[Hashable]] = defaultdict(set)
        self._counts: dict[CodeType, set[int]] = defaultdict(set)
        self._irregular: set[CodeType] = set()  # those that count what a probe may leave as it is
        self._exposed: set[CodeType] = set()
        self._suspects: set[Place] = set()

    @property
    def in_doubt(self) -> Seen:
        """What was passed by suspect lines, and by the user's if those could know the rows."""
        knows = bool(self._exposed) or any(map(is_users, self._counts))
        return {
            place: values
            for place, values in self.seen.items()
            if place in self._suspects or (knows and file_owner(place[0]) is Owner.USER)
        }

    def counted(self, count: int, frame: FrameType, is_regular: bool) -> None:
        """Note that this function has read a size that counts the rows, or a part of them."""
        self._counts[frame.f_code].add(count)
        if not is_regular:
            self._irregular.add(frame.f_code)

    def exposed(self, frame: FrameType) -> None:
        """Note that this function has taken values of this rank's rows out of their tensor."""
        if is_users(frame.f_code):
            self._exposed.add(frame.f_code)

    def is_exposed(self, frame: FrameType) -> bool:
        return frame.f_code in self._exposed

    def passed(
        self, name: str, args: Any, kwargs: Any, result: Tensor, has_rows: bool, frame: FrameType
    ) -> None:
        """Note the numbers that went into a result's values."""
        in_floats = result.is_floating_point()
        for number in _values(name, args, kwargs) if in_floats or not has_rows else ():
            if isinstance(number, Derived) and in_floats:
                self._escapes.complain(f"{name} uses a number that is made of the number of rows")
            elif frame.f_code in self._exposed and name in SCALES | ADDS:
                self._require_setting(number, frame)
            self._note(repr(number), frame)

    def made(self, name: str, result: Tensor, frame: FrameType) -> None:
        """Note the shape of a tensor that was made without any of the rows."""
        if name not in _BLANK:
            self._note(tuple(result.shape), frame)

    def from_data(self, result: Tensor, data: object = None) -> None:
        """Note a tensor that was made of a list, a number or an array."""
        frame: Any = sys._getframe(1)
        while frame.f_back and not is_user_file(frame.f_code.co_filename):
            frame = frame.f_back
        if frame.f_code in self._exposed:
            for each in data if isinstance(data, list | tuple) else [data]:
                self._require_setting(each, frame)
        if is_users(frame.f_code):
            with real_tensors():
                self._note((tuple(result.shape), checksum(result)), frame)

    def require_no_count(self, factor: float, scales_a_sum: bool, frame: FrameType) -> None:
        """Looks for a factor that is a count or its reciprocal, in libraries' code too."""
        escaped, is_float = self._escapes.numbers, isinstance(factor, float)
        if (not is_float and not escaped) or self._is_setting(factor, frame):
            return

        def is_among(counts: Iterable[float]) -> bool:
            return any(factor == n or math.isclose(factor * n, 1) for n in counts)

        code, place = frame.f_code, (frame.f_code.co_filename, frame.f_lineno)
        self.seen[place].add(repr(factor))
        is_suspect = is_float and is_among(self._counts.get(code, ()))
        can_probe = self.can_probe and code not in self._irregular
        if scales_a_sum or is_among(escaped) or (is_suspect and not can_probe):
            self._escapes.complain(f"the factor {factor} may be made of the number of rows")
        elif is_suspect:  # It may be chance, as `64**-0.5` is with 8 rows.
            self._suspects.add(place)

    def _note(self, value: Hashable, frame: FrameType) -> None:
        if is_users(frame.f_code):
            self.seen[frame.f_code.co_filename, frame.f_lineno].add(value)

    def _require_setting(self, value: object, frame: FrameType) -> None:
        if not self._is_setting(value, frame):
            self._escapes.complain("values of one rank's rows may come back from Python")

    def _is_setting(self, value: object, frame: FrameType) -> bool:
        """Whether this very number is an argument of the call, or was there before it."""
        if isinstance(value, int):  # small integers are all one object, so `is` proves nothing
            return _last_operand_is_named(frame.f_code, frame.f_lasti)
        return value is not None and any(value is each for each in (*self.given, *_settings(frame)))


def changed(first: Seen, probe: Seen) -> str | None:
    """In words, a value that changed with the number of rows."""
    for (file, line), values in first.items():
        # A loop may take fewer turns on fewer rows.
        if (others := probe.get((file, line))) and not (values <= others or others <= values):
            return f"a Python value depends on one rank's rows ({file}:{line})"
    return None


def _settings(frame: FrameType) -> Iterator[object]:
    """A function's literals, defaults and globals; its `self`'s attributes, and what they hold."""
    code, owner = frame.f_code, frame.f_locals.get("self")
    for literal in code.co_consts:
        yield from literal if isinstance(literal, tuple) else (literal,)
    yield from frame.f_globals.values()
    function = getattr(type(owner), code.co_name, None) or frame.f_globals.get(code.co_name)
    if isinstance(function, FunctionType):
        function = inspect.unwrap(function)
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for held in getattr(owner, "__dict__", {}).values():
        yield held
        yield from (held if isinstance(held, dict) else getattr(held, "__dict__", {})).values()


def _values(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[float]:
    last = len(args) - 1 if name in _END_IN_A_VALUE and not _VALUE_KEYWORDS & set(kwargs) else None
    for key, value in (*enumerate(args), *kwargs.items()):
        takes_int = name in _TAKE_VALUES or key == last or key in _VALUE_KEYWORDS
        if isinstance(value, float) or (takes_int and isinstance(value, int)):
            yield value


@lru_cache(maxsize=1024)
def _last_operand_is_named(code: CodeType, offset: int) -> bool:
    """Whether the operator or call at this offset ends in a literal, a global or an attribute."""
    names = [each.opname for each in dis.get_instructions(code) if each.offset <= offset]
    operands = [name for name in names[:-1] if name not in ("PRECALL", "KW_NAMES", "EXTENDED_ARG")]
    return operands[-1] in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_ATTR")
