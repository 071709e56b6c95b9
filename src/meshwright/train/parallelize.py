"""`parallelize`: from a model for one device to a `ParallelModule`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, Unpack

import torch
from torch import nn

from meshwright._frames import user_line
from meshwright._torch import holds_hooks
from meshwright.comm import job
from meshwright.comm.consensus import alike_on_every_rank, meet, on_every_rank
from meshwright.comm.dry_run import dry_run, is_dry_run
from meshwright.graph.layers import layers
from meshwright.integrations import patches
from meshwright.layout.layout import Layout
from meshwright.mesh.cluster.cluster import Cluster, parse_or_load
from meshwright.mesh.mesh import Mesh
from meshwright.search.planner import collector_paused
from meshwright.tensor.sharded import ShardedTensor
from meshwright.train.choice import CallCounts, calls_per_capture, range_pays
from meshwright.train.config.context import ParallelContext, resolve_context
from meshwright.train.config.keywords import ContextOptions
from meshwright.train.eager.buckets import plan_buckets
from meshwright.train.eager.engine import Engine
from meshwright.train.eager.layers import compile_layers, recompute_layers
from meshwright.train.eager.memory import Activations, Budget
from meshwright.train.groups import save_groups
from meshwright.train.inputs.call import ModelCall
from meshwright.train.inputs.dataset import Pieces
from meshwright.train.inputs.padding import Padding
from meshwright.train.inputs.roles import Role, Roles, label
from meshwright.train.loss import LossFn
from meshwright.train.materialize import materializing
from meshwright.train.module import ParallelModule, accept_reports, begin_call
from meshwright.train.planned.capture_config import (
    MOST_OPS,
    CaptureConfig,
    ExampleBatch,
    as_arguments,
)
from meshwright.train.planned.example import (
    SETUPS_DIFFER,
    capture_example,
    choose_plan,
    failure_despite_regions,
)
from meshwright.train.planned.layouts import Layouts
from meshwright.train.planned.programs import Programs
from meshwright.train.planned.regions.regions import regions_for
from meshwright.train.planned.staging import for_stages
from meshwright.train.setup import agree_on_setup, broadcast_state
from meshwright.train.store import Store, planned_states, replica_states


def parallelize(
    model: nn.Module,
    example: ExampleBatch | None = None,
    context: ParallelContext | None = None,
    *,
    mesh: Mesh | None = None,
    cluster: Cluster | str | None = None,
    layouts: Mapping[str, Layout] | None = None,
    loss_fn: LossFn | None = None,
    weights: str | PathLike[str] | None = None,
    pad_values: Mapping[Any, float] | None = None,
    batch_dims: Mapping[Any, Role] | None = None,
    grad_scaler: torch.amp.GradScaler | None = None,
    **options: Unpack[ContextOptions],
) -> ParallelModule:
    """Spread a model written for one device over the job's ranks. Every rank must call it.

    Each rank then passes its own rows, and gets the loss and the gradients of one device on all the
    ranks' rows together. The result shares the model's modules, and the model's parameters may
    become sharded ones in place.

    Args:
        model: Any module. One that is built on `meta` is filled shard by shard.
        example: One batch as this rank will pass it: a dict of keyword arguments, a tuple of
            positional ones, or one tensor. Only auto and semi-auto mode need it.
        context: The options; by default, `get_parallel_context()`.
        mesh: The mesh to plan on. By default the search chooses one.
        cluster: The hardware to plan for, or a spec or a file for it. By default it is detected.
        layouts: Layouts for `fnmatch` patterns of names: those of parameters, of modules (for
            their outputs) or of keyword inputs.
        loss_fn: `loss_fn(output, *args, **kwargs)` gives the loss of `step`. The default is
            `output.loss`, or else the output if it is a scalar.
        weights: A safetensors folder or file, or a hub name, from which to fill a model on `meta`.
            Without it, such a model is initialised.
        pad_values: What to pad each input with, by keyword or position, where the ranks pass
            different lengths and their rows meet.
        batch_dims: The dim that holds each input's rows, by keyword or position. None marks an
            input that all rows share, and "local" one that only has meaning beside this rank's
            rows, such as offsets.
        grad_scaler: `step` scales its loss by it.
        **options: Options of `ParallelContext`, which override those of `context`.

    Raises:
        CaptureError: The model cannot be captured, and `capture="always"` or the plan needs that.
        CheckpointError: `weights` does not fit the model.
        MemoryLimitError: No plan fits the memory limit.
        TypeError: An argument or an option has the wrong type.
        ValueError: An argument or an option has no meaning in the mode, the ranks' models or
            options differ, or the model is already parallelised.

    Examples:
        >>> def main():
        ...     batch = torch.randn(2, 4)  # this rank's rows
        ...     model = mw.parallelize(nn.Linear(4, 1), batch, loss_fn=lambda y, x: y.pow(2).mean())
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        ...     loss = model.step(batch)
        ...     optimizer.step()
        ...     return loss.item()
        >>> first, second = mw.simulate(main, 2)
        >>> first == second  # the loss of all four rows
        True
    """
    context = resolve_context(context, options)
    _check_arguments(model, mesh, grad_scaler)
    for_plan: dict[str, Any] = {
        "mesh": mesh,
        "cluster": cluster,
        "layouts": layouts,
        "pad_values": pad_values,
    }
    mode, ranks = context.parallel_mode, context.device_num or 1
    if context._is_planned and ranks > 1 and job.current().is_alone:
        with dry_run(context.global_rank or 0, ranks):
            rest: dict[str, Any] = {
                "loss_fn": loss_fn,
                "weights": weights,
                "batch_dims": batch_dims,
            }
            return parallelize(model, example, context, **for_plan, **rest)
    agree_on_setup(model, context)
    unused = [name for name, value in for_plan.items() if value is not None]
    if unused and not context._is_planned:
        raise ValueError(
            f"{unused[0]} has no meaning in {mode} mode; leave it out, or use "
            "parallel_mode='auto_parallel' or 'semi_auto_parallel'"
        )
    roles = Roles(model, batch_dims)
    if context.parameter_broadcast and mode != "stand_alone" and not is_dry_run():
        broadcast_state([*model.parameters(), *model.buffers()])
    patches.install()  # before the capture, whose guards would see a later patch as a change
    with materializing(model, weights, example, alone=mode == "stand_alone"):
        if context._is_planned:
            wrapper = _planned(model, example, context, loss_fn, roles, **for_plan)
        else:
            wrapper = _unplanned(model, example, context, loss_fn, roles)
    wrapper._grad_scaler = grad_scaler
    wrapper._warn_of_hidden_attributes()
    return wrapper


def _unplanned(
    model: nn.Module, example: Any, context: ParallelContext, loss_fn: LossFn | None, roles: Roles
) -> ParallelModule:
    states = replica_states(model, context)
    # This raises for bad bucket options, which must happen before the model changes.
    plan_buckets(states, context)
    if isinstance(example, Mapping | tuple | list | torch.Tensor):
        _learn_roles(
            ModelCall.of("step", as_arguments(example), roles, False, compare=True), context
        )
    if context.group_ckpt_save_file:
        save_groups(context.group_ckpt_save_file, (g for state in states for g in state.groups()))
    if context.compile:
        compile_layers(model, context)
    if context.recompute not in (None, "none"):
        recompute_layers(model, str(context.recompute))
    return ParallelModule(Engine(model, Store(model, context, states), context, loss_fn), roles)


def _learn_roles(call: ModelCall, context: ParallelContext) -> None:
    """Fix the inputs' roles without a graph, by comparing the ranks' examples."""
    roles, alone = call.roles, context.parallel_mode == "stand_alone"
    roles.require_declared_among(call.names)
    call.reports = [call.report] if alone else meet("parallelize", call.report)
    roles.learn([report.inputs for report in call.reports])
    # Only micro-batches would cut a shared input, and equal examples show nothing.
    if context.grad_accumulation_step == 1 or all(map(call.is_equal, call.names)):
        return
    for name, tensor in zip(call.names, call.tensors):
        is_open = roles.fixed[name] == 0 and not roles.is_declared(name) and call.is_equal(name)
        # Masks and integer labels are often equal by chance.
        if is_open and tensor.is_floating_point() and tensor.unique().numel() > 2:
            roles.fixed[name] = None
            warnings.warn(
                f"The input {label(name)!r} has as many rows as the batch, but is equal on all "
                f"ranks, so all rows are taken to share it. Say so with batch_dims={{{name[0]!r}: "
                "None}, or give the dim of its rows there",
                stacklevel=4,
            )


@collector_paused()
def _planned(
    model: nn.Module,
    example: Any,
    context: ParallelContext,
    loss_fn: LossFn | None,
    roles: Roles,
    *,
    mesh: Mesh | None,
    cluster: Cluster | str | None,
    layouts: Mapping[str, Layout] | None,
    pad_values: Mapping[Any, float] | None,
) -> ParallelModule:
    """Search, and only then shard the parameters: a failure leaves the model as it was."""
    ranks, padding = job.world_size(), Padding(model, pad_values)
    if cluster is None:
        cluster = Cluster.detect(next((p.device.type for p in model.parameters()), "cpu"))
    cluster = (parse_or_load(cluster) if isinstance(cluster, str) else cluster).for_job(ranks)
    mesh, layouts, context = on_every_rank(partial(for_stages, mesh, layouts, context, ranks))
    strategy, pieces = context.dataset_strategy, None
    if isinstance(strategy, tuple):
        pieces = on_every_rank(partial(Pieces, strategy, example))
    call = begin_call("step", as_arguments(example), roles, pieces, context, model.modules())
    accept_reports(call, meet("parallelize", call.report))
    roles.require_declared_among([name for report in call.reports for name in report.inputs])
    names = [path[-1] for path in call.structure.paths]
    matched = alike_on_every_rank(
        partial(Layouts.match, model, names, layouts), repr, SETUPS_DIFFER
    )
    most_ops = None if context.capture == "always" or pieces else MOST_OPS
    config = CaptureConfig(
        model,
        loss_fn,
        matched,
        context.param_dtype,
        roles,
        most_ops,
        alltoall=context.enable_alltoall,
        regions=regions_for(context, bool(mesh or layouts)),
    )
    programs = Programs(config, context, padding)
    with torch.enable_grad():
        call, program, failure = capture_example(programs, call, context)
        if failure and pieces:
            raise failure
        if failure and context.degrees and context.degrees.splits_model:
            why = f"the model cannot be captured, since {failure.reason} ({failure.line})"
            raise context.degrees.refusal(why, ranks, lambda *_: False)
        try:
            choose_plan(programs, program, context, cluster, mesh)
        except ValueError as error:
            failure = failure_despite_regions(config, context, error)
            programs.config, program = replace(config, regions=None), None
            choose_plan(programs, None, context, cluster, mesh)
    plan = programs.plan
    states = planned_states(model, context, plan._placed, staged=plan.pipeline_stages > 1)
    engine = Engine(model, Store(model, context, states), context, loss_fn)
    wrapper = ParallelModule(engine, roles, pieces)
    budget = Budget(engine.store, context, context.memory_limit or cluster.device.usable_memory)
    graph = program.graph if program else programs.task.graph
    ops, is_cut = len(graph.nodes), engine.store.is_cut
    counts = CallCounts(calls_per_capture(plan, ops, is_cut), range_pays(plan, ops, is_cut))
    if program:
        eager = engine.heads.as_it_runs(graph)
        budget.activations = Activations.of_graph(eager, layers(model), ranks, call)
    if program and not failure and not call.stands_in:
        programs.keep_example(program, call)
        if not call.ragged:
            counts.start_with(call.digest)
        if is_dry_run():
            point = programs.batch(call, force_padding=True).point
            programs.lower(program, point, "forward" if graph.loss is None else "step")
    dispatcher = wrapper._dispatch_with(programs, budget, counts, failure)
    if failure:
        dispatcher.cannot_capture(failure)
    return wrapper


def _check_arguments(model: nn.Module, mesh: Mesh | None, grad_scaler: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a meshwright.Mesh, such as Mesh((2, 4), names), not {mesh!r}"
        )
    if grad_scaler is not None and not isinstance(grad_scaler, torch.amp.GradScaler):
        raise TypeError(f"grad_scaler must be a torch.amp.GradScaler, not {grad_scaler!r}")
    parameters = dict(model.named_parameters())
    taken = [n for n, p in parameters.items() if isinstance(p, ShardedTensor) or holds_hooks(p)]
    if isinstance(model, ParallelModule) or 0 < len(taken) == len(parameters):
        raise ValueError(
            "The model is already parallelised; build one for each call of parallelize, and one "
            "on each simulated rank"
        )
    if taken:
        raise ValueError(
            f"The model shares its parameter {taken[0]} with one that is already parallelised "
            f"({user_line()}), but a parameter can belong to only one. Put both plain models in "
            "one module whose forward calls them, and parallelize that once"
        )
