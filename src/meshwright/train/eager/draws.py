"""Random numbers in an eager call: the very ones that a program draws for the same rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import (
    OpOverload,
    TorchDispatchMode,
    composite_kernel,
    op_schema,
    real_tensors,
    reseed_quietly,
)
from meshwright.mesh.mesh import Mesh
from meshwright.rules.local import KEY, Site
from meshwright.rules.noise import Patch, mix
from meshwright.rules.operands import substitute, with_operands
from meshwright.rules.rule import Operand
from meshwright.rules.strategy import build_strategy
from meshwright.rules.table import rule_for
from meshwright.rules.variants import pure_variant

# How a random op is drawn: by its row dim, or in one of these two ways.
Draw = int | str
ALIKE, OWN = "alike on all ranks", "this rank's own"

_ALONE = Mesh((1,), ("rank",))
_STREAMS: list[int] = []


def is_random(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call draws random numbers. Torch tags attention so even without dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    names = (argument.name for argument in op_schema(op).arguments)
    given = dict(zip(names, args), **kwargs)
    return "attention" not in op.name() or bool(given.get("dropout_p"))


def undecomposed(op: Any) -> Callable[..., Any] | None:
    """The kernel that autograd would have run above a dispatch mode, but for inference mode."""
    is_skipped = torch.is_inference_mode_enabled() and isinstance(op, OpOverload)
    return composite_kernel(op) if is_skipped else None


@dataclass
class Draws:
    """The random ops of one call, on `rows` rows that start at `first_row` of the global batch."""

    seed: int
    first_row: int
    rows: int
    count: int = 0

    def run(
        self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], draw: Draw
    ) -> Any:
        key = self.seed ^ _stream(self.count)
        self.count += 1
        pure = pure_variant(op)
        if op is torch.ops.aten.bernoulli_.float and len(args) == 1:
            args = (*args, 0.5)  # a default that the pure op lacks
        operands = with_operands(args, kwargs)
        rule = None if draw == OWN or pure is None or "out" in kwargs else rule_for(pure, *operands)
        if rule is None or not rule.random or rule.local is None or rule.flops:
            return op(*args, **kwargs)
        strategy = build_strategy(rule, _ALONE, {}, {})
        assert strategy is not None
        call = rule.local(Site(strategy, (0,)))
        tensors: list[Tensor] = []
        substitute(args, kwargs, Tensor, tensors.append)

        def filled(item: Any) -> Any:
            if isinstance(item, Patch) and isinstance(draw, int):
                per_row = item.dims[draw].length // max(self.rows, 1)
                return replace(item, start=(draw, self.first_row * per_row))
            return key if item is KEY else item

        given, options = substitute(call.args, call.kwargs, Operand, lambda o: tensors[o.index])
        with real_tensors():
            result = call.function(*map(filled, given), **options)
            if pure is op:
                return result
            return args[0].copy_(result)


class Drawing(TorchDispatchMode):
    """Runs one function whose random ops are known."""

    def __init__(self, draws: Draws, planned: Sequence[Draw]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws, self._planned = draws, iter(planned)

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if composite := undecomposed(op):
            with self:
                return composite(*args, **(kwargs or {}))
        if is_random(op, args, kwargs or {}):
            return self._draws.run(op, args, kwargs or {}, next(self._planned, OWN))
        return op(*args, **(kwargs or {}))


def _stream(number: int) -> int:
    """The constant that a capture mixes into the seed of the random op with this number."""
    if number >= len(_STREAMS):
        generator = torch.Generator().manual_seed(0)
        with real_tensors():
            drawn = (
                torch.randint(1, 2**62, (), generator=generator) for _ in range(2 * number + 64)
            )
            _STREAMS[:] = map(int, drawn)
    return _STREAMS[number]


def next_seed() -> int:
    """The number that torch's generator gives next, without drawing it."""
    generator = torch.default_generator.clone_state()
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


class OwnGenerators:
    """Inside, torch's generators give other numbers for each `index`, even under one seed.

    Afterwards they are as before, less the one draw that a program with random ops takes too.
    """

    def __init__(self, index: int, device: torch.device, draws: Draws | None = None) -> None:
        self._index, self._draws = index, draws
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self.used = False

    def __enter__(self) -> None:
        self._before, seed = [each.get_state() for each in self._generators], next_seed()
        for generator in self._generators:
            reseed_quietly(generator, mix(seed, self._index))
        self._seeded = [each.get_state() for each in self._generators]

    def __exit__(self, *_: object) -> None:
        for generator, seeded, before in zip(self._generators, self._seeded, self._before):
            self.used |= not torch.equal(generator.get_state(), seeded)
            generator.set_state(before)
        if self.used or (self._draws and self._draws.count):
            torch.randint(2**62, (), device="cpu")
