"""Ops without a rule: written in ops that have one, or else run on whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from meshwright._frames import user_line
from meshwright._torch import OpOverload, TorchDispatchMode, composite_kernel, shares_memory
from meshwright.rules.fallback import report_fallback
from meshwright.rules.operands import substitute, with_operands
from meshwright.rules.rule import Operand
from meshwright.rules.table import decomposition_for, rule_for
from meshwright.rules.variants import pure_variant
from meshwright.tensor.exchange import gathered
from meshwright.tensor.random import agreed_generator
from meshwright.tensor.request import (
    Args,
    Kwargs,
    OpRequest,
    Runner,
    generator_in,
    map_tensors,
    with_shards,
)
from meshwright.tensor.sharded import ShardedTensor, current_local, is_dense, make


def plan_without_rule(request: OpRequest) -> Runner:
    """The runner of a pure op that has no rule."""
    if request.rank not in request.mesh:
        return lambda *_: map_tensors(request.run_on_meta(), request.replicated)
    # A random op takes the same path under every layout, or its values would depend on it.
    if _is_random(request.op) or not all(spec.sharding.is_replicated for spec in request.specs):
        decomposition = decomposition_for(request.op)
        if decomposition is not None and _ends_in_rules(request, decomposition):
            return _decomposed(request, decomposition)
    return plan_whole(request)


def plan_whole(request: OpRequest) -> Runner:
    """The last resort: every rank gathers the inputs and runs the op."""

    def run(tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
        return wrap_results(request, *run_whole(request, tensors, args, kwargs))

    return run


def run_whole(
    request: OpRequest,
    tensors: Sequence[torch.Tensor],
    args: Args,
    kwargs: Kwargs,
    written: Sequence[int] = (),
) -> tuple[Any, list[torch.Tensor]]:
    """The op's plain result, and the whole inputs. Those `written` are copies, if sharded."""
    # Bad arguments also end up here. Torch's own error for them must come before any warning.
    if request.is_plausible:
        report(request)
    request.note_plain(tensors, written)
    wholes = list(tensors)
    for index, (tensor, spec) in enumerate(zip(tensors, request.specs)):
        if isinstance(tensor, ShardedTensor):
            whole = gathered(current_local(tensor), spec, request.op, copy=index in written)
            # Kernels rely on a `contiguous()` before them, and some prepare for backward only
            # if an input requires it.
            whole = whole.contiguous() if spec.strides is None else whole
            wholes[index] = whole.detach().requires_grad_(tensor.requires_grad)
    args, kwargs = with_shards(args, kwargs, wholes)
    with _same_draws(request, args, kwargs):
        result = request.op(*args, **kwargs)
    if not request.is_plausible:
        report(request)
    return result, wholes


def report(request: OpRequest) -> None:
    """Warn, or raise under `strict`, unless the inputs are whole already."""
    spread = [spec for spec in request.specs if not spec.sharding.is_replicated]
    if spread:
        report_fallback(request.op, sum(spec.nbytes for spec in spread), user_line())


def wrap_results(request: OpRequest, result: Any, inputs: Sequence[torch.Tensor]) -> Any:
    def wrapped(whole: torch.Tensor) -> torch.Tensor:
        if not is_dense(whole):
            return whole
        if whole.is_conj() or any(is_dense(t) and shares_memory(whole, t) for t in inputs):
            whole = whole.clone()
        return request.replicated(whole)

    return map_tensors(result, wrapped)


def _is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _same_draws(request: OpRequest, args: Args, kwargs: Kwargs) -> AbstractContextManager[None]:
    if not _is_random(request.op):
        return nullcontext()
    return agreed_generator(request.mesh, request.specs[0].device, generator_in(args, kwargs))


def _decomposed(request: OpRequest, decomposition: Callable[..., Any]) -> Runner:
    def run(tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
        def owned(result: torch.Tensor) -> torch.Tensor:
            # It may be an input or a view of one, or come straight from a factory.
            if not isinstance(result, ShardedTensor):
                return request.replicated(result.clone())
            local = current_local(result)
            if result._memory is None and not any(result is tensor for tensor in tensors):
                return result
            local = local.clone(memory_format=torch.contiguous_format)
            return make(local, request.output_spec(result._sharding, local.dtype, local.device))

        with _same_draws(request, args, kwargs):
            return map_tensors(decomposition(*args, **kwargs), owned)

    return run


def _ends_in_rules(request: OpRequest, decomposition: Callable[..., Any]) -> bool:
    """Try the decomposition without values: is there a rule for each op that it comes to?"""
    try:
        args, kwargs = substitute(
            request.args, request.kwargs, Operand, lambda o: request.specs[o.index].dense("meta")
        )
        with _RulesOnly(request.specs[0].device):
            return decomposition(*args, **kwargs) is not NotImplemented
    except Exception:  # it needs values, or the op will refuse these arguments in its own words
        return False


class _RulesOnly(TorchDispatchMode):
    """Raises at the first op that neither has a rule nor decomposes."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        pure = pure_variant(op)
        abstract = substitute(
            *with_operands(args, kwargs), Operand, lambda each: replace(each, device=self.device)
        )
        on_inputs = any(isinstance(each, torch.Tensor | list) for each in args)
        if not on_inputs or (pure is not None and rule_for(pure, *abstract) is not None):
            return op(*args, **kwargs)
        deeper = composite_kernel(op) or (None if op.is_view else decomposition_for(op))
        if deeper is None:
            raise NotImplementedError(op)
        with self:
            return deeper(*args, **kwargs)
