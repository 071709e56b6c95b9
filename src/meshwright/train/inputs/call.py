"""One call of the model: this rank's arguments, and what every rank has said of its own."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from zlib_ng import zlib_ng

from meshwright.graph.structure import Structure, flatten
from meshwright.program.executable import Window
from meshwright.rules.operands import Arguments
from meshwright.tensor.sharded import ShardedTensor
from meshwright.train.inputs.roles import LOCAL, SHARED, Inputs, Name, Passed, Role, Roles, label

_FLAGS = ("None", "True", "False")


class Report(NamedTuple):
    """What a rank tells the others as a call begins."""

    signature: tuple[Hashable, ...]
    """Its arguments, but for the tensors."""
    inputs: Inputs
    mode: Hashable = None
    """Which modules train, and autocast."""
    program: int | None = None
    """The program that it expects to run, and whose guards it has checked."""
    seed: int = 0


@dataclass
class ModelCall:
    doing: str
    """`forward` or `step`."""
    arguments: Arguments
    tensors: list[Tensor]
    structure: Structure
    names: list[Name]
    roles: Roles
    whole: bool
    """Whether every rank passes the global batch."""
    grad_enabled: bool
    report: Report
    reports: Sequence[Report] = field(default=())
    windows: Sequence[Window] = ()
    """Under `dataset_strategy`, where this rank's pieces lie in the inputs."""
    stands_in: bool = False
    """Whether it is made up, for planning."""
    micro_batch: int = 0
    """The one that is running, in an eager step."""

    @staticmethod
    def of(doing: str, arguments: Arguments, roles: Roles, whole: bool, compare: bool) -> ModelCall:
        """This rank's side of a call. If ranks will `compare` inputs, those get checksums."""
        arguments = arguments[0], dict(sorted(arguments[1].items()))
        tensors, structure = flatten(arguments)
        names, inputs = roles.names(structure), {}
        for name, tensor in zip(names, tensors):
            if compare and isinstance(tensor, ShardedTensor):
                raise TypeError(
                    "Pass plain tensors to a parallelised model: this rank's rows of each"
                )
            kind = f"{tensor.dtype} on {tensor.device.type}"
            kind += " with a gradient" * tensor.requires_grad
            # SHARED is None, so an input that has no role yet gets a checksum too.
            equal = compare and (whole or roles.fixed.get(name) is SHARED)
            inputs[name] = Passed(tuple(tensor.shape), kind, checksum(tensor) if equal else None)
        report = Report(structure.signature, inputs)
        grad_enabled = doing == "step" or torch.is_grad_enabled()
        return ModelCall(
            doing, arguments, tensors, structure, names, roles, whole, grad_enabled, report
        )

    def take_reports(self, reports: Sequence[Report]) -> None:
        """Take in all ranks' reports. What cannot be one batch is an error on every rank."""
        self.reports = reports
        self.roles.learn([report.inputs for report in reports])
        if all(report.inputs == reports[0].inputs for report in reports):
            return
        for name in dict.fromkeys(name for report in reports for name in report.inputs):
            column = {r: each.inputs[name] for r, each in enumerate(reports) if name in each.inputs}
            if self.whole:
                why = " With full_batch=True every rank passes the whole batch."
                require_equal(name, "shape", {r: p.shape for r, p in column.items()}, why)
                sums = {r: f"checksum {p.checksum}" for r, p in column.items()}
                require_equal(name, "values", sums, why)
            # An empty tensor is often made without a thought for its type.
            filled = {r: passed for r, passed in column.items() if 0 not in passed.shape}
            require_equal(name, "type", {r: p.kind for r, p in filled.items()})
            if self.roles.fixed[name] != LOCAL:
                require_equal(name, "number of dims", {r: len(p.shape) for r, p in filled.items()})

    @property
    def topic(self) -> str:
        """What all ranks must be doing."""
        return self.doing + " under no_grad" * (not self.grad_enabled)

    @property
    def seed(self) -> int:
        """The seed of the call's random ops, which all ranks take from rank 0."""
        return self.reports[0].seed

    def role(self, name: Name) -> Role:
        """The input's role, unless the ranks do not share what they were expected to."""
        role = self.roles.fixed[name]
        if isinstance(role, int) and role >= len(self.report.inputs[name].shape):
            role = SHARED if self.is_equal(name) else LOCAL
        return LOCAL if role is SHARED and not self.is_equal(name) else role

    def is_equal(self, name: Name) -> bool:
        return len({report.inputs.get(name) for report in self.reports}) == 1

    @cached_property
    def counts(self) -> tuple[int | None, ...]:
        """The rows of each rank; None for one that passes no tensor with rows."""
        heard, roles = [report.inputs for report in self.reports], self.roles
        with_rows = [name for name, role in roles.fixed.items() if isinstance(role, int)]
        with_rows.sort(key=lambda name: name != roles.main)
        listed = (
            [len(set(map(roles.row_of, inputs)) - {None}) for inputs in heard]
            if roles.lists
            else [None] * len(heard)
        )
        found = zip(*(roles.counts(name, heard) for name in with_rows), listed)
        return tuple(next((n for n in each if n is not None), None) for each in found)

    @cached_property
    def same_inputs(self) -> bool:
        """Whether all ranks pass tensors for the same arguments."""
        return all(report.inputs.keys() == self.report.inputs.keys() for report in self.reports)

    @cached_property
    def differs_in_shapes_only(self) -> bool:
        """Whether the ranks' arguments would make one batch, given equal lengths."""
        alike = all(report.signature == self.report.signature for report in self.reports)
        return alike and LOCAL not in map(self.role, self.names)

    @cached_property
    def ragged(self) -> str | None:
        """In words, an input whose shape differs between ranks in more than its rows."""
        for name in dict.fromkeys(name for report in self.reports for name in report.inputs):
            dim = self.roles.fixed[name]
            shapes = {
                r: each.inputs[name].shape
                for r, each in enumerate(self.reports)
                if name in each.inputs
            }
            rest = {tuple(n for at, n in enumerate(s) if at != dim) for s in shapes.values()}
            if len(rest) > 1 and isinstance(dim, int):
                listed = ", ".join(f"{s} on rank {r}" for r, s in list(shapes.items())[:4])
                return f"{label(name)!r} has {listed}"
        return None

    @cached_property
    def kind(self) -> tuple[str, bool, Hashable, frozenset[Hashable]]:
        """Equal for calls that differ only in shapes, numbers and text, and equal on all ranks."""
        keywords = {
            item[0] if _is_leaf(item) and item[1] not in _FLAGS else item  # type: ignore[index]
            for report in self.reports
            for item in report.signature
        }
        return self.doing, self.grad_enabled, self.reports[0].mode, frozenset(keywords)

    @cached_property
    def digest(self) -> str:
        """A hash of the global batch's exact shapes, equal on all ranks and in any run."""
        passed = [
            (report.signature, [each[:2] for each in report.inputs.values()])
            for report in self.reports
        ]
        return _digest((self.grad_enabled, self.report.mode, passed))

    @cached_property
    def kind_digest(self) -> str:
        """A hash of `kind`, equal on all ranks and in any run."""
        *rest, keywords = self.kind
        return _digest((rest, sorted(map(repr, keywords))))


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _is_leaf(item: Hashable) -> bool:
    """A signature holds tensors' paths, and pairs of a path and a description."""
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], tuple)


def checksum(tensor: Tensor) -> int:
    if tensor.is_meta or not tensor.numel():
        return 0
    dense = tensor.detach().to_dense().resolve_conj().cpu()
    flat = dense.contiguous().as_strided((dense.numel(),), (1,))
    return int(zlib_ng.crc32(flat.view(torch.uint8).numpy().data))


def require_equal(name: Name, what: str, values: Mapping[int, object], fix: str = "") -> None:
    """Raise unless `values`, which has an entry for each rank, holds one value throughout."""
    (first, expected), *rest = values.items() or [(0, None)]
    for rank, value in rest:
        if value != expected:
            raise ValueError(
                f"The input {label(name)!r} must have the same {what} on every rank, but has "
                f"{expected} on rank {first} and {value} on rank {rank}.{fix}"
            )
