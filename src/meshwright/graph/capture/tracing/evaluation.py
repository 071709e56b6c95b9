"""Working out, just before a line runs, which objects its expressions stand for."""

from __future__ import annotations

import builtins
import inspect
import operator
import sys
from collections.abc import Callable, Iterable
from importlib.util import resolve_name
from types import BuiltinMethodType, CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from meshwright.graph.capture.tracing import state
from meshwright.graph.capture.tracing.bytecode import Expr
from meshwright.graph.capture.tracing.getters import is_c_getter
from meshwright.graph.capture.tracing.lookups import UNKNOWN, Lookups, Super, outside_write
from meshwright.graph.capture.tracing.owners import Owner, file_owner
from meshwright.graph.capture.tracing.process import Process
from meshwright.graph.capture.tracing.reads import Reads
from meshwright.graph.capture.tracing.state import ATOMS, MISSING
from meshwright.graph.graph import CaptureError

_ATTRIBUTE_READERS = {id(getattr), id(hasattr), id(vars), id(object.__getattribute__)}
_ATTRIBUTE_READERS |= {id(dir), id(inspect.getmembers), id(inspect.getattr_static)}
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {"+": operator.add, "-": operator.sub}


class Evaluator:
    """Evaluates `Expr`s in a frame, without running any of the model's code."""

    def __init__(self, reads: Reads) -> None:
        self.lookups = Lookups(reads, self.line, self.note)
        self.process = Process(reads, self.line, self.note)
        # The first thing that the code did, other than a write, that a program would not do.
        self.effect: tuple[str, str] | None = None
        self.cells: dict[tuple[Any, str], list[CellType]] = {}
        self.frame: Any = None
        self._reads = reads
        self._locals: Any = {}
        self._owner = Owner.USER

    def enter(self, frame: FrameType) -> None:
        self.frame, self._owner = frame, file_owner(frame.f_code.co_filename)

    def leave(self) -> None:
        """A frame keeps its callers alive, and all their variables."""
        self.frame, self._locals = None, {}

    def run(self, frame: FrameType, statements: list[Expr]) -> None:
        self.enter(frame)
        self._locals = frame.f_locals
        for statement in statements:
            (self._follow if self._owner is Owner.MESHWRIGHT else self._value)(statement)

    def line(self) -> str:
        """The innermost line outside Meshwright and the runtime."""
        frame = self.frame
        while frame and file_owner(frame.f_code.co_filename) in (Owner.MESHWRIGHT, Owner.RUNTIME):
            frame = frame.f_back
        return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""

    def note(self, effect: str, line: str | None = None) -> None:
        self.effect = self.effect or (effect, self.line() if line is None else line)

    def _follow(self, expr: Expr) -> Any:
        """Meshwright's reads need no guards, but lead to the user's objects, such as `loss_fn`."""
        operands = [self._follow(operand) for operand in expr.operands]
        value = None
        if expr.kind == "local":
            value = self._locals.get(expr.detail)
        elif expr.kind == "attribute":
            value = (state.attributes_of(operands[0]) or {}).get(expr.detail)
        self._reads.pass_through(value)
        return value

    def _value(self, expr: Expr) -> Any:
        return _METHODS[expr.kind](self, expr)

    def _values(self, expr: Expr) -> list[Any]:
        return [_METHODS[operand.kind](self, operand) for operand in expr.operands]

    def _unknown(self, expr: Expr) -> Any:
        return UNKNOWN

    _result = _unknown

    def _constant(self, expr: Expr) -> Any:
        return expr.detail

    def _local(self, expr: Expr) -> Any:
        value = self._locals.get(expr.detail, UNKNOWN)
        self._reads.meet(value, expr.detail)
        return value

    def _variable(self, expr: Expr) -> Any:
        name, namespace = expr.detail, self.frame.f_globals
        if self._owner is Owner.RUNTIME:
            value = namespace.get(name, MISSING)
        else:
            self._reads.meet_namespace(namespace, "")
            value = self._reads.read(dict.get, namespace, name)
        return self._from_builtins(name) if value is MISSING else value

    def _from_builtins(self, name: str) -> Any:
        value = vars(builtins).get(name, UNKNOWN)
        # The watch of an eager call replaces `len` for a while, with one that gives the same.
        if self._owner is not Owner.RUNTIME and name != "len":
            if value is not UNKNOWN and not _is_built_in(value):
                self._reads.add_old([value])
            self._reads.meet_root(builtins, "builtins")
            self._reads.read(dict.get, vars(builtins), name)
        return value

    def _name(self, expr: Expr) -> Any:
        """Look up a name in `eval` or in a class's body, where it may be local or global."""
        is_local = self._locals is not self.frame.f_globals and expr.detail in self._locals
        return self._local(expr) if is_local else self._variable(expr)

    def _imported(self, expr: Expr) -> Any:
        level, names = self._values(expr)
        name = expr.detail if names else expr.detail.partition(".")[0]
        if type(level) is int and level and (package := self.frame.f_globals.get("__package__")):
            name = resolve_name("." * level + name, package)
        return sys.modules.get(name, UNKNOWN)

    def _attribute(self, expr: Expr) -> Any:
        (holder,) = expr.operands
        if holder.kind == "result":
            return self._get_from_result(self._value(holder.operands[0]), expr.detail)
        return self._get(self._value(holder), expr.detail)

    def _get_from_result(self, function: Any, name: str) -> Any:
        if _is_traced(function):
            return self.lookups.attribute_of_result(name)
        makes_new = type(function) is type and type(function.__new__) is not FunctionType
        if makes_new and function is not type:
            # The instance is new, but it may get the attribute from its class.
            return self.lookups.escape(self.lookups.attribute(function, name))
        return self._get(UNKNOWN, name)

    def _get(self, holder: Any, name: str, *, optional: bool = False) -> Any:
        if self._owner is Owner.RUNTIME and type(holder) is ModuleType:
            return vars(holder).get(name, UNKNOWN)
        if type(holder) is str and name in ("format", "format_map") and "." in holder:
            for field in holder.replace("}", ".").replace(":", ".").split("."):
                self.lookups.attribute(UNKNOWN, field)
        if name == "grad" and id(holder) in self._reads.fakes and self._owner is not Owner.RUNTIME:
            self.note(f"it uses `{self._reads.fakes[id(holder)].name}.grad`")
        self.process.on_attribute(self.frame, holder, name)
        if (setting := self.process.setting(self.frame, holder, name)) is not MISSING:
            return setting
        value = self.lookups.attribute(holder, name, optional=optional)
        if name in ("__next__", "send"):
            self._refuse_iterators([holder])
        return value

    def _item(self, expr: Expr) -> Any:
        return self.lookups.item(*self._values(expr))

    def _contains(self, expr: Expr) -> None:
        key, holder = self._values(expr)
        self._look_for(holder, key, "__contains__")

    def _look_for(self, holder: Any, key: Any, method: str) -> Any:
        # `sys.modules` is not watched like other dicts, since every import changes it.
        if holder is sys.modules and type(key) is str and self._owner is not Owner.RUNTIME:
            self.process.ask(operator.contains, [holder, key], f"sys.modules[{key!r}]")
        return self.lookups.item(holder, key, method)

    def _operation(self, expr: Expr) -> Any:
        left, right = values = self._values(expr)
        kinds = type(left), type(right)
        if kinds == (int, int) or (kinds == (str, str) and expr.detail == "+"):
            return _OPERATIONS[expr.detail](left, right) if expr.detail in _OPERATIONS else UNKNOWN
        return self._escape(values)

    def _text(self, expr: Expr) -> Any:
        values = self._values(expr)
        if all(type(value) in (str, int) for value in values):
            return "".join(map(str, values))
        return self._escape(values)

    def _look(self, expr: Expr) -> None:
        self._values(expr)

    def _use(self, expr: Expr) -> None:
        self._escape(self._values(expr))

    def _escape(self, values: list[Any]) -> Any:
        for index, value in enumerate(values):
            if type(value) in ATOMS or value is UNKNOWN:
                continue
            if id(value) in _ATTRIBUTE_READERS:
                # It is called with what follows it, and with a name that is not known yet.
                self.lookups.all_attributes([*values, UNKNOWN][index + 1])
            elif type(value) is MethodType and value.__func__ is getattr:
                self.lookups.all_attributes(value.__self__)
            elif type(value) is operator.attrgetter:
                self._read_paths(value.__reduce__()[1])
            else:
                self.process.on_function(self.frame, value)
                self.lookups.escape(value)
                self._refuse_iterators([value])
        return UNKNOWN

    def _refuse_iterators(self, values: Iterable[Any]) -> None:
        """Raise before an old iterator is advanced, since that could not be undone."""
        for value in values:
            if id(value) in self.lookups.iterators:
                raise CaptureError(f"it advances the iterator `{self._reads.name(value)}`")

    def _read_paths(self, paths: Any) -> None:
        for path in paths:
            if type(path) is not str:
                self.lookups.all_attributes(UNKNOWN)
            for name in path.split(".") if type(path) is str else ():
                self.lookups.attribute(UNKNOWN, name)

    def _call(self, expr: Expr) -> Any:
        callee = expr.operands[0]
        arguments = [self._value(operand) for operand in expr.operands[1:]]
        if callee.kind == "attribute" and callee.operands[0].kind != "result":
            holder = self._value(callee.operands[0])
            if callee.detail == "get" and arguments and _has_dicts_get(holder):
                self._escape(arguments[1:])
                return self._look_for(holder, arguments[0], "get")
            if callee.detail == "__setattr__" and len(arguments) > 1:
                owner = holder.instance if type(holder) is Super else holder
                self._write_attribute(*[owner, *arguments][-3:-1])
            self.process.on_attribute(self.frame, holder, callee.detail, arguments)
            function: Any = self._get(holder, callee.detail)
        else:
            function = self._value(callee)
        if type(function) is MethodType and function.__func__ is getattr:
            arguments, function = [function.__self__, *arguments], getattr
        elif type(function) in (MethodType, BuiltinMethodType):
            name = getattr(function, "__name__", "")
            self.process.on_attribute(self.frame, function.__self__, name, arguments)
        self.process.on_function(self.frame, function, arguments)
        if (result := self._builtin(function, arguments)) is not MISSING:
            return result
        if function is next and arguments and arguments[0] is UNKNOWN:
            self._refuse_iterators(self.lookups.iterators.values())
        if _is_traced(function):
            return UNKNOWN  # its frame is traced, and shows what becomes of the arguments
        if is_c_getter(function, arguments):
            return UNKNOWN
        self.process.on_c_call(self.frame, function, arguments)
        return self._escape([function, *arguments])

    def _builtin(self, function: Any, arguments: list[Any]) -> Any:
        """The result of a function that looks into objects, or MISSING for any other function."""
        first, second = [*arguments, UNKNOWN, UNKNOWN][:2]
        if function is super:
            code = self.frame.f_code
            if not arguments and code.co_argcount:
                first = self._locals.get("__class__", UNKNOWN)
                second = self._locals.get(code.co_varnames[0], UNKNOWN)
            return Super(first, second) if second is not UNKNOWN else UNKNOWN
        if function is globals:
            self._reads.meet_namespace(self.frame.f_globals, "")
            return self.frame.f_globals
        if function is locals or (function is vars and not arguments):
            for value in list(self._locals.values()):
                self.lookups.escape(value)
            return UNKNOWN
        if function is vars:
            return self._get(first, "__dict__")
        if function is dir and first is not UNKNOWN:
            # An object that forward made has what forward gave it, and what its class has.
            is_old = self._reads.is_old(first) or issubclass(type(first), (type, ModuleType))
            name = f"dir({self._reads.name(first) or type(first).__name__})"
            self.process.ask(dir, [first if is_old else type(first)], name)
            return UNKNOWN
        if id(function) in _ATTRIBUTE_READERS:
            self._escape(arguments[2:])
            if type(second) is str:
                return self._get(first, second, optional=True)
            self.lookups.all_attributes(first)
            return UNKNOWN
        if function is setattr or function is delattr:
            self._write_attribute(first, second)
            return self._escape(arguments[2:])
        if function is operator.attrgetter:
            self._read_paths(arguments)
            return UNKNOWN
        if function is type and len(arguments) == 1 and first is not UNKNOWN:
            return type(first)
        if function is str and len(arguments) == 1 and type(first) in (str, int):
            return str(first)
        return UNKNOWN if function is isinstance or function is id else MISSING

    def _write(self, expr: Expr) -> None:
        """Record a write, and a read too: programs skip it, so the value must be there already."""
        (target,) = expr.operands
        values = self._values(target)
        if target.kind == "attribute":
            self._write_attribute(values[0], target.detail)
            # A context manager such as `autocast` notes in itself what it will switch back to.
            is_entering = self._owner is Owner.RUNTIME and self.frame.f_code.co_name == "__enter__"
            if is_entering and self._reads.is_watched(values[0]):
                self._reads.ignore(state.attributes_of(values[0]), target.detail)
        elif target.kind == "item":
            self.lookups.item(values[0], values[1], "__setitem__")
            self._wrote(values[0], values[1] if type(values[1]) in (str, int) else MISSING)
        else:
            self._variable(target)
            self._wrote(self.frame.f_globals, target.detail)

    def _write_attribute(self, holder: Any, name: Any) -> None:
        if type(name) is str:
            if name == "data" and id(holder) in self._reads.tensors:
                raise outside_write(self._reads.name(holder))
            if id(holder) in self._reads.fakes and not hasattr(torch.Tensor, name):
                self.note(f"it sets `{self._reads.fakes[id(holder)].name}.{name}`")
            if holder is builtins:
                self.note(f"it sets `builtins.{name}`")
            self._get(holder, name, optional=True)
        else:
            self.lookups.all_attributes(holder)
        self._wrote(state.attributes_of(holder) or holder, name if type(name) is str else MISSING)

    def _write_cell(self, expr: Expr) -> None:
        for cell in self.cells.get((self.frame.f_code, expr.detail), ()):
            self._wrote(cell, MISSING)

    def _wrote(self, holder: Any, key: Any) -> None:
        lines = self._reads.lines
        if holder is UNKNOWN:
            lines[0, key] = self.line()
        elif self._reads.is_old(holder):
            lines[id(holder), key] = lines[id(holder), MISSING] = self.line()


def _is_traced(function: Any) -> bool:
    inner = function.__func__ if type(function) is MethodType else function
    return type(inner) is FunctionType or issubclass(type(function), nn.Module)


def _is_built_in(value: Any) -> bool:
    """Whether this is one of Python's own functions or classes, in which nothing can change."""
    return type(value) in (type, BuiltinMethodType) and value.__module__ == "builtins"


def _has_dicts_get(holder: Any) -> bool:
    return issubclass(type(holder), dict) and type(holder).get is dict.get


_EXPRESSIONS = (
    "unknown constant local variable name imported attribute item operation text call result"
)
_STATEMENTS = "look use contains write write_cell"
_METHODS = {
    kind: getattr(Evaluator, f"_{kind}") for kind in f"{_EXPRESSIONS} {_STATEMENTS}".split()
}
