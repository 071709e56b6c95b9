"""A program's backward, as autograd calls it.

Unless an input or `torch.autograd.grad` needs its results, it waits for the end of the pass. By
then each rank knows whether other code has left gradients too, so one agreement covers both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.comm.consensus import check_claim
from meshwright.comm.reshard.transfer import move
from meshwright.comm.scalars import filled, scalar
from meshwright.comm.trace import Label
from meshwright.layout.sharding import Sharding
from meshwright.program.intermediates import GradientWatch
from meshwright.program.lower import Tensors, running
from meshwright.program.replicas import align
from meshwright.tensor.sharded import wrap

if TYPE_CHECKING:
    from meshwright.program.executable import Counts, Executable

Tangents = dict[int, Tensor]  # the gradients of the outputs, by their keys
Described = dict[int, Any]  # the same keys, with the value of each scalar that is on the host


class Caller(Protocol):
    """What a program's backward needs of whoever runs it."""

    def expect_backward(self, node: Any) -> None:
        """This autograd node will call `meet`."""

    def at_end_of_pass(self, work: Callable[[], None]) -> None:
        """Do this once autograd has run all its nodes."""

    def meet(self, message: Any) -> list[Any]:
        """Every rank's message, as backward starts."""

    def assume(self, message: Any, work: Callable[[], None]) -> bool:
        """Does `work` if all ranks have this message. If not, it may have begun: `meet` then."""

    def for_tangents(self, tangents: frozenset[int]) -> Executable:
        """The program whose backward starts at these outputs."""

    def accumulate(self, position: int, shard: Tensor) -> None:
        """Add this reduced gradient to a parameter's."""

    def eagerly(self, inputs: Tensors, seed: int) -> Tensors:
        """The outputs again, computed by the model's own code, for higher derivatives."""


@dataclass
class ProgramRun:
    """One run of a program."""

    executable: Executable
    counts: Counts
    seed: int
    caller: Caller | None
    loss_only: bool
    watch: GradientWatch | None = None


def backward(ctx: Any, received: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradients that go back to autograd. The parameters' others go to the caller."""
    call: ProgramRun = ctx.call
    caller, first_input = call.caller, call.executable.first_input
    assert caller is not None
    if call.watch:
        call.watch.has_run = True
    if ctx.versions != list(map(_torch.version, ctx.given)):
        raise RuntimeError(
            "A parameter, buffer or input was modified by an inplace operation between this "
            "forward pass and its backward pass; call backward first"
        )
    tangents = {key: t for key, t in zip(call.executable.graph.outputs, received) if t is not None}
    if torch.is_grad_enabled():
        ctx.saved = None
        return _differentiable_gradients(ctx, tangents)
    nodes = {at: node for at, (node, _) in enumerate(ctx.next_functions) if node}
    returned = {at for at, node in nodes.items() if at >= first_input or _torch.is_asked_for(node)}
    added = {at for at, node in nodes.items() if at not in returned and _torch.will_run(node)}
    results: list[Tensor | None] = [None] * len(ctx.given)

    @torch.no_grad()
    def finish() -> None:
        executable, gradients = _agree_and_run(ctx, caller, tangents)
        input_rows = executable.rows(call.counts)[0]
        for (at, sharding), gradient in zip(executable.differentiated, gradients):
            if at in input_rows:
                # As in an eager call, this is the gradient of the sum of the ranks' objectives.
                results[at] = input_rows[at].to_caller(gradient) * executable.mesh.size
            elif at in returned:
                results[at] = gradient if sharding.is_replicated else _as_weight(gradient, sharding)
            elif at in added:
                caller.accumulate(at, gradient)

    if returned or call.loss_only:
        finish()
    else:
        caller.at_end_of_pass(finish)
    return results


def _as_weight(shard: Tensor, sharding: Sharding) -> Tensor:
    """Autograd may add an eager call's gradient to it, which is that rank's own."""
    gradient = wrap(shard, sharding)
    gradient._is_weight = True
    return gradient


def _agree_and_run(ctx: Any, caller: Caller, tangents: Tangents) -> tuple[Executable, Tensors]:
    executable: Executable = ctx.call.executable
    if ctx.call.loss_only:
        return executable, _run(ctx, executable, tangents)
    own = {key: _described(tangent) for key, tangent in tangents.items()}
    gradients: Tensors = []

    def as_on_all_ranks() -> None:
        gradients.extend(_run(ctx, executable, _averaged(ctx, tangents, [own])))
        check_claim()

    is_usual = ctx.saved is not None and own.keys() == executable.graph.tangents.keys()
    if is_usual and caller.assume((own, True), as_on_all_ranks):
        return executable, gradients
    heard, have_saved = zip(*caller.meet((own, ctx.saved is not None)))
    tangents = _averaged(ctx, tangents, heard)
    if tangents.keys() != executable.graph.tangents.keys():
        executable, ctx.saved = caller.for_tangents(frozenset(tangents)), None
    elif not all(have_saved):
        ctx.saved = None
    return executable, _run(ctx, executable, tangents)


def _run(ctx: Any, executable: Executable, tangents: Tangents) -> Tensors:
    saved, ctx.saved = ctx.saved, None
    with running("backward"):
        if saved is None:
            # Backward runs a second time, or needs values that forward did not keep.
            saved = executable.program.forward(ctx.call.seed, list(ctx.given))[2]
        saved += [tangents[key] for key in executable.graph.tangents]
        (gradients,) = executable.program.backward(ctx.call.seed, saved)
        align(gradients, executable.repeated_gradients, executable.mesh)
    return gradients


def _described(tangent: Tensor) -> float | None:
    is_number = tangent.ndim == 0 and tangent.is_floating_point()
    number = scalar(tangent) if is_number else None
    return None if isinstance(number, Tensor) else number


def _averaged(ctx: Any, tangents: Tangents, heard: Sequence[Described]) -> Tangents:
    """The outputs' gradients under the mean of the ranks' objectives."""
    call, specs = ctx.call, ctx.specs
    mesh, output_rows = call.executable.mesh, call.executable.rows(call.counts)[1]
    averaged = {}
    for key in sorted({key for theirs in heard for key in theirs}):
        shape, dtype, device = specs[key]
        numbers = [theirs.get(key, 0.0) for theirs in heard]
        if not shape and None not in numbers:
            mean = numbers[0] if len(set(numbers)) == 1 else sum(numbers) / len(numbers)
            averaged[key] = filled(mean, dtype, device)
            continue
        tangent = (
            tangents[key] if key in tangents else torch.zeros(shape, dtype=dtype, device=device)
        )
        if key in output_rows:
            tangent = output_rows[key].to_program(tangent)
        else:
            whole = Sharding.replicated(mesh, shape)
            partial = Sharding(mesh, whole.dims, range(len(mesh.axis_sizes)))
            tangent = move(tangent, partial, whole, Label(f"gradient of output {key}", ""))
        averaged[key] = tangent / mesh.size
    return averaged


def _differentiable_gradients(ctx: Any, tangents: Tangents) -> list[Tensor | None]:
    """A program has first derivatives only, so `create_graph=True` runs the model's own code."""
    call: ProgramRun = ctx.call
    assert call.caller is not None
    call.caller.meet(({}, False))
    nodes = [node for node, _ in ctx.next_functions]
    wanted = [at for at, node in enumerate(nodes) if node and _torch.will_run(node)]
    first = call.executable.first_input
    # Through views, so that the inputs' own hooks run only when the outer pass gets to them.
    given = [*ctx.originals[:first], *(each.view_as(each) for each in ctx.originals[first:])]
    outputs = call.caller.eagerly(given[first:], call.seed)
    found = torch.autograd.grad(
        [outputs[key] for key in tangents],
        [given[at] for at in wanted],
        list(tangents.values()),
        create_graph=True,
        allow_unused=True,
    )
    return list(map(dict(zip(wanted, found)).get, range(len(nodes))))
