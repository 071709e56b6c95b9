"""The dispatch mode that watches a model run on fake tensors and writes down its ops."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright import _torch
from meshwright._torch import OpOverload
from meshwright.graph.annotate import PIN
from meshwright.graph.capture.aliases import Cell, View
from meshwright.graph.capture.builder import Builder
from meshwright.graph.capture.origins import Origins
from meshwright.graph.graph import CaptureError, Value
from meshwright.graph.ranges.sizes import Known, Reading, Sizes
from meshwright.rules.operands import flat_outputs, substitute
from meshwright.rules.table import decomposition_for
from meshwright.rules.variants import pure_variant

aten = torch.ops.aten

_IDENTITIES = (aten.detach.default, aten.alias.default, aten.detach_.default)
_DETERMINANTS = (aten._linalg_det.default, aten._linalg_slogdet.default)
_NORMS_WITH_STATISTICS = (aten.native_batch_norm.default, aten._native_batch_norm_legit.default)


class DataDependent(Exception):
    """The model's Python code asked for a tensor's values."""


class Recorder(_torch.TorchDispatchMode):
    """Sits below autograd and above fake tensors, so it sees both passes as aten ops."""

    def __init__(self, origins: Origins, symbols: _torch.Symbols | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._example = Sizes(symbols.example if symbols else {})
        self.builder = Builder(self._example if symbols else None)
        self._symbolic = symbols is not None
        self.origins = origins
        self.readings: list[Reading] = []
        # Each entry holds its tensor, so that the id is not given to another.
        self._cells: dict[int, tuple[torch.Tensor, Cell, Hashable]] = {}
        self._outside: set[Cell] = set()
        self.parameters: dict[int, torch.Tensor] = {}
        """The fake of each of the model's parameters, by the real one's id."""

    def source(self, fake: torch.Tensor, value: Value | None = None) -> Value:
        """Declare a tensor that the graph is given, or else that holds `value`."""
        return self._track(fake, Cell(value or _describe(fake))).value

    def standing_for(self, value: Value, like: torch.Tensor) -> torch.Tensor:
        """A new fake that holds this value."""
        fake = _torch.fake_like(like)
        self._track(fake, Cell(value))
        return fake

    def read(self, tensor: torch.Tensor) -> Value:
        return self._cell(tensor).read(self.builder)

    def uses(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._cells

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if op.namespace in ("prim", "profiler"):
            return op(*args, **(kwargs or {}))
        if op.namespace in ("c10d", "_c10d_functional"):
            raise CaptureError("it calls a collective itself; use hybrid_parallel for that")
        self.builder.origin = self.origins.current()
        if not self.parameters.keys().isdisjoint(map(id, flat_outputs(args))):
            args, kwargs = substitute(args, kwargs or {}, torch.Tensor, self._as_parameter)
        return self._record(op, tuple(args), kwargs or {})

    def _as_parameter(self, tensor: torch.Tensor) -> torch.Tensor:
        """A parameter that the model keeps in a list, say, is no constant: it may be sharded."""
        if (fake := self.parameters.get(id(tensor))) is None:
            return tensor
        if tensor.requires_grad:  # autograd has seen the real one already
            raise _unreached(tensor)
        return fake

    def _record(self, op: OpOverload, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if op is PIN:
            # The tensor stays the same tensor, as it does on one device.
            value = self.read(args[0])
            self._cell(args[0]).value = self.builder.emit_one(op, value, value, args[1])
            return args[0]
        if op.is_view and not isinstance(args[0], torch.Tensor):
            # Backward conjugates a complex factor that was a Python number.
            with _torch.real_tensors():
                number = op(*args, **kwargs).resolve_conj().clone()
            return self._record(aten.lift_fresh.default, (number,), {})
        if op.is_view and (composite := _torch.composite_kernel(op)):
            # Only a decomposition gets here with `to` or `reshape`, which may or may not copy.
            with self:
                return composite(*args, **kwargs)
        if op in _IDENTITIES:
            result = _torch.run_fake(op, args, {})
            self._track(result, self._cell(args[0]))
            return result
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            # A new fake, since torch's own would remember the constant past later writes.
            result = torch.empty(args[0].shape, dtype=args[0].dtype, device=args[0].device)
            self._track(result, Cell(self.builder.constant(args[0], literal=True)))
            return result
        if torch.Tag.data_dependent_output in op.tags:
            return self._from_known_values(op, args)
        if op in (aten.as_strided.default, aten.as_strided_.default):
            return self._restride(op, *args, **kwargs)
        if op in _NORMS_WITH_STATISTICS and args[3] is not None and args[5]:
            # These update the running statistics, the first without its schema saying so.
            results = self._pure(aten._native_batch_norm_legit_functional.default, args, kwargs)
            for statistic, updated in zip(args[3:5], results[3:]):
                self._write(statistic, updated)
            return results[:3]
        if op in _DETERMINANTS and not args[0].is_contiguous() and not args[0].is_complex():
            # Backward expects the factors of the transpose exactly when the input is contiguous,
            # as every shard is made to be.
            args = (self._pure(aten.transpose.int, (args[0], -1, -2), {}),)
        if written := _torch.written_arguments(op, args, kwargs):
            return self._mutation(op, args, kwargs, written)
        return self._pure(op, args, kwargs)

    def _pure(self, op: OpOverload, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        result = _torch.run_fake(op, args, kwargs)
        fakes = flat_outputs(result)
        if not any(isinstance(fake, torch.Tensor) for fake in fakes):
            return result
        value_args, value_kwargs = substitute(args, kwargs, torch.Tensor, self.read)
        if self._symbolic:
            given = value_args, value_kwargs
            value_args, value_kwargs = substitute(*given, _torch.SYMBOLIC, _torch.formula_of)
        is_view = op.is_view
        if not is_view and not self.builder.has_rule(op, value_args, value_kwargs):
            decomposed = self._decomposed(op, args, kwargs)
            if decomposed is not NotImplemented:
                return decomposed
        outputs = tuple(
            _describe(fake) if isinstance(fake, torch.Tensor) else None for fake in fakes
        )
        stream = 0
        if self.builder.draws(op, value_args, value_kwargs):
            if any(isinstance(item, torch.Generator) for item in (*args, *kwargs.values())):
                raise CaptureError("it draws random numbers from a generator of its own")
            # Drawn from torch's generator, which activation checkpointing rewinds to recompute.
            with _torch.real_tensors():
                stream = int(torch.randint(1, 2**62, (), device="cpu"))
        values = self.builder.emit(op, value_args, value_kwargs, outputs, stream)
        for position, (fake, value) in enumerate(zip(fakes, values)):
            if value is not None:
                cell = self._track(fake, Cell(value))
                if is_view:
                    call = (op, value_args[1:], value_kwargs, outputs, position)
                    cell.view = View(self._cell(args[0]), *call, seen=value_args[0])
        return result

    def _decomposed(self, op: OpOverload, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """The op in terms of others, if all of those have rules. Unused nodes are dropped later."""
        decomposition = decomposition_for(op)
        if decomposition is None:
            return NotImplemented
        start = len(self.builder.nodes)
        try:
            with self:
                result = decomposition(*args, **kwargs)
        except (DataDependent, *_torch.DATA_DEPENDENT_ERRORS):
            return NotImplemented
        if result is NotImplemented or any(node.fallback for node in self.builder.nodes[start:]):
            return NotImplemented
        # The op promises new tensors, where its decomposition may return views of the inputs.
        return substitute([result], {}, torch.Tensor, self._copy)[0][0]

    def _copy(self, tensor: torch.Tensor) -> Any:
        return self._record(aten.clone.default, (tensor,), {})

    def _mutation(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: Mapping[str, Any], written: list[Any]
    ) -> Any:
        pure = pure_variant(op)
        if pure is None or not all(isinstance(target, torch.Tensor) for target in written):
            raise CaptureError(f"{op} writes to its arguments and has no pure form")
        outs = {name for name, item in kwargs.items() if any(item is target for target in written)}
        if op is aten.bernoulli_.float and len(args) == 1:
            args = (*args, 0.5)  # a default that the pure op lacks
        results = self._record(pure, args, {k: v for k, v in kwargs.items() if k not in outs})
        if torch.Tag.inplace_view in op.tags:
            self._track(_torch.run_fake(op, args, kwargs), self._cell(results))
            return args[0]
        # A pure form returns what the op returns, and then anything else that the op writes.
        flat = flat_outputs(results)
        returned, updated = flat[: -len(written)], flat[-len(written) :]
        for target, result in zip(written, updated):
            if outs and target.shape != result.shape:
                self._track(target.resize_(result.shape), Cell(_describe(target)))
            self._write(target, result)
        returned = returned or written
        return returned[0] if len(returned) == 1 else tuple(returned)

    def _write(self, target: torch.Tensor, result: torch.Tensor) -> None:
        cell = self._cell(target)
        if cell.base in self._outside:
            raise CaptureError("it writes to a tensor that is not one of the model's buffers")
        if result.shape != target.shape:
            raise RuntimeError(
                f"Cannot write shape {tuple(result.shape)} into {tuple(target.shape)}"
            )
        value = self.read(result)
        if value.dtype != target.dtype:
            like = replace(value, dtype=target.dtype)
            value = self.builder.emit_one(aten._to_copy.default, like, value, dtype=target.dtype)
        cell.write(self.builder, value)

    def _from_known_values(self, op: OpOverload, args: tuple[Any, ...]) -> Any:
        def known(tensor: torch.Tensor) -> Known:
            value = self.read(tensor)
            with _torch.real_tensors():
                result = self.builder.known(value)
            if result is None:
                raise DataDependent
            return result

        given, _ = substitute(args, {}, torch.Tensor, known)
        self.readings.append(Reading.of(op, given, self._example))
        return self.readings[-1].result

    def _restride(
        self,
        op: OpOverload,
        tensor: torch.Tensor,
        size: list[int],
        stride: list[int],
        storage_offset: int | None = None,
    ) -> Any:
        """Shards have strides of their own, so the elements shown are picked by index instead."""
        offset = 0 if storage_offset is None else storage_offset - int(tensor.storage_offset())
        steps = zip(size, stride, tensor.stride())
        cell = self._cell(tensor)
        if tuple(size) != tensor.shape or offset or any(n > 1 and a != b for n, a, b in steps):
            count = tensor.numel()
            last = offset + sum((length - 1) * step for length, step in zip(size, stride))
            if not tensor.is_contiguous() or offset < 0 or last >= count:
                raise CaptureError("it uses as_strided to reach memory outside a contiguous tensor")
            with _torch.real_tensors():
                numbers = torch.arange(count, device=tensor.device).as_strided(size, stride, offset)
                index = self.builder.constant(numbers.contiguous(), literal=True)
            flat = cell.viewed(self.builder, (count,), aten.view.default, [count])
            cell = flat.viewed(self.builder, tuple(size), aten.index.Tensor, [index])
        result = op(tensor, size, stride, storage_offset)
        self._track(result, cell)
        return result

    def _cell(self, tensor: torch.Tensor) -> Cell:
        if entry := self._cells.get(id(tensor)):
            return entry[1] if entry[2] == _place(tensor) else self._reassigned(tensor)
        if _torch.is_fake(tensor):
            raise CaptureError("it uses a tensor left over from another trace")
        if tensor.requires_grad:
            raise _unreached(tensor)
        cell = self._track(tensor, Cell(self.builder.constant(tensor, literal=False)))
        self._outside.add(cell)
        return cell

    def _reassigned(self, tensor: torch.Tensor) -> Cell:
        """`tensor.data = other` runs no op, and shows only in the memory that the two now share."""
        place = _place(tensor)
        for _, cell, theirs in reversed(self._cells.values()):
            if theirs == place and self._cells[id(tensor)][1].base not in self._outside:
                return self._track(tensor, cell)
        raise CaptureError("it assigns to `.data` of a tensor that is not one of its buffers")

    def _track(self, tensor: torch.Tensor, cell: Cell) -> Cell:
        self._cells[id(tensor)] = (tensor, cell, _place(tensor))
        return cell


def _unreached(tensor: torch.Tensor) -> CaptureError:
    return CaptureError(
        f"it uses a tensor of shape {tuple(tensor.shape)} that requires a gradient but "
        "was reached neither as an input nor as an attribute of the model"
    )


def _place(tensor: torch.Tensor) -> Hashable:
    if tensor.layout != torch.strided:
        return None
    numbers = (tensor.storage_offset(), *tensor.shape, *tensor.stride())
    return tensor.untyped_storage(), *map(_torch.example_of, numbers)


def _describe(tensor: torch.Tensor) -> Value:
    if tensor.layout != torch.strided:
        raise CaptureError("it makes a sparse tensor, as an embedding with sparse=True does")
    return Value(tuple(map(_torch.formula_of, tensor.shape)), tensor.dtype, tensor.device)
