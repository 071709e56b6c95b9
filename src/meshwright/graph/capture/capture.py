"""Running a model once on fake tensors to get its joint graph."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from meshwright import _torch
from meshwright.graph.capture.abridged.abridging import AbridgingRecorder, shortcuts
from meshwright.graph.capture.abridged.loops import with_saved_copies
from meshwright.graph.capture.failures import explaining_failures
from meshwright.graph.capture.guards import Guards
from meshwright.graph.capture.observer import ObservedRecorder, Observer
from meshwright.graph.capture.origins import Origins
from meshwright.graph.capture.recorder import Recorder
from meshwright.graph.capture.switches import fusing_narrow_values, swapped_tensors, switched_off
from meshwright.graph.graph import CaptureError, Graph, Value
from meshwright.graph.layers import layers
from meshwright.graph.ranges.sizes import Reading
from meshwright.graph.structure import Structure, flatten

# Runs the model on these inputs; gives its output and its loss, if it has one.
Forward = Callable[[Sequence[torch.Tensor]], tuple[Any, torch.Tensor | None]]

_log = logging.getLogger("meshwright.capture")


class InputSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False

    @staticmethod
    def of(tensor: torch.Tensor) -> InputSpec:
        return InputSpec(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad)


@dataclass(frozen=True)
class Capture:
    graph: Graph
    # Rebuilds what the model returns from the graph's outputs.
    structure: Structure
    # The outputs that depend on something that requires a gradient.
    differentiable: frozenset[int]
    # The graph is right for as long as these hold.
    guards: Guards
    # Why a program cannot stand in for the model's Python. The graph still serves for planning.
    side_effect: str | None
    # The values that the model's code read, all of which follow from shapes alone.
    readings: Sequence[Reading] = ()


class StandIns(Protocol):
    """Records some of the model's calls as single ops."""

    def lifted(self) -> AbstractContextManager[None]:
        """Inside, the model is without the patches that redirect those calls."""

    def attach(self, recorder: ObservedRecorder, inputs: Sequence[torch.Tensor]) -> None: ...


def capture(
    model: nn.Module,
    forward: Forward,
    inputs: Sequence[InputSpec],
    tangents: Collection[int] | None = None,
    *,
    grad_enabled: bool = True,
    dtypes: Mapping[str, torch.dtype] | None = None,
    max_ops: int | None = None,
    symbols: _torch.Symbols | None = None,
    abridged: bool = False,
    stand_ins: StandIns | None = None,
) -> Capture:
    """Trace forward, and backward from the outputs in `tangents`.

    By default backward starts at the loss, or without one at every output. `dtypes` casts
    parameters, by name. The model is left as it was, and so is the random state.

    `max_ops` limits the forward ops that any one module runs in its own code, over all its calls
    and without its submodules', so depth does not count. Pass 2000 where the call can run eagerly
    instead: an attention layer has under 100, and a loop over time steps is stopped in a second.

    With `symbols`, sizes may be those symbols, and the graph has formulas where they went.

    An `abridged` graph can be priced but not run. Its time hardly grows with depth or length.
    """

    def trace(observer: Observer, abridged: bool = False) -> Capture:
        options = grad_enabled, dtypes or {}, observer, symbols, abridged, stand_ins
        return _trace(model, forward, inputs, tangents, *options)

    if abridged:
        try:
            with (
                shortcuts(model),
                explaining_failures(),
                closing(Observer(model, forward, max_ops, keep_bookkeeping=False)) as observer,
            ):
                return trace(observer, abridged=True)
        except CaptureError:
            raise
        except Exception as error:
            _log.info("Capturing all of the model, since its shortcuts raised %r", error)
    with explaining_failures(), ExitStack() as stack:
        observe = partial(Observer, model, forward, max_ops)
        first = stack.enter_context(closing(observe(keep_bookkeeping=True)))
        found = trace(first)
        if not first.kept_bookkeeping:
            return found
        # A library changed something. That was done once and for all if a second run changes
        # nothing and computes the same.
        with ExitStack() as undo:
            undo.callback(first.restore)
            again = trace(stack.enter_context(closing(observe(keep_bookkeeping=False))))
            if again.side_effect is None and _ops(again.graph) == _ops(found.graph):
                undo.pop_all()
                return again
        return replace(found, guards=_guards(first, stand_ins))


def _guards(observer: Observer, stand_ins: StandIns | None) -> Guards:
    with stand_ins.lifted() if stand_ins else nullcontext():
        return observer.guards()


def _ops(graph: Graph) -> list[str]:
    return [repr((node.op, node.args, node.kwargs)) for node in graph.nodes]


def _trace(
    model: nn.Module,
    forward: Forward,
    inputs: Sequence[InputSpec],
    tangents: Collection[int] | None,
    grad_enabled: bool,
    dtypes: Mapping[str, torch.dtype],
    observer: Observer,
    symbols: _torch.Symbols | None,
    abridged: bool,
    stand_ins: StandIns | None,
) -> Capture:
    origins = Origins()
    recorder = AbridgingRecorder(origins, model) if abridged else ObservedRecorder(origins, symbols)
    recorder.observer = observer
    parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    with ExitStack() as stack:
        stack.enter_context(fusing_narrow_values())
        stack.enter_context(observer)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad_enabled))
        stack.enter_context(switched_off(model))
        stack.enter_context(_torch.without_data_pointers())
        stack.enter_context(_torch.faking(symbols))
        fakes = {
            id(tensor): _fake(InputSpec.of(tensor)._replace(dtype=dtypes.get(name, tensor.dtype)))
            for name, tensor in (parameters | buffers).items()
        }
        recorder.parameters = {id(each): fakes[id(each)] for each in parameters.values()}
        fake_inputs = [_fake(spec) for spec in inputs]
        sources = {fake: recorder.source(fake) for fake in (*fakes.values(), *fake_inputs)}
        parameter_values = {name: sources[fakes[id(t)]] for name, t in parameters.items()}
        buffer_values = {name: sources[fakes[id(t)]] for name, t in buffers.items()}
        for value in parameter_values.values():
            recorder.builder.parameter(value)
        # Backward too runs on the fakes, since activation checkpointing calls modules again.
        stack.enter_context(swapped_tensors(model, fakes))
        observer.meet_fakes()
        stack.enter_context(origins.watching(model))
        if stand_ins:
            stand_ins.attach(recorder, fake_inputs)
        with recorder, observer.tracer.tracing():
            output, loss = forward(fake_inputs)
        results, structure = flatten(output)
        if loss is not None and not any(result is loss for result in results):
            results.append(loss)
        loss_index = next((i for i, result in enumerate(results) if result is loss), None)
        outputs = {index: recorder.read(result) for index, result in enumerate(results)}
        observer.check_forward(recorder, parameter_values)
        updates = _buffer_updates(model, recorder, buffer_values)
        _warn_of_written_inputs(recorder, {sources[fake]: fake for fake in fake_inputs})

        differentiable = frozenset(
            i for i, r in enumerate(results) if grad_enabled and r.requires_grad
        )
        if tangents is None:
            tangents = differentiable if loss_index is None else differentiable & {loss_index}
        seeds = (
            {i: _fake(InputSpec.of(results[i].detach())) for i in sorted(tangents)}
            if tangents
            else {}
        )
        tangent_values = {index: recorder.source(seed) for index, seed in seeds.items()}
        origins.backward = True
        gradients = {}
        if seeds:
            with recorder, _torch.autocast_off(), observer.tracer.tracing():
                torch.autograd.backward([results[index] for index in seeds], list(seeds.values()))
            observer.check_backward(recorder, parameter_values)
            found = {value: fake.grad for fake, value in sources.items() if fake.grad is not None}
            gradients = {value: recorder.read(gradient) for value, gradient in found.items()}
    graph = Graph(
        nodes=tuple(recorder.builder.nodes),
        parameters=parameter_values,
        buffers=buffer_values,
        inputs=tuple(sources[fake] for fake in fake_inputs),
        constants=recorder.builder.constants,
        outputs=outputs,
        loss=loss_index,
        tangents=tangent_values,
        gradients=gradients,
        updates=updates,
        masters={parameter_values[name]: parameters[name].dtype for name in dtypes},
        layers=frozenset(layers(model)),
    )
    graph = graph.keeping(outputs)
    if isinstance(recorder, AbridgingRecorder):
        recorder.copies.check(graph)
        graph = with_saved_copies(graph)
    python = _guards(observer, stand_ins), observer.side_effect, recorder.readings
    return Capture(graph, structure, differentiable, *python)


def _fake(spec: InputSpec) -> torch.Tensor:
    # On meta, attention would decompose; a model built there is traced as if on the CPU.
    device = "cpu" if spec.device.type == "meta" else spec.device
    return torch.empty(
        spec.shape, dtype=spec.dtype, device=device, requires_grad=spec.requires_grad
    )


def _warn_of_written_inputs(recorder: Recorder, inputs: Mapping[Value, torch.Tensor]) -> None:
    for given, fake in inputs.items():
        if (now := recorder.read(fake)) is not given:
            writer = recorder.builder.producers.get(now)
            warnings.warn(
                f"The model writes to an input of shape {given.shape} "
                f"({writer.origin.line if writer else 'in place'}). A captured program writes to a "
                "copy, so the caller's tensor may stay as it was; return the new values instead",
                stacklevel=2,
            )


def _buffer_updates(
    model: nn.Module, recorder: Recorder, buffers: dict[str, Value]
) -> dict[Value, Value]:
    updates = {}
    for name, old in buffers.items():
        new = recorder.read(model.get_buffer(name))
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise CaptureError(f"it changes the shape or dtype of the buffer `{name}`")
        if new is not old:
            updates[old] = new
    return updates
