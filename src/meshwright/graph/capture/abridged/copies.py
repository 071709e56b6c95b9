"""Running two layers of each kind, and copying the second one's ops for all the others.

The copies' Python does not run, so nothing shows that it would do the same. Such a graph can be
priced, but never stands in for the model.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.graph.capture.observer import ObservedRecorder
from meshwright.graph.graph import Graph, Node, Value, ancestors
from meshwright.graph.layers import layers
from meshwright.graph.structure import Structure, flatten

# Attributes that only say which layer this is.
_POSITION = re.compile(r"idx|index|(layer|block)_(id|num|number)$")
_ATOMS = (bool, int, str, type(None), torch.dtype)


@dataclass(eq=False)
class _Original:
    """A call of a layer that really ran."""

    name: str
    # The call's tensors, then the layer's parameters and buffers.
    given: list[Tensor]
    sources: list[Value]
    results: list[Tensor]
    outputs: list[Value]
    structure: Structure
    nodes: list[Node]
    # By the results that get a gradient: backward's ops, their tangents and their gradients.
    backward: dict[tuple[int, ...], tuple[list[Node], list[Value], list[Value | None]]] = field(
        default_factory=dict
    )


class LayerCopies:
    """Stands between a model and its layers' `forward` during one trace."""

    def __init__(self, model: nn.Module, recorder: ObservedRecorder) -> None:
        self._recorder, self._layers = recorder, layers(model)
        uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        self._tied = {
            name
            for name, layer in self._layers.items()
            if any(uses[id(parameter)] > 1 for parameter in layer.parameters())
        }
        self._first: dict[Hashable, Hashable] = {}
        self._originals: dict[Hashable, _Original | None] = {}
        # What an original computes from its weights and does not return, with that layer's ops.
        self._private: dict[Value, frozenset[Node]] = {}

    def call(self, name: str, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        layer = self._layers[name]
        # A copy saves nothing, so checkpointing would not repeat it.
        checkpointed = _torch.has_saved_tensor_hooks() or not torch.is_grad_enabled()
        if name in self._tied or checkpointed or _torch.in_backward():
            return run(args, kwargs)
        tensors: list[Tensor] = []
        kind = _kind_of(layer), _outline((args, kwargs), tensors)
        state = [*layer.parameters(), *layer.buffers()]
        if original := self._originals.get(kind):
            return self._copy(original, name, [*tensors, *state])
        if kind in self._originals:
            return run(args, kwargs)
        # Behind an alias, backward through this layer alone stops at its inputs.
        aliases = {id(t): t.view_as(t) for t in tensors if t.requires_grad}
        args, kwargs = _swapped((args, kwargs), aliases)
        given = [*(aliases.get(id(t), t) for t in tensors), *state]
        read, nodes = self._recorder.read, self._recorder.builder.nodes
        sources, start = list(map(read, given)), len(nodes)
        returned = run(args, kwargs)
        results, structure = flatten(returned)
        found = _Original(name, given, sources, results, [*map(read, results)], structure, [])
        found.nodes = nodes[start:]
        is_pure = list(map(read, given)) == sources and _outline((args, kwargs), []) == kind[1]
        self._learn(kind, found, sources[len(tensors) :], is_pure)
        return returned

    def check(self, graph: Graph) -> None:
        """Raise if a layer passed on a value without returning it, which its copies would not."""
        ends = (graph.parameters, graph.buffers, graph.tangents)
        known = {*graph.inputs, *graph.constants, *(v for each in ends for v in each.values())}
        for node in graph.nodes:
            used = self._private.keys() & node.inputs if not node.origin.backward else ()
            if not known.issuperset(node.inputs) or any(node not in self._private[v] for v in used):
                raise LookupError(f"{node.origin.line} uses what a layer did not return")
            known.update(node.results)

    def _learn(self, kind: Hashable, call: _Original, weights: list[Value], is_pure: bool) -> None:
        """A call becomes the original if it does with its weights what the one before it did."""
        weighted, work = set(weights), []
        for node in call.nodes:
            if not weighted.isdisjoint(node.inputs):
                weighted.update(node.results)
                work.append((node.op, *(value.shape for value in node.results)))
        if kind not in self._first:
            self._first[kind] = tuple(work)
        elif is_pure and work and self._first[kind] == tuple(work) and self._is_closed(call):
            self._originals[kind] = call
            self._private |= dict.fromkeys(
                weighted - {*call.outputs, *weights}, frozenset(call.nodes)
            )
        else:
            self._originals[kind] = None

    def _is_closed(self, call: _Original) -> bool:
        """Whether all that it reads besides its arguments, such as a mask, needs no weights."""
        builder = self._recorder.builder
        inside = {*call.sources, *(value for node in call.nodes for value in node.results)}
        outside = {value for node in call.nodes for value in node.inputs} - inside
        before = (value for node in ancestors(builder.nodes, outside) for value in node.inputs)
        return not any(map(builder.is_weight, (*outside, *before)))

    def _copy(self, original: _Original, name: str, given: list[Tensor]) -> Any:
        values = dict(zip(original.sources, map(self._recorder.read, given)))
        self._append(original.nodes, values, original.name, name)
        passed_on = {id(theirs): ours for theirs, ours in zip(original.given, given)}
        made = [at for at, each in enumerate(original.results) if id(each) not in passed_on]

        def forward() -> list[Tensor]:
            pairs = ((original.results[at], original.outputs[at]) for at in made)
            return [self._recorder.standing_for(values.get(v, v), like) for like, v in pairs]

        def backward(tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
            with self._recorder.untraced():
                arrived = {at: each for at, each in zip(made, tangents) if each is not None}
                nodes, seeds, gradients = self._backward_of(original, arrived)
                values.update(zip(seeds, map(self._recorder.read, arrived.values())))
                self._append(nodes, values, original.name, name)
                return [
                    self._recorder.standing_for(values.get(value, value), like) if value else None
                    for value, like in zip(gradients, given)
                ]

        learning = [original.results[at].requires_grad for at in made]
        fresh = iter(_Copy.apply(forward, backward, learning, *given))  # type: ignore[no-untyped-call]
        results = [
            passed_on[id(r)] if id(r) in passed_on else next(fresh) for r in original.results
        ]
        return original.structure.build(results)

    def _backward_of(
        self, original: _Original, tangents: Mapping[int, Tensor]
    ) -> tuple[list[Node], list[Value], list[Value | None]]:
        """The original's backward ops, traced ahead of their turn and kept out of the graph."""
        key, recorder = tuple(tangents), self._recorder
        if key not in original.backward:
            seeds = [torch.empty_like(each) for each in tangents.values()]
            seed_values = list(map(recorder.source, seeds))
            # A tensor that is passed twice gets its gradient once.
            places = {id(t): at for at, t in enumerate(original.given) if t.requires_grad}
            gradients: list[Value | None] = [None] * len(original.given)
            with recorder.builder.aside() as nodes:
                found = torch.autograd.grad(
                    [original.results[at] for at in key],
                    [original.given[at] for at in places.values()],
                    seeds,
                    retain_graph=True,
                    allow_unused=True,
                )
                for at, gradient in zip(places.values(), found):
                    gradients[at] = None if gradient is None else recorder.read(gradient)
            original.backward[key] = nodes, seed_values, gradients
        return original.backward[key]

    def _append(
        self, nodes: Iterable[Node], values: dict[Value, Value], old: str, new: str
    ) -> None:
        for node in nodes:
            outputs = tuple([value and replace(value) for value in node.outputs])
            values.update(pair for pair in zip(node.outputs, outputs) if pair[0])  # type: ignore[misc]
            module = node.origin.module
            module = new + module[len(old) :] if f"{module}.".startswith(f"{old}.") else new
            inputs = tuple([values.get(value, value) for value in node.inputs])
            origin = node.origin._replace(module=module)
            self._recorder.builder.add(replace(node, inputs=inputs, outputs=outputs, origin=origin))


class _Copy(torch.autograd.Function):
    """A copied layer, as autograd sees it."""

    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, learning: list[bool], *_: Tensor) -> Any:
        ctx.run_backward, results = backward, forward()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(r for r, learns in zip(results, learning) if not learns))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        return None, None, None, *ctx.run_backward(tangents)


def _kind_of(layer: nn.Module) -> tuple[Any, ...]:
    """Equal for layers that are built alike. Rates and scales may differ, unless they are off."""

    def setting(value: Any) -> Any:
        if isinstance(value, float):
            return value == 0, value == 1
        if isinstance(value, tuple | list):
            return tuple(map(setting, value))
        return value if isinstance(value, _ATOMS) else type(value)

    modules = tuple(
        (
            name,
            type(module),
            *(len(vars(module)[table]) for table in _torch.CALL_HOOK_TABLES),
            *((k, setting(v)) for k, v in vars(module).items() if not _is_passed_over(k)),
        )
        for name, module in layer.named_modules()
    )
    state = (*layer.named_parameters(), *layer.named_buffers())
    return modules, tuple((name, t.shape, t.dtype, t.requires_grad) for name, t in state)


def _is_passed_over(attribute: str) -> bool:
    return attribute in _torch.HOOK_TABLES or bool(_POSITION.search(attribute))


def _outline(item: Any, tensors: list[Tensor]) -> Hashable:
    """Equal for arguments that differ only in their tensors' values. Objects count by identity."""
    if isinstance(item, Tensor):
        tensors.append(item)
        same = next(at for at, each in enumerate(tensors) if each is item)
        return item.shape, item.dtype, item.requires_grad, same
    if type(item) in (tuple, list):
        return tuple(_outline(each, tensors) for each in item)
    if type(item) is dict:
        return tuple((key, _outline(each, tensors)) for key, each in item.items())
    return item if isinstance(item, (*_ATOMS, float)) else id(item)


def _swapped(item: Any, others: Mapping[int, Tensor]) -> Any:
    """A container is rebuilt only if it has to be, since layers may share it."""
    if type(item) not in (tuple, list, dict):
        return others.get(id(item), item)
    old = list(item.values() if type(item) is dict else item)
    new = [_swapped(each, others) for each in old]
    if all(a is b for a, b in zip(old, new)):
        return item
    return dict(zip(item, new)) if type(item) is dict else type(item)(new)
