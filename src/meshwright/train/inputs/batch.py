"""The one global batch that a program takes, made of what each rank passes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from meshwright.graph.capture.capture import InputSpec
from meshwright.graph.ranges.range import Point
from meshwright.train.inputs.call import ModelCall, require_equal
from meshwright.train.inputs.padding import Padding
from meshwright.train.inputs.roles import LOCAL, SHARED, label


@dataclass(frozen=True)
class Batch:
    """The shapes of a global batch. Its inputs have their rows in dim 0, unlike some callers'."""

    specs: tuple[InputSpec, ...]
    # For each input that is made of the ranks' shares, the rows of each rank.
    counts: tuple[tuple[int, ...] | None, ...]
    # For each input whose lengths differ between ranks, the value to pad it with.
    pads: tuple[float | None, ...]
    names: tuple[Hashable, ...]
    # Its shapes, and the numbers among the arguments.
    point: Point
    # If any input is padded: for each rank, the point if all rows had that rank's lengths.
    own_points: tuple[Point, ...]
    # The call cannot run eagerly, so it is padded even if that may change its loss.
    forced: bool
    # A rank without rows would get outputs of the others' lengths, and not of those it passed.
    reshapes_empty_ranks: bool = False

    @property
    def row_inputs(self) -> tuple[int, ...]:
        return tuple(index for index, counts in enumerate(self.counts) if counts is not None)

    @cached_property
    def types(self) -> Hashable:
        """Everything about the inputs but their sizes."""
        specs = tuple((len(s.shape), s.dtype, s.device.type, s.requires_grad) for s in self.specs)
        return specs, self.row_inputs

    def padded(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        result = list(tensors)
        for index, (tensor, spec, value) in enumerate(zip(tensors, self.specs, self.pads)):
            if self.counts[index] and not len(tensor):
                result[index] = tensor.reshape(0, *spec.shape[1:]).to(spec.dtype)
            elif value is not None:
                missing = [size - own for size, own in zip(spec.shape[1:], tensor.shape[1:])]
                widths = [width for count in reversed(missing) for width in (0, count)]
                result[index] = torch.nn.functional.pad(tensor, widths, value=value)
        return result


def rows_first(call: ModelCall, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    dims = call.roles.dims(call.structure)
    return [t.movedim(dim, 0).contiguous() if dim else t for t, dim in zip(tensors, dims)]


def global_batch(call: ModelCall, padding: Padding, forced: bool) -> Batch:
    """Join the ranks' reports into one batch. All ranks return it, or all raise ValueError."""
    reports = call.reports
    for rank, theirs in enumerate(reports):
        if theirs.signature != reports[0].signature:
            raise ValueError(
                f"Every rank must pass the same arguments, apart from its tensors, but rank {rank} "
                f"and rank 0 differ in {_difference(reports[0].signature, theirs.signature)}"
            )
    specs, counts, pads, reshapes = [], [], [], False
    owns: list[list[tuple[int, ...]]] = [[] for _ in reports]
    for name, path, tensor in zip(call.names, call.structure.paths, call.tensors):
        column, role = [report.inputs[name] for report in reports], call.role(name)
        require_equal(name, "type", dict(enumerate(passed.kind for passed in column)))
        if role == LOCAL and len(reports) > 1 and not call.whole:
            raise ValueError(
                f"The input {label(name)!r} differs between ranks but has no rows, so the ranks' "
                "arguments cannot be joined into one batch. If it has rows, name their dim in "
                "batch_dims"
            )
        shapes = [passed.shape for passed in column]
        if isinstance(role, int):
            shapes = [(*s[role : role + 1], *s[:role], *s[role + 1 :]) for s in shapes]
        shape, count, pad = shapes[0], None, None
        if not call.whole and role not in (SHARED, LOCAL):
            count = tuple(s[0] for s in shapes)
            filled = {rank: s for rank, s in enumerate(shapes) if s[0]} or {0: shape}
            sizes = enumerate(zip(*filled.values()))
            if dims := [dim for dim, each in sizes if dim and len(set(each)) > 1]:
                pad = padding.value(call.structure, path[-1], dims)
            rest = {r: s[1:] if pad is None else len(s) for r, s in filled.items()}
            fix = f" Pad it to one length, or give parallelize pad_values={{{path[-1]!r}: ...}}."
            require_equal(name, "shape after the rows", rest, fix if pad is None else "")
            shape = (sum(count), *tuple(map(max, zip(*filled.values())))[1:])
            reshapes |= any(
                not s[0] and s[1:] and all(s[1:]) and s[1:] != shape[1:] for s in shapes
            )
        specs.append(InputSpec.of(tensor)._replace(shape=shape))
        counts.append(count)
        pads.append(pad)
        for own, passed in zip(owns, shapes):
            own.append(shape if pad is None or not passed[0] else (shape[0], *passed[1:]))
    point = Point(tuple(spec.shape for spec in specs), tuple(call.structure.numbers.values()))
    ragged = any(pad is not None for pad in pads)
    points = tuple(point._replace(shapes=tuple(own)) for own in owns if ragged)
    names = tuple(path[-1] for path in call.structure.paths)
    return Batch(tuple(specs), tuple(counts), tuple(pads), names, point, points, forced, reshapes)


def _difference(first: Sequence[Hashable], second: Sequence[Hashable]) -> str:
    odd = [item for item in (*first, *second) if (item in first) != (item in second)]
    return ", ".join(map(str, odd[:4])) or "their order"
