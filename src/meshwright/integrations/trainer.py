"""`parallelize_trainer`, and the trainers and settings that it refuses."""

from __future__ import annotations

import re
import sys
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, Unpack, cast

from torch import nn

from meshwright.comm import job
from meshwright.integrations import patches
from meshwright.integrations.accelerate import require_no_rival
from meshwright.integrations.modes import context_and_arguments
from meshwright.train.config.context import ParallelContext
from meshwright.train.config.keywords import TrainerOptions
from meshwright.train.module import ParallelModule

T = TypeVar("T")

# By the name of a training argument that is switched on: why it cannot work, or what does instead.
_REFUSED = {
    "deepspeed": "DeepSpeed would split the model too; use enable_parallel_optimizer=True",
    "fsdp": "FSDP would split the model too; use enable_parallel_optimizer=True",
    "torch_compile": "pass Meshwright compile=True instead",
    "auto_find_batch_size": "one rank would retry alone; pass Meshwright a memory_limit instead",
    "bf16_full_eval": "it converts the stored parameters; use bf16=True",
    "fp16_full_eval": "it converts the stored parameters; use fp16=True",
    "use_vllm": "vLLM reads the parameters as whole tensors",
    "use_transformers_continuous_batching": "it calls the model from a thread of its own",
    "activation_offloading": "pass Meshwright recompute='full' instead",
}
# TRL's losses that count tokens without asking the other ranks.
_MEANS_OVER_TOKENS = {"sft", "bnpo"}
_FOREIGN_KERNELS = re.compile("bnb|paged|[48]bit|lion|ademamix")
_IN_BACKWARD = re.compile("lomo|layerwise")


@dataclass
class Setup:
    """How a trainer's model is to be parallelised, and the result once it has been."""

    context: ParallelContext
    arguments: dict[str, Any] = field(default_factory=dict)
    parallel: ParallelModule | None = None
    is_connected: bool = False
    """Whether the result has been fitted to the trainer."""


def parallelize_trainer(
    trainer: T, context: ParallelContext | None = None, **options: Unpack[TrainerOptions]
) -> T:
    """Make a Hugging Face `Trainer`, or one of TRL's, run on Meshwright. Every rank must call it.

    The model is parallelised when training or evaluation starts, with the first batch as its
    example; `trainer.model_wrapped` is then the result.

    Args:
        trainer: The trainer, which is changed in place and returned. Its constructor moves the
            model to the GPU if it fits there. To keep back one that barely fits, or TRL's reference
            model, pass the trainer's class instead, and construct the result.
        context: The options; by default, `get_parallel_context()`.
        **options: Options of `ParallelContext`, and the arguments `mesh`, `cluster`, `layouts`,
            `weights`, `pad_values` and `batch_dims` of `parallelize`.

    Raises:
        TypeError: It is no `transformers.Trainer`.
        ValueError: The trainer, one of its settings or an option is not supported. The message
            names it.

    Examples:
        >>> from transformers import Trainer, TrainingArguments
        >>> class Regression(nn.Linear):
        ...     def forward(self, x, labels):
        ...         return {"loss": (super().forward(x) - labels).pow(2).mean()}
        >>> rows = [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(16)]
        >>> args = TrainingArguments("runs/trainer", max_steps=2, use_cpu=True, save_strategy="no")
        >>> trainer = mw.parallelize_trainer(Trainer(Regression(4, 1), args, train_dataset=rows))
        >>> trainer.train().global_step
        {...}
        2
    """
    library = sys.modules.get("transformers.trainer")
    kind = trainer if isinstance(trainer, type) else type(trainer)
    if library is None or not issubclass(kind, library.Trainer):
        raise TypeError(
            f"parallelize_trainer takes a transformers.Trainer or one of TRL's, not a "
            f"{kind.__module__}.{kind.__name__}. For Lightning, pass its Trainer "
            "strategy=mw.LightningStrategy(); for a model, call mw.parallelize"
        )
    earlier: Setup | None = getattr(trainer, "_meshwright", None)
    if earlier and earlier.parallel:
        if context or options:
            raise ValueError(
                "The trainer's model is already parallelised, so its options cannot change; "
                "give the trainer a plain model, and call parallelize_trainer before train()"
            )
        return trainer
    setup = Setup(*context_and_arguments(context, options))
    if isinstance(trainer, type):
        return cast(T, _parallel_class(trainer, setup))
    _require_supported(trainer, setup.context)
    convert(trainer, setup)
    check(trainer)
    return trainer


def convert(trainer: Any, setup: Setup) -> None:
    """Give a trainer Meshwright's methods, in place."""
    trainer.__class__, trainer._meshwright = _with_our_methods(type(trainer)), setup


def _with_our_methods(kind: type) -> type:
    """A subclass with our methods between its own and `Trainer`'s, so `super()` finds them."""
    from meshwright.integrations.trainer_methods import ParallelTrainer

    patches.install()
    if issubclass(kind, ParallelTrainer):
        return kind
    bases = (ParallelTrainer,) if issubclass(ParallelTrainer, kind) else (kind, ParallelTrainer)
    return type(kind.__name__, bases, {"__module__": kind.__module__})


def _parallel_class(kind: type, setup: Setup) -> type:
    base: Any = _with_our_methods(kind)

    def construct(trainer: Any, *args: Any, **kwargs: Any) -> None:
        trainer._meshwright = replace(setup)
        base.__init__(trainer, *args, **kwargs)
        check(trainer)

    return type(kind.__name__, (base,), {"__init__": construct, "__module__": kind.__module__})


def check(trainer: Any) -> None:
    """Refuse what cannot work, and settle what has only one right value."""
    _require_supported(trainer, trainer._meshwright.context)
    if not trainer.args.average_tokens_across_devices and job.world_size() > 1:
        trainer.args.average_tokens_across_devices = True
        warnings.warn(
            "average_tokens_across_devices is now True, as one device's loss needs", stacklevel=3
        )
    kinds = getattr(trainer.args, "loss_type", None) or ()
    local = _MEANS_OVER_TOKENS.intersection([kinds] if isinstance(kinds, str) else kinds)
    if local and job.world_size() > 1:
        warnings.warn(
            f"TRL takes loss_type={local.pop()!r} as a mean over each rank's own tokens, as under "
            "DDP, so results differ from one device's where the ranks' lengths differ",
            stacklevel=3,
        )


def _require_supported(trainer: Any, context: ParallelContext) -> None:
    for name, why in _REFUSED.items():
        if getattr(trainer.args, name, None):
            raise ValueError(f"Meshwright does not support the training argument {name}: {why}")
    require_no_rival(trainer.accelerator)
    _require_ranks(trainer.args)
    _require_plain_model(trainer)
    _require_optimizer(trainer)
    _require_options(trainer, context)


def _require_ranks(args: Any) -> None:
    if args.n_gpu > 1:
        raise ValueError(
            f"This one process sees {args.n_gpu} GPUs, on which the trainer would use "
            f"DataParallel. Start the script with `meshwright run` or torchrun"
        )
    if args.world_size != job.world_size():
        raise ValueError(
            f"The job has {job.world_size()} ranks, but the trainer sees {args.world_size}, so it "
            "would not share out the data. On CPUs, set use_cpu=True in its arguments, or start "
            "the script with `meshwright run`"
        )


def _require_plain_model(trainer: Any) -> None:
    model, name = trainer.model, type(trainer).__name__
    own_loop = defined_by(trainer, "_inner_training_loop")
    if isinstance(model, nn.parallel.DistributedDataParallel) or own_loop.startswith("trl."):
        raise ValueError(
            f"{name} is not supported, because it has a training loop or a wrapper of its own. "
            "Trainer, Seq2SeqTrainer and TRL's SFT, DPO, reward and GRPO trainers are"
        )
    quantised = (getattr(each, "quantization_method", None) for each in model.modules())
    if method := next(filter(None, quantised), None):
        raise ValueError(
            f"The model is quantised with {getattr(method, 'value', method)}, as for QLoRA, which "
            "Meshwright does not support. Load it in bfloat16, and shard it with "
            "enable_parallel_optimizer=True"
        )
    if hasattr(model, "peft_config") and any(each.is_meta for each in model.parameters()):
        raise ValueError(
            "A model on meta cannot take a peft adapter. Load it on the CPU with from_pretrained; "
            "if it is too large for the GPU, it waits there and only its shards move"
        )
    if trainer.is_model_parallel or trainer.is_distributed_loading_by_transformers:
        raise ValueError(
            "The model is already spread over devices, by device_map, tp_plan or "
            "distributed_config. Load it without those, and Meshwright spreads it"
        )


def _require_optimizer(trainer: Any) -> None:
    given = trainer.optimizer_cls_and_kwargs
    kind = type(trainer.optimizer) if trainer.optimizer else given and given[0]
    name = f"{kind.__module__}.{kind.__name__}" if kind else trainer.args.optim.value
    if name.startswith("bitsandbytes.") or (not kind and _FOREIGN_KERNELS.search(name)):
        raise ValueError(
            f"The optimizer {name} is not supported: the kernels of bitsandbytes and torchao "
            "cannot read shards. Use optim='adamw_torch', and shard its state with "
            "enable_parallel_optimizer=True"
        )
    if not kind and _IN_BACKWARD.search(name):
        raise ValueError(
            f"The optimizer {name} is not supported, because it updates the weights during "
            "backward; use optim='adamw_torch'"
        )


def require_rows_per_rank(context: ParallelContext, ranks: int) -> None:
    """Refuse the options that do not suit a trainer, which gives each rank its own rows."""
    if context.parallel_mode in ("stand_alone", "hybrid_parallel") and ranks > 1:
        raise ValueError(
            f"parallel_mode={context.parallel_mode!r} does not suit a trainer, which gives each "
            "rank rows of its own; use auto_parallel, semi_auto_parallel or data_parallel"
        )
    if context.full_batch or context.dataset_strategy not in (None, "data_parallel"):
        raise ValueError(
            "full_batch and dataset_strategy do not suit a trainer, which gives each rank rows of "
            "its own; leave them out"
        )
    for name in ("gradients_mean", "loss_repeated_mean"):
        if not getattr(context, name):
            raise ValueError(f"{name}=False does not suit a trainer, which averages; leave it out")


def _require_options(trainer: Any, context: ParallelContext) -> None:
    require_rows_per_rank(context, job.world_size())
    own_loss = (
        defined_by(trainer, "compute_loss") != "transformers.trainer"
        or trainer.compute_loss_func is not None
        or trainer.label_smoother is not None
    )
    if own_loss and (context.pipeline_stages != 1 or context.grad_accumulation_step != 1):
        option = "grad_accumulation_step" if context.pipeline_stages == 1 else "pipeline_stages"
        raise ValueError(
            f"{option} needs the model to compute the loss, but this {type(trainer).__name__} "
            "does that itself, in compute_loss, compute_loss_func or label smoothing. Use "
            "enable_parallel_optimizer=True and gradient_accumulation_steps instead"
        )


def defined_by(trainer: Any, method: str) -> str:
    """The module of the class that gives the trainer this method, Meshwright's own aside."""
    owners = (kind.__module__ for kind in type(trainer).__mro__ if method in vars(kind))
    return next(owner for owner in owners if not owner.startswith("meshwright.integrations"))
