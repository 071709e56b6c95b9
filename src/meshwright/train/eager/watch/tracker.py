"""The dispatch mode that tags each op's results while an eager call is watched."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from meshwright import _torch
from meshwright._torch import OpOverload
from meshwright.rules.operands import flat_outputs, substitute
from meshwright.rules.table import decomposition_for
from meshwright.train.eager.draws import ALIKE, OWN, Draw, Draws, is_random, undecomposed
from meshwright.train.eager.watch.choices import Choices
from meshwright.train.eager.watch.counts import Escapes, in_users_code
from meshwright.train.eager.watch.rows import (
    NoRule,
    OneRow,
    Other,
    PartialOverRows,
    RowDim,
    RowsMeet,
    Tag,
    Tagged,
    follow_pieces,
    follow_rows,
    op_name,
)

_KEEPS_SUMS = {"clone", "_to_copy", "detach", "alias", "stack", "cat"}
_SCALES = {"mul", "div"}
_INDEX_TYPES = (torch.int32, torch.int64)
# These may fail on one rank's rows though they work on the global batch.
_NEED_ENOUGH_ROWS = {"topk", "kthvalue", "select"}


class Tracker(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, draws: Draws, state: Mapping[Hashable, str], escapes: Escapes) -> None:
        """`state` names the parameters and buffers by their memory, and has "" for inputs."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.tags: Any = _torch.WeakIdKeyDictionary()
        self._running: Any = _torch.WeakIdKeyDictionary()
        self.choices = Choices(escapes)
        self.feeds_back = False
        """Whether something that was computed from all rows flows back into each."""
        self.activation_bytes = 0
        self.backups: dict[int, tuple[Tensor, Tensor]] = {}
        """The inputs and parameters that the call wrote to, and their values before."""
        self.leftovers: Any = _torch.WeakIdKeyDictionary()
        """The names of tensors that an earlier call made of its rows and left on a module."""
        self.leftover_read: str | None = None
        self.on_data: Callable[[Tensor], None] = lambda _: None
        """Called with each tensor that is made of Python's or NumPy's data."""
        # What the function that is running has done, and the rows that its arguments count.
        self.drawn: list[Draw] = []
        self.read: list[Tensor] = []  # reduced over the rows, and turned into plain numbers
        self.reduced = False
        self.counted: Sequence[int] = ()
        self.follows_draws = self.follows_rows = True
        self.draws, self.state, self.escapes = draws, state, escapes

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, tensors = kwargs or {}, list[Tensor]()
        with _torch.no_function_modes():
            if composite := undecomposed(op):
                with self:
                    return composite(*args, **kwargs)
            substitute(args, kwargs, Tensor, tensors.append)
            given = [(tensor, self.tags.get(tensor)) for tensor in tensors]
            if isinstance(cast(object, op), _torch.HigherOrderOperator):  # such as flex_attention
                if self.follows_rows and any(tag is not None for _, tag in given):
                    self.escapes.complain(f"{op.name()} runs code whose rows cannot be followed")
                return op(*args, **kwargs)
            if op is torch.ops.aten.lift_fresh.default:
                self.on_data(tensors[0])
            if op_name(op) == "_local_scalar_dense" and isinstance(given[0][1], PartialOverRows):
                self.read.append(tensors[0])
            for tensor in tensors if self.leftovers else ():
                self.leftover_read = self.leftover_read or self.leftovers.get(tensor)
            written = flat_outputs(_torch.written_arguments(op, args, kwargs))
            for target in written:
                self.back_up(target)
            if is_random(op, args, kwargs):
                return self._draw(op, args, kwargs, given)
            try:
                result = op(*args, **kwargs)
            except (RuntimeError, IndexError):
                if op_name(op) in _NEED_ENOUGH_ROWS and isinstance(given[0][1], RowDim):
                    self._with_rows(op, args, kwargs, given, [tensors[0][:0]])
                raise
            out = written or [each for each in flat_outputs(result) if isinstance(each, Tensor)]
            if not written and not op.is_view:
                self.activation_bytes += sum(t.numel() * t.itemsize for t in out)
            self.choices.follow(op_name(op), given, out, bool(written))
            following = self.follows_rows and not self.escapes.problem
            if following and out and any(tag is not None for _, tag in given):
                self._tag(op, args, kwargs, given, out, written=bool(written))
            return result

    def _tag(
        self,
        op: OpOverload,
        args: Any,
        kwargs: Any,
        given: Tagged,
        out: list[Tensor],
        written: bool,
    ) -> None:
        tags, name = [tag for _, tag in given if tag is not None], op_name(op)
        has_rows = any(isinstance(tag, RowDim) for tag in tags)
        partials = [(t, tag) for t, tag in given if isinstance(tag, PartialOverRows)]
        meets_batch = has_rows or any(map(_is_global, tags))
        if meets_batch and any(_is_used_as_value(op, *each, out[0]) for each in partials):
            self.escapes.complain(f"{name} uses a value that is reduced over the rows")
        results: Sequence[Tag | None]
        if any(isinstance(tag, OneRow) for tag in tags) and not name.startswith("new_"):
            results = self._with_rows(op, args, kwargs, given, out)
        elif not has_rows:
            results = [_without_rows(op, name, given)] * len(out)
        else:
            self.feeds_back |= any(t.requires_grad and _is_global(tag) for t, tag in given)
            results = self._with_rows(op, args, kwargs, given, out)
            self.reduced |= any(isinstance(tag, PartialOverRows) for tag in results)
            if partials and out[0].dtype in _INDEX_TYPES and in_users_code():
                # `counts[labels]` or `labels - labels.min()` may be an index, but not a value.
                results = [
                    tag._replace(index_only=True) if isinstance(tag, RowDim) else tag
                    for tag in results
                ]
        self._follow_running_counts(op, name, given, out[0], results)
        for tensor, tag in zip(out, results):
            if tag is not None:
                self.tags[tensor] = tag
                if written:
                    self._note_write(tensor, tag)

    def _follow_running_counts(
        self, op: OpOverload, name: str, given: Tagged, result: Tensor, tags: Sequence[Tag | None]
    ) -> None:
        """Complains if a `cumsum` along the rows is compared with a limit, such as a capacity."""
        first = given[0][1]
        starts = (
            name == "cumsum" and isinstance(first, RowDim) and first.main and Other.LOCAL in tags
        )
        goes_on = torch.Tag.pointwise in op.tags and any(t in self._running for t, _ in given)
        if goes_on and name in ("lt", "le", "gt", "ge"):
            self.escapes.complain(f"{name} compares a count that runs along the rows")
        elif starts or goes_on:
            self._running[result] = True

    def _with_rows(
        self, op: OpOverload, args: Any, kwargs: Any, given: Tagged, out: list[Tensor]
    ) -> Sequence[Tag | None]:
        try:
            if any(isinstance(tag, OneRow) for _, tag in given):
                return [follow_pieces(op, args, given, out[0])] * len(out)
            return follow_rows(op, args, kwargs, given, out)
        except RowsMeet:
            self.escapes.complain(f"{op_name(op)} combines rows with each other")
        except NoRule:
            if (decomposition := decomposition_for(op)) and not _torch.op_schema(op).is_mutable:
                # The op's parts have rules. Their values are of no use, only their tags.
                with _torch.real_tensors(), self:
                    parts = decomposition(*args, **kwargs)
                if parts is not NotImplemented:
                    return [self.tags.get(t) for t in flat_outputs(parts) if isinstance(t, Tensor)]
            self.escapes.complain(f"{op} has no rule that shows its rows to be independent")
        return [Other.LOCAL] * len(out)

    def _draw(self, op: OpOverload, args: Any, kwargs: Any, given: Tagged) -> Any:
        tags = [tag for _, tag in given if tag is not None and not _is_global(tag)]
        rows = next((tag for tag in tags if isinstance(tag, RowDim)), None)
        size = next((each for each in args if isinstance(each, list)), ())
        counts = [dim for dim, n in enumerate(size) if n in (*self.counted, *self.escapes.numbers)]
        draw: Draw = OWN if tags else counts[0] if counts else ALIKE
        if rows and rows.in_order and rows.main and rows.outer == 1:
            draw = rows.dim
        if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
            if draw != ALIKE:
                self.escapes.complain("a generator of the model's own draws for each row")
            return op(*args, **kwargs)
        if op_name(op) == "randperm" and args[0] in (*self.counted, *self.escapes.numbers):
            self.escapes.complain("randperm shuffles the rows")
        # A function with a backward of its own may draw again there, from torch's generator.
        draw = draw if self.follows_draws else OWN
        self.drawn.append(draw)
        result = self.draws.run(op, args, kwargs, draw)
        out = [each for each in flat_outputs(result) if isinstance(each, Tensor)]
        self.choices.follow(op_name(op), given, out, written=False)
        if tags:
            self._tag(op, args, kwargs, given, out, written=False)
        elif counts:
            self.tags[out[0]] = RowDim(counts[0], size[counts[0]])
        return result

    def back_up(self, target: Tensor) -> None:
        if _torch.storage_id(target) in self.state and id(target) not in self.backups:
            self.backups[id(target)] = target, target.clone()

    def _note_write(self, target: Tensor, tag: Tag) -> None:
        if _is_global(tag):
            return
        if name := self.state.get(_torch.storage_id(target)):
            self.escapes.complain(f"`{name}` is updated from the rows")
        base = _torch.view_base(target)
        if base is not None and not isinstance(self.tags.get(base), RowDim):
            alike = isinstance(tag, RowDim) and base.ndim == target.ndim
            self.tags[base] = tag if alike and base.shape[0] == target.shape[0] else Other.LOCAL


def _is_global(tag: Tag | None) -> bool:
    return tag is Other.TOTAL or tag is Other.GLOBAL


def _is_used_as_value(op: OpOverload, part: Tensor, tag: PartialOverRows, result: Tensor) -> bool:
    """Whether an op needs the global value of `part`, which is reduced over this rank's rows.

    This rank's own value will do for a size or an index, and for a library's shortcuts.
    """
    is_pointwise, is_mask = torch.Tag.pointwise in op.tags, part.dtype == torch.bool
    if result.dtype == torch.bool:  # as in `labels == labels.max()`
        return is_pointwise and tag.op in ("max", "min") and in_users_code()
    if not result.is_floating_point():
        return False
    if is_pointwise and not is_mask:
        return True
    # One with a gradient is a parameter that this rank's rows have picked, such as an expert's.
    is_value = is_mask or (part.is_floating_point() and not part.requires_grad)
    return is_value and op_name(op) != "index" and in_users_code()


def _without_rows(op: OpOverload, name: str, given: Tagged) -> Tag | None:
    if name.startswith("new_"):
        return None
    tags = {tag for _, tag in given}
    if partials := [tag for tag in tags if isinstance(tag, PartialOverRows)]:
        adds = partials[0].op == "sum" and (name == "sum" or (name == "add" and len(given) > 1))
        keeps = op.is_view or name in _KEEPS_SUMS
        return partials[0] if len(tags) == 1 and (keeps or adds) else PartialOverRows(None)
    if Other.LOCAL in tags:
        return Other.LOCAL
    divided = name == "div" and len(given) > 1 and given[1][1] is not None
    linear = op.is_view or name in _KEEPS_SUMS | _SCALES | {"add", "sub", "sum", "neg"}
    return Other.TOTAL if Other.TOTAL in tags and linear and not divided else Other.GLOBAL
