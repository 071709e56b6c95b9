"""A tensor with the global shape, of which each rank holds a shard."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, cast

import numpy.typing as npt
import torch

from meshwright import _torch
from meshwright.comm import job
from meshwright.layout.layout import Layout
from meshwright.layout.sharding import Sharding
from meshwright.mesh.mesh import Mesh
from meshwright.tensor import boxes, exchange
from meshwright.tensor.memory import Memory, Mirror, ViewedMemory
from meshwright.tensor.spec import Spec, spec_for

if TYPE_CHECKING:
    from meshwright.layout.placements import Placement


class Operations(NamedTuple):
    """What the methods of `ShardedTensor` call in modules that are built on the class."""

    to_local: Callable[[ShardedTensor, Layout | Sequence[Placement] | None], torch.Tensor]
    full_tensor: Callable[[ShardedTensor, Layout | Sequence[Placement] | None], torch.Tensor]
    shard_tensor: Callable[[torch.Tensor, Layout], ShardedTensor]
    for_file: Callable[[ShardedTensor], torch.Tensor]
    move_to: Callable[[torch.Tensor, Spec], ShardedTensor]


class ShardedTensor(torch.Tensor):
    """A `torch.Tensor` spread over a mesh. It has the global shape, and ops give the global value.

    Make one with `shard_tensor`, `from_local` or a factory such as `randn`. All ranks of the mesh
    must run the same ops in the same order; that includes `item`, `tolist` and printing.

    Examples:
        >>> def main():
        ...     x = mw.shard_tensor(torch.arange(4), mw.Mesh((2,), ("dp",)).layout("dp"))
        ...     y = x * 10
        ...     return y.placements, y.to_local(), y.full_tensor()
        >>> mw.simulate(main, 2)[1]
        ((Shard(0),), tensor([20, 30]), tensor([ 0, 10, 20, 30]))
    """

    _operations: ClassVar[Operations]  # set by the package's `__init__`, with `__torch_dispatch__`
    _local: torch.Tensor
    _spec: Spec
    _memory: Memory | None = None  # shared with its views, from the first one on
    _reduced: ShardedTensor | None = None  # see `reduced`
    _watched = False  # whether `gradients.watch` has seen it
    _is_weight = False  # a parallelised model's parameter, or made of those alone; see `weights`

    __torch_function__ = _torch.no_torch_function

    def __new__(cls, *args: Any, **kwargs: Any) -> ShardedTensor:
        raise TypeError("make a ShardedTensor with shard_tensor, from_local or a factory")

    @property
    def _sharding(self) -> Sharding:
        return self._spec.sharding

    @property
    def mesh(self) -> Mesh:
        """The mesh whose ranks hold the shards."""
        return self._spec.sharding.mesh

    @property
    def layout(self) -> Layout:  # type: ignore[override]
        """Exactly which elements each rank holds."""
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "torch":
            # torch's own Python code means dense or sparse by this name.
            return torch.strided  # type: ignore[return-value]
        return self._spec.spelling or Layout.of(self._spec.sharding)

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One placement for each real mesh axis.

        Raises:
            ValueError: No placements describe the tensor. `layout` always does.
        """
        return self.layout.placements

    def to_local(
        self, *, grad_placements: Layout | Sequence[Placement] | None = None
    ) -> torch.Tensor:
        """This rank's shard as a plain tensor that shares its memory. Differentiable.

        Args:
            grad_placements: What the ranks' gradients of the result mean together. By default they
                are taken as equal on replicas; `Partial()` on an axis sums them over that axis.

        Raises:
            ValueError: `grad_placements` cuts the gradient differently from the tensor.
        """
        return self._operations.to_local(self, grad_placements)

    def full_tensor(
        self, *, grad_placements: Layout | Sequence[Placement] | None = None
    ) -> torch.Tensor:
        """The whole value as a new plain tensor, on every rank of the mesh. Differentiable.

        Args:
            grad_placements: What the ranks' gradients of the result mean together. By default they
                are taken as equal; `Partial()` on an axis sums them over that axis.

        Raises:
            ValueError: `grad_placements` has a `Shard`.
        """
        return self._operations.full_tensor(self, grad_placements)

    @property
    def data(self) -> torch.Tensor:
        return self.detach() if self.is_inference() else _DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        spec = self._spec
        if self._is_weight and isinstance(self, torch.nn.Parameter) and value.shape == self.shape:
            # Its model's programs and gathers were planned for this sharding.
            if not _is_stored_as(value, spec.sharding):
                like = value.dtype, value.device, None, spec.spelling
                target = spec_for(spec.sharding, spec.rank, *like)
                value = self._operations.move_to(value.detach(), target)
                value = make(value._local.contiguous(), target)
        elif not isinstance(value, ShardedTensor):
            value = self._operations.shard_tensor(value.detach(), self.layout)
        rebind(self, cast(ShardedTensor, value))

    def _scalar(self) -> Any:
        # `torch.tensor([x, y])` converts its elements with dispatch turned off.
        if self.numel() != 1:
            raise ValueError("only one element tensors can be converted to Python scalars")
        return exchange.gathered(current_local(self), self._spec, "item")

    def __float__(self) -> float:
        return float(self._scalar())

    def __index__(self) -> int:
        if self.numel() != 1 or self.is_floating_point():
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self._scalar())

    def tolist(self) -> Any:
        """The whole value as nested lists. Every rank of the mesh must call it."""
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> npt.NDArray[Any]:
        """A copy of the whole value, which is read-only so that no write to it is lost.

        Args:
            force: As in `torch.Tensor.numpy`: detach it and move it to the CPU if need be.
        """
        array = self.full_tensor().numpy(force=force)
        array.flags.writeable = False
        return array

    def _no_buffer(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "this method reads a tensor's memory directly, and a ShardedTensor has no one "
            "buffer; call it on to_local() or full_tensor()"
        )

    __dlpack__ = apply_ = map_ = map2_ = share_memory_ = _no_buffer

    # The three methods through which torch.distributed.checkpoint knows a tensor with shards.

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        return boxes.write_items(name, self, self.__create_chunk_list__())

    def __create_chunk_list__(self) -> list[Any]:
        return boxes.chunks(boxes.boxes(self._spec, current_local(self)))

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return boxes.boxes(self._spec, current_local(self))[index.offset]

    def __format__(self, format_spec: str) -> str:
        return (
            format(self.item(), format_spec) if self.ndim == 0 else format(str(self), format_spec)
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        spec = self._spec
        if spec.coordinate is not None and exchange.is_at_home(spec):
            values = repr(self.full_tensor().detach())
        else:
            values = f"shape={spec.sharding.shape}, on rank {spec.rank}: {self._local!r}"
        grad = ", requires_grad=True" if self.requires_grad else ""
        indented = values.replace("\n", "\n" + " " * len("ShardedTensor("))
        return f"ShardedTensor({indented}, layout={self.layout!r}{grad})"

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        if not self.is_leaf:
            raise RuntimeError("only leaves of the autograd graph can be copied; detach() first")
        twin = memo[id(self)] = make(current_local(self).clone(), self._spec)
        twin.requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(_user_attributes(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickles this rank's shard alone, except that `torch.save` gets a model's whole weight."""
        if self._is_weight and _torch.is_torch_save(sys._getframe(1)):
            return self._operations.for_file(self).__reduce_ex__(protocol)  # type: ignore[no-any-return]
        spec = self._spec
        shard = current_local(self).clone()  # a view would bring its whole storage along
        where = (spec.sharding, spec.rank, spec.spelling)
        return _unpickle, (shard, *where, self.requires_grad, _user_attributes(self))


_DATA: Any = torch.Tensor.data
_make_wrapper = _torch.make_wrapper_subclass


def make(local: torch.Tensor, spec: Spec) -> ShardedTensor:
    tensor: ShardedTensor = _make_wrapper(
        ShardedTensor, spec.sharding.shape, spec.strides, None, None, spec.dtype, torch.strided,
        spec.device,
    )  # fmt: skip
    tensor._local = local
    tensor._spec = spec
    return tensor


def borrow(local: torch.Tensor, spec: Spec) -> ShardedTensor:
    """`make`, around a shard that the caller keeps."""
    tensor = make(local, spec)
    if spec.sharding.partial:
        tensor._memory = ViewedMemory(local, tensor.numel(), borrowed=True)
    return tensor


def wrap(
    local: torch.Tensor,
    sharding: Sharding,
    requires_grad: bool = False,
    *,
    spelling: Layout | None = None,
    rank: int | None = None,
) -> ShardedTensor:
    """A tensor around the calling rank's shard: unchecked, uncopied and outside autograd."""
    rank = job.rank() if rank is None else rank
    spec = spec_for(sharding, rank, local.dtype, local.device, None, spelling)
    tensor = borrow(local.detach() if local.requires_grad else local, spec)
    if requires_grad:
        tensor.requires_grad_()
    return tensor


def current_local(tensor: torch.Tensor) -> torch.Tensor:
    """The shard, up to date even in a view that had to move data. A plain tensor is its own."""
    if not isinstance(tensor, ShardedTensor):
        return tensor
    if type(tensor._memory) is Mirror:
        tensor._memory.refresh()
    return tensor._local


def is_mirrored(tensor: torch.Tensor) -> bool:
    """Whether this is a view whose shard is a copy."""
    return isinstance(tensor, ShardedTensor) and type(tensor._memory) is Mirror


def _is_stored_as(tensor: torch.Tensor, sharding: Sharding) -> bool:
    """Whether a parameter with this sharding can share the tensor's memory."""
    if not isinstance(tensor, ShardedTensor) or tensor._sharding is not sharding:
        return False
    return not is_mirrored(tensor) and tensor._local.is_contiguous()


def memory_of(tensor: ShardedTensor) -> Memory:
    if tensor._memory is None:
        tensor._memory = ViewedMemory(tensor._local, tensor.numel())
    return tensor._memory


def is_dense(tensor: torch.Tensor) -> bool:
    """Sparse, quantized and nested tensors cannot be sharded, and stay plain."""
    if isinstance(tensor, ShardedTensor):
        return True
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def has_plain_values(tensor: torch.Tensor) -> bool:
    """Whether its elements lie in its own memory, where its strides say."""
    if torch.nn.parameter.is_lazy(tensor) or _torch.has_python_dispatch(tensor):
        return False
    return is_dense(tensor) and not tensor.is_meta


def mark_written(tensor: torch.Tensor) -> None:
    """Call after changing a shard in place, so that views and autograd learn of it."""
    if isinstance(tensor, ShardedTensor):
        torch.autograd.graph.increment_version(tensor._local)
        if tensor._memory is not None:
            tensor._memory.written()


def rebind(tensor: ShardedTensor, value: ShardedTensor) -> None:
    """Make `tensor` an alias of `value`, keeping its identity and its place in autograd."""
    value = value.detach()  # type: ignore[assignment]
    _DATA.__set__(tensor, value)
    tensor._local, tensor._spec, tensor._memory = value._local, value._spec, value._memory
    tensor._reduced = None


def _user_attributes(tensor: ShardedTensor) -> dict[str, Any]:
    ours = (
        "_local",
        "_spec",
        "_memory",
        "_reduced",
        "_watched",
        "_is_weight",
        "__create_write_items__",
    )
    return {name: value for name, value in vars(tensor).items() if name not in ours}


def _unpickle(
    local: torch.Tensor,
    sharding: Sharding,
    rank: int,
    spelling: Layout | None,
    requires_grad: bool,
    attributes: dict[str, Any],
) -> ShardedTensor:
    tensor = wrap(local, sharding, requires_grad, spelling=spelling, rank=rank)
    vars(tensor).update(attributes)
    return tensor
