"""The eager sharded tensor. `sharded` defines the class; here it is given its behaviour."""

from meshwright import _torch
from meshwright.tensor import convert, differentiable, dispatch, guards, sharded, weights

sharded.ShardedTensor._operations = sharded.Operations(
    convert.to_local,
    convert.full_tensor,
    convert.shard_tensor,
    weights.for_file,
    differentiable.move_to,
)
sharded.ShardedTensor.__torch_dispatch__ = classmethod(dispatch.dispatch)  # type: ignore[assignment]
for _function in (dispatch.dispatch, convert.to_local, convert.full_tensor, convert.reshard):
    _torch.hide_from_compiler(_function)
_torch.allow_in_foreach(sharded.ShardedTensor)
guards.install()
