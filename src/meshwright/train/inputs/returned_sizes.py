"""Sizes among the model's outputs, such as a distribution's `batch_shape`.

They describe the rows that come back beside them. So where the model ran on the global batch, and
each rank is handed its own rows, they must count those.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from meshwright.graph.structure import Structure


def possible_sizes(structure: Structure, rows: int, only_rows: bool) -> list[int]:
    """The places of the numbers that may count so many rows.

    A bare number is a size only if every tensor has rows. Beside a sum, it is the sum's divisor.
    """
    signature: Any = structure.signature
    if not structure.numbers or not rows:
        return []
    shapes = {entry[0] for entry in signature if entry[1:] == (torch.Size.__qualname__,)}
    return [
        at
        for at, number in structure.numbers.items()
        if type(number) is int and number and number % rows == 0
        if signature[at][0][:-1] in shapes or (only_rows and len(signature[at][0]) == 1)
    ]


def with_own_rows(
    structure: Structure, places: Collection[int], counts: Sequence[int], rank: int
) -> Structure:
    """`counts` has each rank's rows."""
    own, total = counts[rank], max(sum(counts), 1)
    numbers = structure.numbers.items()
    return structure.with_numbers([n * own // total if at in places else n for at, n in numbers])
