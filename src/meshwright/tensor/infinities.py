"""Partial sums that an op multiplies by another tensor, which may hold an infinity.

Terms of mixed sign would then add up to NaN, where one device gives an infinity.
"""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from typing import NamedTuple

import torch

from meshwright.rules.local import Exchanging, Reduce
from meshwright.rules.rule import Rule
from meshwright.rules.signature import is_inexact
from meshwright.rules.strategy import Strategy
from meshwright.tensor.spec import Spec


class Product(NamedTuple):
    """An op through which partial sums over `axes` pass, by its inputs' positions."""

    axes: tuple[int, ...]
    terms: tuple[int, ...]
    factors: tuple[int, ...]

    @staticmethod
    def of(rule: Rule, strategy: Strategy, specs: Sequence[Spec]) -> Product | None:
        linear = {index for group in rule.linear for index in group} - rule.addends
        axes = {axis for index in linear for axis in strategy.inputs[index].partial}
        terms = [at for at, each in enumerate(strategy.inputs) if axes <= set(each.partial)]
        factors = [
            at
            for at, spec in enumerate(specs)
            if at not in terms and at not in rule.unread and is_inexact(spec.dtype)
        ]
        return Product(tuple(sorted(axes)), tuple(terms), tuple(factors)) if factors else None

    def can_look(self, strategy: Strategy, specs: Sequence[Spec]) -> bool:
        """Whether all ranks along the axes hold the same factors, and not on a device."""
        whole = not any(strategy.inputs[at].partial for at in self.factors)
        return whole and all(specs[at].device.type == "cpu" for at in self.factors)

    def is_finite(self, shards: Sequence[torch.Tensor]) -> bool:
        return all(cmath.isfinite(shards[at].sum().item()) for at in self.factors)

    def with_totals(self, shards: Sequence[torch.Tensor]) -> Exchanging:
        """The shards, with the sums reduced."""
        totals = list(shards)
        for at in self.terms:
            totals[at] = yield Reduce(shards[at], self.axes)
        return totals
