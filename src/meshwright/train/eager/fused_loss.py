"""In eager calls, a head's logits are deferred, and a cross-entropy of them is fused with the head.

Whatever else the model does with them computes them, so a head that is wrongly taken for one costs
a few microseconds and changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from meshwright import _torch
from meshwright.graph.graph import Graph
from meshwright.graph.layers import layer_of, layers
from meshwright.graph.passes.fused_loss import with_fused_loss
from meshwright.graph.structure import flatten
from meshwright.program.deferred import VIEWS, Deferred, LazyValue
from meshwright.rules.ops.fused_loss import (
    FUSED_LOSS,
    SKIPPED,
    Squash,
    chunk_tokens,
    differentiates_early,
)
from meshwright.train.config.context import ParallelContext
from meshwright.train.eager.layers import inside_checkpoint
from meshwright.train.eager.module_hooks import ModuleHook
from meshwright.train.eager.opaque import opaque

aten = torch.ops.aten

# Below this, launching the fused op's kernels costs more than it can save.
_FEWEST_LOGITS = 1 << 20
# The autograd nodes of the ops that are deferred. An autograd function's backward is its own.
_PLAIN_NODES = {"View", "UnsafeView", "Slice", "Transpose", "Clone", "ToCopy", "Mul", "Div", "Tanh"}
_SEE_GRADIENTS = {"register_hook", "retain_grad", "grad", "backward"}


class Heads:
    """A model's widest linear modules, outside its layers."""

    def __init__(self, model: nn.Module, context: ParallelContext) -> None:
        self._asked, self._limit = context.fuse_loss, context.memory_limit
        names = layers(model)
        linear = {
            name: module
            for name, module in model.named_modules()
            if type(module).forward is nn.Linear.forward and layer_of(name, names) in (None, name)
        }
        widest = max((module.out_features for module in linear.values()), default=0)
        is_off = not self._asked and (
            self._asked is False or context.parallel_mode == "stand_alone"
        )
        self._heads = {
            name: (module, partial(self._forward, module))
            for name, module in linear.items()
            if not is_off and module.out_features == widest
        }
        self._made: list[Head] = []

    def as_it_runs(self, graph: Graph) -> Graph:
        """The graph with its loss fused if an eager call would fuse it, to estimate memory from."""
        fused = with_fused_loss(graph) if self._heads else graph
        heads = (node.origin.module for node in fused.nodes if node.op is FUSED_LOSS)
        return fused if all(name in self._heads for name in heads) else graph

    @contextmanager
    def deferring(self) -> Iterator[list[Head]]:
        """Inside, the heads defer their logits. Gives a list that collects their calls."""
        made = self._made = []
        with ExitStack() as undo:
            for module, forward in self._heads.values():
                if "forward" not in vars(module) and not _torch.has_call_hooks(module, ModuleHook):
                    vars(module)["forward"] = forward
                    undo.callback(vars(module).pop, "forward")
            try:
                yield made
            finally:
                self._made = []
                for head in made:
                    head.tensors = None

    def _forward(self, module: Any, input: Tensor) -> Tensor:  # nn.Linear's name for it
        x, weight, bias = input, module.weight, module.bias
        if torch.compiler.is_compiling() or not self._pays(x, weight) or _is_checkpointed():
            return functional.linear(x, weight, bias)
        kind = x.device.type
        if torch.is_autocast_enabled(kind) and weight.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(kind)
            x, weight = x.to(dtype), weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        if x.dtype != weight.dtype or x.device != weight.device:
            return functional.linear(x, weight, bias)  # which raises
        # The model may write to its hidden states afterwards.
        head = Head(x.clone(memory_format=torch.contiguous_format), weight, bias)
        self._made.append(head)
        return head.logits()

    def _pays(self, x: Tensor, weight: Tensor) -> bool:
        with _torch.no_function_modes():
            if any(_torch.has_python_dispatch(t) or t.layout != torch.strided for t in (x, weight)):
                return False
            classes, width = weight.shape
            if x.is_nested or x.ndim < 2 or x.shape[-1] != width or not x.is_floating_point():
                return False
            tokens = x.numel() // max(width, 1)
            crowds = bool(self._limit and 3 * 4 * tokens * classes > self._limit)
            # An evaluation's logits are usually read, and float16 takes a fourth product.
            half = torch.is_autocast_enabled(x.device.type)
            early = differentiates_early(
                torch.get_autocast_dtype(x.device.type) if half else x.dtype
            )
            large = tokens * classes >= _FEWEST_LOGITS and classes > width and 4 * tokens >= width
            pays = large and (early or tokens > 2 * chunk_tokens(width)) and torch.is_grad_enabled()
        return bool(self._asked) or pays or crowds


def handed_out(output: Any, heads: Sequence[Head]) -> Any:
    """Prepares a call's output for the caller, who may read its logits at any later time."""
    for head in heads:
        head.keep_weights()
    if all(head.was_fused for head in heads):
        return output
    tensors, structure = flatten(output)
    unused = [head for head in heads if not head.was_fused]
    plain = [t.plain() if isinstance(t, Deferred) and t.observer in unused else t for t in tensors]
    return output if all(a is b for a, b in zip(plain, tensors)) else structure.build(plain)


class Head:
    """One call of a head."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.tensors: tuple[Tensor, Tensor, Tensor | None] | None = x, weight, bias
        """While the model runs."""
        self.was_fused = False
        self.is_observed = False
        """Whether something may ask for the gradient of the logits themselves."""
        self._node: int | None = None
        with _torch.no_function_modes(), _torch.real_tensors():
            self._values = _HeadOperands([None if t is None else t.detach() for t in self.tensors])

    def logits(self) -> Tensor:
        assert self.tensors is not None
        result: Tensor = _linear(*self.tensors, self)
        return result

    def deferred(self) -> Deferred:
        x, weight, _ = self._values.tensors
        like = torch.empty((*x.shape[:-1], len(weight)), dtype=x.dtype, device="meta")
        root, self._values = LazyValue(_HeadOperands.logits, None, (self._values,)), None  # type: ignore[assignment]
        self._family = root.family
        return Deferred(root, like, x.device, self)

    def keep_weights(self) -> None:
        with _torch.no_function_modes(), _torch.real_tensors():
            for lazy in list(self._family) if self.was_fused else ():
                if lazy.parent is None and lazy.value is None:
                    lazy.args[0].copy_weights()

    def on_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.is_observed |= getattr(function, "__name__", "") in _SEE_GRADIENTS
        if function is not functional.cross_entropy or self.tensors is None or self.is_observed:
            return NotImplemented
        with _torch.below_subclass_functions():
            return self._cross_entropy(*args, **kwargs)

    def _cross_entropy(
        self,
        logits: Tensor,
        target: Tensor,
        *,
        ignore_index: int,
        reduction: str,
        label_smoothing: float,
        **others: Any,
    ) -> Any:
        assert self.tensors is not None
        x, weight, bias = self.tensors
        usual = all(each is None for each in others.values()) and 0 <= label_smoothing < 1
        if not usual or not isinstance(logits, Deferred) or logits.observer is not self:
            return NotImplemented
        if logits.ndim != 2 or (target.shape, target.dtype) != (logits.shape[:1], torch.int64):
            return NotImplemented
        if not _has_plain_backward(logits, self.tensors) or _is_checkpointed():
            return NotImplemented
        if (found := _rearranged(x, logits.lazy, len(weight))) is None:
            return NotImplemented
        dtype = logits.dtype
        if torch.is_autocast_enabled(x.device.type):
            dtype = torch.promote_types(dtype, torch.float32)
        self.was_fused = True
        ratio = label_smoothing / len(weight) / (1 - label_smoothing)
        early = reduction != "none" and differentiates_early(x.dtype) and torch.is_grad_enabled()
        options = ignore_index, ratio, *found[1], dtype
        scores, labels = _Loss.apply(logits, found[0], weight, bias, target, options, early, self)  # type: ignore[no-untyped-call]
        scores = scores * (1 - label_smoothing) if label_smoothing else scores
        # Whoever weighs the ranks' losses finds the count of labels in this op.
        return functional.nll_loss(scores, labels, ignore_index=SKIPPED, reduction=reduction)


class _HeadOperands:
    """The head's input, weight and bias, outside autograd."""

    def __init__(self, tensors: list[Any]) -> None:
        self.tensors, self._version = tensors, _torch.version(tensors[1])

    def copy_weights(self) -> None:
        self.tensors[1:] = [None if t is None else t.clone() for t in self.tensors[1:]]
        self._version = _torch.version(self.tensors[1])

    def logits(self) -> Tensor:
        if _torch.version(self.tensors[1]) != self._version:
            raise RuntimeError(
                "These logits were never computed, as the loss was fused with the model's head, "
                "and the head has changed since. Read them before the optimizer's step, or pass "
                "fuse_loss=False."
            )
        return functional.linear(*self.tensors)


def _is_checkpointed() -> bool:
    """A checkpoint runs its function again in backward, where nothing is deferred."""
    return _torch.in_backward() or inside_checkpoint()


def _has_plain_backward(logits: Tensor, given: Sequence[Tensor | None]) -> bool:
    if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in given)):
        return True
    node: Any = logits.grad_fn
    while node is not None and node.name().partition("Backward")[0] in _PLAIN_NODES:
        node = node.next_functions[0][0]
    return isinstance(getattr(node, "head", None), Head)


def _rearranged(x: Tensor, lazy: LazyValue, classes: int) -> tuple[Tensor, Squash] | None:
    """The head's input with its tokens arranged as in these logits, and what was done to them."""
    if lazy.value is not None:
        return None
    if lazy.parent is None:
        return x, Squash()
    if (found := _rearranged(x, lazy.parent, classes)) is None:
        return None
    (x, squash), op, args = found, lazy.make, lazy.args
    if op is aten._to_copy.default:
        dtype = lazy.kwargs.get("dtype") or x.dtype
        return found if torch.promote_types(x.dtype, dtype) == dtype else None
    if op in (aten.clone.default, aten.detach.default):
        return found
    if op not in VIEWS:
        after = squash.then(op, args)  # type: ignore[arg-type]
        return None if after is None else (x, after)
    if op in (aten.view.default, aten._unsafe_view.default):
        shape = torch.empty((*x.shape[:-1], classes), device="meta").view(args[0]).shape
        return (x.reshape(*shape[:-1], x.shape[-1]), squash) if shape[-1:] == (classes,) else None
    dims = args if op is aten.transpose.int else args[:1] or (0,)
    if all(dim % x.ndim != x.ndim - 1 for dim in dims):
        return op(x, *args), squash
    whole = op is aten.slice.Tensor and range(classes)[slice(*args[1:], *[None] * (4 - len(args)))]
    return found if whole == range(classes) else None


class _Linear(torch.autograd.Function):
    """A linear layer whose result is deferred. Gradients reach it only if that was read."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, head: Head) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        ctx.head = head
        return head.deferred()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        (x, weight), needs, flat = ctx.saved_tensors, ctx.needs_input_grad, grad.flatten(0, -2)
        return (
            grad @ weight if needs[0] else None,
            flat.t() @ x.flatten(0, -2) if needs[1] else None,
            flat.sum(0) if needs[2] else None,
            None,
        )


_linear = opaque(_Linear.apply)


class _Loss(torch.autograd.Function):
    """Each token's score. If `early`, all tokens that count will get the same gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        options: tuple[Any, ...],
        early: bool,
        head: Head,
    ) -> tuple[Tensor, Tensor]:
        mask = [early and needs for needs in ctx.needs_input_grad[1:4]]
        picked, total, labels, *made = FUSED_LOSS(x, weight.t(), bias, target, None, *options, mask)
        ctx.save_for_backward(x, weight, bias, target, *made)
        ctx.options, ctx.early, ctx.owner = options, early, head
        ctx.mark_non_differentiable(labels)
        return picked + options[1] * total[:, None] if options[1] else picked, labels

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        x, weight, bias, target, *made = ctx.saved_tensors
        if ctx.owner.is_observed or torch.is_grad_enabled():
            return _of_logits(grad, x, weight, bias, target, *ctx.options), *[None] * 7
        if ctx.early:
            counted = (target != ctx.options[0]).byte()
            scale = -grad[counted.argmax(0, keepdim=True)].squeeze() if len(grad) else 0
            made = [None if each is None else each * scale for each in made]
        else:
            mask = list(ctx.needs_input_grad[1:4])
            made = FUSED_LOSS(x, weight.t(), bias, target, grad, *ctx.options, mask)[3:]
        return None, *made, *[None] * 4


def _of_logits(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    smoothing: float,
    scale: float,
    cap: float | None,
    dtype: torch.dtype,
) -> Tensor:
    """The gradient of the whole logits, in ops that can be differentiated again."""
    logits = functional.linear(x, weight, bias).to(dtype) * scale
    logits = logits if cap is None else cap * logits.tanh()
    counted = (target != ignore_index)[:, None]
    slopes = smoothing - (1 + smoothing * len(weight)) * logits.softmax(1)
    slopes = slopes.scatter_add(1, target[:, None] * counted, counted.to(dtype))
    return slopes * (grad * counted)
