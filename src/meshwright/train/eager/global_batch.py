"""An eager call that gives the global batch's result, as a program does.

Each rank runs the model on its own rows, and sums and means over the rows are joined as they
arise. Where rows meet in other ways, every rank can run the whole batch instead.
"""

from __future__ import annotations

import math
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright._torch import storage_id
from meshwright.comm import scalars
from meshwright.comm.collectives.collectives import all_gather
from meshwright.graph.capture.switches import warning_of_fast_paths
from meshwright.graph.structure import flatten
from meshwright.train.eager.draws import Draws, OwnGenerators
from meshwright.train.eager.engine import Engine, Footprint, Result, Unproven, raise_first
from meshwright.train.eager.joins import Joins
from meshwright.train.eager.loss_terms import micro_batch_weight
from meshwright.train.eager.rendezvous import Need
from meshwright.train.eager.watch.interception import Interceptor, Sites
from meshwright.train.eager.watch.leftovers import Leftovers
from meshwright.train.eager.watch.restart import Restart
from meshwright.train.eager.watch.review import review
from meshwright.train.eager.watch.rows import OneRow, Other, RowDim
from meshwright.train.eager.watch.watch import Watch
from meshwright.train.inputs.call import ModelCall
from meshwright.train.inputs.returned_sizes import possible_sizes, with_own_rows
from meshwright.train.inputs.roles import LOCAL, SHARED
from meshwright.train.inputs.share import Share

_MOST_KINDS = 64


class _ForwardReport(NamedTuple):
    """How a rank's forward went."""

    is_new_path: bool
    problem: str | None
    loss: float | None
    """None on a device, in the calls that do not compare it."""
    feeds_back: bool = False
    activation_bytes: int = 0
    """Measured only in a watched call."""
    has_doubts: bool = False
    """Whether it calls for a probe."""


class _Attempt(NamedTuple):
    """One run of forward, and what all ranks said of it."""

    mode: Interceptor
    output: Any
    loss: Tensor | None
    report: _ForwardReport
    error: Exception | None
    reports: tuple[_ForwardReport, ...]
    errors: tuple[Exception | None, ...]


@dataclass
class _SeenOutput:
    """What an abandoned run on this rank's rows showed of the output, for runs on all rows."""

    rowless: set[Hashable] = field(default_factory=set)
    """The paths of the tensors that did not have the rows."""
    numbers: dict[int, Any] | None = None
    """The numbers that came out, until the whole batch has been run."""
    no_sizes: set[int] = field(default_factory=set)
    """The places of those that were the same there."""


class GlobalBatch:
    """Runs eager calls in the planned modes, and keeps what watching found for each kind."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sites: OrderedDict[Hashable, Sites] = OrderedDict()
        self._feeds_back: set[Hashable] = set()
        """The kinds of call in which each row depends on the others, as under batch norm."""
        self._leftovers = Leftovers(engine.model)
        self._seen: dict[Hashable, _SeenOutput] = {}
        self.can_pad = True
        """Whether a program could run the padded batch, which is what such a call then means."""
        self.activation_bytes = 0
        """What the latest watched call made, on the rank that made most."""

    def forward(self, call: ModelCall, share: Share, footprint: Footprint) -> Result:
        engine = self._engine
        if not call.whole or engine.ranks == 1:
            return self.on_own_rows(call, share, footprint)
        result, sites = self._run(call, self.own_part(share), footprint, stepping=False)
        dims = [sites.outputs.get(path) for path in flatten(result.output)[1].paths]
        dims = [dim if isinstance(dim, int) else None for dim in dims]
        return result._replace(output=engine.for_all_rows(result.output, dims))  # type: ignore[arg-type]

    def own_part(self, whole: Share) -> Share:
        if not whole.can_be_cut or any(tensor.requires_grad for tensor in whole.tensors):
            raise Unproven("the whole batch cannot be cut into each rank's rows")
        return whole.part(self._engine.data_index, self._engine.ranks)

    def on_own_rows(
        self,
        call: ModelCall,
        share: Share,
        footprint: Footprint,
        stepping: bool = False,
        count: int = 1,
    ) -> Result:
        """Runs this rank's rows, or one of `count` micro-batches of them."""
        return self._run(call, share, footprint, stepping, count)[0]

    def on_all_rows(self, call: ModelCall, share: Share, footprint: Footprint) -> Result:
        """Every rank computes the global batch, which is always right, and no faster than one."""
        engine, stepping = self._engine, call.doing == "step"

        def gather(at: int, tensor: Tensor) -> Tensor:
            role = share.roles[at]
            return all_gather(tensor, dim=role) if isinstance(role, int) else tensor

        whole = share if call.whole else share.map(gather)
        if any(tensor.requires_grad for tensor in whole.tensors):
            engine.rendezvous.course = None  # those gathers have a backward
        rows = share.rows if call.whole else sum(filter(None, call.counts))
        result, _ = self._run(call, replace(whole, rows=rows), footprint, stepping, alone=True)
        if call.whole or stepping:
            return result
        # Rows were not followed here, so an output has them where it is as long as an input.
        heard = [report.inputs for report in call.reports]
        with_rows = (name for name, role in zip(call.names, share.roles) if isinstance(role, int))
        passed = ([n or 0 for n in call.roles.counts(name, heard)] for name in with_rows)
        counts = {sum(each): each for each in passed}
        usual = next((role for role in share.roles if isinstance(role, int)), 0)
        seen = self._seen.get(call.kind, _SeenOutput())

        def own(path: Hashable, tensor: Tensor) -> Tensor:
            for dim in () if path in seen.rowless else (usual, 0):
                if dim < tensor.ndim and (each := counts.get(tensor.shape[dim])):
                    return tensor.split(each, dim)[engine.data_index]  # type: ignore[no-any-return]
            return tensor

        tensors, structure = flatten(result.output)
        parts = list(map(own, structure.paths, tensors))
        only_rows = bool(parts) and all(map(is_not, parts, tensors))
        sizes = possible_sizes(structure, rows or 0, only_rows)
        if (earlier := seen.numbers) is not None:
            same = {at for at, number in structure.numbers.items() if earlier.get(at) == number}
            seen.numbers, seen.no_sizes = None, same if share.rows != rows else set()
        sizes = [at for at in sizes if at not in seen.no_sizes]
        structure = with_own_rows(
            structure, sizes, [n or 0 for n in call.counts], engine.data_index
        )
        return result._replace(output=structure.build(parts))

    def _run(
        self,
        call: ModelCall,
        share: Share,
        footprint: Footprint,
        stepping: bool,
        count: int = 1,
        alone: bool = False,
    ) -> tuple[Result, Sites]:
        """Runs forward until all ranks accept it. `alone` says that `share` has all the rows."""
        engine = self._engine
        alone = alone or (engine.ranks == 1 and count == 1)
        has_rows = share.rows != 0 or alone
        share = share if has_rows else share.made_up(_others(call))
        # With one row, dims of length 1 hide what the model does with more.
        is_one_batch = share.can_be_cut and not call.ragged
        sites = self._sites_for((call.kind, share.rows == 1, alone, count > 1, is_one_batch))
        restart = Restart(engine, call, sites)

        def attempt(share: Share, sites: Sites, watching: bool) -> _Attempt:
            joins = Joins(engine.rendezvous, engine.reducer, has_rows)
            mode = self._mode(call, share, sites, joins, watching, alone, is_one_batch)
            mode.on_new_path = restart.save_buffers
            return self._attempt(share, footprint, stepping, mode)

        watching, self.activation_bytes = sites.must_watch, 0
        while True:
            last = attempt(share, sites, watching)
            reports, errors, mode = last.reports, last.errors, last.mode
            made = max(each.activation_bytes for each in reports)
            self.activation_bytes = made or self.activation_bytes
            is_new_path = any(each.is_new_path for each in reports)
            # A rank that fails leaves the others alone at their next join, which is no problem.
            failed = any(error and not each.problem for each, error in zip(reports, errors))
            problem = None if is_new_path or failed else self._problem(call, reports)
            probes = any(each.has_doubts for each in reports) and not any(errors)
            if not (is_new_path or problem or probes):
                break
            if problem and not (alone or stepping or last.error):
                self._seen[call.kind] = _seen_in(last.output, share)
            del last
            restart.undo(mode)
            if not (is_new_path or problem):
                probed = attempt(share.resized(), Sites(), True)
                probe, probe_failed = probed.mode, probed.error is not None
                del probed
                restart.undo(probe)
                problem = self._compare(mode, probe, probe_failed)
            if problem:
                _warn_of_leftover(mode)
                raise Unproven(problem)
            watching = is_new_path or sites.is_ambiguous
        if any(errors):
            restart.undo(mode)
            _raise(call, errors, last.error)
        restart.learn()
        output, loss, joins = last.output, last.loss, mode.joins
        engine.expect_backward(output)
        if not has_rows and not stepping:
            tensors, structure = flatten(output)
            dims = map(sites.outputs.get, structure.paths)
            emptied = [
                t.narrow(d, 0, 0) if isinstance(d, int) else t for t, d in zip(tensors, dims)
            ]
            output = structure.build(emptied)
        weight = 1.0 if count == 1 or loss is None else micro_batch_weight(loss, joins)
        value = math.nan if loss is None else scalars.scalar(loss)
        return Result(output, None if weight == 0 else loss, value, weight), sites

    def _compare(self, first: Interceptor, probe: Interceptor, failed: bool) -> str | None:
        """What any rank did differently in the probe. Collective."""
        found = None
        if isinstance(first, Watch) and isinstance(probe, Watch):
            found = first.contradiction(probe, failed)
            first.sites.probed.update(() if found else first.doubts)
            first.sites.must_watch |= bool(found)
        return next(filter(None, self._engine.rendezvous.require("a probe", found)), None)

    def _sites_for(self, key: Hashable) -> Sites:
        sites = self._sites.setdefault(key, Sites())
        self._sites.move_to_end(key)
        if len(self._sites) > _MOST_KINDS:
            self._sites.popitem(last=False)
        return sites

    def _mode(
        self,
        call: ModelCall,
        share: Share,
        sites: Sites,
        joins: Joins,
        watching: bool,
        alone: bool,
        is_one_batch: bool,
    ) -> Interceptor:
        engine, rank = self._engine, self._engine.data_index
        counts = [each or 0 for each in call.counts]
        if call.whole:
            counts = [len(part) for part in torch.arange(counts[0]).tensor_split(engine.ranks)]
        seed = call.reports[0].seed + call.micro_batch * 0x9E3779B97F4A7C15
        draws = Draws(seed % 2**62, 0 if alone else sum(counts[:rank]), share.rows or 1)
        if not watching:
            return Interceptor(sites, joins, draws, call.same_inputs)
        held = {storage_id(tensor): "" for tensor in share.tensors}
        held |= {storage_id(s.parameter): s.name for s in engine.store.states if not s.is_cut}
        held |= {storage_id(buffer): name for name, buffer in engine.model.named_buffers()}
        given = [*call.arguments[0], *call.arguments[1].values()]
        watch = Watch(
            sites,
            joins,
            draws,
            may_branch_alike=call.same_inputs,
            state=held,
            total_rows=sum(counts),
            arguments=given,
            is_one_batch=is_one_batch,
            can_probe=share.can_be_cut,
        )
        if alone:
            return watch
        self._leftovers.tag(watch.tracker, share.rows)
        heard = [report.inputs for report in call.reports]
        for index, (tensor, role) in enumerate(zip(share.tensors, share.roles)):
            if isinstance(role, int):
                main = call.roles.counts(call.names[index], heard) == call.counts
                watch.tags[tensor] = RowDim(role, tensor.shape[role], main=main)
            elif (row := call.roles.row_of(call.names[index])) is not None:
                watch.tags[tensor] = OneRow(row)
            elif role == LOCAL:
                # A mask of ones may have looked shared in the example.
                lined_up = call.roles.fixed[call.names[index]] is SHARED and tensor.ndim
                rowed = lined_up and len(tensor) == share.rows
                watch.tags[tensor] = RowDim(0, len(tensor)) if rowed else Other.LOCAL
        return watch

    def _attempt(
        self, share: Share, footprint: Footprint, stepping: bool, mode: Interceptor
    ) -> _Attempt:
        engine, sites = self._engine, mode.sites
        watch = mode if isinstance(mode, Watch) else None
        generators = OwnGenerators(engine.data_index, engine.device, mode.draws)
        output, loss, error = None, None, None
        try:
            with engine.running(footprint), generators, ExitStack() as watching:
                if watch:
                    watching.enter_context(warning_of_fast_paths(engine.model))
                    watching.enter_context(watch.tracker)
                output, loss = mode.run(partial(engine.call, share, stepping))
            if watch:
                review(watch, engine, None if stepping else output, loss, self.can_pad)
                sites.draws_natively |= generators.used
                if self._leftovers.learn(watch.tracker):
                    for each in self._sites.values():
                        each.must_watch = True
            elif generators.used and not sites.draws_natively:
                mode.is_new_path = True
            if not (mode.problem or mode.is_new_path or stepping):
                output = _with_joined_counts(output, mode)
        except Exception as failure:
            error = failure
        mode.joins.in_forward = False
        problem = mode.problem or (watch.escapes.problem if watch else None)
        # Reading a device makes the host wait, so there only calls 1, 2, 4, 8 and so on compare.
        compares = (
            watch or sites.checks_this_call or (loss is not None and scalars.is_on_host(loss))
        )
        value = float(loss.detach()) if loss is not None and compares and not error else None
        report = _ForwardReport(mode.is_new_path, problem, value)
        if watch:
            sites.must_watch |= bool(problem)
            doubts = not sites.probed.issuperset(watch.doubts)
            tracker = watch.tracker
            report = report._replace(
                feeds_back=tracker.feeds_back,
                activation_bytes=tracker.activation_bytes,
                has_doubts=doubts,
            )
        reports, errors = zip(*engine.end_forward(report, error))
        return _Attempt(mode, output, loss, report, error, reports, errors)

    def _problem(self, call: ModelCall, reports: Sequence[_ForwardReport]) -> str | None:
        if any(report.feeds_back for report in reports):
            self._feeds_back.add(call.kind)
        problems = [report.problem for report in reports if report.problem]
        # A rank that gave up leaves the others alone at their next join, which is not the cause.
        problems.sort(key=lambda problem: problem.startswith("only some ranks"))
        if call.ragged and self.can_pad and call.kind in self._feeds_back:
            problems.append("each row depends on statistics of the batch, and lengths differ")
        losses = [r.loss for r in reports if r.loss is not None and not math.isnan(r.loss)]
        if not all(math.isclose(each, losses[0], rel_tol=1e-5, abs_tol=1e-12) for each in losses):
            problems.append("the ranks compute different losses from the same sums")
        return next(iter(problems), None)


def _seen_in(output: Any, share: Share) -> _SeenOutput:
    lengths = {t.shape[d] for t, d in zip(share.tensors, share.roles) if isinstance(d, int)}
    tensors, structure = flatten(output)
    rowless = (path for path, t in zip(structure.paths, tensors) if lengths.isdisjoint(t.shape))
    return _SeenOutput(set(rowless), structure.numbers)


def _others(call: ModelCall) -> list[Any]:
    """For each of this rank's tensors, the shape and dtype that it has on a rank with rows."""
    filled = next((each for each, rows in zip(call.reports, call.counts) if rows), call.report)
    passed = [filled.inputs.get(name) for name in call.names]
    return [p and (p.shape, getattr(torch, p.kind.split()[0].split(".")[1])) for p in passed]


def _with_joined_counts(output: Any, mode: Interceptor) -> Any:
    """Joins the outputs that count over the rows, such as the number of right answers."""
    if not any(isinstance(each, str) for each in mode.sites.outputs.values()):
        return output
    tensors, structure = flatten(output)
    for at, path in enumerate(structure.paths):
        if isinstance(op := mode.sites.outputs.get(path), str):
            if (joined := mode.joins.join(tensors[at], op, path, Need.WANTED)) is None:
                mode.problem = "only some ranks return a count over their rows"
                break
            tensors[at] = joined.value
    return structure.build(tensors)


def _warn_of_leftover(mode: Interceptor) -> None:
    if isinstance(mode, Watch) and (name := mode.tracker.leftover_read):
        warnings.warn(
            f"Results may differ from one device's in this call, because it reads `{name}`, which "
            "the last call made of this rank's rows alone. Keep that value in a buffer.",
            stacklevel=2,
        )


def _raise(call: ModelCall, errors: Any, own: Exception | None) -> None:
    try:
        raise_first(errors, own)
    except Exception as error:
        if call.ragged:
            error.add_note(
                "Ranks may differ in rows and lengths, but must have the same shape in features. "
                f"Here {call.ragged}."
            )
        raise
