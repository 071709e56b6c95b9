"""Where every op on a `ShardedTensor` arrives. It is planned once for each kind of arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from meshwright._torch import OpOverload, composite_kernel, op_schema
from meshwright.rules.invocation import REGISTRY, on_change
from meshwright.rules.operands import substitute
from meshwright.tensor import fallback, foreach, special, views, weights, writes
from meshwright.tensor.gradients import watch
from meshwright.tensor.memory import Mirror
from meshwright.tensor.reduced import recalled
from meshwright.tensor.request import Args, Kwargs, MeshesDiffer, OpRequest, Runner
from meshwright.tensor.sharded import ShardedTensor
from meshwright.tensor.step import PlannedOp, fitting_rule

aten = torch.ops.aten
Handler = Callable[[OpOverload, Args, Kwargs], Any]

MAX_RUNNERS = 1 << 14
_runners: dict[tuple[Any, ...], Runner] = {}
# By the op's id, as its own hash is a Python call. The entry keeps the op, and so the id, alive.
_handlers: dict[int, tuple[Handler | None, OpOverload]] = {}
_NO_KWARGS: dict[str, Any] = {}
on_change += _runners.clear, _handlers.clear


def dispatch(cls: type, op: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or _NO_KWARGS
    for value in args:
        if type(value) is ShardedTensor:
            if value._is_weight:
                return weights.dispatch(_dispatch, op, args, kwargs)
        elif type(value) is list and any(getattr(each, "_is_weight", False) for each in value):
            return weights.dispatch(_dispatch, op, args, kwargs)
    return _dispatch(op, args, kwargs)


def _dispatch(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    name = id(op)
    handler, _ = _handlers.get(name) or _handlers.setdefault(name, (_handler_for(op), op))
    if handler is not None:
        return handler(op, args, kwargs)
    key: list[Any] = [name, False]  # the flag: some partial tensor remembers its total
    tensors: list[torch.Tensor] = []
    _scan(args, key, tensors)
    if kwargs:
        key += kwargs
        _scan(kwargs.values(), key, tensors)
    runner = _runners.get(tuple(key)) or _runner_for(op, args, kwargs, key)
    if key[1] and isinstance(runner, PlannedOp | views.PlannedView):
        return _dispatch(op, *substitute(args, kwargs, ShardedTensor, recalled))
    return runner(tensors, args, kwargs)


def _scan(values: Any, key: list[Any], tensors: list[torch.Tensor]) -> None:
    """Add the values to the cache key, collect their tensors, and make those ready for an op."""
    for value in values:
        kind = type(value)
        if kind is ShardedTensor:
            key.append(value._spec)
            tensors.append(value)
            if type(value._memory) is Mirror:
                value._memory.refresh()
            if value._reduced is not None:
                key[1] = True
            if not value._watched and value.requires_grad:
                watch(value)
        elif kind is list or kind is tuple:
            key += list, len(value)
            _scan(value, key, tensors)
        elif kind is int:
            key.append(value)
        elif kind is float:
            key += float, value.hex()  # -0.0 is not 0.0, and NaN is NaN
        elif isinstance(value, torch.Tensor):
            key += value.shape, value.dtype, value.device, value.layout
            key.append(value.layout is torch.strided and value.stride())
            tensors.append(value)
            if value.requires_grad:
                watch(value)
        else:
            key += kind, None if kind is torch.Generator else value


def _runner_for(op: OpOverload, args: Args, kwargs: Kwargs, key: list[Any]) -> Runner:
    # Learning rates and the like change at every step; most elementwise ops do not care.
    general = tuple([part for before, part in zip([None, *key], key) if before is not float])
    if (runner := _runners.get(general)) is not None:
        return runner
    try:
        runner = plan(OpRequest.of(op, args, kwargs))
    except MeshesDiffer:
        if (across := weights.across_stages(op, args, kwargs)) is None:
            raise
        return across  # not kept, as these meshes may be no stages in another job
    if len(_runners) >= MAX_RUNNERS:
        _runners.clear()
    is_general = torch.Tag.pointwise in op.tags and getattr(runner, "any_scalars", False)
    _runners[general if is_general else tuple(key)] = runner
    return runner


def plan(request: OpRequest) -> Runner:
    op = request.op
    if (runner := special.plan(request)) is not None:
        return runner
    if op_schema(op).is_mutable:
        return writes.plan_write(request)
    if not request.dense:
        return fallback.plan_whole(request)
    rule = fitting_rule(request)
    if op is aten.as_strided.default:
        return views.plan_as_strided(request)
    if op.is_view or (rule is not None and rule.view):
        return views.PlannedView(request, rule)
    return PlannedOp(request, rule) if rule else fallback.plan_without_rule(request)


def _handler_for(op: OpOverload) -> Handler | None:
    """What takes over every call of this op, without a plan."""
    name = op.overloadpacket.__name__
    if op in special.HANDLERS:
        return special.HANDLERS[op]
    if op in (aten.detach.default, aten.alias.default):
        return views.alias
    if op is aten._foreach_norm.Scalar:
        return foreach.norms
    if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
        return foreach.unscale
    if op.namespace == "aten" and name.startswith("_foreach_"):
        return foreach.foreach
    if name in ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"):
        return foreach.fused_step
    if op.name() not in REGISTRY and (kernel := composite_kernel(op)) is not None:
        return lambda _, args, kwargs: kernel(*args, **kwargs)
    return writes.change_shape if torch.Tag.inplace_view in op.tags else None
