"""The work of `LightningStrategy`. Importing this file imports Lightning."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from meshwright._frames import user_line
from meshwright.checkpoint.gathering import cut_optimizer_state, gathered, gathered_optimizer_state
from meshwright.comm import job
from meshwright.comm.launch.launchers import Seat, placement
from meshwright.comm.options import Options
from meshwright.comm.transport.joining import start_default_group
from meshwright.integrations.lightning import package_in_use
from meshwright.integrations.lightning_steps import LightningSteps, parallel_steps
from meshwright.integrations.modes import context_and_arguments, implies_shards, is_mode_open
from meshwright.integrations.placing import parallelize_onto
from meshwright.integrations.pretrained import is_sharded
from meshwright.integrations.trainer import require_rows_per_rank
from meshwright.train.config.context import ParallelContext
from meshwright.train.module import ParallelModule
from meshwright.train.optimizers import shard_earlier_state

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy
else:
    LightningModule = import_module(package_in_use()).LightningModule
    DDPStrategy = import_module(f"{package_in_use()}.strategies").DDPStrategy


class MeshwrightStrategy(DDPStrategy):
    strategy_name = "meshwright"

    def __init__(self, context: ParallelContext | None = None, **options: Any) -> None:
        super().__init__()
        context, self._arguments = context_and_arguments(context, options)
        _require_supported(context, self._arguments)
        self._asked = context._changed() | self._arguments
        if context._names_mode:
            self._asked["parallel_mode"] = context.parallel_mode
        if is_mode_open(context, self._arguments):
            if implies_shards(context):
                context = context.replace(enable_parallel_optimizer=True)
            context = context.replace(parallel_mode="data_parallel")
        self._context = context
        self.parallel: ParallelModule | None = None
        """The parallelised model, with its `plan` and `stats`."""

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        require_rows_per_rank(self._context, self.world_size)
        # Torch's own way to join would listen on every address.
        if not torch.distributed.is_initialized() and (seat := self._seat()):
            start_default_group(seat, Options.from_environment().timeout)
        super().setup_distributed()
        if job.world_size() != self.world_size:
            raise ValueError(
                f"The job has {job.world_size()} ranks, but Lightning's devices × num_nodes is "
                f"{self.world_size}; make them equal"
            )

    def _seat(self) -> Seat | None:
        environment: Any = self.cluster_environment
        seat: dict[str, object] = {"RANK": self.global_rank, "WORLD_SIZE": self.world_size}
        seat |= {"LOCAL_RANK": self.local_rank, "LOCAL_WORLD_SIZE": self.num_processes}
        seat |= {"MASTER_ADDR": environment.main_address, "MASTER_PORT": environment.main_port}
        return placement({name: str(value) for name, value in seat.items()})

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module, fitting = self._module, trainer.state.fn == "fit"
        self.parallel = parallel_steps(module)
        if self.parallel is None:
            if fitting and self._layer_sync:
                self._layer_sync.apply(module)
            self.precision_plugin.convert_module(module)
            if self._context._is_planned:  # The plan is made at the first batch.
                if not module.automatic_optimization:
                    raise ValueError(
                        f"{self._context.parallel_mode} mode plans training_step as one forward "
                        "pass, so it needs automatic_optimization; use data_parallel mode"
                    )
                self.model_to_device()
            else:
                self._parallelize(None)
        else:
            self._require_same_options(self.parallel._lightning_options)
        # `module.to` may not have run, and Lightning's `module.device` relies on it.
        for each in module.modules():
            if isinstance(each, LightningModule):
                each._device = self.root_device
        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _require_same_options(self, earlier: Mapping[str, Any]) -> None:
        for name, value in self._asked.items():
            if value != earlier.get(name):
                raise ValueError(
                    f"An earlier trainer has parallelised this module with {name}="
                    f"{earlier.get(name)!r}, so {name}={value!r} cannot take effect "
                    f"({user_line()}). Leave the option out, or build a new module and load the "
                    "weights from a checkpoint"
                )

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _parallelize(self, example: Any) -> ParallelModule:
        steps = LightningSteps(self._module, defers_logs=self._context._is_planned)
        arguments = dict(self._arguments)
        if layouts := arguments.get("layouts"):
            arguments["layouts"] = {
                f"{LightningSteps.PREFIX}{name}": each for name, each in layouts.items()
            }
        parallel = parallelize_onto(self.root_device, steps, example, self._context, **arguments)
        parallel._lightning_options = self._context._values() | self._arguments
        LightningSteps.remember(parallel)
        for optimizer in self.optimizers:
            shard_earlier_state(optimizer)
        self.parallel = parallel
        return parallel

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.train_step_context():
            if not self._module.automatic_optimization:  # with backward passes of its own
                return self._module.training_step(*args, **kwargs)
            parallel = self.parallel or self._parallelize(args)
            return parallel.finish(parallel(*args, **kwargs))

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().predict_step(*args, **kwargs)

    def _evaluating(self) -> Any:
        return self.parallel._whole_parameters() if self.parallel else nullcontext()

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self.parallel.no_sync() if self.parallel else nullcontext():
            yield

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = self._module.state_dict()
        return gathered(state, "trainer.save_checkpoint", self.is_global_zero) or {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        inner = getattr(optimizer, "_optimizer", optimizer)
        return gathered_optimizer_state(inner, "trainer.save_checkpoint", self.is_global_zero) or {}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"]):
            optimizer.load_state_dict(cut_optimizer_state(optimizer, state))

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """A model on `meta` has nowhere to put the values before that."""
        return True

    def teardown(self) -> None:
        """Shards stay on their devices, where a later `test` or `fit` needs them."""
        if self.lightning_module is None or not is_sharded(self.lightning_module):
            return super().teardown()
        assert self.accelerator is not None
        for each in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            each.teardown()
        return None


def _require_supported(context: ParallelContext, arguments: Mapping[str, Any]) -> None:
    refused = {
        "pipeline_stages": "Lightning runs forward and backward apart",
        "grad_accumulation_step": "use the trainer's accumulate_grad_batches",
        "full_batch": "Lightning gives each rank rows of its own",
        "dataset_strategy": "Lightning gives each rank rows of its own",
    }
    for name, why in refused.items():
        if name in context._changed():
            raise ValueError(f"LightningStrategy does not support {name}: {why}")
    if "weights" in arguments:
        raise ValueError("LightningStrategy does not support weights; pass the trainer a ckpt_path")
