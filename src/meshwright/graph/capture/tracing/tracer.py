"""Following the Python code of a forward pass, line by line, to see what it reads and writes.

Dynamo finds its guards by interpreting all of the code, and gives up on what it does not know.
Here the real interpreter runs the code, and only the reads are worked out beside it.
"""

from __future__ import annotations

import inspect
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from meshwright import _torch
from meshwright.graph.capture.tracing import state
from meshwright.graph.capture.tracing.bytecode import lines_of
from meshwright.graph.capture.tracing.evaluation import Evaluator
from meshwright.graph.capture.tracing.getters import is_python_getter
from meshwright.graph.capture.tracing.objects import inside
from meshwright.graph.capture.tracing.owners import (
    STANDARD_LIBRARY,
    TORCH,
    Owner,
    file_owner,
    is_meshwrights,
)
from meshwright.graph.capture.tracing.reads import Reads
from meshwright.graph.capture.tracing.state import MISSING
from meshwright.graph.graph import CaptureError

# Nothing that happens in these, or in what they call, is part of the model.
_UNRELATED = (
    "<frozen importlib",
    "<frozen abc",
    *(STANDARD_LIBRARY + name for name in ("logging", "importlib", "warnings", "_py_warnings")),
    *(STANDARD_LIBRARY + name for name in ("inspect", "typing", "traceback", "linecache")),
    *(STANDARD_LIBRARY + name for name in ("re" + os.sep, "abc.py")),
    *(os.path.join(TORCH, *path) for path in _torch.TRACING_INTERNALS),
)
_CAPTURE = os.path.dirname(os.path.dirname(__file__))
# These surround every op, and only pass calls on. Their lines need no tracing.
_DISPATCH = frozenset(
    {__file__, os.path.join(_CAPTURE, "observer.py")}
    | {
        os.path.join(_CAPTURE, "abridged", f"{name}.py")
        for name in ("abridging", "copies", "loops")
    }
    | {os.path.join(TORCH, *path) for path in _torch.DISPATCH_WRAPPERS}
)
# Newer Pythons rewrite each function's code again after the trace function has changed.
_SWITCHING_IS_CHEAP = sys.version_info < (3, 12)


class Tracer:
    """The trace function. It has each line evaluated just before that line runs."""

    def __init__(self, reads: Reads) -> None:
        self.evaluator = Evaluator(reads)
        # The caches of `functools` that were given a fake tensor.
        self.spoiled_caches: list[Any] = []
        # Where the model's code last started a backward pass.
        self.backward_line = ""
        self._reads = reads
        self._called: set[int] = set()
        self._skipping = self._paused = self._switched_off = False
        self._previous: Any = None
        self._trace = self._on_call

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """A debugger's or coverage's trace function is set aside while this lasts."""
        self._previous, self._skipping = sys.gettrace(), False
        sys.settrace(self._trace)
        try:
            yield
        finally:
            was_replaced = sys.gettrace() is not self._trace
            sys.settrace(self._previous)
            self.evaluator.leave()
            if was_replaced:
                self.evaluator.note("it sets a trace function, as a debugger does")

    def pause(self) -> bool:
        """Let code that is no part of the model run at full speed. Says whether to `resume`."""
        if self._paused:
            return False
        self._paused = True
        if _SWITCHING_IS_CHEAP and sys.gettrace() is self._trace:
            sys.settrace(self._previous)
            self._switched_off = True
        return True

    def resume(self) -> None:
        if self._switched_off:
            sys.settrace(self._trace)
        self._paused = self._switched_off = False

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._paused or self._skipping:
            return None
        code = frame.f_code
        if code.co_filename in _DISPATCH:
            if self._reads.functions.get(id(code)):
                self._on_function(frame)
            return None
        is_cached = id(code) in self._reads.caches or code in _torch.OP_LOOKUP_CODE
        if is_cached or _is_unrelated(code.co_filename):
            self._skipping, frame.f_trace_lines = True, False
            return self._on_skipped
        self.evaluator.enter(frame)
        if code in _torch.MODULE_CALL_CODE:
            self._on_module_call(frame.f_locals["self"])
            return None
        if code is nn.Module.__getattr__.__code__:
            if frame.f_back and frame.f_back.f_code.co_name.startswith("__getattr"):
                lookups, given = self.evaluator.lookups, frame.f_locals
                lookups.escape(lookups.registered(given["self"], given["name"]))
            return None
        if code is _READ_ENVIRONMENT and type(name := frame.f_locals["key"]) is str:
            self._reads.meet_root(os.environ, "os.environ")
            self._reads.read(type(os.environ).get, os.environ, name)
            return None
        if code is torch.autograd.backward.__code__:
            self.backward_line = self.evaluator.line()
        if not code.co_flags & inspect.CO_OPTIMIZED:  # the body of a class
            self._reads.new_classes.add(code.co_qualname)
        if code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
            self.evaluator.note("it draws random numbers from the system")
        if is_python_getter(code):
            self.evaluator.process.on_python_getter(frame)
        if self._reads.functions.get(id(code)):
            self._on_function(frame)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            try:
                if statements := lines_of(frame.f_code)[frame.f_lasti]:
                    self.evaluator.run(frame, statements)
            except CaptureError:
                raise
            except Exception as error:  # an odd object must not make the model's own line fail
                self.evaluator.note(f"what it reads cannot be followed ({error!r})")
        elif event == "return":
            self.evaluator.lookups.returned(argument)
        return self._on_line

    def _on_skipped(self, frame: FrameType, event: str, result: Any) -> Any:
        if event == "return":
            self._skipping = False
            if cache := self._reads.caches.get(id(frame.f_code)):
                if holds_tensor(result):
                    self.spoiled_caches.append(cache)
                else:  # it outlives the call, like any other result in that cache
                    self._reads.meet_root(result, f"{frame.f_code.co_name}()")
            # It may be one of the arguments, as with `typing.cast`, and no traced line shows that.
            if type(result) is not ModuleType:
                self.evaluator.lookups.escape(result)
            self.evaluator.lookups.returned(result)
        return self._on_skipped

    def _on_module_call(self, module: nn.Module) -> None:
        reads, lookups = self._reads, self.evaluator.lookups
        if id(module) in self._called or not reads.is_old(module):
            return
        self._called.add(id(module))
        lookups.attribute(module, "forward")
        if "forward" in vars(module):
            lookups.escape(vars(module)["forward"])
        for key in _torch.CALL_HOOK_TABLES:
            table = reads.read(dict.get, vars(module), key)
            reads.hook_tables[id(table)] = table
            self._meet_hooks(table)
        if len(self._called) == 1:
            for table in _torch.global_hook_tables():
                self._meet_hooks(table)

    def _meet_hooks(self, table: dict[int, Any]) -> None:
        for hook in table.values():
            if not is_meshwrights(hook):
                self._reads.meet(hook, "hook")
                self.evaluator.lookups.escape(hook)

    def _on_function(self, frame: FrameType) -> None:
        """Record the closure and the defaults of the old functions that this frame may be of."""
        code, variables = frame.f_code, frame.f_locals
        waiting = self._reads.functions[id(code)]
        for function in list(waiting):
            cells = dict(zip(code.co_freevars, function.__closure__ or ()))
            held = (state.read_slot(cell, state.CELL_CONTENTS) for cell in cells.values())
            if all(value is variables.get(name, MISSING) for name, value in zip(cells, held)):
                waiting.remove(function)
                self._read_function(function, cells)

    def _read_function(self, function: FunctionType, cells: dict[str, Any]) -> None:
        reads, code = self._reads, function.__code__
        owner = file_owner(code.co_filename)
        if owner in (Owner.MESHWRIGHT, Owner.RUNTIME):
            return reads.pass_through(function)
        reads.meet(function, function.__name__)
        for name, cell in cells.items():
            reads.meet(cell, name)
            reads.read(state.read_slot, cell, state.CELL_CONTENTS)
            self.evaluator.cells.setdefault((code, name), []).append(cell)
        if owner is Owner.USER:
            reads.read(getattr, function, "__code__")
            reads.read(getattr, function, "__defaults__")
            if defaults := reads.read(getattr, function, "__kwdefaults__"):
                reads.meet_namespace(defaults, f"{function.__name__}.__kwdefaults__")
                reads.whole[id(defaults)] = defaults


_READ_ENVIRONMENT = type(os.environ).__getitem__.__code__


@lru_cache(maxsize=4096)
def _is_unrelated(file: str) -> bool:
    return file.startswith(_UNRELATED)


def holds_tensor(value: Any, depth: int = 4) -> bool:
    if issubclass(type(value), torch.Tensor):
        return True
    if not depth or type(value) in state.ATOMS or callable(value):
        return False
    held = (*inside(value), *(state.attributes_of(value) or {}).values())
    return any(holds_tensor(member, depth - 1) for member in held)
