"""`dataset_strategy`: each rank passes one piece of each input, cut along any dims."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from meshwright.comm import job
from meshwright.graph.structure import flatten
from meshwright.layout.layout import Layout
from meshwright.mesh.mesh import Mesh
from meshwright.program.executable import Window
from meshwright.rules.operands import Arguments
from meshwright.tensor.convert import from_local

Path = tuple[Hashable, ...]


class Pieces:
    """Pieces go to ranks in row-major order. With fewer pieces, consecutive ranks share one."""

    def __init__(self, strategy: Sequence[Sequence[int]], example: Any) -> None:
        self._layouts = piece_layouts(strategy, example, job.world_size())
        first = next(iter(self._layouts.values())).mesh
        self.data_shard = first.coordinate(job.rank())[0], first.shape[0]

    def joined(self, arguments: Arguments) -> tuple[Arguments, list[Window]]:
        """The whole inputs, and where in them this rank's pieces lie."""
        tensors, structure = flatten((arguments[0], dict(sorted(arguments[1].items()))))
        wholes, windows = [], []
        for index, (tensor, path) in enumerate(zip(tensors, structure.paths)):
            if (layout := self._layouts.get(path)) is None:
                raise ValueError(
                    f"dataset_strategy has no entry for the input {path[-1]!r}; pass inputs as "
                    "the example did"
                )
            wholes.append(from_local(tensor, layout).full_tensor())
            at = layout.mesh.coordinate(job.rank())
            for dim, split in enumerate(layout.bind(wholes[-1].shape).dims):
                start, stop = (split.intervals(at) or [(0, 0)])[0]
                windows.append(Window(index, dim, start, stop - start))
        return structure.build(wholes), windows


def piece_layouts(
    strategy: Sequence[Sequence[int]], example: Any, ranks: int
) -> dict[Path, Layout]:
    """Who passes which piece of each input. Raises if the strategy does not fit."""
    # In the example's own order, which is what the entries follow.
    arguments = ((), dict(example)) if isinstance(example, Mapping) else (example, {})
    tensors, structure = flatten(((example,), {}) if torch.is_tensor(example) else arguments)
    if len(strategy) != len(tensors):
        raise ValueError(
            f"dataset_strategy has {len(strategy)} entries, but the example has "
            f"{len(tensors)} tensors; give one entry for each, in order"
        )
    layouts: dict[Path, Layout] = {}
    for path, tensor, counts in zip(structure.paths, tensors, strategy):
        if len(counts) != tensor.ndim or ranks % math.prod(counts):
            raise ValueError(
                f"dataset_strategy's entry {tuple(counts)} for input {path[-1]!r} must have "
                f"{tensor.ndim} counts, one per dim, whose product divides the {ranks} ranks"
            )
        names = [f"dim{dim}" for dim in range(len(counts))]
        mesh = Mesh((*counts, ranks // math.prod(counts)), (*names, "same"))
        layouts[path] = mesh.layout(*names)
    return layouts
