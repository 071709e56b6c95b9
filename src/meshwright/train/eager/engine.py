"""What every way of running an eager call shares: gathering, reducing, and ending together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshwright._torch import below_subclass_functions
from meshwright.comm import job
from meshwright.comm.collectives.collectives import all_gather
from meshwright.comm.consensus import portable
from meshwright.comm.scalars import Scalar, filled, if_zero, mean, ratio
from meshwright.comm.transport.calls import CollectiveError
from meshwright.graph.structure import flatten
from meshwright.mesh.mesh import Mesh
from meshwright.train.config.context import ParallelContext
from meshwright.train.eager.drift import Replicas
from meshwright.train.eager.fused_loss import Heads, handed_out
from meshwright.train.eager.layers import Recomputation
from meshwright.train.eager.outside import OutsideLoss
from meshwright.train.eager.reducer import Reducer
from meshwright.train.eager.rendezvous import Rendezvous
from meshwright.train.eager.zero import Zero
from meshwright.train.inputs.share import Share, output_tensors
from meshwright.train.layerwise import data_ranks
from meshwright.train.loss import NO_LOSS, LossFn, find_loss
from meshwright.train.optimizers import watch_loss_fn
from meshwright.train.store import Store

_TINY = 1e-6  # a guess from a smaller weight would make later micro-batches' gradients overflow


class Footprint(NamedTuple):
    """What an eager call gives up to save memory."""

    reshard: bool = False
    recompute: str = "none"


class Result(NamedTuple):
    output: Any
    loss: Tensor | None
    """Backward from it, on all ranks, gives the gradient of the global loss."""
    value: Scalar = math.nan
    """The global loss."""
    weight: Scalar | None = 1.0
    """The labels or rows that it is a mean over, by which micro-batches count; None for a sum."""
    global_weight: Scalar | None = None
    """What `value` is a mean over, where `weight` counts this rank's labels or rows alone."""


class Unproven(Exception):
    """Run this way, the call might not give one device's result. All ranks raise it together."""


class Engine:
    """A model with the parts that gather its parameters and reduce its gradients."""

    def __init__(
        self, model: nn.Module, store: Store, context: ParallelContext, loss_fn: LossFn | None
    ) -> None:
        self.model, self.store, self.context, self.loss_fn = model, store, context, loss_fn
        rank, alone = job.rank(), context.parallel_mode == "stand_alone"
        self.ranks = 1 if alone else job.world_size()
        self.data_ranks = (rank,) if alone else data_ranks(model, rank, self.ranks)
        self.data_index = self.data_ranks.index(rank)
        self.rendezvous = Rendezvous(self.ranks)
        self.reducer = Reducer(store, context, self.rendezvous)
        self.zero = Zero(model, store, context, self.rendezvous, self.reducer)
        self.reducer.after_backward = self.zero.end_backward
        of_loss_fn = watch_loss_fn(loss_fn) if self.ranks > 1 else {}
        self.replicas = Replicas(store, context, self.rendezvous, of_loss_fn)
        self.outside_loss = OutsideLoss(self.rendezvous, context)
        self._recomputations: dict[str, Recomputation] = {}
        self.heads = Heads(model, context)
        accumulates = context.grad_accumulation_step > 1
        self.has_hooks = bool(
            self.ranks > 1 or accumulates or context.param_dtype or context._is_planned
        )
        if self.has_hooks:
            self.reducer.hooks.install()

    @property
    def device(self) -> torch.device:
        return next((p.device for p in self.store.parameters), torch.device("cpu"))

    def replan(self) -> None:
        """Start afresh after the store has adopted other parameters."""
        self.reducer.replan()
        self.zero.replan()
        self._recomputations.clear()
        self.heads = Heads(self.model, self.context)
        if self.has_hooks:
            self.reducer.hooks.install()

    @contextmanager
    def running(self, footprint: Footprint) -> Iterator[None]:
        """Inside, the model's code gets whole parameters, and recomputes as `footprint` says."""
        with ExitStack() as stack:
            if (policy := footprint.recompute) != "none" and torch.is_grad_enabled():
                if policy not in self._recomputations:
                    self._recomputations[policy] = Recomputation(self.model, policy)
                stack.enter_context(self._recomputations[policy].applied())
            stack.enter_context(self.zero.running(footprint.reshard))
            yield

    def call(self, share: Share, with_loss_fn: bool) -> tuple[Any, Tensor | None]:
        """The model's output and its loss, which a `step` must have."""
        with self.heads.deferring() as deferred:
            output, loss = self._call(share, with_loss_fn)
        return (output if with_loss_fn else handed_out(output, deferred)), loss

    def _call(self, share: Share, with_loss_fn: bool) -> tuple[Any, Tensor | None]:
        args, kwargs = share.arguments
        output = self.model(*args, **kwargs)
        if not with_loss_fn:
            try:
                return output, find_loss(output, None, (), {})
            except ValueError:  # a loss for each row is an output like any other
                return output, None
        if (loss := find_loss(output, self.loss_fn, args, kwargs)) is None:
            raise ValueError(NO_LOSS)
        return output, loss

    def end_forward(self, message: Any, error: Exception | None) -> list[tuple[Any, Any]]:
        """Meets the other ranks. Returns each one's message, and its error if it has one."""
        if isinstance(error, CollectiveError):
            raise error
        try:
            return self.rendezvous.require(
                "the end of forward", (message, error and portable(error))
            )
        except CollectiveError:
            if error is None:
                raise
        raise error

    def expect_backward(self, output: Any) -> None:
        """Hooks the outputs, so that a rank joins backward even if no parameter gets a gradient."""
        for tensor in output_tensors(output):
            if tensor.grad_fn is not None:
                with below_subclass_functions():  # deferred logits would take it for the user's
                    tensor.register_hook(self.reducer.join_backward)

    def for_all_rows(self, output: Any, dims: Sequence[int | None]) -> Any:
        """Gathers the outputs along `dims`, since under `full_batch` the caller passed all rows."""
        group = Mesh((len(self.data_ranks),), ("data",), self.data_ranks)
        tensors, structure = flatten(output)
        self.rendezvous.course = None  # these gathers have a backward
        self.rendezvous.overlap = False
        return structure.build(
            [t if d is None else all_gather(t, dim=d, group=group) for t, d in zip(tensors, dims)]
        )

    def step(
        self, share: Share, count: int, run: Callable[[Share], Result], scale: Scalar
    ) -> Tensor:
        """Forward and backward over `count` micro-batches. Returns the global loss."""
        context, reducer = self.context, self.reducer
        if count > 1 and any(tensor.requires_grad for tensor in share.tensors):
            raise ValueError(
                f"With grad_accumulation_step={count} no argument may require a gradient; "
                "detach it, or move what computes it into the model"
            )
        # A rank's own mean cannot be corrected once it has been added to the others'.
        reduce_each = context.grad_accumulation_shard and reducer.averages and self.store.is_cut
        defers = reducer.defers and reducer.may_defer
        results: list[Result] = []
        weight: Scalar = 0.0
        divisor: Scalar = 0.0
        reducer.reset()
        with torch.enable_grad(), self.zero.holding(), ExitStack() as undo:
            undo.callback(reducer.reset)
            for index in range(count):
                result, last = run(share.part(index, count)), index == count - 1
                factor: Scalar = 1.0
                weights = [each.weight for each in (*results, result)]
                if any(each is None for each in weights) and any(weights):
                    raise Unproven("the loss is a mean in some micro-batches, and a sum in others")
                if result.weight is not None:
                    # The total weight is known only at the last micro-batch; until then, guess.
                    weight = weight + result.weight
                    if last and index and (isinstance(weight, Tensor) or divisor != weight):
                        reducer.rescale(ratio(divisor, weight))
                    guess = if_zero(divisor, if_zero(weight > _TINY, 1.0, weight * count), divisor)
                    divisor = weight if last else guess
                    factor = ratio(result.weight, divisor)
                reducer.begin(reduce=(last or reduce_each) and not defers)
                if (loss := result.loss) is not None and loss.requires_grad:
                    loss.backward(torch.empty_like(loss).fill_(factor * scale))
                reducer.finish()
                results.append(result._replace(output=None, loss=None))
            reducer.commit()
        like = next(iter(share.tensors), torch.empty(0)) if loss is None else loss
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        return filled(_total(results), dtype, like.device)


def raise_first(errors: Sequence[Exception | None], own: Exception | None) -> None:
    """Raise this rank's error, or else the first that another rank had."""
    if own is not None:
        raise own
    for rank, error in enumerate(errors):
        if error is not None:
            error.add_note(f"This happened on rank {rank}.")
            raise error


def _total(results: Sequence[Result]) -> Scalar:
    if any(result.weight is None for result in results):
        return sum(result.value for result in results if result.weight is None)
    if len(results) == 1:
        return results[0].value
    weights = (r.weight if r.global_weight is None else r.global_weight for r in results)
    return mean([(w, result.value) for w, result in zip(weights, results) if w is not None])
