"""Finding out what a region returns, and whether it keeps the rows apart.

The code runs on two made-up rows, together and apart. Values and gradients must come out the same.
That sees inside kernels; `meetings.py` sees what such data does not bring out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.graph.capture.snapshot import Snapshot
from meshwright.rules.rule import Work
from meshwright.train.inputs.call import checksum
from meshwright.train.planned.regions.callee import Callee, Form, Returned, Unsuited
from meshwright.train.planned.regions.meetings import why_rows_meet
from meshwright.train.planned.regions.region import (
    LABEL_MEAN,
    MEAN,
    SUM,
    Region,
    RegionOutput,
    Usage,
    row_elements,
    with_rows,
)
from meshwright.train.planned.regions.trials import (
    Meter,
    agree,
    distance,
    for_real,
    has_gradients,
    made_up,
    tolerance_of,
)

_DIFFERS = "a row's results depend on the other rows"
# How code may refuse values that are made to be odd.
_BAD_VALUES = (ArithmeticError, AssertionError, RuntimeError, ValueError)
# The trial on many equal rows has as many as the batch, or as fit into inputs of this size.
_CROWD_ELEMENTS = 1 << 22


def probe(
    callee: Callee,
    rows: int,
    row_dims: Sequence[int | None],
    known: Mapping[int, Tensor],
    is_autograd_function: bool,
) -> Region:
    """`known` has the inputs whose real values are at hand. Raises `Unsuited`."""
    with for_real(callee):
        modules, roots = nn.ModuleList(callee.modules), (callee.function, *callee.arguments)
        before = Snapshot(modules, *roots, buffers=True)
        try:
            trial = _Probe(callee, rows, tuple(row_dims), known, is_autograd_function)
            # What the first run changed may have been a cache.
            settled = Snapshot(modules, *roots, buffers=True)
            region = trial.region()
            if settled.differs():
                raise Unsuited(f"{callee.name} changes Python state, or leaves a value behind")
            return region
        finally:
            before.restore()


def shapes_returned(
    region: Region, shapes: Sequence[Sequence[int]], numbers: list[float]
) -> list[torch.Size]:
    """The shapes of the results for inputs of other shapes."""
    callee = region.callee
    with for_real(callee), callee.running(seed=0):
        before = Snapshot(nn.ModuleList(callee.modules), buffers=True)
        try:
            tensors = made_up(callee, shapes, {}, positive=False)
            return [each.shape for each in callee(tensors, numbers).results]
        finally:
            before.restore()


class _Probe:
    def __init__(
        self,
        callee: Callee,
        rows: int,
        row_dims: tuple[int | None, ...],
        known: Mapping[int, Tensor],
        is_autograd_function: bool,
    ) -> None:
        self._callee, self._rows, self._dims = callee, rows, row_dims
        self._is_function, self._tolerance = is_autograd_function, tolerance_of(callee)
        self._rowed = {at: dim for at, dim in enumerate(row_dims) if dim is not None}
        self._known, self._draws = set(known), False
        shapes = [with_rows(form.shape, dim, rows, 2) for form, dim in zip(callee.inputs, row_dims)]
        two_rows = {
            at: torch.cat([tensor.chunk(rows, dim)[0]] * 2, dim) if dim is not None else tensor
            for at, tensor in known.items()
            for dim in [row_dims[at]]
        }
        with suppress(Exception):
            self._tensors = made_up(callee, shapes, two_rows, positive=False)
            if all(each.isfinite().all() for each in self._first_run().results):
                return
        self._tensors = made_up(callee, shapes, two_rows, positive=True)
        self._first_run()

    def region(self) -> Region:
        labels = self._ignore_some_labels()
        both = self._run(self._tensors) if labels else self._first
        apart = [self._run(self._row(row)) for row in (0, 1)] if self._rowed else [both]
        beside = self._beside_an_extreme_row()
        results = self._results(both, apart, beside)
        described = self._rows, self._dims, results, both.structure, self._draws, self._usage
        region = Region(self._callee, *described, labels)
        if not self._rowed:
            return region
        split = replace(region, results=self._with_totals(region, both, apart))
        why = self._why_whole(split, both, apart, beside)
        return replace(region, rows_meet=why) if why else split

    def _first_run(self) -> Returned:
        callee, tensors = self._callee, self._tensors
        sums, saved = [checksum(each) for each in tensors], dict[object, int]()

        def pack(tensor: Tensor) -> Tensor:
            saved[_torch.storage_id(tensor)] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        meter = Meter(callee.name, tensors)
        with callee.running(seed=0), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            state = callee.random_state()
            with meter:
                self._first = returned = callee(tensors, callee.numbers)
            self._draws = state != callee.random_state()
        for at, (tensor, before) in enumerate(zip(returned.given, sums)):
            # An autograd function must say so if its caller is to see what it wrote.
            is_copy = _torch.storage_id(tensor) != _torch.storage_id(tensors[at])
            is_scratch = self._is_function and is_copy and not _is_returned(tensor, returned)
            if not is_scratch and checksum(tensor) != before:
                raise Unsuited(f"{callee.name} writes to an input, a parameter or a buffer")
        if not returned.results or returned.structure.numbers:
            raise Unsuited(f"{callee.name} returns Python values")
        for tensor in tensors:
            saved.pop(_torch.storage_id(tensor), None)
        copies = sum(tensors[at].nbytes for at in self._rowed)
        largest = max(each.nbytes for each in returned.results)
        work = Work(sum(saved.values()) + copies + 2 * largest, meter.touched_bytes, meter.launches)
        elements = row_elements([each.shape for each in tensors], self._dims)
        self._usage = Usage(elements, meter.flops, work)
        return returned

    def _run(self, tensors: Sequence[Tensor], seed: int = 0) -> Returned:
        callee = self._callee
        with callee.running(seed), Meter(callee.name, tensors) if self._draws else nullcontext():
            return callee(tensors, callee.numbers)

    def _row(self, row: int) -> list[Tensor]:
        return [_part(each, dim, row) for each, dim in zip(self._tensors, self._dims)]

    def _ignore_some_labels(self) -> tuple[int, int] | None:
        """For a loss that is told of a label to ignore, gives the two rows different counts."""
        callee = self._callee
        integers = [at for at in self._rowed if not has_gradients(callee.inputs[at])]
        ignored = {each for each in callee.numbers if type(each) is int and each < -1}
        has_scalar = any(not each.ndim for each in self._first.results)
        if not (has_scalar and len(integers) == len(ignored) == 1):
            return None
        first = _part(self._tensors[integers[0]], self._rowed[integers[0]], 0)
        if first.dtype != torch.int64:
            return None
        places = torch.arange(first.numel(), device=first.device).view(first.shape)
        first.masked_fill_(places % 4 != 1, label := ignored.pop())
        return integers[0], label

    def _beside_an_extreme_row(self) -> Returned | None:
        """The first row beside one that would trip a threshold, or fill one expert."""
        tensors = list(self._tensors)
        free = set(range(len(tensors))) - self._known - self._callee.weights
        for at in free & self._rowed.keys() if self._rowed else free:
            tensors[at] = tensors[at].clone()
            second = _part(tensors[at], self._dims[at], 1)
            second.fill_(30 if has_gradients(self._callee.inputs[at]) else 1)
        try:
            return self._run(tensors)
        except _BAD_VALUES:
            return None

    def _results(
        self, both: Returned, apart: list[Returned], beside: Returned | None
    ) -> tuple[RegionOutput, ...]:
        runs = [both, *apart, beside or both]
        changing = Unsuited(f"the shapes of what {self._callee.name} returns depend on the data")
        if any(each.structure.signature != both.structure.signature for each in runs):
            raise changing
        results = []
        for values in zip(*(each.results for each in runs)):
            two, one = values[0].shape, values[1].shape
            dim = next((dim for dim, (a, b) in enumerate(zip(two, one)) if a != b), None)
            if not (
                with_rows(one, dim, 1, 2) == two == values[-1].shape and values[-2].shape == one
            ):
                raise changing
            learns = any(each.requires_grad for each in values)
            results.append(
                RegionOutput(
                    Form.of(values[0])._replace(shape=tuple(one), requires_grad=learns), dim
                )
            )
        return tuple(results)

    def _with_totals(
        self, region: Region, both: Returned, apart: list[Returned]
    ) -> tuple[RegionOutput, ...]:
        """Takes each scalar for the sum or the mean that it is nearest to."""
        inputs, totals = self._callee.inputs, [SUM]
        # Integers or a table beside the rows may weight a mean in ways that made-up ones hide.
        tables = set(range(len(inputs))) - self._rowed.keys() - self._callee.weights
        if not any(inputs[at].shape for at in tables):
            plain = all(has_gradients(inputs[at]) for at in self._rowed)
            totals += [LABEL_MEAN] if region.labels else [MEAN] * plain

        def misfit(at: int, result: RegionOutput) -> float:
            whole, *parts = (
                region.share(result, run.results[at], run.leaves, rows).sum()
                for run, rows in zip((both, *apart), (2, 1, 1))
            )
            return distance(parts[0] + parts[1], whole)

        return tuple(
            min((result._replace(total=total) for total in totals), key=lambda r: misfit(at, r))
            if not result.form.shape and result.form.dtype.is_floating_point
            else result
            for at, result in enumerate(region.results)
        )

    def _why_whole(
        self, region: Region, both: Returned, apart: list[Returned], beside: Returned | None
    ) -> str | None:
        if any(each.row_dim is None and not each.total for each in region.results):
            return "it returns a value that has no rows"
        if not all(each.isfinite().any() for each in both.results if each.numel()):
            return "it gives no finite numbers for made-up inputs, so that nothing can be compared"
        for result, ours, theirs in zip(region.results, both.results, (beside or both).results):
            ours, theirs = (_part(each, result.row_dim, 0) for each in (ours, theirs))
            if not result.total and not agree(theirs, ours, self._tolerance):
                return _DIFFERS
        if not self._same_among_many_rows(region):
            return _DIFFERS
        is_loss = all(each.total for each in region.results)
        if not (self._is_function and is_loss):
            constant = self._rowed.keys() - self._known
            if why := why_rows_meet(self._callee, self._tensors, self._rowed, constant):
                return why
        if self._is_noisy and not any(each.total for each in region.results):
            return None
        return None if self._adds_up(region, both, apart) else _DIFFERS

    def _same_among_many_rows(self, region: Region) -> bool:
        """Whether the last of many equal rows of equal tokens gets the result that it gets alone.

        They all go to one expert, and so exceed its capacity if it has one.
        """
        alone = [
            torch.full_like(each, 1) if at in self._rowed.keys() - self._known else each
            for at, each in enumerate(self._row(0))
        ]
        count = min(self._rows, 2 * _CROWD_ELEMENTS // self._usage.input_elements)
        count = max(count, 2)
        crowd = [
            t if dim is None else torch.cat([t] * count, dim) for t, dim in zip(alone, self._dims)
        ]
        try:
            one, many = (self._run(each).results for each in (alone, crowd))
        except _BAD_VALUES:
            return True
        return self._is_noisy or all(
            agree(theirs.tensor_split(count, result.row_dim)[-1], ours, self._tolerance)
            for result, ours, theirs in zip(region.results, one, many)
            if result.row_dim is not None
        )

    @cached_property
    def _is_noisy(self) -> bool:
        """Whether a kernel draws random numbers itself, which differ with the number of rows."""
        if not self._draws:
            return False
        first, second = (self._run(self._tensors, seed).results for seed in (0, 1))
        return not all(agree(a, b, self._tolerance) for a, b in zip(first, second))

    def _adds_up(self, region: Region, both: Returned, apart: list[Returned]) -> bool:
        """Whether the op on each row alone gives its values and gradients on the two."""
        dims = [0 if each.total else each.row_dim for each in region.results]
        tangents = {}
        for at, (result, shape) in enumerate(zip(region.results, region.shapes(2))):
            if result.form.requires_grad:
                generator = torch.Generator().manual_seed(at)
                values = (
                    torch.ones(shape) if result.total else torch.randn(shape, generator=generator)
                )
                tangents[at] = values.to(result.form.device, result.dtype)
        wanted = [at for at, leaf in enumerate(both.leaves) if leaf.requires_grad and tangents]

        def ends(run: Returned, row: int | None) -> list[Tensor]:
            rows = 2 if row is None else 1
            pairs = zip(region.results, run.results)
            shares = [region.share(result, value, run.leaves, rows) for result, value in pairs]
            own = {at: t if row is None else _part(t, dims[at], row) for at, t in tangents.items()}
            with self._callee.running(seed=0):
                found = region.gradients(run, own, wanted, rows) if wanted else ()
            return [
                *(each.sum() if r.total else each for r, each in zip(region.results, shares)),
                *(
                    torch.zeros_like(run.leaves[at]) if g is None else g
                    for at, g in zip(wanted, found)
                ),
            ]

        joined_at = [*(each.row_dim for each in region.results), *(self._dims[at] for at in wanted)]
        return all(
            agree(a + b if dim is None else torch.cat([a, b], dim), whole, self._tolerance)
            for dim, whole, a, b in zip(joined_at, ends(both, None), *map(ends, apart, (0, 1)))
        )


def _part(tensor: Tensor, dim: int | None, row: int) -> Tensor:
    return tensor if dim is None else tensor.tensor_split(2, dim)[row]


def _is_returned(tensor: Tensor, returned: Returned) -> bool:
    """An autograd function returns each input that it has marked as dirty."""
    return any(each is tensor for each in returned.results)
