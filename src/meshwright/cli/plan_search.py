"""Planning for a model that is known by its configuration alone."""

from __future__ import annotations

import json
import logging
import sys
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

import meshwright as mw
from meshwright.cli.models import blaming_config, find_model
from meshwright.cli.plan_report import Found
from meshwright.cli.workload import Workload, with_images, with_priced_encoder, workload_of
from meshwright.mesh.cluster.cluster import parse_or_load
from meshwright.mesh.cluster.units import parse_seconds
from meshwright.train.config import modes
from meshwright.train.config.context import is_verbatim, load_context, read_options, spelled

_SECONDS_BETWEEN_LINES = 5.0

_log = logging.getLogger("meshwright.search")


class Question(NamedTuple):
    model: str
    rows: int
    length: int | None
    lora_rank: int | None
    frozen: Sequence[str]
    text_only: bool
    run_tokens: int | None


def find_plans(
    question: Question,
    spec: str,
    counts: Collection[int],
    config: Path | None,
    options: Mapping[str, str | None],
) -> tuple[int, dict[int, Found | ValueError]]:
    """The cluster's size, and for it and each further size a plan, or why there is none."""
    hf.logging.set_verbosity_error()
    cluster = parse_or_load(spec)
    clusters = {count: _resized(cluster, count) for count in sorted({cluster.size, *counts})}
    context = context_for(config, options, cluster)
    source = find_model(question.model, to_train=False)
    if question.run_tokens and source.objective == "image":
        raise ValueError(f"--tokens counts text, but {source.name} takes images; leave it out")
    found: dict[int, Found | ValueError] = {}
    with _progress():
        _log.info("Building %s", source.name)
        work = workload_of(
            source, question.rows, question.length, question.lora_rank, question.frozen
        )
        sees = source.objective == "image-text" and not question.text_only
        for count, each in clusters.items():
            _log.info("Capturing %s", source.name + f" for {each.name}" * bool(counts))
            started = time.perf_counter()
            try:
                with blaming_config(source.name):
                    planned, plan = (_plan_with_images if sees else _plan)(work, each, context)
            except ValueError as error:
                found[count] = error
                continue
            seconds = max(time.perf_counter() - started - plan.search_seconds, 0.0)
            setting = setting_of(planned, each, context)
            tokens = work.tokens, question.run_tokens
            found[count] = Found(plan, setting, each, context, seconds, *tokens)
    return cluster.size, found


def _plan(
    work: Workload, cluster: mw.Cluster, context: mw.ParallelContext
) -> tuple[Workload, mw.Plan]:
    loss = {"loss_fn": work.loss_fn} if work.loss_fn else {}
    return work, mw.plan(work.model, work.batch, cluster, context, **loss)  # type: ignore[arg-type]


def _plan_with_images(
    text: Workload, cluster: mw.Cluster, context: mw.ParallelContext
) -> tuple[Workload, mw.Plan]:
    if work := with_images(text):
        with suppress(mw.CaptureError):
            return _plan(work, cluster, context)
    why = "the image encoder cannot be traced from shapes alone"
    if context.degrees and context.degrees.splits_model:
        raise ValueError(f"--degrees can only give dp, since {why}; or pass --text-only")
    print(
        f"note: {why}. The plan splits rows only, as the model's own code does, and the encoder "
        "is priced by its parameters. --text-only plans for batches without images",
        file=sys.stderr,
    )
    by_rows = context.replace(pipeline_stages=1, degrees={"dp": cluster.size})
    return _plan(with_priced_encoder(text), cluster, by_rows)


def setting_of(work: Workload, cluster: mw.Cluster, context: mw.ParallelContext) -> str:
    count = sum(parameter.numel() for parameter in work.model.parameters())
    trained = sum(each.numel() for each in work.model.parameters() if each.requires_grad)
    size = f"{count:,} parameters" + f", {trained:,} of them trained," * (trained < count)
    dtype = str(context.param_dtype or torch.float32).removeprefix("torch.")
    return f"{size} on {cluster.name}; {work.described} a step, in {dtype}"


def _resized(cluster: mw.Cluster, count: int) -> mw.Cluster:
    """The same kind of cluster with `count` devices: whole hosts, or a part of one."""
    if count == cluster.size:
        return cluster
    table = cluster.to_dict()
    if "devices" in table or "torus" in table["links"]:
        raise ValueError(
            f"--gpus needs a cluster of equal hosts, such as h100:4x8, unlike {cluster.name}"
        )
    each = table["shape"][1]
    if count > each and count % each:
        raise ValueError(f"--gpus {count} does not fill hosts of {each}; use a multiple of {each}")
    table.pop("name", None)
    return mw.Cluster(table | {"shape": [max(count // each, 1), min(count, each)]})


def context_for(
    config: Path | None, flags: Mapping[str, str | None], cluster: mw.Cluster
) -> mw.ParallelContext:
    """The flags override the file, and the file the command's own defaults."""
    in_file = read_options(config) if config else {}
    options = {name: _value(name, text) for name, text in flags.items() if text is not None}
    given = in_file | options
    is_planned = spelled(given.get("parallel_mode", "auto_parallel")) in modes.PLANNED
    if is_planned and "pipeline_stages" not in given:
        options["pipeline_stages"] = "auto"
    if cluster.device.kind != "cpu" and "param_dtype" not in given:
        options["param_dtype"] = "bfloat16"
    return load_context(config, **options) if config else mw.ParallelContext(**options)


def _value(name: str, text: str) -> Any:
    if name == "search_budget":
        return parse_seconds(text)
    with suppress(ValueError):
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    return text if is_verbatim(name) else spelled(text)


@contextmanager
def _progress() -> Iterator[None]:
    """The search's log on standard error: one live line, or in a file a line now and then."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    live, done = Progress(*columns, console=console, transient=True), threading.Event()
    task, level = live.add_task(""), _log.level

    def note(record: logging.LogRecord) -> bool:
        live.update(task, description=record.getMessage())
        return True

    def print_lines() -> None:
        while not done.wait(_SECONDS_BETWEEN_LINES):
            console.print(f"{live.tasks[0].elapsed:4.0f} s  {live.tasks[0].description}")

    with ExitStack() as stack:
        _log.addFilter(note)
        _log.setLevel(logging.INFO)
        stack.callback(_log.removeFilter, note)
        stack.callback(_log.setLevel, level)
        if console.is_interactive:
            stack.enter_context(live)
        else:
            stack.enter_context(ThreadPoolExecutor(1)).submit(print_lines)
            stack.callback(done.set)
        yield
