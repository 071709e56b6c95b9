"""From a captured model and the user's options to the tasks of a search."""

from __future__ import annotations

import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any, Unpack

from torch import nn
from torch.backends import cuda

from meshwright.graph.annotate import pinned_sharding
from meshwright.graph.capture.capture import InputSpec
from meshwright.graph.graph import Graph
from meshwright.graph.structure import flatten
from meshwright.integrations import patches
from meshwright.layout.layout import Layout
from meshwright.layout.sharding import Sharding
from meshwright.mesh.cluster.cluster import Cluster, parse_or_load
from meshwright.mesh.mesh import Mesh
from meshwright.search.fusion import forms_of
from meshwright.search.plan.plan import Plan
from meshwright.search.planner import collector_paused
from meshwright.search.problem.duties import Duty
from meshwright.search.problem.task import Demands, Task
from meshwright.search.schedule.pipeline_order import stage_mesh
from meshwright.train.aliases import aliased_parameters
from meshwright.train.config.context import ParallelContext, resolve_context, warn_of_idle_options
from meshwright.train.config.keywords import ContextOptions
from meshwright.train.eager.buckets import plan_buckets
from meshwright.train.groups import write_groups
from meshwright.train.inputs.dataset import piece_layouts
from meshwright.train.loss import LossFn
from meshwright.train.planned.cache import cached
from meshwright.train.planned.capture_config import (
    MOST_OPS,
    CaptureConfig,
    ExampleBatch,
    as_arguments,
)
from meshwright.train.planned.degrees import degree_meshes
from meshwright.train.planned.layouts import Layouts, cut_over
from meshwright.train.planned.regions.regions import regions_for
from meshwright.train.planned.staging import (
    MicroBatches,
    Tasks,
    for_stages,
    search_micro_batches,
    search_shapes,
    search_staged,
    staged_tasks,
)
from meshwright.train.store import ParameterState

# A region's code runs on this machine, which may be far smaller than the cluster.
_LARGEST_REGION = 1 << 30

_QUEUED = {
    "all_group_parallel": "none",
    "same_server_group_parallel": "network",
    "no_group_parallel": "all",
}
_ATTENTION: dict[str, Callable[[], bool]] = {
    "cudnn": cuda.cudnn_sdp_enabled,
    "flash": cuda.flash_sdp_enabled,
    "efficient": cuda.mem_efficient_sdp_enabled,
}


@collector_paused()
def plan(
    model: nn.Module,
    example: ExampleBatch,
    cluster: Cluster | str,
    context: ParallelContext | None = None,
    *,
    mesh: Mesh | None = None,
    layouts: Mapping[str, Layout] | None = None,
    loss_fn: LossFn | None = None,
    **options: Unpack[ContextOptions],
) -> Plan:
    """Plan a model's training for a cluster, without ranks and without running it.

    Args:
        model: Any module that can be captured. It may be on `meta`, and is not changed.
        example: The global batch: a dict of keyword arguments, a tuple of positional ones, or one
            tensor.
        cluster: The hardware, or a spec such as "h100:4x8", or a cluster file.
        context: The options; by default, `get_parallel_context()`.
        mesh: The mesh to plan on. By default the search chooses one.
        layouts: Layouts for patterns of names, as in `parallelize`.
        loss_fn: The loss, as in `parallelize`.
        **options: Options of `ParallelContext`, which override those of `context`.

    Raises:
        CaptureError: The model cannot be captured.
        MemoryLimitError: No plan fits the memory limit.
        ValueError: The mode has no plan, or the options or layouts do not fit the cluster or model.

    Examples:
        >>> with torch.device("meta"):
        ...     model, batch = nn.Linear(4096, 4096), torch.ones(1024, 4096)
        >>> plan = mw.plan(model, batch, "h100:1x8", loss_fn=lambda y, x: y.pow(2).mean())
        >>> plan.mesh.size, plan.peak_bytes < 2**30
        (8, True)
    """
    context = resolve_context(context, options)
    warn_of_idle_options(context)
    if not context._is_planned:
        raise ValueError(
            f"parallel_mode={context.parallel_mode!r} runs the model's own code and has no plan; "
            "use 'auto_parallel' or 'semi_auto_parallel'"
        )
    patches.install("transformers.integrations.moe")
    cluster = parse_or_load(cluster) if isinstance(cluster, str) else cluster
    if context.device_num not in (None, cluster.size):
        raise ValueError(
            f"device_num={context.device_num}, but the cluster has {cluster.size} devices"
        )
    mesh, layouts, context = for_stages(mesh, layouts, context, cluster.size)
    in_pieces = isinstance(context.dataset_strategy, tuple)
    if isinstance(context.dataset_strategy, tuple):
        piece_layouts(context.dataset_strategy, example, cluster.size)
    tensors, structure = flatten(as_arguments(example))
    specs = [InputSpec.of(tensor) for tensor in tensors]
    matched = Layouts.match(model, [path[-1] for path in structure.paths], layouts)
    config = CaptureConfig(
        model,
        loss_fn,
        matched,
        context.param_dtype,
        alltoall=context.enable_alltoall,
        abridged=True,
        regions=regions_for(context, bool(mesh or layouts), _LARGEST_REGION),
    )
    graph = config.capture(structure, specs).graph
    if not in_pieces and (loop := _long_loop(graph, context)):
        warnings.warn(
            f"{loop} loops in Python over too many steps for a program, so `parallelize` runs "
            "the model's own code on each rank's rows. The plan is for that, unless degrees or a "
            "mesh say otherwise; with capture='always' it is for a program",
            stacklevel=3,
        )
        if context.parallel_mode == "auto_parallel" and not (context.degrees or mesh or layouts):
            stages = context.pipeline_stages
            if stages in (1, "auto"):
                context = context.replace(pipeline_stages=1, degrees={"dp": cluster.size})
    # Pieces are gathered before a step, so every rank starts with the whole batch.
    is_whole = context.full_batch or in_pieces
    rows = None if is_whole else next((s.shape[0] for s in specs if s.shape), None)
    row_inputs = [index for index, spec in enumerate(specs) if spec.shape[:1] == (rows,)]

    def tasks_for(graph: Graph, stages: int) -> list[Task]:
        return tasks(config, graph, row_inputs, context, cluster, mesh, stages)

    found = find_plan(MicroBatches(config, structure, specs, graph), tasks_for, context, cluster)
    if path := context.group_ckpt_save_file:
        world = range(cluster.size)
        write_groups(path, world, (group for rank in world for group in groups_of(found, rank)))
    return found


def _long_loop(graph: Graph, context: ParallelContext) -> str | None:
    """The module that would make `parallelize` give up capturing, if any would."""
    counts: Counter[str] = Counter()
    for node in graph.nodes if context.capture != "always" else ():
        counts[node.origin.module] += node.repeats * (not node.origin.backward)
    return next((name or "The model" for name, n in counts.items() if n > MOST_OPS), None)


def find_plan(
    batches: MicroBatches,
    tasks_for: Tasks,
    context: ParallelContext,
    cluster: Cluster,
    cache_key: object = None,
) -> Plan:
    """Read the plan that the context names, or else search; write it where the context says.

    With a `cache_key`, the search is cached on disk. The key holds all that the plan depends on
    besides the context and the cluster.
    """
    stages, count = context.pipeline_stages, context.grad_accumulation_step
    deadline = time.monotonic() + (context.search_budget or math.inf)
    if path := context.strategy_ckpt_load_file:
        found = Plan.load(path)
        if isinstance(stages, str):
            stages, count = found.pipeline_stages, count if count > 1 else found.micro_batches
        elif context.degrees and stages > 1 == count:
            count = found.micro_batches
        if found._pipeline and stages == found.pipeline_stages > 1 and not context.pipeline_cuts:
            # Balancing them anew would depend on this cluster and this release's cost model.
            own: dict[str, Any] = {
                "pipeline_schedule": found._pipeline.schedule,
                "pipeline_stages": stages,
            }
            if context.pipeline_schedule in (None, found._pipeline.schedule):
                context = context.replace(pipeline_cuts=found.pipeline_cuts, **own)
        candidates = staged_tasks(batches, tasks_for, context, cluster, (stages, count))
        if difference := next(_differences(found, candidates), None):
            raise ValueError(
                f"The plan in {path} {difference}. Leave strategy_ckpt_load_file out to search."
            )
    elif cache_key is not None:
        unsaved = context.replace(strategy_ckpt_save_file=None)
        anew = partial(find_plan, batches, tasks_for, unsaved, cluster)
        found = cached((cache_key, unsaved, cluster.to_dict()), anew)
    elif isinstance(stages, str):
        found = search_shapes(batches, tasks_for, context, cluster, deadline)
    elif context.degrees and stages > 1 == count:
        found = search_micro_batches(batches, tasks_for, context, cluster, deadline)
    else:
        candidates = staged_tasks(batches, tasks_for, context, cluster, (stages, count))
        found = search_staged(candidates, context, deadline)
    if context.strategy_ckpt_save_file:
        found.save(context.strategy_ckpt_save_file)
    return found


def _differences(stored: Plan, candidates: Sequence[Task]) -> Iterator[str]:
    """The ways in which a stored plan does not suit the model or the options."""
    task = candidates[0]
    for name in ("stages", "micro_batches", "schedule", "cuts", "shard_gradients"):
        theirs, ours = (getattr(each, name, None) for each in (stored._pipeline, task.pipeline))
        if theirs != ours:
            yield f"has a pipeline with {name}={theirs}, but the options give {ours}"
    if sorted(stored.mesh.ranks.flat) != sorted(task.mesh.ranks.flat):
        yield f"was made for {stored.mesh.size} ranks, but there are {task.mesh.size}"
    if task.duties and all(stored.mesh != each.mesh for each in candidates):
        yield f"is on {stored.mesh}, but degrees asks for {task.mesh}"
    shapes = {name: value.shape for name, value in task.graph.parameters.items()}
    for name in {**stored._storage, **shapes}:
        planned = stored._storage[name].shape if name in stored._storage else "absent"
        if planned != (found := shapes.get(name, "absent")):
            yield f"is for another model: {name} is {planned} there and {found} here"
    for name, pin in task.pinned.items():
        if stored._storage[name] is not pin:
            yield f"stores {name} as {stored._storage[name]}, but layouts asks for {pin}"
    if task.demands.recompute not in (None, stored._recompute):
        yield f"has recompute={stored._recompute!r}, not {task.demands.recompute!r}"


def groups_of(found: Plan, rank: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The groups in which this rank's collectives can run: one for each set of mesh axes."""
    mesh = stage_mesh(found.mesh, [rank // found.mesh.size])
    axes = range(len(mesh.axis_sizes))
    for count in axes if rank in mesh else ():
        for some in combinations(axes, count + 1):
            yield ",".join(mesh.names[axis] for axis in some), mesh.group_along(some, rank)


def tasks(
    config: CaptureConfig,
    graph: Graph,
    row_inputs: Collection[int],
    context: ParallelContext,
    cluster: Cluster,
    mesh: Mesh | None,
    stages: int = 1,
) -> list[Task]:
    """One task for each mesh worth trying, on the graph of a training step."""
    constraints = config.layouts.parameters
    pins = [*constraints.values(), *filter(None, map(pinned_sharding, graph.nodes))]
    named = [*filter(None, [mesh]), *(pin.mesh for pin in pins)]
    meshes = _meshes(named, context, cluster, cluster.size // stages)
    if graph.loss is not None:
        graph = graph.keeping([graph.loss])
    duties = {}
    if context.degrees:
        duties = degree_meshes(context, graph, cluster, meshes[0] if named else None)
        meshes = list(duties)
    semi, sharded = context.parallel_mode == "semi_auto_parallel", context.enable_parallel_optimizer
    demands = Demands(
        memory_limit=context.memory_limit or cluster.device.usable_memory,
        shard_storage=bool(sharded) if semi else sharded,
        storage_threshold=context.parallel_optimizer_threshold,
        regather=context.reshard_after_forward,
        search_mode=context.search_mode,
        follow_layouts=semi,
        recompute=context.recompute,
        fuse_loss=context.fuse_loss,
        float32_gradients=context.gradient_fp32_sync,
        alltoall=context.enable_alltoall,
        buckets=_buckets(config.model, context),
        compile=context.compile,
        queued=_QUEUED[context.communi_parallel_mode],
        attention_kernels=tuple(name for name, is_on in _ATTENTION.items() if is_on()),
    )
    found, whole = [], kept_whole(config, context) if stages == 1 else []
    for each in meshes:
        own = duties.get(each, ())
        axes = _storage_axes(each, constraints, own, context.optimizer_weight_shard_size)
        pinned = {name: Sharding.replicated(each, graph.parameters[name].shape) for name in whole}
        pinned |= constraints
        for name, constraint in constraints.items():
            if sharded and config.model.get_parameter(name).nbytes >= demands.storage_threshold:
                pinned[name] = cut_over(
                    constraint, [a for a in constraint.replica_axes if a in (axes or [a])]
                )
        links = cluster.links(each)
        task = Task(
            graph, each, cluster.device, links, demands, row_inputs, pinned, constraints, axes
        )
        found.append(replace(task, duties=own))
    graph = forms_of(found[0])[0].graph
    return [replace(task, graph=graph) for task in found]


def kept_whole(config: CaptureConfig, context: ParallelContext) -> list[str]:
    """The parameters that share memory, unless the user's own choices may need them split."""
    if context.strategy_ckpt_load_file or (context.degrees and context.degrees.splits_model):
        return []
    return sorted(aliased_parameters(config.model))


def _meshes(named: list[Mesh], context: ParallelContext, cluster: Cluster, size: int) -> list[Mesh]:
    """The meshes to try for the first stage: the user's, or else those that suit the cluster."""
    meshes = list(dict.fromkeys(named))
    if len(meshes) > 1:
        raise ValueError(f"The layouts must all be on one mesh, not on {meshes[0]} and {meshes[1]}")
    if meshes and sorted(meshes[0].ranks.flat) != list(range(size)):
        raise ValueError(f"The mesh must hold each of the {size} ranks, but is {meshes[0]}")
    widths = [shape[1] for shape in cluster.mesh_shapes()[1:]]
    shapes: list[tuple[int, ...]] = [
        (size,),
        *((size // w, w) for w in widths if size % w == 0 < size - w),
    ]
    group = context.optimizer_weight_shard_size
    place = cluster.mesh if size == cluster.size else Mesh
    if 0 < group < size and size % group == 0:
        shapes = [(size // group, group)]
    elif context.parallel_mode == "semi_auto_parallel":
        shapes = shapes[:1]
    return meshes or [place(shape, tuple("xyz"[: len(shape)])) for shape in shapes]


def _storage_axes(
    mesh: Mesh, constraints: Mapping[str, Sharding], duties: Sequence[Duty], group: int
) -> tuple[int, ...] | None:
    """The axes that make up each `group` of consecutive replicas. None means all of them."""
    if group < 0:
        return None
    taken = {axis for constraint in constraints.values() for axis in constraint.split_axes}
    taken |= {axis for axis, duty in enumerate(duties) if duty.kind == "tp"}
    replicas = [axis for axis in range(len(mesh.axis_sizes)) if axis not in taken]
    sizes = [mesh.axis_sizes[axis] for axis in replicas]
    if math.prod(sizes) % group:
        raise ValueError(
            f"optimizer_weight_shard_size={group} must divide the {math.prod(sizes)} replicas"
        )
    for first in range(len(replicas)):
        if math.prod(sizes[first:]) == group:
            return tuple(replicas[first:])
    raise ValueError(
        f"optimizer_weight_shard_size={group} needs a mesh whose last replica axes hold {group} "
        f"ranks, unlike {mesh}; write an axis of n replicas as two, (n / {group}, {group})"
    )


def _buckets(model: nn.Module, context: ParallelContext) -> dict[str, int] | None:
    """The buckets that the options lay down. All gradients are in the group "world"."""
    placed = context.all_reduce_fusion_split_indices or context.all_reduce_fusion_split_sizes
    if context.enable_all_reduce_fusion and not placed:
        return None
    alone = Mesh((1,), ("world",))
    states = [
        ParameterState(
            name, parameter, name, "world", Sharding.replicated(alone, parameter.shape), alone
        )
        for name, parameter in model.named_parameters()
    ]
    buckets = enumerate(plan_buckets(states, context))
    return {states[index].name: number for number, members in buckets for index in members}
