"""From the example that `parallelize` is given to the roles of the inputs, and to a plan."""

from __future__ import annotations

import re
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from meshwright._frames import is_meshwright_file
from meshwright.comm import job
from meshwright.comm.consensus import alike_on_every_rank, on_every_rank, on_first_rank
from meshwright.comm.objects import all_gather_object, broadcast_object
from meshwright.comm.transport.calls import CollectiveError
from meshwright.graph.capture.snapshot import Snapshot
from meshwright.graph.graph import CaptureError, Graph
from meshwright.graph.structure import flatten
from meshwright.mesh.cluster.cluster import Cluster
from meshwright.mesh.mesh import Mesh
from meshwright.search.cost.costs import OPTIMIZER_STATES
from meshwright.search.problem.task import Task
from meshwright.train.config.context import ParallelContext
from meshwright.train.groups import save_groups
from meshwright.train.inputs import evidence
from meshwright.train.inputs.call import ModelCall
from meshwright.train.inputs.roles import LOCAL, SHARED, Name, label
from meshwright.train.planned import planning
from meshwright.train.planned.capture_config import CaptureConfig
from meshwright.train.planned.layouts import Layouts
from meshwright.train.planned.program import RangeProgram
from meshwright.train.planned.programs import Programs
from meshwright.train.planned.staging import NO_SCHEDULE, MicroBatches

SETUPS_DIFFER = "Rank {rank} and rank 0 were given different meshes, clusters or layouts."

_MOST_SINGLE_GUESSES = 4


class Example(NamedTuple):
    call: ModelCall
    program: RangeProgram | None
    """Its capture, if there is one."""
    failure: CaptureError | None
    """Why no program can stand for the model's code."""


def capture_example(programs: Programs, call: ModelCall, context: ParallelContext) -> Example:
    """Capture the example, and settle the roles of its inputs by what the graph does with them."""
    programs.example_paths = call.structure.paths
    try:
        call, program = _capture_guessing_roles(programs, call, context)
        if _correct_roles(call, program.graph):
            call, program = _capture_guessing_roles(programs, call, context)
    except Exception as error:
        if context.capture == "always" or not _is_only_uncapturable(error, programs, call):
            raise
        return Example(call, None, as_capture_error(error))
    if side_effect := program.side_effect:
        if context.capture == "always":
            raise CaptureError.because(side_effect)
        return Example(call, program, CaptureError.because(side_effect))
    return Example(call, program, None)


def _capture_guessing_roles(
    programs: Programs, call: ModelCall, context: ParallelContext
) -> tuple[ModelCall, RangeProgram]:
    """Capture the call. Inputs that may be shared are taken as rows, unless the model fails."""
    for name, role in call.roles.fixed.items() if len(call.reports) > 1 else ():
        if role == LOCAL and not call.whole:
            raise CaptureError.because(f"the input {label(name)!r} counts each rank's own rows")
    errors, doubtful = [], list(_equal_on_all_ranks(call))
    # Which inputs to take as shared: none, then one at a time, then all.
    guesses: list[list[Name]] = [[], *([name] for name in doubtful[:_MOST_SINGLE_GUESSES])]
    if len(doubtful) > 1:
        guesses.append(doubtful)
    for shared in guesses:
        call.roles.fixed |= dict.fromkeys(doubtful, 0) | dict.fromkeys(shared, SHARED)
        try:
            batch = programs.batch(call, force_padding=True)
        except ValueError:
            if context.capture == "always":
                raise
            call = _as_if_alike(call)
            batch = programs.batch(call, force_padding=True)
        try:
            return call, programs.capture(call, batch)
        except (CaptureError, CollectiveError):
            call.roles.fixed |= dict.fromkeys(doubtful, 0)
            raise
        except Exception as error:
            errors.append(error)
    call.roles.fixed |= dict.fromkeys(doubtful, 0)
    raise errors[0]


def _equal_on_all_ranks(call: ModelCall) -> Iterator[Name]:
    roles = call.roles
    for name in call.names if call.same_inputs else ():
        undecided = roles.fixed[name] == 0 and name != roles.main and not roles.is_declared(name)
        if undecided and call.is_equal(name):
            yield name


def _as_if_alike(call: ModelCall) -> ModelCall:
    """The ranks' arguments make no global batch, so plan as if all passed the largest of them."""

    def size(rank: int) -> tuple[bool, int, int]:
        inputs = call.reports[rank].inputs
        elements = sum(torch.Size(passed.shape).numel() for passed in inputs.values())
        return bool(call.counts[rank]), len(inputs), elements

    source = max(range(len(call.reports)), key=size)
    blank = call.structure.build([torch.empty_like(each, device="meta") for each in call.tensors])
    tensors, structure = flatten(broadcast_object(blank, source))
    device = next((each.device for each in call.tensors), torch.device("cpu"))
    arguments = structure.build([torch.zeros_like(each, device=device) for each in tensors])
    alike = ModelCall.of(call.doing, arguments, call.roles, call.whole, compare=False)
    alike.report = alike.report._replace(mode=call.report.mode)
    alike.reports, alike.stands_in = [alike.report] * len(call.reports), True
    return alike


def _correct_roles(call: ModelCall, graph: Graph) -> bool:
    """Correct the inputs' roles by what the graph does with them. True if any has changed."""
    roles, values = call.roles, dict(zip(call.names, graph.inputs))
    with_rows = {name: value for name, value in values.items() if roles.fixed[name] == 0}
    doubtful = [] if call.stands_in else list(_equal_on_all_ranks(call))
    before, several = dict(roles.fixed), len(call.reports) > 1 and not call.whole
    for name in (name for name in with_rows if not roles.is_declared(name)):
        sure = [v for other, v in with_rows.items() if other != name and other not in doubtful]
        if several and name in doubtful and evidence.is_shared(graph, values[name], sure):
            # If the ranks passed one and the same example, being equal says nothing.
            roles.fixed[name] = 0 if all(map(call.is_equal, call.names)) else SHARED
            taken = "as shared by all rows" if roles.fixed[name] is SHARED else "as rows"
            warnings.warn(
                f"The input {label(name)!r} has as many rows as the batch, but is equal on all "
                f"ranks and is used like a table. It is taken {taken}. Say which it is with "
                f"batch_dims: {{{name[0]!r}: None}} if it is shared, or else the dim of its rows",
                stacklevel=2,
            )
        elif several and sure and evidence.is_local(graph, values[name], sure):
            roles.fixed[name] = LOCAL
    main = roles.main
    is_guess = several and main in with_rows and not roles.is_declared(main)
    if main and is_guess and (node := evidence.steps_through_rows(graph, [values[main]])):
        warnings.warn(
            f"Dim 0 of the input {label(main)!r} is taken for the batch's rows, but {node.op} "
            f"({node.origin.line}) steps along it as along a sequence. Name the dim of the "
            f"rows with batch_dims, such as {{{main[0]!r}: 1}} for [time, batch, features]",
            stacklevel=2,
        )
    return roles.fixed != before


def _is_only_uncapturable(error: Exception, programs: Programs, call: ModelCall) -> bool:
    """Whether the model works on real tensors, where it failed on fake ones. Collective."""
    if isinstance(error, CaptureError):
        return True
    frames = traceback.extract_tb(error.__traceback__)
    is_ours = not isinstance(error, RuntimeError) and is_meshwright_file(frames[-1].filename)
    is_ours |= type(error).__module__.startswith("meshwright")
    model = programs.config.model
    snapshot, works = Snapshot(model, call.arguments, buffers=True), not is_ours
    args, kwargs = call.structure.build([each.clone() for each in call.tensors])
    try:
        if works and call.counts[job.rank()] != 0:
            model(*args, **kwargs)
    except Exception:
        works = False
    snapshot.restore()
    return all(all_gather_object(works))


def as_capture_error(error: Exception) -> CaptureError:
    if isinstance(error, CaptureError):
        return error
    first_line = str(error).partition("\n")[0][:200]
    return CaptureError.because(f"tracing it raised {type(error).__name__}: {first_line}")


def failure_despite_regions(
    config: CaptureConfig, context: ParallelContext, error: ValueError
) -> CaptureError:
    """Why a model must run eagerly, when the search has failed on its opaque regions.

    Raises the search's `error` if the model has none, or if the options insist on a plan.
    """
    failure = config.regions and config.regions.failure
    exact = context.degrees or context.pipeline_cuts or context.strategy_ckpt_load_file
    if not failure or exact or context.capture == "always":
        raise error
    why = re.split(r"\. |; ", str(error))[0]
    return CaptureError.because(f"{failure.reason}; with an opaque region, {why}", failure.line)


def choose_plan(
    programs: Programs,
    program: RangeProgram | None,
    context: ParallelContext,
    cluster: Cluster,
    mesh: Mesh | None,
) -> None:
    """Search on rank 0, and give `programs` the plan. The model stays as it is."""
    config, shard = programs.config, context.enable_parallel_optimizer
    if program is not None:
        graph, rows = program.graph, program.traces.row_inputs
        batches = programs.micro_batches(program)
    else:
        # Only the parameters' storage can be planned. Stages are asked for to spread that.
        graph, rows = on_every_rank(config.parameters_only), ()
        batches = MicroBatches(config, flatten(())[1], (), graph)
        state = (2 + OPTIMIZER_STATES) * sum(value.nbytes for value in graph.parameters.values())
        if context.pipeline_stages not in (1, "auto"):
            config, mesh = replace(config, layouts=Layouts({}, {}, {})), None
            programs.config, shard = config, shard is not False
        elif shard is None:
            shard = state > (context.memory_limit or cluster.device.usable_memory) / 2
        context = context.replace(
            grad_accumulation_step=1, degrees=None, pipeline_stages=1, **NO_SCHEDULE
        )

    def tasks(graph: Graph, stages: int) -> list[Task]:
        found = planning.tasks(config, graph, rows, context, cluster, mesh, stages)
        if program is not None:
            return found
        demands = replace(found[0].demands, follow_layouts=True, shard_storage=shard)
        return [replace(found[0], demands=demands)]

    stages = context.pipeline_stages
    alike_on_every_rank(
        lambda: tasks(graph, 1 if isinstance(stages, str) else stages),
        lambda found: [(task.mesh, task.links, task.pinned) for task in found],
        SETUPS_DIFFER,
    )
    parameters = [(name, value.shape, value.dtype) for name, value in graph.parameters.items()]
    ranks = mesh and mesh.ranks.tolist()
    whole = planning.kept_whole(config, context)
    cache_key = graph.fingerprint(), parameters, rows, ranks, mesh, config.layouts, shard, whole
    plan = on_first_rank(partial(planning.find_plan, batches, tasks, context, cluster, cache_key))
    found = tasks(graph, plan.pipeline_stages)
    chosen = next((task for task in found if task.mesh == plan.mesh), found[0])
    programs.plan = plan
    programs.task = replace(
        chosen, mesh=plan.mesh, links=cluster.links(plan.mesh), pinned=plan._storage
    )
    if path := context.group_ckpt_save_file:
        save_groups(path, planning.groups_of(plan, job.rank()))
