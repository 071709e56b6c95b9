"""A watched eager call: it follows the rows, joins what is reduced over them, and notes where."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import in_custom_function
from meshwright.comm.scalars import Scalar
from meshwright.rules.operands import flat_outputs
from meshwright.train.eager.draws import Draws
from meshwright.train.eager.joins import Joins
from meshwright.train.eager.opaque import ROW_BY_ROW
from meshwright.train.eager.rendezvous import Need
from meshwright.train.eager.watch import backward, reductions
from meshwright.train.eager.watch.chance import INDEXING, keeps_runs_whole
from meshwright.train.eager.watch.counting import TAKE_SIZES, Counting, sizes_in
from meshwright.train.eager.watch.counts import (
    Count,
    Derived,
    Escapes,
    counting_len,
    is_users,
    len_keeping_counts,
)
from meshwright.train.eager.watch.einsum import rows_of_einsum
from meshwright.train.eager.watch.interception import (
    NOTHING,
    TALLY,
    Action,
    Entry,
    Function,
    Interceptor,
    Site,
    Sites,
    caller,
    settings,
)
from meshwright.train.eager.watch.numbers import ADDS, FROM_DATA, SCALES, Numbers, changed
from meshwright.train.eager.watch.rows import Other, PartialOverRows, RowDim, Tag, is_local
from meshwright.train.eager.watch.tracker import Tracker

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_SOFTMAXES = {"softmax", "log_softmax", "gumbel_softmax"}
_TO_PYTHON = {"item", "tolist", "numpy", "__int__", "__index__", "__float__", "__array__"}


class Watch(Interceptor):
    """The function mode of a watched call. Its `tracker` sees the ops inside each function."""

    def __init__(
        self,
        sites: Sites,
        joins: Joins,
        draws: Draws,
        may_branch_alike: bool,
        state: Mapping[Hashable, str],
        total_rows: int,
        arguments: Sequence[object],
        is_one_batch: bool,
        can_probe: bool,
    ) -> None:
        """`state` is as for `Tracker`. `arguments` are the call's, which count no rows."""
        super().__init__(sites, joins, draws, may_branch_alike)
        self.escapes = Escapes()
        self.tracker = Tracker(draws, state, self.escapes)
        self.tags = self.tracker.tags
        self.numbers = Numbers(self.escapes, arguments, can_probe)
        self.counting = Counting(self.tracker, self.numbers, total_rows, is_one_batch)
        self.is_ambiguous = self._in_function = False
        self.tracker.on_data = self._on_data

    def run(self, function: Callable[[], Any]) -> Any:
        with len_keeping_counts():
            return super().run(function)

    @property
    def doubts(self) -> set[Hashable]:
        """What only a probe can settle."""
        one_row = ["one row"] if self.counting.needs_more_rows else []
        return {*self.numbers.in_doubt, *self.counting.odd_views, *one_row}

    def contradiction(self, probe: Watch, probe_failed: bool) -> str | None:
        """In words, what the same call did differently on another number of rows."""
        lengths = {line: self.counting.free_lengths[line] for line in self.counting.odd_views}
        found = changed(self.numbers.in_doubt, probe.numbers.seen)
        found = found or changed(lengths, probe.counting.free_lengths)
        # A model that fails on two rows is written for one.
        if found or probe_failed or not self.counting.needs_more_rows:
            return found
        if problem := probe.problem or probe.escapes.problem:
            return problem
        ours, theirs = ([each.value.shape for each in one.joins.made] for one in (self, probe))
        return None if ours == theirs else "one row does not show which sums are over the rows"

    def _on_data(self, tensor: Tensor) -> None:
        if not self._in_function:  # `from_numpy` and `torch.Tensor(...)` pass by function modes
            self.numbers.from_data(tensor)

    def __torch_function__(
        self, function: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, frame = kwargs or {}, caller()
        if frame.f_code is counting_len.__code__:
            frame = frame.f_back or frame
        self.problem = self.problem or self.escapes.problem
        if self.problem:
            self.escapes.problem = self.problem
            return function(*args, **kwargs)
        stack, checkpoints = self._stack(frame, function)
        self._entry = Entry(NOTHING, self.draws.count, [])
        self.tracker.follows_draws = not in_custom_function() or bool(checkpoints)
        self._in_function = True
        try:
            action, result = self._watch(function, args, kwargs, frame)
        finally:
            self._in_function = False
        site = id(frame.f_code), frame.f_lineno, function
        self._entry = self._entry._replace(action=action)
        self._log(site, checkpoints)
        key = stack, settings(args, kwargs)
        self._note_site(site, frame, key[1], action, is_loss="reduction" in kwargs)
        known = self.sites.actions.setdefault(key, action)
        both_draw = bool(known.draws and action.draws)
        self.is_ambiguous |= known[:2] != action[:2] or (both_draw and known != action)
        if action.draws:  # a rate of zero draws nothing, which is no contradiction
            self.sites.actions[key] = action
        return result

    def _join(self, part: Tensor, op: str, need: Need, terms: Scalar | None = None) -> Tensor:
        if need is Need.WANTED:
            self.tracker.choices.require_none([part])
        return super()._join(part, op, need, terms)

    def _note_site(
        self, site: Site, frame: FrameType, given: Hashable, action: Action, is_loss: bool
    ) -> None:
        """Settings are compared in the user's code, and where a module hands on its own."""
        name, known = getattr(site[2], "__name__", ""), self._acts.get(site)
        if known is True or action != NOTHING:
            self._acts[site] = True
        elif is_loss or name in _SOFTMAXES or (is_users(frame.f_code) and name not in TAKE_SIZES):
            self._acts[site] = (known or set()) | {given}
        else:
            self._acts[site] = False

    def _watch(
        self, function: Function, args: Any, kwargs: Any, frame: FrameType
    ) -> tuple[Action, Any]:
        result: Any
        full_name = getattr(function, "__name__", "")
        name = (function.__self__.__name__ if full_name == "__get__" else full_name).strip("_")  # type: ignore[attr-defined]
        first = self.counting.tag(args[0]) if args else None
        if name in ("shape", "size", "numel", "nelement", "len") and isinstance(first, RowDim):
            return NOTHING, self.counting.sizes(
                name, args, kwargs, function(*args, **kwargs), frame
            )
        if full_name in ("item", "__int__", "__index__") and isinstance(first, PartialOverRows):
            return self._number(name, function, args[0], frame)
        operands = self.counting.operands(name, args, frame)
        # How many values are unique comes out as a plain length.
        if (full_name in _TO_PYTHON or name == "unique") and is_local(first) and not operands:
            self.numbers.exposed(frame)
        self._require_separable(name, first, args, kwargs)
        if isinstance(first, RowDim) and name in INDEXING:
            self.counting.indexed(name, args, kwargs, frame)
            if first.outer > 1 and keeps_runs_whole(name, args, kwargs, first):
                return NOTHING, self._cut_into_runs(partial(function, **kwargs), args, first)
        args = self._join_operands(operands, args)
        for position, _, _ in operands:
            if isinstance(args[position], Tensor) and all(self._entry.joined):
                self.tags[args[position]] = Other.GLOBAL
        if name == "batch_norm" and kwargs.get("training") and first is not None:
            if isinstance(first, RowDim) and first.dim != 1:
                self.tracker.feeds_back = True
                return Action(operands, name), self._from_means(name, args, kwargs, first)
            if first is Other.LOCAL:
                self.escapes.complain("batch norm takes statistics of one rank's data")
        is_nanmean = (
            name == "nanmean" and isinstance(first, RowDim) and len(args) + len(kwargs) == 1
        )
        if is_nanmean or (name in ("var", "std") and _spreads_over_rows(first, args, kwargs)):
            return Action(operands, name), self._from_means(name, args, kwargs, Other.GLOBAL)
        if name in ("scatter_add", "index_add") and self._is_tally(args):
            self.tracker.follows_rows = False
            result = self._tally(function, args, kwargs)
            self.tracker.follows_rows, self.tags[result] = True, Other.TOTAL
            return Action(result=TALLY), result
        if name == ROW_BY_ROW:
            return NOTHING, self._row_by_row(function, args, first)
        if name == "einsum" and args and isinstance(args[0], str):
            given = flat_outputs(args[1:])
            if rows := rows_of_einsum(args[0], given, list(map(self.counting.tag, given))):
                return NOTHING, self._row_by_row(function, args, rows)
        if name in _RECURRENT and isinstance(first, RowDim) and isinstance(args[-1], bool):
            result = self._recurrent(function, args, first)
            return Action(draws=tuple(self.tracker.drawn)), result
        if full_name == "__set__" and isinstance(args[1], Tensor):
            self.tracker.back_up(args[0])
        sizes = sizes_in(args, kwargs)
        tracker = self.tracker
        tracker.drawn, tracker.read, tracker.reduced = [], [], False
        tracker.counted = [int.__int__(size) for size in sizes if isinstance(size, Count)]
        result = function(*args, **kwargs)
        draws, op = tuple(tracker.drawn), None
        if isinstance(result, Tensor) and any(isinstance(size, Derived) for size in sizes):
            self.counting.sized_by_rows(name, sizes, result)
        if isinstance(first, RowDim) and name in ("view", "reshape", "unflatten"):
            self.counting.viewed(
                name, args, sizes, result, (frame.f_code.co_filename, frame.f_lineno)
            )
        if isinstance(result, float) and first is not None and not isinstance(first, RowDim):
            self.numbers.given.append(result)
        if full_name == "__set__" and function.__self__.__name__ == "data":  # type: ignore[attr-defined]
            self.tags[args[0]] = self.counting.tag(args[1])
        if tracker.read and is_users(frame.f_code):
            self.counting.took_numbers(name, args, kwargs, tracker.read, result)
        if name == "arange":
            self.counting.number_rows(result)
        if name in ("grad", "backward") and tracker.feeds_back:
            self.escapes.complain("forward differentiates through statistics of the batch")
        joined = {at for at, _, _ in operands if not isinstance(args[at], Tensor)}
        rest = [None if at in joined else each for at, each in enumerate(args)]
        self._note_numbers(name, rest, kwargs, args[0] if name == "setitem" else result, frame)
        if tracker.reduced:
            op, result = self._reduced(full_name, args, kwargs, result, frame)
        is_predicate = full_name in reductions.PREDICATES and is_users(frame.f_code)
        if is_predicate and any(isinstance(self.counting.tag(each), RowDim) for each in args):
            op = reductions.PREDICATES[full_name]
            result = self._join_result(op, full_name, args, kwargs, result)
        return Action(operands, op, draws), result

    def _number(
        self, name: str, function: Function, part: Tensor, frame: FrameType
    ) -> tuple[Action, Any]:
        """Runs `item` or `int` on an integer that was reduced over the rows."""
        tag, action = self.tags[part], NOTHING
        if self.counting.is_global(part, frame):
            action = Action(((0, tag.op, Need.OPTIONAL),))
            (part,) = self._join_operands(action.operands, [part])
            if all(self._entry.joined):
                return action, function(part)
        if part.dtype != torch.bool and (name != "item" or tag.op != "sum"):
            self.numbers.exposed(frame)
        return action, self.counting.number(name, tag, function(part))

    def _require_separable(self, name: str, first: Any, args: Any, kwargs: Any) -> None:
        """Complains of functions that combine the rows in a way that their ops do not show."""
        if name == "one_hot" and is_local(first):
            classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if classes < 0:
                self.escapes.complain("one_hot counts the classes among the rows")
        if name == "embedding" and is_local(first) and kwargs.get("scale_grad_by_freq"):
            self.escapes.complain("scale_grad_by_freq counts the tokens of all rows")
        if name == "histc" and is_local(first):
            given = dict(zip(("bins", "min", "max"), args[1:])) | kwargs
            # A single bin holds all values, whatever its range.
            if given.get("min", 0) == given.get("max", 0) and given.get("bins") != 1:
                self.escapes.complain("histc takes its range from the rows")
        if kwargs.get("reduction") == "batchmean" and isinstance(first, RowDim) and first.dim != 0:
            self.escapes.complain("batchmean divides by a dim that is not the rows")
        if name == "register_hook" and self.tags and (why := backward.in_hook(args[1])):
            self.escapes.problem = self.escapes.problem or why

    def _note_numbers(
        self, name: str, args: Any, kwargs: Any, result: Any, frame: FrameType
    ) -> None:
        if not isinstance(result, Tensor):
            return
        tag = self.tags.get(result)
        if name in FROM_DATA and args and not isinstance(args[-1], Tensor):
            if tag is None or name == "new_tensor":
                self.numbers.from_data(result, args[-1])
            return
        self.numbers.passed(name, args, kwargs, result, isinstance(tag, RowDim), frame)
        counts = name in SCALES | ADDS and any(isinstance(each, Derived) for each in args)
        if counts and isinstance(tag, RowDim) and is_users(frame.f_code):
            self.tags[result] = tag._replace(index_only=not result.is_floating_point())
        if tag is None and not any(self.counting.tag(each) for each in flat_outputs(args)):
            self.numbers.made(name, result, frame)

    def _is_tally(self, args: Any) -> bool:
        """Whether a `scatter_add` or `index_add` adds the rows into bins that all ranks share."""
        if len(args) != 4 or self.counting.tag(args[0]) not in (None, Other.TOTAL):
            return False
        bins, dim, index, source = args
        rows = self.counting.tag(index)
        is_plain = bins.is_floating_point() and not source.requires_grad
        along = isinstance(rows, RowDim) and (index.ndim == 1 or rows.dim == dim % index.ndim)
        own_sizes = self.escapes.numbers | self.escapes.sizes
        return along and is_plain and bins.shape[dim] not in own_sizes

    def _reduced(
        self, name: str, args: Any, kwargs: Any, result: Any, frame: FrameType
    ) -> tuple[str | None, Any]:
        """Join a function's result if it was reduced over the rows."""
        partials = [
            each
            for each in flat_outputs(result)
            if isinstance(self.counting.tag(each), PartialOverRows)
        ]
        if not partials:
            return None, result
        op = reductions.joining_op(name, kwargs) if isinstance(result, Tensor) else None
        if not partials[0].is_floating_point() or name == "histc":
            if op in ("any", "all") and not result.ndim:
                return op, self._join_result(op, name, args, kwargs, result)
            self.tags[partials[0]] = PartialOverRows(op)
            if op and self._may_branch_alike and self.counting.is_bound(args, result, frame):
                self.tracker.choices.require_none([result])
                result = self._join_result(op, name, args, kwargs, result)
                if self._entry.joined[-1]:
                    self.tags[result] = Other.GLOBAL
                return op, result
        elif op is None or (op in ("max", "min") and result.requires_grad):
            self.escapes.complain(f"{name} combines rows with each other")
        elif in_custom_function():
            self.escapes.complain(f"{name} reduces over the rows inside an autograd function")
        else:
            joined = self._join_result(op, name, args, kwargs, result)
            self.tags[joined] = Other.TOTAL if op == "sum" else Other.GLOBAL
            return op, joined
        return None, result

    def _from_means(self, name: str, args: Any, kwargs: Any, tag: Tag) -> Tensor:
        if in_custom_function():
            self.escapes.complain(f"{name} reduces over the rows inside an autograd function")
        self.tracker.follows_rows = False
        result = reductions.FROM_MEANS[name](self._mean, *args, **kwargs)
        self.tracker.follows_rows, self.tags[result] = True, tag
        return result

    def _row_by_row(self, function: Function, args: Any, tag: object) -> Any:
        self.tracker.follows_rows = False
        result = function(*args)
        self.tracker.follows_rows = True
        for each in flat_outputs(result):
            if isinstance(each, Tensor) and tag is not None:
                self.tags[each] = tag
        return result

    def _cut_into_runs(self, function: Function, args: Any, rows: RowDim) -> Any:
        result, run = self._row_by_row(function, args, None), args[0].shape[rows.dim] // rows.outer
        for piece in flat_outputs(result):
            self.tags[piece] = rows._replace(outer=piece.shape[rows.dim] // run)
        return result

    def _recurrent(self, function: Function, args: Any, rows: RowDim) -> Any:
        """Runs an RNN, whose fused kernels have no rules but all keep the batch dim apart."""
        if rows.dim != (0 if args[-1] else 1):
            self.escapes.complain("a recurrent layer steps through the rows")
        self.tracker.follows_rows, self.tracker.drawn = False, []
        output, *hidden = function(*args)
        self.tracker.follows_rows, self.tags[output] = True, rows
        for each in hidden:
            self.tags[each] = rows._replace(dim=1)
        return output, *hidden


def _spreads_over_rows(tag: object, args: Any, kwargs: Any) -> bool:
    is_plain = kwargs.keys() <= {"dim", "unbiased", "keepdim", "correction"}
    if not (isinstance(tag, RowDim) and is_plain and args[0].is_floating_point()):
        return False
    return tag.dim in reductions.spread_dims(*args, **kwargs)
