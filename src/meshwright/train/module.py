"""What `parallelize` returns, in every mode."""

from __future__ import annotations

import copy
import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright._frames import user_line
from meshwright.comm import job
from meshwright.comm.scalars import Scalar, scalar
from meshwright.graph.capture.guards import Autocast
from meshwright.graph.graph import CaptureError
from meshwright.mesh.cluster.cluster import Cluster
from meshwright.program.executable import Window
from meshwright.rules.operands import Arguments
from meshwright.tensor.sharded import ShardedTensor
from meshwright.train.choice import CallCounts
from meshwright.train.clipping import clip_copies_
from meshwright.train.config.context import ParallelContext
from meshwright.train.dispatch import Dispatcher
from meshwright.train.eager.draws import next_seed
from meshwright.train.eager.engine import Engine, Footprint
from meshwright.train.eager.memory import Budget
from meshwright.train.eager.per_rank import LocalBatch
from meshwright.train.eager.zero import KEEP_SHARDS
from meshwright.train.inputs.call import ModelCall, Report
from meshwright.train.inputs.dataset import Pieces
from meshwright.train.inputs.gradients import InputGradients
from meshwright.train.inputs.precision import RoundingCheck
from meshwright.train.inputs.roles import Roles
from meshwright.train.inputs.share import Share
from meshwright.train.loss import LossFn
from meshwright.train.planned.program import GRAPHS_DIFFER
from meshwright.train.planned.programs import Programs
from meshwright.train.setup import broadcast_state
from meshwright.train.stats import Stats
from meshwright.train.store import Store

if TYPE_CHECKING:
    from meshwright.search.plan.plan import Plan

# The names that mean something else on the result than they would on the model.
_OWN_NAMES = (
    *("module", "context", "loss_fn", "plan", "data_shard", "stats"),
    *("step", "no_sync", "clip_grad_norm_"),
)


class ParallelModule(nn.Module):
    """What `parallelize` returns. Its submodules, parameters and their names are the model's own.

    Any other attribute is read from the model and set on it. `state_dict`, `load_state_dict`,
    `train`, `eval` and `apply` are the model's too; `full_state_dict` gives whole tensors. If the
    model has its own `step` or the like, assignment reaches that, and you read it through `module`.
    `modules()` starts with this object in place of the model; call it on `module` for that.

    Attributes:
        module: The model that was given.
        context: The options that it runs with.
        loss_fn: The `loss_fn` that was given; otherwise the model's own attribute, or None.
        plan: The `Plan`, in auto and semi-auto mode; otherwise None.
        data_shard: `(index, count)`: which share of the data this rank should load, as the `rank`
            and `num_replicas` of a `DistributedSampler`.
        stats: The `Stats` of its calls so far.

    Examples:
        >>> def main():
        ...     model = mw.parallelize(nn.Linear(2, 1, bias=False), parallel_mode="data_parallel")
        ...     rows = torch.full((1, 2), 1.0 + mw.rank())
        ...     with model.no_sync():
        ...         model(rows).mean().backward()
        ...     model(rows).mean().backward()
        ...     model.clip_grad_norm_(10.0)
        ...     return model.data_shard, model.weight.grad
        >>> mw.simulate(main, 2)
        [((0, 2), tensor([[3., 3.]])), ((1, 2), tensor([[3., 3.]]))]
    """

    module: nn.Module
    context: ParallelContext
    loss_fn: LossFn | None
    plan: Plan | None
    data_shard: tuple[int, int]
    stats: Stats

    def __init__(
        self,
        engine: Engine,
        roles: Roles,
        pieces: Pieces | None = None,
    ) -> None:
        super().__init__()
        model, context = engine.model, engine.context
        _torch.share_module_tables(model, self)
        self._engine, self._per_rank = engine, LocalBatch(engine)
        self._roles, self._pieces = roles, pieces
        self._grad_scaler: torch.amp.GradScaler | None = None
        self._dispatcher: Dispatcher | None = None
        self._syncs, self._rounding = True, RoundingCheck(context.param_dtype)
        self._hooks_not_for_step: set[int] = set()
        shard = (0, 1) if context.full_batch else (engine.data_index, len(engine.data_ranks))
        shard = pieces.data_shard if pieces else shard
        # Plain assignment would register these as submodules, which the model would share.
        vars(self).update(module=model, context=context, stats=Stats())
        vars(self).update(plan=None, data_shard=shard, training=model.training)
        if engine.loss_fn is not None:
            vars(self).update(loss_fn=engine.loss_fn)

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self):
            raise AttributeError(name)
        return getattr(self.module, name, None) if name == "loss_fn" else getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """What is read from the model is also set there, where its forward sees it."""
        model = vars(self).get("module")
        is_given = name == "loss_fn" and name in vars(self)
        if name in _OWN_NAMES and hasattr(model, name) and not is_given:
            return setattr(model, name, value)
        if name in ("context", "loss_fn"):
            raise AttributeError(
                f"model.{name} is what parallelize was given, and cannot change. To set the "
                f"model's own attribute of that name, assign to model.module.{name}"
            )
        if name in _OWN_NAMES and not callable(value):
            warnings.warn(
                f"This replaces Meshwright's model.{name}, and the model's forward does not see "
                f"the value ({user_line()}). Assign to model.module.{name} instead",
                stacklevel=2,
            )
        if name == "training" and model is not None:
            model.training = value
        # Libraries keep private notes on the object that they are given, so new ones stay here.
        is_new_note = name.startswith("_") and not hasattr(model, name)
        if is_new_note or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def _warn_of_hidden_attributes(self) -> None:
        for name in _OWN_NAMES:
            own = getattr(self, name)
            if getattr(self.module, name, own) is not own:
                warnings.warn(
                    f"The model has its own `{name}`, but on the result of parallelize that name "
                    f"reads Meshwright's ({user_line()}). Use model.module.{name} for the model's",
                    stacklevel=3,
                )

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A parallelised model belongs to its job, so it cannot be pickled; "
            "save meshwright.full_state_dict(model) instead"
        )

    def __deepcopy__(self, memo: dict[Any, Any]) -> ParallelModule:
        """Another model with the same plan, and copies of this rank's shards."""
        self._adopt_new_parameters()
        memo[KEEP_SHARDS] = True
        model = copy.deepcopy(self.module, memo)
        del memo[KEEP_SHARDS]
        states = self._engine.store.states
        states = [state._replace(parameter=memo[id(state.parameter)]) for state in states]
        store = Store(model, self.context, states)
        engine = Engine(model, store, self.context, self._engine.loss_fn)
        twin = memo[id(self)] = ParallelModule(engine, self._roles, self._pieces)
        twin._grad_scaler = self._grad_scaler
        if dispatcher := self._dispatcher:
            twin._dispatch_with(*dispatcher.for_copy(model)).disabled = dispatcher.disabled
        return twin

    def _dispatch_with(
        self, programs: Programs, budget: Budget, counts: CallCounts, failure: CaptureError | None
    ) -> Dispatcher:
        """Attach a dispatcher, so that calls may run as programs."""
        parts = self._engine, self._per_rank, programs, budget, counts
        vars(self).update(plan=programs.plan)
        self._dispatcher = Dispatcher(*parts, self.stats, self._agree)
        self._dispatcher.failure = failure
        return self._dispatcher

    @property
    def _has_stages(self) -> bool:
        return self.plan is not None and self.plan.pipeline_stages > 1

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """DDP would otherwise overwrite every rank's shards with rank 0's."""
        return [state.name for state in self._engine.store.states if state.is_cut]

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        vars(self).update(training=mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.module.apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """`model(...)` gives the model's own output, for the rows that this rank passed.

        In auto and semi-auto mode, outputs without rows, such as the loss, are the global batch's.

        Args:
            *args: The model's positional arguments.
            **kwargs: Its keyword arguments.

        Raises:
            CaptureError: The call needs a program, and cannot be captured.
            CollectiveError: Another rank is doing something else, such as saving.
            RuntimeError: The model has pipeline stages and gradients are on; use `step`.
        """
        if self._engine.zero.is_running or _torch.is_capturing():  # called by a loss_fn
            return self.module(*args, **kwargs)
        if self.plan and self.plan.pipeline_stages > 1 and torch.is_grad_enabled():
            raise RuntimeError(
                f"A model with pipeline_stages={self.plan.pipeline_stages} runs forward and "
                "backward together: train with model.step(...), and evaluate under torch.no_grad()"
            )
        if self._dispatcher and _torch.saves_to_checkpoint():
            # A checkpoint needs its two calls to save the same tensors, but either may capture,
            # start over or be a program.
            self._dispatcher.eager.warn(
                f"The activation checkpoint around the model ({user_line()}) frees none of the "
                f"model's activations in {self.context.parallel_mode} mode. The result is the "
                "same; to save memory, give parallelize recompute='full'."
            )
            return _torch.hidden_from_checkpoints(lambda: self._run("forward", (args, kwargs)))
        return self._run("forward", (args, kwargs))

    def step(self, *args: Any, **kwargs: Any) -> Tensor:
        """Run forward and backward over all micro-batches and stages, and add to `.grad`.

        Forward pre-hooks run once. Hooks on the output or its gradient see each micro-batch.

        Args:
            *args: The model's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The global loss, as a plain scalar tensor on every rank.

        Raises:
            CaptureError: The call needs a program, and cannot be captured.
            CollectiveError: Another rank is doing something else, such as saving.
            ValueError: The output has no loss, and there is no `loss_fn`.
        """
        with torch.enable_grad():
            arguments = _torch.after_pre_hooks(self, args, kwargs)
            lending: AbstractContextManager[None] = nullcontext()
            if _torch.has_output_hooks(self, self._hooks_not_for_step):
                # In a step, only the model's own call has an output.
                lending = _torch.lending_output_hooks(self, self.module, self._hooks_not_for_step)
            with lending:
                loss: Tensor = self._run("step", arguments)
        return loss

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of calls made inside may stay on each rank, until the next call outside.

        That saves their reduction where parameters are whole. Shards are reduced anyway.
        """
        before, self._syncs = self._syncs, False
        self._engine.reducer.defers = True
        try:
            yield
        finally:
            self._syncs = before
            self._engine.reducer.defers = not before

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's own `generate` on this rank's prompts.

        Sharded parameters are gathered once if memory allows, and otherwise layer by layer. Every
        rank must call it then, but each may generate as many tokens as it likes.

        Args:
            *args: The positional arguments of the model's method.
            **kwargs: Its keyword arguments.

        Raises:
            AttributeError: The model has no `generate`.
        """
        method: Any = self.module.generate
        with torch.no_grad(), self._whole_parameters():
            return method(*args, **kwargs)

    @contextmanager
    def _whole_parameters(self) -> Iterator[None]:
        """Let each rank run the model's code inside, any number of times. All must enter."""
        engine = self._engine
        self._adopt_new_parameters()
        reshard = engine.store.is_cut and not self._budget().holds_whole_model
        with engine.running(Footprint(reshard)):
            yield
        if reshard:
            engine.rendezvous.serve_others()

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip by the norm of the whole model's gradient. Every rank must call it.

        Args:
            max_norm: The largest norm to allow.
            norm_type: The order of the norm, which may be `math.inf`.

        Returns:
            The norm before clipping, as a plain tensor.
        """
        if self._has_stages or self.context.parallel_mode == "hybrid_parallel":
            copies = [(state.parameter, state.copies) for state in self._engine.store.states]
            return clip_copies_(copies, max_norm, float(norm_type))
        norm = nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)
        return norm.full_tensor() if isinstance(norm, ShardedTensor) else norm

    def _run(self, doing: str, arguments: Arguments) -> Any:
        engine, context = self._engine, self.context
        # An activation checkpoint around the whole model calls it again, in the midst of backward.
        recomputes = _torch.in_backward()
        if not recomputes:
            _torch.silence_ddp(self)
            engine.reducer.reset()
            engine.reducer.defers = not self._syncs
            self._adopt_new_parameters()
            engine.replicas.before_call()
        scaler = self._grad_scaler if doing == "step" else None
        scale = scalar(scaler.scale(torch.ones((), device=engine.device))) if scaler else 1.0
        if self._dispatcher is None:
            return self._run_per_rank(doing, arguments, scale)
        repeats = 1 if context.loss_repeated_mean else self._dispatcher.programs.plan.mesh.size
        call = self._begin(doing, arguments)
        result = None if recomputes else self._dispatcher.run_as_before(call, scale * repeats)
        if result is None:
            accept_reports(call, engine.rendezvous.require(call.topic, call.report))
        self._rounding.check(call)
        inputs = InputGradients(call, engine.ranks)
        result = result or self._dispatcher.run(call, scale * repeats)
        if doing == "step":
            return result.loss
        if call.grad_enabled and not (recomputes or call.whole):
            engine.outside_loss.after_call(result.output, result.loss, call.counts)
        if result.loss is not None and result.loss.requires_grad:
            inputs.watch(result.loss)
            if repeats != 1:
                result.loss.register_hook(lambda gradient: gradient * repeats)
        return result.output

    def _run_per_rank(self, doing: str, arguments: Arguments, scale: Scalar) -> Any:
        engine, context = self._engine, self.context
        call = ModelCall.of(doing, arguments, self._roles, context.full_batch, compare=False)
        call.take_reports([call.report])
        self._rounding.check(call)
        share = Share.of(call, 0).to(context.param_dtype)
        footprint = Footprint(reshard=context.reshard_after_forward is not False)
        self.stats.count_eager(f"parallel_mode is {context.parallel_mode} ({user_line()})")
        if doing == "forward":
            return self._per_rank.forward(share, footprint).output
        if context.full_batch:
            share = share.part(engine.data_index, len(engine.data_ranks))
        count = context.grad_accumulation_step
        return engine.step(share, count, lambda s: self._per_rank.micro_batch(s, footprint), scale)

    def _agree(self, doing: str, arguments: Arguments, seed: int | None = None) -> ModelCall:
        """Begin a call, and exchange its report with the other ranks."""
        call = self._begin(doing, arguments, seed)
        accept_reports(call, self._engine.rendezvous.require(call.topic, call.report))
        return call

    def _begin(self, doing: str, arguments: Arguments, seed: int | None = None) -> ModelCall:
        """A call, with all that this rank has to tell the others."""
        engine = self._engine
        assert self._dispatcher is not None
        if job.world_size() != engine.ranks:
            raise RuntimeError(
                f"The model was planned for device_num={engine.ranks}, but this job has "
                f"{job.world_size()} rank(s); to run it, start that many"
            )
        call = begin_call(
            doing, arguments, self._roles, self._pieces, self.context, engine.store.modules
        )
        program = self._dispatcher.programs.expected(call)
        call.report = call.report._replace(
            program=program, seed=next_seed() if seed is None else seed
        )
        return call

    def _adopt_new_parameters(self) -> None:
        engine = self._engine
        if (name := engine.store.changed()) is None:
            return
        if self._has_stages or self.context.capture == "always":
            raise RuntimeError(
                f"The parameter {name} was added, removed or replaced after parallelize. "
                "Finish changing the model first, then parallelize it again."
            )
        # One rank may evaluate alone in data mode, so whole parameters wait for a training call.
        if self._dispatcher or engine.store.is_cut or torch.is_grad_enabled():
            new = engine.store.adopt()
            engine.replan()
            if engine.ranks > 1 and self.context.parameter_broadcast:
                broadcast_state(new)
            if self._dispatcher:
                self._dispatcher.disabled = f"the parameter {name} changed after parallelize"

    def _budget(self) -> Budget:
        if self._dispatcher:
            return self._dispatcher.eager.budget
        memory = Cluster.detect(self._engine.device.type).device.usable_memory
        return Budget(self._engine.store, self.context, memory or math.inf)


def begin_call(
    doing: str,
    arguments: Arguments,
    roles: Roles,
    pieces: Pieces | None,
    context: ParallelContext,
    modules: Iterable[nn.Module],
) -> ModelCall:
    """This rank's side of a call in the planned modes."""
    windows: list[Window] = []
    if pieces:
        arguments, windows = pieces.joined(arguments)
    whole = context.full_batch or pieces is not None
    call = ModelCall.of(doing, arguments, roles, whole, compare=job.world_size() > 1)
    training = zlib.crc32(bytes([module.training for module in modules]))
    call.report, call.windows = call.report._replace(mode=(training, *Autocast.now())), windows
    return call


def accept_reports(call: ModelCall, reports: Sequence[Report]) -> None:
    """Give the call every rank's report. Raises if they differ in training mode or autocast."""
    for rank, report in enumerate(reports):
        if report.mode != reports[0].mode:
            raise ValueError(GRAPHS_DIFFER.format(rank=rank))
    call.take_reports(reports)
