"""Runs an op by its rule: move the inputs, make the local call, wrap the results."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, cast

import torch

from meshwright._torch import direct, shares_memory
from meshwright.layout.sharding import Sharding
from meshwright.rules.local import RandomKey, Site, local_call
from meshwright.rules.operands import operands_in, substitute
from meshwright.rules.rule import Dims, Operand, Rule
from meshwright.rules.table import rule_for
from meshwright.tensor.choose import choose
from meshwright.tensor.exchange import drive, label_for, moved
from meshwright.tensor.infinities import Product
from meshwright.tensor.random import next_key
from meshwright.tensor.reduced import remember
from meshwright.tensor.request import (
    Args,
    Kwargs,
    OpRequest,
    generator_in,
    map_tensors,
    tensors_in,
    with_shards,
)
from meshwright.tensor.sharded import ShardedTensor, make
from meshwright.tensor.spec import Spec, Strides, packed, strides_of


def fitting_rule(request: OpRequest) -> Rule | None:
    """The op's rule, unless the shapes contradict it; the dense op then has the right error."""
    rule = rule_for(request.op, request.args, request.kwargs)
    if rule is None or len(rule.inputs) != len(request.specs):
        return None
    shapes = (shape_of(rule, dims) for dims in rule.inputs)
    return rule if all(a == b.sharding.shape for a, b in zip(shapes, request.specs)) else None


def shape_of(rule: Rule, dims: Dims) -> tuple[int, ...]:
    return tuple([math.prod([rule.sizes[name] for name in dim]) for dim in dims])


class PlannedOp:
    """One op on inputs with given specs, planned once for the calling rank."""

    def __init__(self, request: OpRequest, rule: Rule, goal: Sharding | None = None) -> None:
        self.request, self.rule = request, rule
        specs = request.specs
        sources = [spec.sharding for spec in specs]
        itemsizes = [spec.dtype.itemsize for spec in specs]
        self.strategy = choose(rule, sources, itemsizes, goal)
        self.product = Product.of(rule, self.strategy, specs)
        if self.product and not self.product.can_look(self.strategy, specs):
            self.strategy = choose(replace(rule, linear=()), sources, itemsizes, goal)
            self.product = None
        self.outputs = [output for output in self.strategy.outputs if output is not None]
        self.moves = [
            (index, target)
            for index, (source, target) in enumerate(zip(sources, self.strategy.inputs))
            if target is not source and not (index in rule.unread and target.dims == source.dims)
        ]
        coordinate = specs[0].coordinate
        self.call = None
        if coordinate is not None:
            site = Site(self.strategy, coordinate)
            self.call = local_call(rule, site, request.op, request.args, request.kwargs)
        # Whether the local call is the op itself, with the caller's own arguments.
        self.direct = (
            self.call is not None
            and self.call.function is request.op
            and (self.call.args, self.call.kwargs) == (request.args, request.kwargs)
        )
        # If so, and no sum passes through it, the values of its scalars do not matter.
        self.any_scalars = self.direct and not any(each.partial for each in self.strategy.inputs)
        self.exchanges = self.call is not None and inspect.isgeneratorfunction(self.call.function)
        self._specs: list[Spec] = []
        # Where the shards go among the call's arguments, if nothing else needs filling in.
        self._slots: list[tuple[int, int]] | None = None
        if self.call is not None:
            self._kernel = direct(self.call.function)
            slots = [(at, a.index) for at, a in enumerate(self.call.args) if type(a) is Operand]
            if len(slots) == len(operands_in(self.call.args, self.call.kwargs)) and not rule.random:
                self._slots = slots

    def __call__(self, tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
        shards = self.inputs(tensors)
        if self.product and not self.product.is_finite(shards):
            result = self._compute_on_totals(self.product, shards, args, kwargs)
        else:
            result = self.compute(shards, args, kwargs)
        if type(result) is torch.Tensor and self._specs and result.dtype is self._specs[0].dtype:
            return make(result if self.direct else _owned(result, shards), self._specs[0])
        if type(result) is tuple and None in self.strategy.outputs:
            # Some kernels return a gradient that was not asked for.
            pairs = zip(result, self.strategy.outputs)
            result = tuple(None if o is None and torch.is_tensor(r) else r for r, o in pairs)
        if not self.direct:
            result = map_tensors(result, lambda local: _owned(local, shards))
        return self.wrap(result)

    def inputs(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The shards that the strategy asks for."""
        shards = [t._local if type(t) is ShardedTensor else t for t in tensors]
        if self.request.plain:
            self.request.note_plain(tensors, self.rule.unread)
        for index, target in self.moves:
            spec = self.request.specs[index]
            if index in self.rule.unread:
                shards[index] = shards[index].new_empty(spec.local_shape(target))
            else:
                shards[index] = moved(shards[index], spec, target, self.request.op)
                if spec.sharding.partial and target is spec.sharding.without_partial():
                    remember(cast(ShardedTensor, tensors[index]), shards[index], self.request.op)
        return shards

    def compute(self, shards: Sequence[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
        request, call = self.request, self.call
        if call is None:
            return map_tensors(request.run_on_meta(), request.stand_in)
        if self._slots is not None:
            filled = list(args if self.direct else call.args)
            for position, index in self._slots:
                filled[position] = shards[index]
            args, kwargs = filled, kwargs if self.direct else call.kwargs
        elif self.direct:
            args, kwargs = with_shards(args, kwargs, shards)
        else:
            generator = generator_in(args, kwargs)
            args, kwargs = substitute(call.args, call.kwargs, Operand, lambda o: shards[o.index])
            if self.rule.random:
                key = next_key(request.mesh, generator)
                args, kwargs = substitute(args, kwargs, RandomKey, lambda _: key)
                args, kwargs = substitute(args, kwargs, torch.Generator, lambda _: None)
        result = self._kernel(*args, **kwargs)
        if self.exchanges:
            return drive(result, request.mesh, label_for(request.op, request.specs[0]))
        return result

    def _compute_on_totals(
        self, product: Product, shards: Sequence[torch.Tensor], args: Args, kwargs: Kwargs
    ) -> Any:
        """The first rank's term is then the whole result."""
        request, spec = self.request, self.request.specs[0]
        if spec.coordinate is None:
            return self.compute(shards, args, kwargs)
        totals = drive(product.with_totals(shards), request.mesh, label_for(request.op, spec))
        result = self.compute(totals, args, kwargs)
        is_first = not any(spec.coordinate[axis] for axis in product.axes)
        return result if is_first else map_tensors(result, torch.zeros_like)

    def wrap(self, result: Any) -> Any:
        shards = tensors_in(result)
        if [shard.dtype for shard in shards] != [spec.dtype for spec in self._specs]:
            self.check(shards)
            self._specs = [
                self.request.output_spec(
                    sharding, shard.dtype, shard.device, _strides(self.request, sharding.shape)
                )
                for sharding, shard in zip(self.outputs, shards)
            ]
        specs = iter(self._specs)
        return map_tensors(result, lambda shard: make(shard, next(specs)))

    def check(self, shards: Sequence[torch.Tensor]) -> None:
        expected = [self.request.specs[0].local_shape(output) for output in self.outputs]
        found = [tuple(shard.shape) for shard in shards]
        if found != expected:
            raise RuntimeError(
                f"the sharding rule of {self.request.op} promises shards of shapes {expected} for "
                f"inputs {self.strategy.inputs}, but rank {self.request.rank} computed {found}"
            )


def _owned(result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """A local function may return a view, but the op's caller is free to write to its result."""
    if 0 in result.stride() or any(map(shares_memory, inputs, repeat(result))):
        return result.clone(memory_format=torch.contiguous_format)
    return result


def _strides(request: OpRequest, shape: tuple[int, ...]) -> Strides:
    """Elementwise ops and copies keep the order of their input's dims in memory, as in torch."""
    wanted = request.kwargs.get("memory_format")
    if wanted not in (None, torch.preserve_format):
        return strides_of(torch.empty(shape, device="meta", memory_format=wanted))
    source = next((spec for spec in request.specs if spec.sharding.shape == shape), None)
    if source is None or source.strides is None:
        return None
    name = request.op.overloadpacket.__name__
    if torch.Tag.pointwise in request.op.tags or name == "_to_copy" or name.endswith("_like"):
        return packed(shape, source.strides)
    return None
