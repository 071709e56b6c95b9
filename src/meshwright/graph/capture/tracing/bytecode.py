"""What each line of a function can read and write, worked out from its bytecode.

The analysis follows the top of the stack through the instructions that it knows. Any other
instruction is taken to use all that is on the stack in every possible way, and to leave unknown
values there. So an instruction of a newer Python makes the result coarser, but not wrong.
"""

from __future__ import annotations

import dis
from bisect import bisect_left
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple


class Expr(NamedTuple):
    """An expression or a statement. `evaluation.Evaluator` has a method for each kind."""

    kind: str
    detail: Any = None
    operands: tuple[Expr, ...] = ()


_UNKNOWN = Expr("unknown")
_IDLE = {"NOP", "RESUME", "PRECALL", "PUSH_NULL", "EXTENDED_ARG", "KW_NAMES", "NOT_TAKEN"}
_LOCAL_LOADS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF"}
_BUILDERS = {"BUILD_TUPLE", "BUILD_LIST", "BUILD_SET", "BUILD_SLICE"}
# The results of these calls can be worked out without running anything.
_TRANSPARENT = {"getattr", "get", "super", "type", "vars", "str", "globals", "__getattribute__"}


class _Step(NamedTuple):
    op: str
    argument: Any
    text: str
    offset: int
    line: int | None
    is_jump: bool
    is_jump_target: bool


class Lines(dict[int, list[Expr]]):
    """By the offset at which a line starts: the statements that can run until the next starts."""

    def __init__(self, code: CodeType) -> None:
        self._steps = _steps(code)
        self._offsets = [step.offset for step in self._steps]
        self._statements = _statements(self._steps)

    def __missing__(self, offset: int) -> list[Expr]:
        start = bisect_left(self._offsets, offset)
        reached, waiting = set(), [start]
        while waiting:
            index = waiting.pop()
            if index < len(self._steps) and index not in reached:
                step = self._steps[index]
                if step.line in (None, self._steps[start].line):
                    reached.add(index)
                    waiting.append(index + 1)
                    waiting += [bisect_left(self._offsets, step.argument)] if step.is_jump else []
        self[offset] = [each for index in sorted(reached) for each in self._statements[index]]
        return self[offset]


lines_of = lru_cache(maxsize=4096)(Lines)


def _steps(code: CodeType) -> list[_Step]:
    steps = []
    for each in dis.get_instructions(code):
        parts = [(each.opname, each.argval)]
        if each.opname.count("_FAST") == 2:  # two instructions in one
            first = "STORE_FAST" if each.opname.startswith("STORE") else "LOAD_FAST"
            second = "STORE_FAST" if each.opname.endswith("STORE_FAST") else "LOAD_FAST"
            parts = list(zip((first, second), each.argval))
        elif each.opname == "FORMAT_VALUE" and not each.arg:
            parts = [("FORMAT_SIMPLE", None)]
        line = each.positions.lineno if each.positions else None
        place = each.offset, line, each.opcode in dis.hasjrel, each.is_jump_target
        steps += [_Step(op, argument, each.argrepr, *place) for op, argument in parts]
    return steps


def _statements(steps: list[_Step]) -> list[list[Expr]]:
    """List the statements that each step completes."""
    # Statements are evaluated as their line starts. That is too early for a variable that the line
    # stores and then loads, so its value counts as unknown.
    stored, early = set(), set()
    for index, step in enumerate(steps):
        if step.op in ("STORE_FAST", "STORE_DEREF"):
            stored.add((step.line, step.argument))
        elif step.op in _LOCAL_LOADS and (step.line, step.argument) in stored:
            early.add((step.line, step.argument))
            steps[index] = step._replace(op="LOAD_UNKNOWN")
    stack, statements = _Stack(early), []
    for step in steps:
        if step.is_jump_target:
            stack.flush()
        stack.statements = []
        statements.append(stack.statements)
        stack.run(step)
    return statements


class _Stack:
    """The known top of the interpreter's stack, without the empty slots that calls use."""

    def __init__(self, early: set[tuple[int | None, str]]) -> None:
        self.statements: list[Expr] = []
        self._top: list[Expr] = []
        self._early = early

    def flush(self) -> None:
        self._emit("use", *self._pop(len(self._top)))

    def run(self, step: _Step) -> None:
        op, argument, push, pop = step.op, step.argument, self._top.append, self._pop
        if op in _IDLE:
            pass
        elif op in _LOCAL_LOADS:
            push(Expr("local", argument))
        elif op == "LOAD_UNKNOWN":
            push(_UNKNOWN)
        elif op in ("LOAD_CONST", "LOAD_SMALL_INT"):
            push(Expr("constant", argument))
        elif op == "LOAD_GLOBAL":
            push(Expr("variable", argument))
        elif op == "LOAD_NAME":
            push(Expr("name", argument))
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            push(Expr("attribute", argument, pop(1)))
        elif op == "LOAD_SUPER_ATTR":
            push(Expr("attribute", argument, (Expr("call", None, pop(3)),)))
        elif op == "BINARY_SUBSCR" or (op == "BINARY_OP" and step.text == "[]"):
            push(Expr("item", None, pop(2)))
        elif op == "BINARY_OP":
            self._compute(Expr("operation", step.text, pop(2)))
        elif op in ("FORMAT_SIMPLE", "BUILD_STRING"):
            push(Expr("text", None, pop(argument or 1)))
        elif op in ("CALL", "CALL_KW"):
            operands = pop(argument + 1 + (op == "CALL_KW"))[: argument + 1]
            self._call(Expr("call", None, operands))
        elif op in ("CONTAINS_OP", "IS_OP", "COMPARE_OP"):
            self._emit({"CONTAINS_OP": "contains", "IS_OP": "look"}.get(op, "use"), *pop(2))
            push(_UNKNOWN)
        elif op in _BUILDERS:
            self._emit("use", *pop(argument))
            push(_UNKNOWN)
        elif op == "MATCH_CLASS":  # it reads attributes by names that the class lists
            self._emit("use", Expr("constant", vars), *pop(3))
            self.flush()
        elif op == "COPY":
            operands = pop(argument)
            self._top += (*operands, operands[0])
        elif op == "SWAP":
            first, *between, last = pop(argument)
            self._top += (last, *between, first)
        elif op == "IMPORT_NAME":
            self._top += [Expr("imported", argument, pop(2))]
        elif op == "IMPORT_FROM":
            (module,) = pop(1)
            self._top += (module, Expr("attribute", argument, (module,)))
        elif not self._store(op, argument, step.line):
            if op.startswith("POP_JUMP") and op.endswith("_NONE"):
                self._emit("look", *pop(1))
            self.flush()

    def _store(self, op: str, name: Any, line: int | None) -> bool:
        if op in ("STORE_FAST", "STORE_DEREF"):
            self._emit("use" if (line, name) in self._early else "look", *self._pop(1))
            if op == "STORE_DEREF":
                self.statements.append(Expr("write_cell", name))
            return True
        if op in ("STORE_ATTR", "DELETE_ATTR"):
            target = Expr("attribute", name, self._pop(1))
        elif op in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            target = Expr("item", None, self._pop(2))
        elif op in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            target = Expr("variable", name)
        else:
            return False
        if op.startswith("STORE"):
            self._emit("use", *self._pop(1))
        self._emit("write", target)
        return True

    def _call(self, call: Expr) -> None:
        callee = call.operands[0]
        if callee.kind != "constant" and callee.detail in _TRANSPARENT:
            self._compute(call)
        else:
            self._emit("use", call)
            self._top.append(Expr("result", None, (callee,)))

    def _compute(self, expr: Expr) -> None:
        """Push an expression that may have effects, and so must be evaluated even if unused."""
        self._emit("look", expr)
        self._top.append(expr)

    def _pop(self, count: int) -> tuple[Expr, ...]:
        known = min(count, len(self._top))
        taken = [self._top.pop() for _ in range(known)]
        return (_UNKNOWN,) * (count - known) + tuple(reversed(taken))

    def _emit(self, kind: str, *operands: Expr) -> None:
        if any(operand.kind not in ("constant", "unknown", "result") for operand in operands):
            self.statements.append(Expr(kind, None, operands))
