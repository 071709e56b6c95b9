"""An eager call in which each rank has its own loss, and only the gradients are combined.

This is what data and hybrid mode do. It gives one device's gradient if the loss is a mean over
rows or labels, whose count it reads from the loss's autograd graph.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from meshwright._torch import BatchNorm, gradient_shape, in_backward, is_capturing
from meshwright.comm.scalars import Scalar, if_zero, ratio, scalar, summed_over_ranks, weighted
from meshwright.graph.structure import flatten
from meshwright.train.eager.draws import OwnGenerators
from meshwright.train.eager.drift import Changes, Drift
from meshwright.train.eager.engine import Engine, Footprint, Result, raise_first
from meshwright.train.eager.module_hooks import ModuleHook
from meshwright.train.eager.no_rows import call_without_rows, step_without_rows
from meshwright.train.eager.outside import mark_weighted
from meshwright.train.eager.rendezvous import Need
from meshwright.train.inputs.share import Share, tensors_in
from meshwright.train.layerwise import mark_shards
from meshwright.train.loss import (
    autograd_nodes,
    find_loss,
    graph_signature,
    injected_gradient,
    is_divided_by,
    label_counts,
    terms_of_means,
)
from meshwright.train.setup import broadcast_in_place

_ITEMS = "num_items_in_batch"
UNCOUNTED = "the loss does not show its label count, so it is a mean over"
_MAYBE_CLAMPED = (
    "a loss of 0 over a count of 1, which may be a clamped 0, is taken for one label of"
)
_PRODUCTS = ("MmBackward0", "BmmBackward0")
_LAYERS = (*_PRODUCTS, "AddmmBackward0", "ConvolutionBackward0")


class _LossReport(NamedTuple):
    """What a rank tells the others about its loss."""

    weight: Scalar = 0.0
    """The labels or rows that it is a mean over."""
    loss: Scalar = 0.0
    unit: str | None = None
    """`labels`, `rows`, or `items` for a loss that adds over the ranks."""
    by_rows: tuple[bool, ...] = ()
    """Under `full_batch`, which outputs have one entry for each of its rows."""
    changes: Changes = {}  # noqa: RUF012  (never written to)
    rows: int | None = None
    means: tuple[int, ...] = ()
    """For a loss that is weighted by rows, the number of terms in each of its means."""
    on_device: bool = False
    """Whether its numbers were left out, and follow in a collective."""

    @property
    def message(self) -> _LossReport:
        if isinstance(self.weight, Tensor) or isinstance(self.loss, Tensor):
            return self._replace(weight=0.0, loss=0.0, on_device=True)
        return self

    @property
    def terms(self) -> tuple[Scalar, Scalar, Scalar]:
        return self.weight, weighted(self.weight, self.loss), self.loss


class LocalBatch:
    """Runs the model on this rank's rows, and weighs its loss against the other ranks'."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._context = engine, engine.context
        model = engine.model
        self._averages = engine.reducer.averages
        self.shows_global_loss = self._context._is_planned
        """Whether a training call's `loss` has the global value, or this rank's own."""
        self._warned: set[str] = set()
        self._batch_norms = [module for module in model.modules() if _norms_locally(module)]
        self._buffers_drift, self._drift = False, Drift(model, engine.store)
        self._checked_gradients = self._context.grad_accumulation_step == 1
        self._checked_pairs = False
        engine.reducer.after_commit = self._align_buffers
        if self._is_hybrid:
            model.register_state_dict_post_hook(mark_shards)
        if engine.ranks > 1:
            model.register_forward_hook(ModuleHook(self._after_direct_call), with_kwargs=True)
            for module in self._batch_norms:
                module.register_forward_pre_hook(ModuleHook(self._before_batch_norm))

    def forward(self, share: Share, footprint: Footprint) -> Result:
        engine = self._engine
        index, count = engine.data_index, len(engine.data_ranks)
        # With too few rows to go round, every rank computes them all.
        cut = (
            self._context.full_batch and torch.is_grad_enabled() and (share.rows or 0) >= count > 1
        )
        result, reports = self._run(share.part(index, count) if cut else share, footprint, cut=cut)
        output = result.output
        if reports and not self._context._is_planned:
            engine.outside_loss.after_call(output, result.loss, [report.rows for report in reports])
        if result.loss is not None and reports and (cut or self.shows_global_loss):
            tensors, structure = flatten(output)
            shown = _WithValue.apply(result.loss, result.value)  # type: ignore[no-untyped-call]
            output = structure.build([shown if each is result.loss else each for each in tensors])
            result = result._replace(loss=shown)
        if cut:
            by_rows = map(all, zip(*(report.by_rows for report in reports)))
            output = engine.for_all_rows(output, [0 if each else None for each in by_rows])
        return result._replace(output=output)

    def micro_batch(self, share: Share, footprint: Footprint) -> Result:
        return self._run(share, footprint, stepping=True)[0]

    def _run(
        self, share: Share, footprint: Footprint, stepping: bool = False, cut: bool = False
    ) -> tuple[Result, list[_LossReport]]:
        engine, error = self._engine, None
        together = engine.ranks > 1 and (torch.is_grad_enabled() or self._context._is_planned)
        output, loss, report = None, None, _LossReport()
        trains = together and torch.is_grad_enabled()
        try:
            if trains:
                self._drift.before_forward()
            output, loss, report = self._call(share, footprint, stepping, together)
            if stepping and loss is not None and not self._checked_gradients:
                self._require_scalable(loss)
            if trains and (changes := self._drift.after_forward()):
                report = report._replace(changes=changes)
        except Exception as failure:
            # In hybrid mode the others may be in the model's own collectives.
            if not together or self._is_hybrid:
                raise
            error = failure
        if not together:
            if footprint.reshard and engine.store.is_cut:
                engine.rendezvous.serve_others()
            weight = None if report.unit == "items" else report.weight
            return Result(output, loss, report.loss, weight), []
        if cut:
            by_rows = (t.shape[:1] == (share.rows,) and t is not loss for t in flatten(output)[0])
            report = report._replace(by_rows=tuple(by_rows))
        if self._is_hybrid and engine.rendezvous.course is not None:
            # Otherwise buckets would fall between the model's own collectives in differing orders.
            names = {id(state.parameter): state.name for state in engine.store.states}
            engine.rendezvous.course = graph_signature(tensors_in((output, loss)), names)
        reports, errors = zip(*engine.end_forward(report._replace(rows=share.rows).message, error))
        raise_first(errors, error)
        self._buffers_drift = True
        for name in self._drift.compare([reports[rank].changes for rank in engine.data_ranks]):
            self._warn(f"`{name}` is updated from")
            engine.replicas.explained.add(name)
        engine.expect_backward(output)
        scale, value, total = self._weigh(report, reports)
        weight = total if self._averages or total is None else report.weight
        is_known = not isinstance(scale, Tensor)
        if loss is not None and loss.requires_grad and not (is_known and scale == 1):
            loss.register_hook(partial(_scaled, scale))
        # Hybrid mode's own collectives need every rank, whatever its weight.
        skips = stepping and is_known and not scale and not self._is_hybrid
        return Result(output, None if skips else loss, value, weight, total), list(reports)

    def _call(
        self, share: Share, footprint: Footprint, stepping: bool, together: bool
    ) -> tuple[Any, Tensor | None, _LossReport]:
        engine, is_empty = self._engine, share.rows == 0 and self._engine.ranks > 1
        masks_differ = len(engine.data_ranks) > 1
        generators = OwnGenerators(engine.data_index, engine.device) if masks_differ else None
        with engine.running(footprint), generators or nullcontext():
            if share.rows == 0 and stepping:
                if is_empty and self._context.grad_accumulation_step == 1 and not self._is_hybrid:
                    step_without_rows(engine, share)
                return None, None, _LossReport()
            if is_empty:
                return *call_without_rows(engine, share), _LossReport()
            output, loss = engine.call(share, stepping)
            counts = stepping or together
            return output, loss, self._report(share, output, loss) if counts else _LossReport()

    def _require_scalable(self, loss: Tensor) -> None:
        if function := injected_gradient(loss):
            raise ValueError(
                f"{function} gives an auxiliary loss its gradient whatever the loss's own is, so "
                "each micro-batch would count it in full. Add that term to the loss, or set "
                "grad_accumulation_step=1"
            )
        self._checked_gradients = True

    def _weigh(self, own: _LossReport, reports: Any) -> tuple[Scalar, Scalar, Scalar | None]:
        """This rank's factor, the global loss, and what that is a mean over (None for a sum)."""
        units, ranks = {report.unit for report in reports}, self._engine.ranks
        if {"labels", "rows"} <= units:
            self._warn("only some ranks' losses show their label count, so each is a mean over")
        if not self._is_hybrid and _has_other_counts(reports):
            self._warn("the loss is weighted by rows, but has a mean over other counts, taken in")
        if any(report.on_device for report in reports):
            totals = summed_over_ranks(own.terms, self._engine.device, "the weight of a loss")
        else:
            totals = [sum(column) for column in zip(*(report.terms for report in reports))]
        total, weighted_losses, losses = totals
        if "items" in units:
            copies = ranks // len(self._engine.data_ranks)
            scale = (ranks / copies if self._averages else 1) * (own.unit is not None)
            return scale, losses / copies, None
        value = ratio(weighted_losses, total, math.nan)
        if not self._averages:
            return if_zero(own.weight, 0.0, 1.0), value, total
        return ratio(own.weight * ranks, total), value, total

    @property
    def _is_hybrid(self) -> bool:
        return self._context.parallel_mode == "hybrid_parallel"

    def _report(self, share: Share, output: Any, loss: Tensor | None) -> _LossReport:
        if any(module.training for module in self._batch_norms):
            self._warn("batch norm uses the statistics of")
        if getattr(output, "aux_loss", None) is not None:
            self._warn("the auxiliary loss is computed from")
        return self._describe(loss, share.rows, share.arguments[1])

    def _describe(self, loss: Tensor | None, rows: int | None, kwargs: Any) -> _LossReport:
        if loss is None:
            return _LossReport()
        if not self._checked_pairs and loss.requires_grad and rows is not None and rows > 1:
            self._checked_pairs = True
            # Two views of each row may be stacked, unless those are two ranks' gathered rows.
            sizes = (rows,) if len(self._engine.data_ranks) == 2 else (rows, 2 * rows)
            if _scores_pairs(loss, sizes):
                self._warn("the loss compares rows, as a contrastive loss does, within")
        items = kwargs.get(_ITEMS)
        if items is not None and (not loss.requires_grad or is_divided_by(loss, items)):
            return _LossReport(1, scalar(loss), "items")
        counts = label_counts(loss, rows, partial(self._warn, _MAYBE_CLAMPED))
        if len(counts) > 1:
            self._warn("the loss adds means over different labels, each taken over")
        if len(counts) == 1:
            return _LossReport(counts.pop(), scalar(loss), "labels")
        labels = kwargs.get("labels")
        are_classes = isinstance(labels, Tensor) and not labels.is_floating_point()
        if not counts and are_classes and UNCOUNTED not in self._warned and (labels == -100).any():
            self._warn(UNCOUNTED)
        means = terms_of_means(loss, rows)
        return _LossReport(
            1 if rows is None else rows, scalar(loss), "rows", rows=rows, means=means
        )

    def _is_direct(self) -> bool:
        """Whether a module is being called around the parallelised model, for training."""
        inside = self._engine.zero.is_running or in_backward() or is_capturing()
        return torch.is_grad_enabled() and not inside

    def _after_direct_call(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Weighs the loss of `model.module(...)`, in backward, since one rank may call it alone."""
        if not self._is_direct() or self._is_hybrid:
            return
        try:
            loss = find_loss(output, None, (), {})
        except ValueError:
            return
        if loss is not None and loss.requires_grad:
            rows = next((len(each) for each in tensors_in((args, kwargs)) if each.ndim), None)
            weighing = _Weighing(self, self._describe(loss, rows, kwargs))
            self._engine.rendezvous.expect(weighing)
            loss.register_hook(weighing)
            mark_weighted(loss)

    def _before_batch_norm(self, module: nn.Module, args: Any) -> None:
        if module.training and self._is_direct():
            self._buffers_drift = True
            self._warn("batch norm that is called around the model uses the statistics of")

    def _align_buffers(self) -> None:
        """Broadcasts the first rank's buffers, as DDP does, so that the ranks' do not drift."""
        if self._buffers_drift:
            self._buffers_drift = False
            buffers = [
                buffer
                for module in self._engine.store.modules
                for name, buffer in vars(module)["_buffers"].items()
                if buffer is not None and name not in vars(module)["_non_persistent_buffers_set"]
            ]
            buffers += (t for t in self._drift.drifting.values() if isinstance(t, nn.Parameter))
            broadcast_in_place(buffers, self._engine.data_ranks, "buffers")

    def _warn(self, what: str) -> None:
        parts = len(self._engine.data_ranks) * self._context.grad_accumulation_step
        # In the planned modes a call runs this way only after a warning of its own.
        told = self._context._is_planned and not self._is_direct()
        if what not in self._warned and parts > 1 and not told:
            self._warned.add(what)
            warnings.warn(
                f"In {self._context.parallel_mode} mode {what} one rank's micro-batch alone, so "
                "results differ from one device's; a call of the model in auto_parallel mode uses "
                "the global batch",
                stacklevel=2,
            )


class _Weighing:
    """A hook that gives one rank's loss its share of the global one."""

    def __init__(self, per_rank: LocalBatch, report: _LossReport) -> None:
        self._per_rank, self._report = per_rank, report

    def __call__(self, gradient: Tensor) -> Tensor:
        engine = self._per_rank._engine
        engine.reducer.join_backward()
        engine.rendezvous.arrive(self)
        reports = engine.rendezvous.ask(Need.WANTED, "the weight of a loss", self._report.message)
        if reports is None:
            return gradient
        return _scaled(self._per_rank._weigh(self._report, reports)[0], gradient)


class _WithValue(torch.autograd.Function):
    """Shows another value, and passes the gradient through."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, value: Scalar) -> Tensor:
        return torch.empty_like(tensor).fill_(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _has_other_counts(reports: Sequence[_LossReport]) -> bool:
    """Whether a mean's number of terms is neither the same on all ranks, nor in step with rows."""
    counted = [report for report in reports if report.means and report.rows]
    if len({len(report.means) for report in counted}) != 1:
        return False
    return any(
        len(set(terms)) > 1 and len({n / (r.rows or 1) for n, r in zip(terms, counted)}) > 1
        for terms in zip(*(report.means for report in counted))
    )


def _scaled(scale: Scalar, gradient: Tensor) -> Tensor:
    return (gradient * scale).to(gradient.dtype)


def _scores_pairs(loss: Tensor, sizes: tuple[int, ...]) -> bool:
    """Whether the loss ends in a product of two layers' outputs, with one score for each pair."""
    squares = [shape for size in sizes for shape in ((size, size), (1, size, size))]
    return any(
        node.name() in _PRODUCTS
        and gradient_shape(node, 0) in squares
        and all(_last_layers(operand) for operand, _ in node.next_functions)
        for node in _last_layers(loss.grad_fn)
    )


def _last_layers(start: Any) -> list[Any]:
    """The nearest layers behind a node. An autograd function may gather rows, so it hides them."""

    def passes(node: Any) -> bool:
        return node.name() not in _LAYERS and not isinstance(node, FunctionCtx)

    return [node for node in autograd_nodes([start], passes) if node.name() in _LAYERS]


def _norms_locally(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and not isinstance(module, nn.SyncBatchNorm)
