"""What a forward pass learns from the process and the system, whose state no copy shows.

What a getter tells becomes a guard. Any other way to that state is a side effect.
"""

from __future__ import annotations

import contextvars
import datetime
import io
import os
import threading
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch

from meshwright.graph.capture.tracing import getters
from meshwright.graph.capture.tracing.owners import TORCH, Owner, file_owner, module_owner
from meshwright.graph.capture.tracing.reads import Read, Reads
from meshwright.graph.capture.tracing.state import ATOMS, GENERATORS, MISSING, same

_CLOCKS = [
    getattr(time, name + suffix)
    for name in ("time", "perf_counter", "monotonic", "process_time", "thread_time")
    for suffix in ("", "_ns")
] + [time.localtime, time.gmtime, time.strftime, time.ctime, time.asctime]
_CLOCKS += [getattr(time, name) for name in dir(time) if name.startswith("clock_gettime")]
_CLOCKS += [vars(datetime.datetime)["now"], vars(datetime.datetime)["utcnow"]]
_CLOCKS += [vars(datetime.date)["today"]]
# The side effects of calling these functions, by their ids.
_EFFECTS = {id(clock): "it reads a clock" for clock in _CLOCKS} | {
    id(os.urandom): "it draws random numbers from the system",
}
# These count only in the user's code. The runtime and libraries call them for their own purposes.
_USERS_EFFECTS = {
    id(print): "it prints",
    id(input): "it waits for input",
    id(threading.Thread): "it starts a thread",
    id(contextvars.copy_context): "it reads all context variables",
}
_OPENERS = {id(each) for each in (open, io.FileIO, np.fromfile, torch.from_file)}
# Python's modules in C that lead to the system, and those of their functions that do not.
_SYSTEM_MODULES = frozenset(
    {"posix", "nt", "_posixsubprocess", "_posixshmem", "_socket", "_sqlite3"}
    | {"select", "fcntl", "resource", "pwd", "grp"}
)
_ONLY_TEXT = ("fspath", "_path_normpath", "_path_splitroot", "strerror")
_RANDOM_STATE = ("get_state", "getstate", "state", "clone_state", "get_offset")
_MODELS = (Owner.USER, Owner.LIBRARY)


class Process:
    """Picks out, from the calls and attributes that it is shown, those that reach such state."""

    def __init__(self, reads: Reads, line: Callable[[], str], note: Callable[..., None]) -> None:
        """`line` tells where the code is, and `note` is told of what cannot be guarded."""
        self._reads, self._line, self._note = reads, line, note
        # A library's first use of the system, and its line. It may only be setting itself up.
        self.librarys_effect: tuple[str, str] | None = None
        # The calls of getters with their lines, and what they said inside the capture.
        self._questions: list[tuple[Read, str]] = []
        self._answers: list[Any] = []

    def ask(self, getter: Any, arguments: Sequence[Any], name: str) -> None:
        """Record that the code calls a getter, which the guards will call again."""
        place = id(getter), tuple(repr(a) if type(a) in ATOMS else id(a) for a in arguments)
        if place not in self._reads.single:
            read = self._reads.single[place] = Read(getters.answer, getter, tuple(arguments), name)
            self._questions.append((read, self._line()))

    def remember_answers(self) -> None:
        self._answers = [getters.answer(q.holder, q.key, MISSING) for q, _ in self._questions]

    def compare_answers(self) -> None:
        """A capture sets the seed and some of torch's switches, so the code saw other values."""
        inside = self._answers
        self.remember_answers()
        for (read, line), old, new in zip(self._questions, inside, self._answers):
            if not same(old, new):
                self._note(f"it reads `{read.name}`, which differs in a capture", line)

    def on_function(self, frame: FrameType, function: Any, arguments: Sequence[Any] = ()) -> None:
        """The code calls this object, or hands it to code that might."""
        if id(function) in _EFFECTS:
            self._note(_EFFECTS[id(function)])
        elif id(function) in _USERS_EFFECTS and _owner(frame) is Owner.USER:
            self._note(_USERS_EFFECTS[id(function)])
        elif id(function) in _OPENERS:
            self._uses_system(_client(frame, through_torch=True), "it opens a file")  # `torch.load`
        elif getters.is_c_getter(function, arguments):
            if _client(frame) in _MODELS:
                self.ask(function, arguments, _spelled(function))
        elif _leads_to_system(function):
            self._uses_system(_client(frame), f"it uses the system, through `{_spelled(function)}`")

    def on_c_call(self, frame: FrameType, function: Any, arguments: Sequence[Any]) -> None:
        """An extension that is given nothing, or only names, must go by a state of its own."""
        module = getters.c_module(function)
        is_extension = module and module_owner(module) is not Owner.RUNTIME
        if is_extension and all(type(each) in (str, bytes) for each in arguments):
            effect = f"it calls `{_spelled(function)}`, whose state cannot be watched"
            self._uses_system(_client(frame), effect)

    def on_python_getter(self, frame: FrameType) -> None:
        """The frame is that of one of torch's or NumPy's getters, which has just been called."""
        code = frame.f_code
        if frame.f_back and _owner(frame.f_back) in _MODELS:
            getter = frame.f_globals.get(code.co_name)
            arguments = [frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]]
            if getattr(getter, "__code__", None) is code and getters.are_constants(arguments):
                self.ask(getter, arguments, _spelled(getter))

    def on_attribute(
        self, frame: FrameType, holder: Any, name: str, arguments: Sequence[Any] = ()
    ) -> None:
        """The code reads `holder.name`, and may call it with these arguments."""
        if not self._reads.is_old(holder):
            return
        kind = type(holder)
        if issubclass(kind, io.IOBase):
            self._note("it writes to a file" if name == "write" else "it uses an open file")
        elif holder is torch.default_generator and name in ("manual_seed", "seed"):
            self._note("it seeds torch's generator")
        elif name in _RANDOM_STATE and issubclass(kind, GENERATORS) and _owner(frame) in _MODELS:
            self._note("it reads the state of a random generator")
        elif getters.is_getter_method(holder, name, arguments) and _owner(frame) in _MODELS:
            self.ask(getattr(kind, name), [holder, *arguments], f"{name}()")

    def setting(self, frame: FrameType, holder: Any, name: str) -> Any:
        """The value of a setting, which is then guarded. MISSING for any other attribute."""
        if not getters.is_setting(holder, name) or _owner(frame) not in _MODELS:
            return MISSING
        try:
            value = getattr(holder, name)
        except Exception:  # the line itself will raise it, if it gets so far
            return MISSING
        if type(value) in ATOMS:
            self.ask(getattr, [holder, name], name)
        return value

    def _uses_system(self, client: Owner, effect: str) -> None:
        if client is Owner.USER:
            self._note(effect)
        elif client is Owner.LIBRARY:
            self.librarys_effect = self.librarys_effect or (effect, self._line())


def _leads_to_system(function: Any) -> bool:
    is_systems = getters.c_module(function) in _SYSTEM_MODULES
    return is_systems and not function.__name__.startswith(_ONLY_TEXT)


def _owner(frame: FrameType) -> Owner:
    return file_owner(frame.f_code.co_filename)


def _client(frame: FrameType, *, through_torch: bool = False) -> Owner:
    """For whom this frame works: `Path.exists` and `np.load` use the system for their caller.

    Torch does so to pick kernels and to find its caches, which does not change a result.
    """
    while frame.f_back and _owner(frame) is Owner.RUNTIME:
        if frame.f_code.co_filename.startswith(TORCH) and not through_torch:
            break
        frame = frame.f_back
    return _owner(frame)


def _spelled(function: Any) -> str:
    module = "os" if function.__module__ == os.name else function.__module__
    return f"{module}.{function.__name__}()"
