"""What a search is asked: a graph, how its ends are sharded, and what the user demands."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from meshwright.graph.follow import Place, Trail, follow
from meshwright.graph.graph import Graph, Value
from meshwright.graph.passes.recompute import recomputed
from meshwright.layout.sharding import Sharding, mesh_axes
from meshwright.layout.split import Segment, Split
from meshwright.mesh.cluster.hardware import Device, Link
from meshwright.mesh.mesh import Mesh
from meshwright.search.problem.duties import Duty
from meshwright.search.schedule.pipeline_order import Pipeline

_GRADIENT_PLUMBING = (torch.ops.aten.add, torch.ops.aten.clone, torch.ops.aten._to_copy)


@dataclass(frozen=True)
class Demands:
    """The options that bind a plan."""

    memory_limit: int
    # True: cut each parameter over its replicas. False: never. None: where it pays.
    shard_storage: bool | None = None
    # Parameters of fewer bytes are not cut over their replicas.
    storage_threshold: int = 0
    # Whether backward gathers parameters again. None: only to save memory.
    regather: bool | None = None
    search_mode: str = "dynamic_programming"
    # Semi-auto mode: nothing is chosen for speed. Layouts propagate; the rest splits by batch.
    follow_layouts: bool = False
    # One of `graph.passes.recompute.POLICIES`. None: only as much as the memory limit needs.
    recompute: str | None = None
    # Whether a head and its cross-entropy run as one op. None: where that pays.
    fuse_loss: bool | None = None
    float32_gradients: bool = True
    alltoall: bool = True
    # Each gradient's bucket, by parameter name. None: buckets fill up to a size.
    buckets: Mapping[str, int] | None = None
    # Which collectives may not overlap others: "none", "network" or "all".
    queued: str = "none"
    compile: bool = False
    # The fused attention kernels that torch may choose from on a GPU.
    attention_kernels: tuple[str, ...] = ("cudnn", "flash", "efficient")


@dataclass(frozen=True)
class Task:
    graph: Graph
    mesh: Mesh
    device: Device
    links: tuple[Link, ...]
    demands: Demands
    # The inputs, by position, of which each rank passes its own rows.
    row_inputs: Collection[int]
    # Parameters whose storage is given, by name.
    pinned: Mapping[str, Sharding] = field(default_factory=dict)
    # The user's layouts for some of those. They are used as they are, so only a further cut
    # of the storage may be gathered.
    constraints: Mapping[str, Sharding] = field(default_factory=dict)
    # The axes over which storage may be cut and gathered. None: all.
    storage_axes: tuple[int, ...] | None = None
    # With one, the graph is a micro-batch's and the mesh is the first stage's.
    pipeline: Pipeline | None = None
    # What each mesh axis is for, if the user has said.
    duties: tuple[Duty, ...] = ()

    def on(self, mesh: Mesh, links: tuple[Link, ...]) -> Task:
        moved = replace(self, mesh=mesh, links=links)
        vars(moved).update(batch=self.batch, widened=self.widened)  # they take a walk of the graph
        return moved

    def recomputing(self, policy: str) -> Task:
        return self if policy == "none" else replace(self, graph=recomputed(self.graph, policy))

    @property
    def once_per_step(self) -> float:
        """A micro-batch's share of what a step does once."""
        return 1 / self.pipeline.micro_batches if self.pipeline else 1.0

    @property
    def rows(self) -> int:
        return max((self.graph.inputs[at].shape[0] for at in self.row_inputs), default=1)

    @property
    def ranks(self) -> int:
        """Of all stages."""
        return self.mesh.size * (self.pipeline.stages if self.pipeline else 1)

    def stored(self, parameter: Value) -> Value:
        """The parameter in the dtype in which it, its gradient and its state are kept."""
        return replace(parameter, dtype=self.graph.masters.get(parameter, parameter.dtype))

    def wire_itemsize(self, value: Value) -> int:
        return 4 if value in self.widened else value.dtype.itemsize

    @cached_property
    def widened(self) -> frozenset[Value]:
        """Parameters' low-precision gradients, which are reduced in float32."""
        graph = self.graph
        found = {graph.gradients.get(value) for value in graph.parameters.values()}
        for node in reversed(graph.nodes) if self.demands.float32_gradients else ():
            passes_on = node.rule.view or node.op.overloadpacket in _GRADIENT_PLUMBING
            if passes_on and not found.isdisjoint(node.results):
                found.update(node.inputs)
        narrow = (value for value in found if value and value.dtype.itemsize < 4)
        return frozenset(narrow if self.demands.float32_gradients else ())

    @cached_property
    def batch(self) -> Trail:
        """Where the rows go. With whole inputs, dim 0 is still the likeliest thing to split."""
        inputs = self.graph.inputs
        rows = [inputs[index] for index in self.row_inputs]
        return follow(self.graph, dict.fromkeys(rows or [v for v in inputs if v.shape][:1], 0))

    def input_sharding(self, index: int) -> Sharding:
        shape = self.graph.inputs[index].shape
        if index not in self.row_inputs:
            return Sharding.replicated(self.mesh, shape)
        return row_sharding(self.mesh, shape, 0, 1, shape[0])

    def output_rows(self, value: Value) -> Place | None:
        """Where an output has the rows of some input. Inputs may differ in their number."""
        lengths = [self.graph.inputs[index].shape[0] for index in sorted(self.row_inputs)]
        places = (p for rows in lengths for p in self.batch.dims_of(value, rows, usual_dim=0))
        return next((place for place in places if place.size in lengths), None)

    def output_sharding(self, value: Value) -> Sharding:
        """Each rank gets the rows that it passed, and all of an output that has no rows."""
        if place := self.output_rows(value):
            return row_sharding(self.mesh, value.shape, *place)
        return Sharding.replicated(self.mesh, value.shape)


def row_sharding(mesh: Mesh, shape: tuple[int, ...], dim: int, outer: int, rows: int) -> Sharding:
    """Rows, `outer` times over in `dim`, chunked by every axis in turn."""
    inner = shape[dim] // max(outer * rows, 1)
    dims = [Split.whole(length) for length in shape]
    dims[dim] = Split.from_segments(
        [Segment(outer), Segment(rows, mesh_axes(mesh)), Segment(inner)]
    )
    return Sharding(mesh, dims)
