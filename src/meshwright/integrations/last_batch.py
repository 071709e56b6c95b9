"""An epoch's last batch, which Accelerate fills with rows that one device would not see again."""

from __future__ import annotations

import warnings
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from meshwright._torch import pytree
from meshwright.comm import job
from meshwright.integrations.trainer import defined_by

IGNORED = -100
_TRAINER = "transformers.trainer"
_SAMPLING = (
    "get_train_dataloader",
    "get_eval_dataloader",
    "_get_train_sampler",
    "_get_eval_sampler",
)


def leave_out_repeated_rows(trainer: Any, batch: Any) -> None:
    """Change the batch in place so that its repeated rows do not count, or warn that they do."""
    state, ranks = trainer.accelerator.gradient_state, job.world_size()
    if ranks == 1 or not (state.end_of_dataloader and state.remainder > 0):
        return
    loader = state.active_dataloader
    if isinstance(loader.dataset, IterableDataset) or not _samples_each_row_once(trainer):
        return
    rows = loader.total_batch_size // ranks
    real = min(max(state.remainder - job.rank() * rows, 0), rows)
    values = batch if isinstance(batch, MutableMapping) else {}
    labels = [name for name in ("labels", "shift_labels") if values.get(name) is not None]
    can_ignore = bool(labels) and all(_has_rows(values[name], rows) for name in labels)
    if can_ignore and _sums_over_labels(trainer):
        # Ignoring the labels keeps the shapes, so the same program serves this batch.
        for name in labels:
            batch[name] = batch[name].clone()
            batch[name][real:] = IGNORED
    elif values and _takes_the_models_loss(trainer) and _all_have_rows(values, rows):
        batch.update({name: each[:real] for name, each in values.items() if _has_rows(each, rows)})
    elif torch.is_grad_enabled() and trainer.model.training:
        warnings.warn(
            f"The last batch of an epoch has {state.remainder} of {rows * ranks} rows. Accelerate "
            f"fills it with earlier ones, which count again in this {type(trainer).__name__}'s "
            "loss, as under DDP. For the result of one device, set dataloader_drop_last=True",
            stacklevel=2,
        )


def with_rows(outputs: Any, had: int, rows: int) -> Any:
    """Pad the outputs to `rows`. Accelerate gathers only equal shapes, and drops the padding."""

    def filled(tensor: Tensor) -> Tensor:
        if not _has_rows(tensor, had):
            return tensor
        return torch.cat([tensor, tensor.new_zeros(rows - had, *tensor.shape[1:])])

    return pytree.tree_map_only(Tensor, filled, outputs)


def _has_rows(value: object, rows: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (rows,)


def _all_have_rows(batch: MutableMapping[str, Any], rows: int) -> bool:
    plain = (bool, int, float, str, type(None))
    return all(_has_rows(each, rows) or isinstance(each, plain) for each in batch.values())


def _samples_each_row_once(trainer: Any) -> bool:
    owners = {defined_by(trainer, method) for method in _SAMPLING}
    return owners == {_TRAINER} and trainer.args.train_sampling_strategy != "batch_rebalance"


def _sums_over_labels(trainer: Any) -> bool:
    is_known = defined_by(trainer, "compute_loss") in (_TRAINER, "trl.trainer.sft_trainer")
    is_sum = trainer._loss_shifts_labels and trainer.model_accepts_loss_kwargs
    return bool(is_known and is_sum and trainer.compute_loss_func is None)


def _takes_the_models_loss(trainer: Any) -> bool:
    """Such a loss is weighted by each rank's own count, so the ranks' rows may be uneven."""
    is_replaced = trainer.compute_loss_func is not None or trainer.label_smoother is not None
    return defined_by(trainer, "compute_loss") == _TRAINER and not is_replaced
