"""From a schedule to one rank's program: straight-line Python on plain local tensors."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch

from meshwright import _torch
from meshwright.comm import job
from meshwright.comm.trace import Label
from meshwright.graph.graph import Value
from meshwright.graph.ranges.sizes import varies
from meshwright.program import kernels
from meshwright.program.calls import Calls, Hole, MovesHole, OpHole, name_of, spell_call
from meshwright.program.expert_load import ExpertLoad, sends_tokens
from meshwright.program.memory import Memory
from meshwright.program.source import Source
from meshwright.rules.local import LocalCall
from meshwright.rules.operands import flat_outputs
from meshwright.search.problem.task import Task
from meshwright.search.schedule.resize import run_kind, slot_kind
from meshwright.search.schedule.schedule import (
    Deliver,
    Move,
    Run,
    Schedule,
    Slot,
    Start,
    Step,
    Wait,
)

_FEWEST_TO_COMPILE = 4

Tensors = list[torch.Tensor]
# (seed, given) -> each delivery, its tensor, and whether nothing else uses that memory
Delivering = Callable[[int, list[Any]], Iterator[tuple[Deliver, torch.Tensor, bool]]]


@dataclass(frozen=True)
class Program:
    """Both functions empty the lists that they are given, so that tensors die at their last use."""

    # (seed, [*parameters, *buffers, *inputs]) -> outputs, buffers' new values, saved tensors
    forward: Callable[[int, Tensors], tuple[Tensors, Tensors, Tensors]]
    # (seed, [*saved, *tangents]) -> (gradients,)
    backward: Callable[[int, Tensors], tuple[Tensors]]
    sources: tuple[Source[Hole], Source[Hole]]

    @staticmethod
    def of(sources: tuple[Source[Hole], Source[Hole]], calls: Calls) -> Program:
        """The same text serves a range of sizes, each with its own calls."""
        return Program(sources[0].build(calls.fill), sources[1].build(calls.fill), sources)

    @property
    def text(self) -> str:
        return "\n\n".join(source.text for source in self.sources)


def lower(task: Task, schedule: Schedule, rank: int) -> Program:
    graph = task.graph
    writer = _Writer(task, schedule, rank, ExpertLoad(schedule))
    given = (*graph.parameters.values(), *graph.buffers.values(), *graph.inputs)
    tangents = [schedule.sources[value] for value in graph.tangents.values()]
    outputs, gradients = list(schedule.outputs.values()), list(schedule.gradients.values())
    made_later = {*tangents, *(slot for step in schedule.backward for slot in step.writes)}
    needed = [*(slot for step in schedule.backward for slot in step.reads), *gradients]
    saved = [slot for slot in dict.fromkeys(needed) if slot not in made_later]
    forward = writer.function(
        "forward",
        [schedule.sources[value] for value in given],
        schedule.forward,
        handed_out=[outputs, list(schedule.updates.values())],
        saved=saved,
    )
    backward = writer.function("backward", [*saved, *tangents], schedule.backward, [gradients])
    return Program.of((forward, backward), writer.calls)


def lower_pass(
    task: Task,
    given: Sequence[Slot],
    steps: Sequence[Step],
    rank: int,
    arriving: Collection[Slot],
    load: ExpertLoad,
) -> Source[Hole]:
    """One pass of a pipeline, a `Delivering`. `task.mesh` is the mesh of the rank's stage.

    For a slot that is `arriving` it is given a function, which it calls just before the first use.
    """
    # Only the slots matter, and a value may arrive under several shardings.
    alone = Schedule(steps, (), {replace(slot.value): slot for slot in given}, {}, {}, {})
    writer = _Writer(task, alone, rank, load)
    return writer.function("pipeline_pass", given, steps, handed_out=[[]], arriving=arriving)


@contextmanager
def running(name: str) -> Iterator[None]:
    """Turns autocast and autograd off for a program, whose capture already has their ops."""
    with job.current().transport.span(name), _torch.autocast_off(), _torch.below_autograd():
        yield


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, contiguous and holding on to no memory but its own."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class _Writer:
    def __init__(self, task: Task, schedule: Schedule, rank: int, load: ExpertLoad) -> None:
        self._task, self._load, self.calls = task, load, Calls(task, rank)
        self._constants: Mapping[Value, torch.Tensor] = task.graph.constants
        steps = [*schedule.forward, *schedule.backward]
        self._names: dict[object, str] = {}
        self._sources = schedule.sources
        self._uses = Counter(slot for step in steps for slot in step.reads)
        self._stored_dtypes = {
            slot: task.stored(value).dtype
            for value, slot in schedule.gradients.items()
            if value in task.graph.masters or slot.value in task.widened
        }
        ends = (schedule.outputs, schedule.updates, schedule.gradients)
        self._memory = Memory(
            steps,
            schedule.sources.values(),
            [slot for end in ends for slot in end.values()],
            lambda step: kernels.allocates(self._call(step)),
        )

    def function(
        self,
        name: str,
        given: Sequence[Slot],
        steps: Sequence[Step],
        handed_out: Sequence[Sequence[Slot]],
        saved: Sequence[Slot] | None = None,
        arriving: Collection[Slot] = (),
    ) -> Source[Hole]:
        source: Source[Hole] = Source(name, ["seed", "given"])
        source.add(f"{self._list(given)} = given")
        source.add("given.clear()")
        if saved is not None:
            for value in self._task.graph.masters:
                source.add(self._cast(source, self._sources[value], value.dtype))
            for value, tensor in self._constants.items():
                source.add(f"{self._name(self._sources[value])} = {source.refer(tensor)}")
        returned = {slot for slots in (*handed_out, saved or ()) for slot in slots}
        last_use = {slot: step for step in steps for slot in (*step.reads, *step.writes)}
        last_use.update(
            (slot, step)
            for step in steps
            if isinstance(step, Wait)
            for slot in step.start.writes
            if last_use[slot] is step.start
        )
        stretches = self._stretches(steps) if self._task.demands.compile else {}
        dying: dict[Step, list[str]] = {step: [] for step in steps}
        for slot, step in last_use.items():
            if slot not in returned:
                dying[step].append(self._name(slot))
        awaited = set(arriving)
        for step in steps:
            for slot in filter(awaited.__contains__, step.reads):
                awaited.remove(slot)
                source.add(f"{self._name(slot)} = {self._name(slot)}()")
            if isinstance(step, Run) and (stretch := stretches.get(step)):
                if step is stretch[-1]:
                    source.add(self._compiled(source, stretch, dying))
                continue
            if isinstance(step, Run):
                source.add(self._run(source, step))
                if sends_tokens(step):
                    note = source.refer(partial(self._load.note, step), "note_load")
                    source.add(f"{note}({self._name(step.writes[-1])})")
            elif isinstance(step, Start):
                source.add(self._start(source, step))
            elif isinstance(step, Deliver):
                alone = self._memory.has_one_reader(step.slot)
                source.add(f"yield {source.refer(step)}, {self._name(step.slot)}, {alone}")
            else:
                source.add(f"{self._list(step.start.writes)} = {self._name(step.start)}.wait()")
                dying[step].append(self._name(step.start))
                for move in step.start.moves:
                    if self._is_widened(move) and self._uses[move.target]:
                        source.add(self._cast(source, move.target, move.target.value.dtype))
            if dying[step]:
                source.add(f"del {', '.join(dying[step])}")
        # The caller may write to what it is handed, so nothing else may share that memory.
        taken = {*self._memory.given, *map(self._memory.owner, saved or ())}
        lists = []
        for slots in handed_out:
            items = []
            for slot in slots:
                copy = torch.Tensor.clone if self._memory.owner(slot) in taken else _compact
                dtype = self._stored_dtypes.get(slot)
                cast = f".to({source.refer(dtype)})" if dtype else ""
                items.append(f"{source.refer(copy, 'own')}({self._name(slot)}{cast})")
                taken.add(self._memory.owner(slot))
            lists.append(f"[{', '.join(items)}]")
        source.add(f"return {', '.join(lists + ([] if saved is None else [self._list(saved)]))},")
        return source

    def _stretches(self, steps: Sequence[Step]) -> dict[Step, list[Run]]:
        """For each op worth compiling, the run of such ops that it is in."""

        def is_plain(step: Step) -> bool:
            # A random op's key changes at every call, and would be compiled in. So would the
            # number of rows that are routed to a rank's experts.
            if not isinstance(step, Run) or step.node.stream or step.node.rule.pairs:
                return False
            call = self._call(step)
            return call.compiles and not inspect.isgeneratorfunction(call.function)

        found: dict[Step, list[Run]] = {}
        for plain, group in groupby(steps, is_plain):
            runs = [step for step in group if plain and isinstance(step, Run)]
            if sum(not run.node.rule.view for run in runs) >= _FEWEST_TO_COMPILE:
                found.update(dict.fromkeys(runs, runs))
        return found

    def _compiled(
        self, source: Source[Hole], stretch: list[Run], dying: dict[Step, list[str]]
    ) -> str:
        made = dict.fromkeys(self._name(slot) for step in stretch for slot in step.writes)
        read = dict.fromkeys(self._name(slot) for step in stretch for slot in step.reads)
        dead = {name for step in stretch for name in dying[step]}
        inputs = [name for name in read if name not in made]
        results = f"[{', '.join(name for name in made if name not in dead)}]"
        inner: Source[Hole] = Source("stretch", inputs)
        for step in stretch:
            inner.add(self._run(inner, step, compiled=True))
        inner.add(f"return {results}")
        function = source.refer(torch.compile(inner.build(), dynamic=False), "compiled")
        freed = "".join(f"; del {name}" for name in inputs if name in dead)
        return f"{results} = {function}({', '.join(inputs)}){freed}"

    def _call(self, step: Run) -> LocalCall:
        return self.calls.call(step.node, step.strategy)

    def _run(self, source: Source[Hole], step: Run, compiled: bool = False) -> str:
        node, call, compiles = step.node, self._call(step), self._task.demands.compile
        operands, key = list(map(self._name, step.reads)), f"seed ^ {node.stream}"
        candidates = enumerate(step.reads) if kernels.writes_in_place(node.op) else ()
        spare = tuple(at for at, slot in candidates if self._memory.may_overwrite(slot, step))
        if not compiles:
            call = kernels.in_place(call, lambda operand: operand.index in spare)
        if varies(node) and not compiles:
            allocates = not node.rule.view and kernels.allocates(self._call(step))
            hole = OpHole(run_kind(step), node.origin.line, spare, allocates, step)
            arguments = ", ".join([key] * bool(node.stream) + operands)
            text = f"{source.hole(hole, name_of(call, node))}({arguments})"
        else:
            text = spell_call(source, call, node, operands, key, self._task.mesh, compiled=compiled)
        if _torch.returns_one_tensor(node.op):
            return f"{self._name(step.results[0])} = {text}"
        return f"{self._list(step.results)} = {source.refer(flat_outputs, 'flat')}({text})"

    def _start(self, source: Source[Hole], step: Start) -> str:
        cause = step.moves[0].cause
        what = str(cause.node.op) if cause.node else cause.name
        more = f" and {len(step.moves) - 1} more" * (len(step.moves) > 1)
        label = source.refer(Label(what + more, cause.origin.line))
        if any(slot.value.formula for slot in step.reads):
            kind = tuple((slot_kind(old), slot_kind(new)) for old, new, _ in step.moves)
            transfer = source.hole(MovesHole(kind, step), "transfer")
        else:
            transfer = source.refer(self.calls.transfer(step, lambda s: s.sharding), "transfer")
        donate = all(map(self._memory.has_one_reader, step.reads))
        arguments = ", ".join(
            self._name(move.source) + ".float()" * self._is_widened(move) for move in step.moves
        )
        return f"{self._name(step)} = {transfer}.start({arguments}, donate={donate}, label={label})"

    def _is_widened(self, move: Move) -> bool:
        reduces = set(move.source.sharding.partial) - set(move.target.sharding.partial)
        return bool(reduces) and move.source.value in self._task.widened

    def _cast(self, source: Source[Hole], slot: Slot, dtype: torch.dtype) -> str:
        return f"{self._name(slot)} = {self._name(slot)}.to({source.refer(dtype)})"

    def _name(self, item: object) -> str:
        return "_" if item is None else self._names.setdefault(item, f"v{len(self._names)}")

    def _list(self, slots: Sequence[Slot | None]) -> str:
        return f"[{', '.join(map(self._name, slots))}]"
