"""The hooks on each parameter that send its gradient to the reducer instead of `.grad`.

They belong to the parameters, so every use counts, whether or not it went through the model.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from meshwright._frames import user_line
from meshwright._torch import hold_hooks, is_asked_for, running_node
from meshwright.comm import job
from meshwright.comm.collectives.collectives import all_reduce
from meshwright.comm.reshard.transfer import move
from meshwright.tensor.sharded import ShardedTensor, current_local
from meshwright.train.config.context import ParallelContext
from meshwright.train.store import Store

Hooks = dict[int, Callable[[Tensor], Any]]


class GradientHooks:
    def __init__(
        self,
        store: Store,
        context: ParallelContext,
        join_backward: Callable[[], None],
        take_local: Callable[[int, Tensor], None],
        take_reduced: Callable[[int, Tensor], None],
    ) -> None:
        self._store, self._is_planned = store, context._is_planned
        self._warns_of_own_gradients = context.parallel_mode == "data_parallel"
        self._join_backward = join_backward
        self._take_local, self._take_reduced = take_local, take_reduced
        self._users: dict[int, tuple[Hooks, Hooks]] = {}
        self._aside: dict[int, Tensor | None] = {}

    def install(self) -> None:
        """Hook every parameter, also the frozen ones, in case they train later."""
        self._users = {
            index: hold_hooks(p, partial(self._arrive, id(p)), self._divert)
            for index, p in enumerate(self._store.parameters)
            if p.is_floating_point() or p.is_complex()
        }

    def any_of_the_users(self) -> bool:
        return any(before or after for before, after in self._users.values())

    def before_accumulation(self, index: int, gradient: Tensor) -> Tensor:
        """The gradient after the user's hooks."""
        for hook in list(self._users[index][0].values()):
            changed = hook(gradient)
            gradient = gradient if changed is None else changed
        return gradient

    def after_accumulation(self, index: int) -> None:
        for hook in list(self._users[index][1].values()):
            hook(self._store.parameters[index])

    def _arrive(self, identity: int, gradient: Tensor | None) -> Tensor | None:
        index = self._store.index.get(identity)
        if gradient is None or index is None:
            return None
        self._join_backward()
        parameter = self._store.parameters[index]
        if isinstance(gradient, ShardedTensor) and not isinstance(parameter, ShardedTensor):
            gradient = gradient.full_tensor()
        if not is_asked_for(running_node()):
            # Autograd then leaves the gradient alone in `.grad`, uncopied if nothing shares it.
            self._aside[index], parameter.grad = parameter.grad, None
            return gradient
        is_local = not isinstance(gradient, ShardedTensor) and job.world_size() > 1
        if is_local and (self._is_planned or isinstance(parameter, ShardedTensor)):
            gradient = all_reduce(gradient, "avg")  # as a program would give it
        elif is_local and self._warns_of_own_gradients:
            self._warns_of_own_gradients = False
            warnings.warn(
                f"In data_parallel mode torch.autograd.grad ({user_line()}) gives each rank the "
                f"gradient of {self._store.states[index].name} from its own rows. For one "
                "device's, call backward(), average it with mw.all_reduce(gradient, 'avg'), or use "
                "auto_parallel mode",
                stacklevel=2,
            )
        return self.before_accumulation(index, gradient)

    def _divert(self, parameter: Tensor) -> None:
        index = self._store.index.get(id(parameter))
        if index is None or index not in self._aside:
            return
        gradient, parameter.grad = parameter.grad, self._aside.pop(index)
        if isinstance(gradient, ShardedTensor):  # from ops on the parameter's shards alone
            storage = self._store.states[index].storage
            shard = move(current_local(gradient), gradient._sharding, storage)
            self._take_reduced(index, shard.contiguous())
        elif gradient is not None:
            self._take_local(index, gradient.to_dense())
