"""The arguments of an eager call, which can be cut by rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import pytree
from meshwright.graph.structure import Structure, flatten
from meshwright.rules.operands import Arguments
from meshwright.train.inputs.call import ModelCall
from meshwright.train.inputs.roles import Role

# Two, since batch norm refuses one.
_MADE_UP_ROWS = 2


@dataclass(frozen=True)
class Share:
    tensors: Sequence[Tensor]
    structure: Structure
    roles: Sequence[Role]
    rows: int | None
    original: Arguments | None = None
    """The caller's own objects, while no tensor is replaced. The model may write to a cache."""

    @staticmethod
    def of(call: ModelCall, rank: int) -> Share:
        roles = [call.role(name) for name in call.names]
        return Share(call.tensors, call.structure, roles, call.counts[rank], call.arguments)

    @property
    def arguments(self) -> Arguments:
        return self.original or self.structure.build(self.tensors)

    def is_main(self, index: int) -> bool:
        """Whether this tensor has one entry for each of the batch's rows."""
        role = self.roles[index]
        return isinstance(role, int) and self.tensors[index].shape[role] == self.rows

    @property
    def can_be_cut(self) -> bool:
        roles = enumerate(self.roles)
        return self.rows is not None and all(r is None or self.is_main(at) for at, r in roles)

    def map(self, change: Callable[[int, Tensor], Tensor]) -> Share:
        tensors = [change(index, tensor) for index, tensor in enumerate(self.tensors)]
        same = all(new is old for new, old in zip(tensors, self.tensors))
        return self if same else replace(self, tensors=tensors, original=None)

    def part(self, index: int, count: int) -> Share:
        """One of `count` runs of rows, whose lengths differ by one at most."""
        if count == 1:
            return self
        if self.rows is None:
            raise ValueError(
                f"The batch cannot be cut in {count}, as no argument is a tensor with rows; "
                "pass tensors, alone or in lists, tuples and dicts"
            )

        def cut(at: int, tensor: Tensor) -> Tensor:
            return tensor.tensor_split(count, self.roles[at])[index] if self.is_main(at) else tensor  # type: ignore[arg-type]

        return replace(self.map(cut), rows=self.rows // count + (index < self.rows % count))

    def resized(self) -> Share:
        """With another number of rows, if the inputs allow that."""
        if not self.can_be_cut:
            return self
        return self.repeated() if self.rows == 1 else self.part(0, 2)

    def repeated(self) -> Share:
        """With each of its rows twice."""

        def twice(at: int, tensor: Tensor) -> Tensor:
            return torch.cat([tensor] * 2, self.roles[at]) if self.is_main(at) else tensor  # type: ignore[arg-type]

        return replace(self.map(twice), rows=self.rows and 2 * self.rows)

    def to(self, dtype: torch.dtype | None) -> Share:
        """With floating-point tensors cast."""
        return self.map(lambda _, t: t.to(dtype) if dtype and t.is_floating_point() else t)

    def made_up(self, like: Sequence[tuple[Sequence[int], torch.dtype] | None]) -> Share:
        """With made-up rows, for a rank that has none, since few models run on no rows.

        `like` has another rank's shape and dtype for each tensor, where those are known.
        """

        def fill(at: int, tensor: Tensor) -> Tensor:
            if not self.is_main(at):
                return tensor
            sizes, dtype = like[at] or (tensor.shape, tensor.dtype)
            if len(sizes) == tensor.ndim:  # outputs keep the lengths that this rank passed
                sizes = [own or other for own, other in zip(tensor.shape, sizes)]
            shape = [_MADE_UP_ROWS if d == self.roles[at] else n or 1 for d, n in enumerate(sizes)]
            made = torch.ones(shape, dtype=dtype, device=tensor.device)
            if made.is_floating_point():
                made = torch.linspace(0.25, 0.75, made.numel()).view(shape).to(made)
            return made + tensor.sum() if tensor.requires_grad else made

        return replace(self.map(fill), rows=_MADE_UP_ROWS)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def output_tensors(output: Any) -> list[Tensor]:
    """The tensors of a model's output, also where that is an object that pytrees do not open."""
    return tensors_in(output) or flatten(output)[0]
