"""The methods of `transformers.Trainer` that Meshwright replaces.

The trainer's code, and its subclasses', is written for DDP. So the parallelised model is shown to
it as DDP would be: `trainer.model` is the plain one, and the loss is the mean of the ranks'.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, Trainer
from transformers.trainer_pt_utils import find_batch_size

from meshwright._frames import user_line
from meshwright._torch import BatchNorm
from meshwright.checkpoint.gathering import (
    cut_optimizer_state,
    gathered,
    gathered_optimizer_state,
)
from meshwright.comm import job
from meshwright.comm.collectives.collectives import all_reduce
from meshwright.comm.consensus import on_every_rank
from meshwright.integrations.generating import route_generate, serve_callbacks
from meshwright.integrations.last_batch import IGNORED, leave_out_repeated_rows, with_rows
from meshwright.integrations.modes import is_mode_open, without_plan
from meshwright.integrations.patches import overriding
from meshwright.integrations.placing import must_wait_on_host, parallelize_onto, shard_frozen
from meshwright.integrations.pretrained import is_sharded
from meshwright.integrations.trainer import Setup, check, defined_by
from meshwright.integrations.trainer_example import first_call, keeping_random_state
from meshwright.integrations.trainer_loss import as_mean_of_ranks, with_global_loss
from meshwright.integrations.trl import NEEDS_PROGRAMS
from meshwright.train.eager.per_rank import UNCOUNTED
from meshwright.train.module import ParallelModule
from meshwright.train.optimizers import shard_earlier_state

_Trainer: Any = Trainer  # Its private methods are overridden here, and their types change.


class ParallelTrainer(_Trainer):  # type: ignore[misc]
    _meshwright: Setup
    _ops_per_token: int | None = None

    def _parallelize(self, get_loader: Callable[[], Any]) -> ParallelModule:
        """The parallelised model. It is made on first use, and again for a new `model_init`."""
        setup = self._meshwright
        if setup.parallel is None or setup.parallel.module is not self.model:
            check(self)
            setup.parallel, setup.is_connected = self._build(get_loader), False
        if not setup.is_connected:
            self._connect(setup.parallel)
            setup.is_connected = True
        self.model_wrapped = setup.parallel
        if setup.parallel not in self.accelerator._models:
            self.accelerator._models.append(setup.parallel)
        return setup.parallel

    def _build(self, get_loader: Callable[[], Any]) -> ParallelModule:
        model, context, example = self.model, self._meshwright.context, None
        arguments = self._meshwright.arguments
        self._add_autocast()
        is_laid_out = arguments.get("layouts") or context.degrees
        job.current().state[NEEDS_PROGRAMS] = bool(is_laid_out) or context.capture == "always"
        # Plan for training, if there will be any.
        was_training = model.training
        model.train(self.train_dataset is not None)
        is_open = is_mode_open(context, arguments)
        if is_open and self._needs_no_plan():
            context = without_plan(context, model, self.args.device)
        if context._is_planned:
            example = first_call(self, get_loader())
            if example is None and not is_open:
                warnings.warn(
                    f"This {type(self).__name__} runs in data_parallel mode, not "
                    f"{context.parallel_mode}, because its first batch leads to no call of the "
                    f"whole model that could be planned ({user_line()}). Give it batches that are "
                    "dicts and call model(...) in compute_loss, or pass "
                    "parallel_mode='data_parallel' and no option that needs a plan",
                    stacklevel=2,
                )
        if example is None:
            context = context.replace(parallel_mode="data_parallel")
        device = self.args.device
        with keeping_random_state(device):
            parallel = parallelize_onto(device, model, example, context, **arguments)
        return parallel.train(was_training)

    def _needs_no_plan(self) -> bool:
        """True for TRL, whose loss and head run outside programs, unless the rows interact."""
        rows_meet = getattr(self, "aux_loss_enabled", False) or any(
            isinstance(each, BatchNorm) for each in self.model.modules()
        )
        return self._is_trls and not rows_meet

    @property
    def _is_trls(self) -> bool:
        return defined_by(self, "compute_loss").startswith("trl.")

    def floating_point_ops(self, inputs: dict[str, Any]) -> Any:
        """Cached per token, since the trainer would count the parameters again at every step."""
        tokens = (
            inputs.get(getattr(self.model, "main_input_name", "input_ids"))
            if isinstance(inputs, Mapping)
            else None
        )
        if not isinstance(tokens, Tensor) or not tokens.numel():
            return super().floating_point_ops(inputs)
        if self._ops_per_token is None:
            self._ops_per_token = super().floating_point_ops(inputs) // tokens.numel()
        return self._ops_per_token * tokens.numel()

    def _add_autocast(self) -> None:
        self.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)

    def _connect(self, parallel: ParallelModule) -> None:
        """Make the parallelised model behave as the trainer expects of DDP."""
        self._add_autocast()
        self._ops_per_token = None
        hook = parallel.register_forward_hook(as_mean_of_ranks, with_kwargs=True)
        parallel._hooks_not_for_step.add(hook.id)
        parallel._per_rank.shows_global_loss = True
        self.accelerator.unwrap_model = partial(_unwrap, self.accelerator.unwrap_model)
        if hasattr(self.model, "generate") and is_sharded(self.model):
            route_generate(parallel)
        if self._is_trls:  # TRL ignores the model's loss, so do not warn about its weighting.
            parallel._per_rank._warned.add(UNCOUNTED)
        for each in (getattr(self, "ref_model", None), *getattr(self, "reward_funcs", ())):
            if isinstance(each, nn.Module):
                shard_frozen(self.args.device, each, self._meshwright.context)
        if defined_by(self, "compute_loss") == "trl.trainer.sft_trainer":
            self.prediction_step = self._predict_with_global_loss  # type: ignore[method-assign]

    def create_accelerator_and_postprocess(self) -> None:
        """TRL's constructors move their reference and reward models with `prepare_model`."""
        super().create_accelerator_and_postprocess()
        prepare, device = self.accelerator.prepare_model, self.args.device

        def prepare_model(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            context = self._meshwright.context
            is_frozen = kwargs.get("evaluation_mode") and model is not self.model
            if is_frozen and must_wait_on_host(model, device, context):
                shard_frozen(device, model, context)
            return prepare(model, *args, **kwargs)

        self.accelerator.prepare_model = prepare_model

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        # With this setting TRL runs the model in its constructor, so it must be on the device.
        runs_now = getattr(self.args, "precompute_ref_log_probs", False)
        if is_sharded(model):
            return
        if runs_now or not must_wait_on_host(model, device, self._meshwright.context):
            super()._move_model_to_device(model, device)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        parallel = self._parallelize(self.get_train_dataloader)
        if is_sharded(self.model):
            serve_callbacks(self.callback_handler, parallel)
        if self.optimizer is not None:
            shard_earlier_state(self.optimizer)
        return super()._prepare_for_training(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        trains = self.train_dataset is not None
        parallel = self._parallelize(self.get_train_dataloader if trains else lambda: dataloader)
        forward = parallel.forward
        # TRL's trainers ignore the model's loss.
        if not parallel.context._is_planned and not self._is_trls:
            forward = partial(with_global_loss, forward)
        if getattr(self.args, "predict_with_generate", False):
            forward = partial(self._without_repeated_rows, forward)
        with overriding(parallel, "forward", forward):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def _without_repeated_rows(self, forward: Callable[..., Any], /, **inputs: Any) -> Any:
        """`Seq2SeqTrainer` calls the model for the loss alone, after it has generated."""
        leave_out_repeated_rows(self, inputs)
        return forward(**inputs)

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return self._meshwright.parallel or model

    def compute_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """With stages or micro-batches, forward and backward are one call."""
        if not (isinstance(model, ParallelModule) and torch.is_grad_enabled() and _steps(model)):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        is_sum = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        if is_sum:
            inputs = {**inputs, "num_items_in_batch": num_items_in_batch}
        is_scaled = is_sum if self.loss_is_scaled_for_ga is None else self.loss_is_scaled_for_ga
        share = 1 if is_scaled else 1 / self.current_gradient_accumulation_steps
        model._grad_scaler = _Scale(share, self.accelerator.scaler)  # type: ignore[assignment]
        # The trainer's own backward then has nothing left to do.
        return model.step(**inputs).requires_grad_()

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if batch_samples:
            leave_out_repeated_rows(self, batch_samples[-1])
        return super()._get_num_items_in_batch(batch_samples, device)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        rows, inputs = find_batch_size(inputs), self._prepare_inputs(inputs)
        # The trainer would copy the batch again, and hide which rows were left out.
        with overriding(self, "_prepare_inputs", lambda prepared: prepared):
            loss, outputs, labels = super().prediction_step(model, inputs, *args, **kwargs)
        left = find_batch_size(inputs)
        return loss, outputs if left == rows else with_rows(outputs, left, rows), labels

    def _predict_with_global_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """SFT evaluates each rank's own mean, where one device takes the mean of all labels."""
        leave_out_repeated_rows(self, inputs)
        own: Any = type(self)
        loss, *rest = own.prediction_step(self, model, inputs, *args, **kwargs)
        if "labels" in inputs and loss is not None:
            shifted = inputs.get("shift_labels")
            shifted = inputs["labels"][..., 1:] if shifted is None else shifted
            count = (shifted != IGNORED).sum().to(loss)
            total, count = all_reduce(torch.stack([loss.nan_to_num() * count, count]))
            loss = total / count
        return loss, *rest

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not is_sharded(self.model):
            return super()._save(output_dir, state_dict)  # type: ignore[no-any-return]
        save, writes = super()._save, self.args.should_save
        if hasattr(self.model, "peft_config") and hasattr(self.model, "save_pretrained"):
            # Only the adapters are gathered, inside their own method.
            if not writes:
                folder = output_dir or self.args.output_dir
                self.model.save_pretrained(folder, state_dict=state_dict, is_main_process=False)
            return save(output_dir, state_dict)  # type: ignore[no-any-return]
        state = gathered(state_dict or self.model.state_dict(), "trainer.save_model", writes)
        return on_every_rank(partial(save, output_dir, state))  # type: ignore[no-any-return]

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        writes = self.args.should_save
        state = gathered_optimizer_state(self.optimizer, "the saving of a checkpoint", writes)

        def write() -> None:
            if writes:
                torch.save(state, os.path.join(output_dir, OPTIMIZER_NAME))
                torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

        on_every_rank(write)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not is_sharded(self.model):
            return super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[no-any-return]
        paths = [os.path.join(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if all(map(os.path.isfile, paths)):
            # Mapped, so that each rank reads only its shards.
            state = torch.load(paths[0], "cpu", weights_only=True, mmap=True)
            self.optimizer.load_state_dict(cut_optimizer_state(self.optimizer, state))
            self.lr_scheduler.load_state_dict(torch.load(paths[1], weights_only=True))
        return None

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # Otherwise `weights` would come after the checkpoint's, and overwrite them.
        has_no_values = any(each.is_meta for each in self.model.parameters())
        if has_no_values or self._meshwright.arguments.get("weights"):
            self._parallelize(self.get_train_dataloader)
        super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        on_every_rank(lambda: None)  # Rank 0 may still be writing it.
        super()._load_best_model()


class _Scale:
    """Stands where `model.step` expects a `GradScaler`, to scale its loss as the trainer would."""

    def __init__(self, share: float, scaler: Any) -> None:
        self._share, self._scaler = share, scaler

    def scale(self, loss: Tensor) -> Tensor:
        return self._share * (self._scaler.scale(loss) if self._scaler else loss)


def _steps(model: ParallelModule) -> bool:
    """Whether the model must be trained through `step`."""
    return model._has_stages or model.context.grad_accumulation_step > 1


def _unwrap(unwrap: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    return unwrap(model.module if isinstance(model, ParallelModule) else model, *args, **kwargs)
