"""Calling a piece of the model's own code on plain tensors, in place of its parameters too."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.graph.capture.guards import Autocast
from meshwright.graph.graph import CaptureError
from meshwright.graph.structure import Structure, flatten


class Unsuited(CaptureError):
    """This call cannot be a region, though one around it may."""


class Form(NamedTuple):
    """What is known of a tensor that enters or leaves a region."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    # Its dims as they lie in memory, outermost first. The code may count on that for a `view`.
    order: tuple[int, ...]
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> Form:
        strides = list(map(_torch.example_of, tensor.stride()))
        shape = tuple(map(_torch.example_of, tensor.shape))
        order = list(range(tensor.ndim))
        # The strides of broadcast dims and of those of length 1 say nothing.
        told = [dim for dim in order if strides[dim] and shape[dim] > 1]
        for place, dim in zip(told, sorted(told, key=lambda dim: -strides[dim])):
            order[place] = dim
        return Form(shape, tensor.dtype, tensor.device, tuple(order), tensor.requires_grad)


class Input(NamedTuple):
    """Stands for a tensor among the arguments."""

    position: int


class ModuleTensor(NamedTuple):
    """A parameter or a buffer of a module that the code is given."""

    module: nn.Module
    table: int
    key: str
    position: int


class Returned(NamedTuple):
    # The inputs as autograd knows them, and as the code got them.
    leaves: list[Tensor]
    given: list[Tensor]
    results: list[Tensor]
    structure: Structure


@dataclass(frozen=True, eq=False)
class Callee:
    """The code, and how a call of it looked when it was captured."""

    name: str
    function: Callable[..., Any]
    # The arguments, flattened.
    tree: Any
    arguments: tuple[Any, ...]
    # The module that is called, those among the arguments, and all of theirs.
    modules: tuple[nn.Module, ...]
    registered: tuple[ModuleTensor, ...]
    inputs: tuple[Form, ...]
    # The inputs that are parameters, or views of them.
    weights: frozenset[int]
    grad_enabled: bool
    autocast: Autocast

    @property
    def numbers(self) -> list[Any]:
        return [each for each in self.arguments if is_number(each)]

    @property
    def device(self) -> torch.device:
        devices = [form.device for form in self.inputs]
        return next((each for each in devices if each.type != "cpu"), torch.device("cpu"))

    @contextmanager
    def running(self, seed: int | None) -> Iterator[None]:
        """Autograd is on inside. With a seed, torch's generators start there and are put back."""
        with ExitStack() as stack:
            stack.enter_context(_torch.as_if_capturing())
            if self.grad_enabled:
                stack.enter_context(_torch.above_autograd())
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            for generator in self._generators() if seed is not None else ():
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed or 0)
            yield

    def random_state(self) -> list[bytes]:
        return [each.get_state().numpy().tobytes() for each in self._generators()]

    def __call__(
        self,
        tensors: Sequence[Tensor],
        numbers: Sequence[Any],
        instead: Callable[[list[Tensor], Any, Any], Any] | None = None,
    ) -> Returned:
        """Call the code on these inputs, inside `running`.

        If `instead` is given, it is called in place of the code, with the inputs and arguments.
        """
        leaves = [
            tensor.detach().requires_grad_(form.requires_grad and self.grad_enabled)
            for tensor, form in zip(tensors, self.inputs)
        ]
        # Kernels often write over their inputs, which the program may still need.
        state = self.weights | {each.position for each in self.registered}
        given = [
            _laid_out(leaf, form.order, copy=at not in state)
            for at, (leaf, form) in enumerate(zip(leaves, self.inputs))
        ]
        coming = iter(numbers)

        def argument(each: Any) -> Any:
            if type(each) is Input:
                return given[each.position]
            return next(coming) if is_number(each) else each

        flat = list(map(argument, self.arguments))
        args, kwargs = _torch.pytree.tree_unflatten(flat, self.tree)
        with self._holding(given), self.autocast.restored():
            output = instead(given, args, kwargs) if instead else self.function(*args, **kwargs)
        if [*map(id, _torch.pytree.tree_leaves((args, kwargs)))] != [*map(id, flat)]:
            raise Unsuited(f"{self.name} changes a list or dict that it is passed")
        return Returned(leaves, given, *flatten(output))

    @contextmanager
    def _holding(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        places = [(_torch.tensor_tables(r.module)[r.table], r) for r in self.registered]
        before = [dict.__getitem__(table, each.key) for table, each in places]
        try:
            for table, each in places:
                table[each.key] = tensors[each.position]
            yield
            for table, each in places:
                if dict.get(table, each.key) is not tensors[each.position]:
                    raise Unsuited(f"{self.name} assigns to `{each.key}`")
        finally:
            for (table, each), tensor in zip(places, before):
                table[each.key] = tensor

    def _generators(self) -> list[torch.Generator]:
        if self.device.type != "cuda":
            return [torch.default_generator]
        return [torch.default_generator, torch.cuda.default_generators[self.device.index or 0]]


def is_number(item: Any) -> bool:
    return type(item) in (int, float, torch.SymInt, torch.SymFloat)


def _laid_out(tensor: Tensor, order: tuple[int, ...], copy: bool) -> Tensor:
    dense = tensor.permute(order)
    if dense.is_contiguous() and not copy:
        return tensor
    dense = dense.clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(dim) for dim in range(len(order))])
