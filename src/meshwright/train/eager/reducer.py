"""Collecting the gradients of a backward pass, and adding their reduction to `.grad`.

Whatever reaches a parameter through autograd is this rank's own, and is reduced in buckets.
Programs hand over gradients that are reduced already. Nothing is added to `.grad`, and none of
the user's hooks runs, until the pass has ended on all ranks.

Every rank starts the same buckets in the same order, with zeros for what it did not compute.
A bucket starts once its gradients have arrived as often as in earlier passes. That is only a
guess, so the pass ends with the ranks comparing notes: what came late is reduced again, and a
parameter that no rank used keeps `grad is None`. While the notes are equal on all ranks, the last
bucket waits for them and carries them as a claim.
"""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright._frames import user_line
from meshwright._torch import after_backward
from meshwright.comm import job
from meshwright.comm.reshard.transfer import InFlight, Transfer
from meshwright.comm.scalars import Scalar
from meshwright.comm.trace import Label
from meshwright.tensor.sharded import wrap
from meshwright.train.clipping import note_copies
from meshwright.train.config.context import ParallelContext
from meshwright.train.eager.buckets import may_overlap, plan_buckets
from meshwright.train.eager.hooks import GradientHooks
from meshwright.train.eager.rendezvous import Need, Rendezvous
from meshwright.train.layerwise import declared_layout
from meshwright.train.store import Store


class _Bucket(NamedTuple):
    indices: list[int]
    transfer: Transfer


class _Notes(NamedTuple):
    """What a rank tells the others at the end of a backward pass."""

    arrivals: list[int]
    """How many gradients came for each parameter; empty if there were none."""
    late: list[int]
    """The buckets that started without some gradient of this rank's."""
    unsent: list[int]
    """The others that have one."""
    used: list[int]
    """The parameters with gradients from an earlier pass."""


class Reducer:
    def __init__(self, store: Store, context: ParallelContext, rendezvous: Rendezvous) -> None:
        self._store, self._context, self._rendezvous = store, context, rendezvous
        self.averages = context.gradients_mean or context._is_planned
        """Whether the ranks' gradients are averaged, or else summed."""
        self.hooks = GradientHooks(store, context, self.join_backward, self.add, self.add_reduced)
        self.defers = False
        """Whether gradients may stay unreduced in `.grad`, as under `no_sync`."""
        self.after_backward: Callable[[], None] = lambda: None
        self.after_commit: Callable[[], None] = lambda: None
        self.after_reset: Callable[[], None] = lambda: None
        rendezvous.filled, rendezvous.start_buckets = self._filled, self._start
        self.replan()

    def replan(self) -> None:
        """Start afresh with the store's present parameters."""
        self._trainable: list[bool] | None = None
        self._unreduced: set[int] = set()
        self._is_steady = False
        """Whether the last notes were equal on all ranks, and held no surprise."""
        self.reset()

    @property
    def may_defer(self) -> bool:
        """Whether `.grad` can hold unreduced gradients, which no shard or user's hook may get."""
        return self.averages and not self._store.is_cut and not self.hooks.any_of_the_users()

    def reset(self) -> None:
        """Forget a pass that an exception cut short."""
        self.running = False
        self._local: dict[int, Tensor] = {}
        self._reduced: dict[int, Tensor] = {}
        self._used: set[int] = set()
        self._replaces: set[int] = set()
        self._in_flight: deque[tuple[_Bucket, InFlight]] = deque()
        self._programs: deque[Callable[[], None]] = deque()
        self._is_ending = False
        self.only_programs_ran = False
        """Whether all ranks have said that of this pass, which leaves no notes to compare."""
        self.after_reset()

    def join_backward(self, *_: object) -> None:
        """Begin a pass from inside the user's backward, to end with it, unless one is running."""
        if not self.running:
            self.begin(reduce=not (self.defers and self.may_defer))
            after_backward(self._end_backward)

    def at_end(self, backward: Callable[[], None]) -> None:
        """Run a program's backward once autograd has done the rest."""
        self.join_backward()
        self._programs.append(backward)

    @property
    def has_nothing_of_its_own(self) -> bool:
        """Whether autograd has ended without giving this rank a gradient to reduce."""
        return self._is_ending and not any(self._arrivals)

    def _end_backward(self) -> None:
        try:
            # `torch.autograd.grad` passes through here too, and leaves nothing to reduce.
            rendezvous = self._rendezvous
            has_met = rendezvous.meetings > self._meetings
            must_meet = rendezvous.may_gather or (has_met and not rendezvous.overlap)
            if self._programs or self._reduced or any(self._arrivals) or must_meet:
                self.finish()
            elif has_met:
                rendezvous.forget()
            self.commit()
        finally:
            self.reset()

    def begin(self, reduce: bool = True) -> None:
        """Start a backward pass. Without `reduce`, gradients only add up on this rank."""
        self._plan()
        self.running, self.is_reducing, self._started = True, reduce, 0
        self._meetings = self._rendezvous.meetings
        self._arrivals, self._has_reduced = [0] * len(self._store.states), False
        self._missing = list(self._awaited)

    def add(self, index: int, gradient: Tensor) -> None:
        """Take a gradient of this rank's own, which may be overwritten."""
        self._arrivals[index] += 1
        _add(self._local, index, gradient.detach().to(self._wire_type(index)))
        if self._arrivals[index] <= self._expected[index] and index in self._bucket_of:
            self._missing[self._bucket_of[index]] -= 1
            if self._rendezvous.overlap:
                self._start(min(self._filled(), len(self._buckets) - self._is_steady))

    def add_reduced(self, index: int, shard: Tensor) -> None:
        """Take this rank's shard of a gradient that all ranks have reduced already."""
        self._has_reduced = True
        self._used.add(index)
        _add(self._reduced, index, shard)

    def _filled(self) -> int:
        """How many buckets, from the first, are ready on this rank."""
        if not (self.running and self.is_reducing and any(self._arrivals)):
            return 0
        count = self._started
        while count < len(self._buckets) and not self._missing[count]:
            count += 1
        return count

    def _start(self, count: int) -> None:
        """Start the first `count` buckets, of those not yet started."""
        while count > 0 and self._started < min(count, len(self._buckets)):
            self._send(self._buckets[self._started])
            self._started += 1

    def finish(self, compare: bool = True) -> None:
        """End the pass that `begin` started. Ranks that only ran a program need not `compare`."""
        rendezvous = self._rendezvous
        self._is_ending = True
        while self._programs:
            self._programs.popleft()()
        compare = compare and not self.only_programs_ran
        rendezvous.catch_up()
        self.running = self._is_ending = self.only_programs_ran = False
        if self.is_reducing and (compare or self._unreduced):
            if rendezvous.overlap:
                self._start(len(self._buckets) - self._is_steady)
            self._compare_notes()
        else:
            self._used.update(self._local)
            if rendezvous.may_gather and compare:
                rendezvous.serve_others()
        self.after_backward()
        rendezvous.forget()

    def _compare_notes(self) -> None:
        heard, learns = [self._notes()], not self._has_reduced
        if not (self._is_steady and self._send_if_all_say(heard[0])):
            # A claim that failed has put back a whole bucket, with zeros for what was missing.
            heard = self._rendezvous.require("backward", self._notes())
        expected = self._expected
        for theirs in heard:
            self._used.update(theirs.used, (i for i, count in enumerate(theirs.arrivals) if count))
            if theirs.arrivals and learns:
                self._expect(self._most, theirs.arrivals)
        due = {number for theirs in heard for number in theirs.late}
        self._is_steady = not due and expected == self._expected and heard == heard[:1] * len(heard)
        due.update(n for theirs in heard for n in theirs.unsent if n >= self._started)
        for number in sorted(due):
            self._send(self._buckets[number])
        self._receive()

    def _notes(self) -> _Notes:
        waiting = {i for i in self._unreduced if self._store.parameters[i].grad is not None}
        held = (*self._local, *(waiting - self._replaces))
        numbers = sorted({self._bucket_of[index] for index in held if index in self._bucket_of})
        late = [number for number in numbers if number < self._started]
        used = sorted(self._used - self._reduced.keys() | waiting)
        return _Notes(
            self._arrivals if any(self._arrivals) else [], late, numbers[len(late) :], used
        )

    def _send_if_all_say(self, notes: _Notes) -> bool:
        """Starts the first bucket that is still to be sent, with the notes as its claim."""
        if not notes.unsent:
            return False
        bucket = self._buckets[notes.unsent[0]]
        gradients = {index: self._take(index) for index in bucket.indices}
        send = partial(self._launch, bucket, gradients.values())
        if not self._rendezvous.assume(Need.REQUIRED, "backward", notes, send):
            self._local |= gradients
            return False
        self._started = notes.unsent[0] + 1
        return True

    def _expect(self, *arrivals: list[int]) -> None:
        self._most = self._expected = list(map(max, *arrivals))
        self._awaited = [sum(self._expected[i] for i in b.indices) for b in self._buckets]

    def rescale(self, factor: Scalar) -> None:
        """Multiply all that has been collected since the last `commit`."""
        for gradient in (*self._local.values(), *self._reduced.values()):
            gradient.mul_(factor)

    def commit(self) -> None:
        """Add what was collected to `.grad`."""
        reduced, deferred, used, replaces = self._reduced, self._local, self._used, self._replaces
        self._unreduced = self._unreduced - replaces | deferred.keys()
        self.reset()
        for index, gradient in deferred.items():
            _add(reduced, index, gradient)
        with torch.no_grad():
            for index in sorted(used.intersection(reduced), reverse=True):
                self._accumulate(index, reduced.pop(index), index in replaces)
        if used and not deferred:
            self.after_commit()

    def _accumulate(self, index: int, gradient: Tensor, replaces: bool) -> None:
        state = self._store.states[index]
        parameter, gradient = state.parameter, gradient.to(state.parameter.dtype)
        if self.averages and state.mesh.size < self._rendezvous.ranks:
            gradient.mul_(state.mesh.size / self._rendezvous.ranks)
        if state.is_cut:
            gradient = wrap(gradient, state.storage)
        elif gradient.stride() != parameter.stride():
            gradient = torch.empty_like(parameter).copy_(gradient)
        gradient = self.hooks.before_accumulation(index, gradient)
        earlier = None if replaces else parameter.grad
        parameter.grad = gradient if earlier is None else earlier.add_(gradient)
        if self._context.parallel_mode == "hybrid_parallel":
            note_copies(parameter.grad, state.copies, declared_layout(parameter) is not None)
        self.hooks.after_accumulation(index)

    def _plan(self) -> None:
        trainable = [parameter.requires_grad for parameter in self._store.parameters]
        if trainable == self._trainable:
            return
        self._trainable, states = trainable, self._store.states
        self._buckets = [self._bucket(part) for part in plan_buckets(states, self._context)]
        self._bucket_of = {i: n for n, bucket in enumerate(self._buckets) for i in bucket.indices}
        self._expect([0] * len(trainable), list(map(int, trainable)))
        self._most = [0] * len(trainable)

    def _bucket(self, indices: list[int]) -> _Bucket:
        states = [self._store.states[index] for index in indices]
        op = "avg" if self.averages else "sum"
        moves = [(state.unreduced(op), state.storage) for state in states]
        alltoall = self._context.enable_alltoall
        return _Bucket(indices, Transfer(moves, Label("gradients"), alltoall=alltoall, flat=True))

    def _wire_type(self, index: int) -> torch.dtype:
        dtype = self._store.parameters[index].dtype
        if self._context.gradient_fp32_sync:
            return torch.promote_types(dtype, torch.float32)
        return (self._context.param_dtype or dtype) if dtype.is_floating_point else dtype

    def _send(self, bucket: _Bucket) -> None:
        self._launch(bucket, [self._take(index) for index in bucket.indices])
        if not may_overlap(self._context):
            self._receive()
        elif self._store.is_cut:
            # Whole gradients stay alive while they travel. Shared memory has finished already.
            own, on_cpu = job.current(), self._store.parameters[bucket.indices[0]].is_cpu
            self._receive(leave=int(not (on_cpu and own.shared_memory) or len(set(own.hosts)) > 1))

    def _launch(self, bucket: _Bucket, gradients: Iterable[Tensor]) -> None:
        label = Label("gradients", user_line())
        flight = bucket.transfer.start(*gradients, donate=True, label=label)
        self._in_flight.append((bucket, flight))

    def _take(self, index: int) -> Tensor:
        parameter, gradient = self._store.parameters[index], self._local.pop(index, None)
        if gradient is None:
            dtype = self._wire_type(index)
            gradient = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
        if index in self._unreduced and index not in self._replaces:
            # Averaging leaves alone whatever part of `.grad` was reduced before.
            self._replaces.add(index)
            gradient = gradient if parameter.grad is None else gradient.add_(parameter.grad)
        return gradient

    def _receive(self, leave: int = 0) -> None:
        while len(self._in_flight) > leave:
            bucket, flight = self._in_flight.popleft()
            for index, gradient in zip(bucket.indices, flight.wait()):
                _add(self._reduced, index, gradient)


def _add(totals: dict[int, Tensor], index: int, part: Tensor) -> None:
    totals[index] = totals[index].add_(part) if index in totals else part
