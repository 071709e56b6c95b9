"""Fine-tuning with TRL's `SFTTrainer` on several ranks and, to check, on one device."""

from __future__ import annotations

import contextlib
import gc
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers as hf
from rich.console import Console
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

import meshwright as mw
from meshwright.cli.finetuning import printing, setup
from meshwright.cli.finetuning.examples import IGNORED, Examples
from meshwright.cli.finetuning.printing import Result
from meshwright.cli.finetuning.sft_progress import Progress, last_checkpoint
from meshwright.cli.finetuning.sft_setup import SftRun, build, tokenizer_of
from meshwright.comm.objects import all_gather_object
from meshwright.integrations.script import describe_job_to_accelerate

_WARMUP = 0.05


class Trainer(SFTTrainer):
    """Its `eval_loss` is the mean over all tokens, which does not depend on the batch size."""

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._total = self._count = 0.0
        output: Any = super().evaluation_loop(*args, **kwargs)
        totals, counts = zip(*all_gather_object((self._total, self._count)))
        output.metrics["eval_loss"] = sum(totals) / sum(counts)
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().prediction_step(model, inputs, *args, **kwargs)
        count = int((inputs["labels"][:, 1:] != IGNORED).sum())
        self._total, self._count = self._total + float(result[0]) * count, self._count + count
        return result


def train(run: SftRun) -> Result | None:
    """One rank's work. Only rank 0 has a result."""
    request, rank = run.request, mw.rank()
    console = Console(stderr=request.as_json, quiet=rank > 0, markup=False, highlight=False)
    with contextlib.redirect_stdout(sys.stderr if request.as_json else sys.stdout):
        result = _train(run, console)
    if rank > 0:
        return None
    if result["stopped"]:
        return result
    if request.check:
        gc.collect()
        # In this process Accelerate would still share the data among the job's ranks.
        reference = mw.launch(_on_one_device, 1, run)[0]
        result |= printing.comparison(result["losses"], *reference, run.context)
    printing.print_result(result, console)
    return result


def _train(run: SftRun, console: Console) -> Result:
    request, saver, ranks = run.request, run.saver, mw.world_size()
    with tempfile.TemporaryDirectory(prefix="meshwright-") as scratch:
        model, arguments = build(run)
        kind = mw.parallelize_trainer(Trainer, run.context, **arguments)
        trainer = _trainer(kind, run, model, saver.folder if saver else Path(scratch))
        console.print(_heading(run, trainer), soft_wrap=True)
        progress = Progress(trainer, console, f"{ranks} ranks", saver)
        checkpoint = last_checkpoint(saver.folder) if saver and saver.resumes else None
        _run_from(checkpoint, trainer, console)
    losses, logs = _losses(trainer), trainer.state.log_history
    mode = getattr(trainer.model_wrapped, "context", run.context).parallel_mode
    result = {"model": run.source.name, "nproc": ranks, "mode": mode}
    result |= {"losses": losses, "step_seconds": printing.median_step(progress.seconds)}
    result |= {"stopped": len(losses) < trainer.args.max_steps}
    if run.held_out:
        # An earlier, shorter run may have ended in the middle of an epoch.
        kept = (log for log in logs if log["step"] == len(losses) or log["epoch"] % 1 == 0)
        result["eval_losses"] = [log["eval_loss"] for log in kept if "eval_loss" in log]
    if result["stopped"]:
        console.print(f"Stopped and saved after step {len(losses)}; --resume continues")
    elif request.output:
        mw.export(trainer.model, request.output)
        if mw.rank() == 0 and run.source.has_tokenizer:
            trainer.processing_class.save_pretrained(request.output)
        what = "the adapter" if request.options.lora_rank else "the model"
        console.print(f"Saved {what} in {request.output}", soft_wrap=True)
    return result


def _run_from(checkpoint: Path | None, trainer: Any, console: Console) -> None:
    if checkpoint is None:
        trainer.args.eval_on_start = trainer.eval_dataset is not None
        trainer.train()
        return
    state = hf.TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
    if state.global_step > trainer.args.max_steps:
        raise ValueError(
            f"The run to resume is at step {state.global_step}, past this one's "
            f"{trainer.args.max_steps}; raise --steps or --epochs"
        )
    console.print(f"Resuming after step {state.global_step}")
    if state.global_step < trainer.args.max_steps:
        trainer.train(resume_from_checkpoint=str(checkpoint))
    else:  # The trainer would take one step more.
        trainer._load_from_checkpoint(str(checkpoint))
        trainer.state = state


def _on_one_device(run: SftRun) -> tuple[list[float], float]:
    """The same training without Meshwright."""
    console = Console(stderr=run.request.as_json, markup=False, highlight=False)
    with tempfile.TemporaryDirectory(prefix="meshwright-") as scratch:
        trainer = _trainer(Trainer, run, run.source.build(), Path(scratch))
        trainer.eval_dataset = None
        progress = Progress(trainer, console, "one device", None)
        trainer.train()
    return _losses(trainer), printing.median_step(progress.seconds)


def _trainer(kind: type[Trainer], run: SftRun, model: Any, folder: Path) -> Any:
    setup.quieten()
    datasets.disable_progress_bars()
    describe_job_to_accelerate()
    options, accumulate = run.request.options, run.request.options.accumulate or 1
    rows = run.batch_size // mw.world_size() // accumulate
    args = SFTConfig(
        output_dir=str(folder),
        per_device_train_batch_size=rows,
        per_device_eval_batch_size=rows,
        gradient_accumulation_steps=accumulate,
        learning_rate=run.learning_rate,
        lr_scheduler_type={"constant": "constant_with_warmup"}.get(run.schedule, run.schedule),
        max_grad_norm=run.max_grad_norm,
        max_length=run.length,
        packing=options.packing,
        eval_packing=False,
        pad_to_multiple_of=None,
        # The context's `param_dtype` and `recompute` decide these.
        bf16=False,
        activation_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        save_total_limit=1,
        report_to="none",
        disable_tqdm=True,
        log_level="error",
        log_level_replica="error",
    )
    lora = None
    if rank := options.lora_rank:
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
        )
    trainer: Any = kind(
        model,
        args,
        train_dataset=_table(run.train),
        eval_dataset=run.held_out and _table(run.held_out),
        processing_class=tokenizer_of(run.source),
        peft_config=lora,
    )
    trainer.remove_callback(hf.PrinterCallback)
    # Only now, after packing, is an epoch's length known.
    epoch = math.ceil(len(trainer.train_dataset) / run.batch_size)
    args.max_steps = run.steps or epoch * (options.epochs or 1)
    args.warmup_steps = int(args.max_steps * _WARMUP) if options.warmup is None else options.warmup
    if run.request.check:
        _keep_dropout_off(trainer.model)
    return trainer


def _table(examples: Examples) -> Any:
    return datasets.Dataset.from_list(examples.rows)


def _keep_dropout_off(model: torch.nn.Module) -> None:
    """Evaluation mode is what turns every kind of dropout off, however a model spells it."""
    model.eval()
    vars(model)["train"] = lambda mode=True: model


def _losses(trainer: Any) -> list[float]:
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def _heading(run: SftRun, trainer: Any) -> str:
    options, source = run.request.options, run.source
    weights = "pretrained" if source.has_weights else "random"
    trained = sum(each.numel() for each in trainer.model.parameters() if each.requires_grad)
    adapter = f" and an adapter of {trained:,}" if options.lora_rank else ""
    lines = [
        f"{source.name}: {source.count_parameters():,} {weights} weights{adapter} on "
        f"{mw.world_size()} {trainer.args.device.type} ranks; {trainer.args.max_steps} steps of "
        f"{run.batch_size} rows, of up to {run.length} tokens, from "
        f"{options.data or run.request.text or 'the Python manual'}"
    ]
    for path, examples in ((options.data, run.train), (options.eval_data, run.held_out)):
        if examples and (examples.shortened or examples.dropped):
            lines.append(
                f"In {path}, --seq-len {run.length} cuts {examples.shortened} rows short, and "
                f"leaves out {examples.dropped} that have nothing to learn before it"
            )
    return "\n".join(lines)
