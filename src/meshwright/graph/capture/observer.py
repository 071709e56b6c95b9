"""Watching one run of a model for what a graph does not show, and undoing that run."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from meshwright import _torch
from meshwright._frames import user_line
from meshwright.graph.capture.failures import refusal
from meshwright.graph.capture.guards import Guards
from meshwright.graph.capture.recorder import Recorder
from meshwright.graph.capture.tracing.lookups import outside_write
from meshwright.graph.capture.tracing.owners import Owner, file_owner
from meshwright.graph.capture.tracing.reads import Change, Reads
from meshwright.graph.capture.tracing.state import GENERATORS
from meshwright.graph.capture.tracing.tracer import Tracer, holds_tensor
from meshwright.graph.graph import CaptureError, Value

_DEVICE = torch.ops.prim.device.default


class TooManyOps(CaptureError):
    """A module loops over more steps than a graph should hold."""


class Observer:
    """Finds a run's guards and side effects. On leaving it, Python's state is as it was.

    With `keep_bookkeeping`, changes stay if libraries made all of them and none is a number or a
    tensor. `restore` then undoes those too. A library's use of the system counts as such a change.
    """

    def __init__(
        self, model: nn.Module, forward: Any, max_ops: int | None, *, keep_bookkeeping: bool
    ) -> None:
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise CaptureError(f"`{name or 'it'}` is TorchScript")
        self.side_effect: str | None = None
        self.kept_bookkeeping = False
        self._model, self._keep_bookkeeping = model, keep_bookkeeping
        self._reads = Reads(model)
        self._reads.meet_root(forward, "forward")
        self.tracer = Tracer(self._reads)
        self._process = self.tracer.evaluator.process
        self._max_ops, self._ops = max_ops, Counter[str]()
        self._literals: list[torch.Tensor] = []
        # The names of the plain tensors that these are views of, by id.
        self._views: dict[int, str] = {}
        self._learning: dict[str, bool] = {}
        self._buffers: dict[str, Value] = {}

    def __enter__(self) -> Observer:
        # What the collector runs, such as others' finalisers, would pass for the model's code.
        self._collects = gc.isenabled()
        gc.disable()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        changes: list[Change] = []
        try:
            for cache in self.tracer.spoiled_caches:
                cache.cache_clear()
            self._reads.accept_others_changes()
            if failure is None:
                changes = list(self._reads.changes())
                self._process.compare_answers()
                effect, librarys = self.tracer.evaluator.effect, self._process.librarys_effect
                self.side_effect = _describe(changes, effect or librarys)
                may_keep = self._keep_bookkeeping and bool(changes or librarys) and not effect
                self.kept_bookkeeping = may_keep and all(map(_is_bookkeeping, changes))
        finally:
            self._reads.restore(but=changes if self.kept_bookkeeping else ())
            if self._collects:
                gc.enable()

    def restore(self) -> None:
        self._reads.restore()

    def guards(self) -> Guards:
        """Guards on the present values of all that the run read."""
        lookups = self.tracer.evaluator.lookups
        # `torch.tensor([a, b])` takes the values of tensors `a` and `b` without running an op.
        used = (self._reads.tensors[key] for key in lookups.used_tensors)
        copied = {id(t) for t in used if any(_is_among(t, each) for each in self._literals)}
        return Guards(self._model, self._reads, lookups.read_tensors | copied)

    def close(self) -> None:
        self._reads.forget()
        vars(self.tracer.evaluator.lookups).clear()
        vars(self._process).clear()

    def meet_fakes(self) -> None:
        """The model now holds fakes for its parameters and buffers."""
        self._reads.meet_fakes()
        self._learning = {name: p.requires_grad for name, p in self._model.named_parameters()}

    def check_forward(self, recorder: Recorder, parameters: Mapping[str, Value]) -> None:
        """Look for what forward did to parameters and buffers that the graph does not show."""
        self._process.remember_answers()
        self._check_parameters(recorder, parameters)
        for name, parameter in self._model.named_parameters():
            if parameter.grad is not None:
                reason = f"its forward pass runs `backward()`, which adds to `{name}.grad`"
                raise CaptureError(reason, line=self.tracer.backward_line)
        self._buffers = {name: recorder.read(b) for name, b in self._model.named_buffers()}
        for name, fake in self._model.named_buffers():
            if fake.grad_fn is not None:
                line = _line_of(recorder, self._buffers[name])
                self.tracer.evaluator.note(f"it leaves a tensor with a gradient in `{name}`", line)

    def check_backward(self, recorder: Recorder, parameters: Mapping[str, Value]) -> None:
        self._process.remember_answers()
        self._check_parameters(recorder, parameters)
        for name, fake in self._model.named_buffers():
            if (value := recorder.read(fake)) is not self._buffers.get(name):
                effect = f"its backward pass changes the buffer `{name}`"
                self.tracer.evaluator.note(effect, _line_of(recorder, value))

    def _check_parameters(self, recorder: Recorder, parameters: Mapping[str, Value]) -> None:
        for name, fake in self._model.named_parameters():
            if (value := recorder.read(fake)) is not parameters.get(name):
                reason = f"it changes the parameter `{name}`"
                raise CaptureError(reason, line=_line_of(recorder, value))
            if fake.requires_grad != self._learning[name]:
                self.tracer.evaluator.note(f"it changes `{name}.requires_grad`")

    def on_failed_op(self, error: Exception, written: Sequence[Any]) -> None:
        """Raises a better error, if it knows one."""
        if reason := refusal(error):
            # This is reported only if the model catches the error and takes another way.
            self.tracer.evaluator.note(reason, user_line())
        for tensor in written if isinstance(error, CaptureError) else ():
            if name := self._outside_name(tensor):
                raise outside_write(name) from error

    def on_view(self, base: Any, view: Any) -> None:
        if name := self._outside_name(base):
            self._views[id(view)] = name

    def _outside_name(self, tensor: Any) -> str:
        return self._reads.name(tensor) or self._views.get(id(tensor), "")

    def reads_plain_values(self, op: _torch.OpOverload, args: Sequence[Any]) -> bool:
        """Whether this is `item()` or the like on plain tensors, which then get guards by value."""
        if torch.Tag.data_dependent_output not in op.tags:
            return False
        given = {id(each) for each in args if isinstance(each, torch.Tensor)}
        is_plain = given <= self._reads.tensors.keys()
        self.tracer.evaluator.lookups.read_tensors.update(given if is_plain else ())
        return is_plain

    def before_op(
        self, op: _torch.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """Gives the keyword arguments to record the op with."""
        if op is torch.ops.aten.lift_fresh.default:
            self._literals.append(args[0])
        if kwargs.get("generator") is not None:
            self.tracer.evaluator.note("it draws random numbers from a generator of its own")
            return {**kwargs, "generator": None}
        return kwargs

    def count_op(self, module: str) -> None:
        self._ops[module] += 1
        if self._max_ops is not None and self._ops[module] > self._max_ops:
            raise TooManyOps(
                f"the code of `{module or type(self._model).__name__}` runs more than "
                f"{self._max_ops} ops, as a Python loop over time steps does"
            )


class ObservedRecorder(Recorder):
    """A recorder that shows each op to an observer, and is not itself traced."""

    observer: Observer

    @contextmanager
    def untraced(self) -> Iterator[None]:
        """For work that is no part of the model."""
        was_tracing = self.observer.tracer.pause()
        try:
            yield
        finally:
            if was_tracing:
                self.observer.tracer.resume()

    def __torch_dispatch__(
        self, op: _torch.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        observer = self.observer
        if not observer.tracer.pause():  # one op is being recorded as several
            return super().__torch_dispatch__(op, types, args, kwargs)
        try:
            if op is _DEVICE and (device := _torch.fake_device(args[0])):
                return device  # three in four of all ops only ask this
            if observer.reads_plain_values(op, args):
                with _torch.real_tensors():
                    return op(*args, **(kwargs or {}))
            kwargs = observer.before_op(op, args, kwargs or {})
            result = super().__torch_dispatch__(op, types, args, kwargs)
            if op.is_view:
                observer.on_view(args[0], result)
            if op.namespace != "prim" and not self.builder.origin.backward:
                observer.count_op(self.builder.origin.module)
            return result
        except Exception as error:
            observer.on_failed_op(error, _torch.written_arguments(op, args, kwargs or {}))
            raise
        finally:
            observer.tracer.resume()


def _is_among(tensor: torch.Tensor, literal: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.numel() != 1 or tensor.is_meta:
        return False
    value = tensor.detach().to(literal).reshape(())
    return bool(value.isnan() or (literal == value).any())


def _line_of(recorder: Recorder, value: Value) -> str:
    node = recorder.builder.producers.get(value)
    return node.origin.line if node else ""


def _is_bookkeeping(change: Change) -> bool:
    by_library = file_owner(change.line.rpartition(":")[0]) is Owner.LIBRARY
    is_state = isinstance(change.holder, GENERATORS) or type(change.value) in (int, float)
    return by_library and not is_state and not holds_tensor(change.value)


def _describe(changes: list[Change], effect: tuple[str, str] | None) -> str | None:
    if effect is None and changes:
        # The user's own change says more than one that a library made on its way.
        change = min(changes, key=_is_bookkeeping)
        if isinstance(change.holder, GENERATORS):
            effect = f"it draws random numbers from `{change.name}`, not from torch", change.line
        elif holds_tensor(change.value):
            effect = f"it leaves a tensor in `{change.name}`", change.line
        else:
            effect = f"it changes `{change.name}`", change.line
    return effect and (f"{effect[0]} ({effect[1]})" if effect[1] else effect[0])
