"""Loading, in steps that every rank ends together: match, verify, read, hand over."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from difflib import get_close_matches
from functools import partial
from itertools import chain, count
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meshwright.checkpoint import generators
from meshwright.checkpoint.manifest import MANIFEST, Checkpoint
from meshwright.checkpoint.outline import (
    CALLS,
    call_counts,
    is_stateful,
    require_mapping,
    require_storable,
    unwrapped,
)
from meshwright.checkpoint.reads import TensorReads
from meshwright.checkpoint.values import Owned, PerRank, Ranked, Ref, children, leaves, rebuilt
from meshwright.comm import job
from meshwright.comm.consensus import meet, on_every_rank
from meshwright.comm.objects import all_gather_object
from meshwright.layout.layout import Layout
from meshwright.layout.sharding import Sharding
from meshwright.storage.files import CheckpointError, parsing
from meshwright.storage.regions import Target
from meshwright.tensor.sharded import ShardedTensor, current_local, wrap
from meshwright.train.choice import CallCounts
from meshwright.train.layerwise import declared_layout
from meshwright.train.optimizers import shard_earlier_state


def load(
    state: Mapping[Any, object], path: str | os.PathLike[str], *, random_state: bool = True
) -> dict[Any, Any]:
    """Read a checkpoint, whatever its layouts and number of ranks. Every rank must call it.

    Nothing is overwritten unless every key and shape fits, and every checksum holds.

    Args:
        state: A dict like the one that was saved, or a part of it. Its models, optimizers,
            schedulers and tensors are filled in place.
        path: The folder.
        random_state: False leaves the random generators as they are.

    Returns:
        The checkpoint's plain values, whether `state` has their keys or not.

    Raises:
        CheckpointError: The checkpoint is missing or damaged, or does not fit `state`.
        CollectiveError: Another rank is doing something else, such as a step.

    Examples:
        >>> trained, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
        >>> mw.save({"model": trained, "step": 100}, "runs/latest")
        >>> mw.load({"model": fresh}, "runs/latest")
        {'step': 100}
        >>> torch.equal(fresh.weight, trained.weight)
        True
    """
    job.finish_background_work()
    meet("mw.load", None)
    loader = on_every_rank(
        lambda: _Loader(require_mapping(state), Checkpoint.open(path), random_state)
    )
    stamps, needs = zip(*all_gather_object((loader.checkpoint.files[0], loader.reads.needs())))
    if len(set(stamps)) > 1:
        raise CheckpointError(f"The ranks see different checkpoints; on this one it is {path}")
    on_every_rank(lambda: loader.reads.verify(needs))
    on_every_rank(loader.reads.read)
    on_every_rank(loader.hand_over)
    return loader.plain


class _OtherWorldError(CheckpointError, KeyError):
    __str__ = CheckpointError.__str__  # KeyError's adds quotes


class _Incomplete(dict[Any, Any]):
    """Plain values, less those that another number of ranks saved, which say so when read."""

    def __init__(self, values: dict[Any, Any], problems: dict[Any, str]) -> None:
        super().__init__(values)
        self._problems = problems

    def __missing__(self, key: Any) -> NoReturn:
        raise _OtherWorldError(self._problems[key]) if key in self._problems else KeyError(key)


def _is_live(value: object) -> bool:
    """Whether a load fills this in place, instead of returning a value for it."""
    return isinstance(value, Tensor | torch.Generator | PerRank) or is_stateful(value)


class _Loader:
    """Matches a state to a checkpoint and plans the reads and calls, without changing anything."""

    def __init__(self, state: Mapping[Any, Any], checkpoint: Checkpoint, random: bool) -> None:
        self.checkpoint = checkpoint
        self._handovers: list[tuple[str, Callable[[], object]]] = []
        self.reads = TensorReads(checkpoint)
        self._named: dict[str, Tensor] = {}
        self._optimizers: list[tuple[Optimizer, Owned, str]] = []
        self.plain = self._match_items(state, checkpoint.state, "")
        for optimizer, saved, path in self._optimizers:  # now that parameters have their names
            shard_earlier_state(optimizer)
            with parsing(checkpoint.folder / MANIFEST):
                self._match_optimizer(optimizer, saved.state, path)
        if random:
            self._match_generators()

    def hand_over(self) -> None:
        for index, (path, hand_over) in enumerate(self._handovers):
            try:
                hand_over()
            except Exception as error:
                left = ", ".join(path for path, _ in self._handovers[index:])
                error.add_note(f"{path} refused its saved state. All was loaded but: {left}.")
                raise

    def _later(self, path: str, function: Callable[..., object], *args: Any) -> None:
        self._handovers.append((path, partial(function, *args)))

    def _own(self, saved: Ranked, path: str) -> Any:
        if len(saved.values) != job.world_size():
            raise CheckpointError(self._other_world(path))
        return saved.values[job.rank()]

    def _other_world(self, path: str) -> str:
        return (
            f"{path} was saved for each of {self.checkpoint.world_size} ranks, with PerRank, and "
            f"this job has {job.world_size()}. Leave it out of the state to load the rest"
        )

    def _match_items(self, live: Any, saved: Any, path: str) -> dict[Any, Any]:
        """The plain values in a saved container, whether `live` asks for them or not."""
        ours, theirs = children(live) or {}, children(saved) or {}
        self._require(ours, theirs, path)
        plain, problems = {}, {}
        for key, value in theirs.items():
            where = f"{path}{key}"
            if isinstance(value, Ranked):
                if key not in ours and len(value.values) != job.world_size():
                    problems[key] = self._other_world(where)
                    continue
                value = self._own(value, where)
            wanted, put = ours.get(key), None
            if isinstance(wanted, PerRank):
                wanted, put = wanted.value, partial(setattr, wanted, "value")
            elif key in ours and isinstance(live, MutableMapping | list):
                put = partial(live.__setitem__, key)
            if any(map(_is_live, leaves(wanted))):
                if (found := self._match(wanted, value, where)) or isinstance(found, _Incomplete):
                    plain[key] = found
            elif self._needs_other_world_size(value) and isinstance(value, dict):
                rest = self._match_items(wanted or {}, value, f"{where}/")
                if key in ours or all(map(_is_plain, leaves(value))):
                    plain[key] = rest
            elif self._needs_other_world_size(value) and key not in ours:
                problems[key] = self._other_world(f"A part of {where}")
            elif key in ours or all(map(_is_plain, leaves(value))):
                plain[key] = self._value(value, path=where)
                if put is not None:
                    self._later(where, put, plain[key])
        return _Incomplete(plain, problems) if problems else plain

    def _needs_other_world_size(self, saved: Any) -> bool:
        differs = self.checkpoint.world_size != job.world_size()
        return differs and any(isinstance(leaf, Ranked) for leaf in leaves(saved))

    def _match(self, live: Any, saved: Any, path: str) -> Any:
        owned = isinstance(saved, Owned)
        content = saved.state if owned else saved
        if isinstance(live, Tensor) and isinstance(saved, Ref):
            self._fill(live, declared_layout(live), saved.name, path)
            self._named.setdefault(saved.name, live)
        elif isinstance(live, nn.Module) and isinstance(content, dict):
            self._match_model(unwrapped(live)[0], content, path)
            if owned and CALLS in saved.files and (counts := call_counts(live)):
                with parsing(self.checkpoint.folder / MANIFEST):
                    self._later(path, counts.resume, CallCounts.parse(saved.files[CALLS]))
        elif (items := children(live)) is not None and children(content) is not None:
            plain = self._match_items(live, content, f"{path}/")
            return plain if isinstance(live, Mapping) or not plain else rebuilt(live, items | plain)
        elif not owned or saved.type_name != type(live).__name__:
            was = saved.type_name if owned else type(saved).__name__.replace("Ref", "Tensor")
            raise CheckpointError(f"{path} was saved as {was}, but here is {type(live).__name__}")
        elif isinstance(live, Optimizer):
            self._optimizers.append((live, saved, path))
        else:
            restore = live.set_state if isinstance(live, torch.Generator) else live.load_state_dict
            current = None if isinstance(live, torch.Generator) else live.state_dict()
            self._later(path, restore, self._value(content, current, path=path))
        return None

    def _require(self, wanted: Iterable[Any], saved: Mapping[Any, Any], path: str) -> None:
        if missing := [key for key in wanted if key not in saved]:
            nearest = get_close_matches(str(missing[0]), list(map(str, saved)), cutoff=0.0)
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise CheckpointError(
                f"{self.checkpoint.folder} lacks {path}{missing[0]}{more}; nearest: {nearest}"
            )

    def _fill(self, tensor: Tensor, layout: Layout | None, name: str, path: str) -> Tensor:
        require_storable(tensor, path)
        target = Target.of(path, tensor, layout, self.checkpoint.tensors[name].form)
        self.checkpoint.pieces(name, target)
        first = self.reads.add(name, tensor, target)
        if first != name:
            copies = [target._replace(local=torch.zeros_like(target.local)) for _ in range(2)]
            for each, copy in zip((first, name), copies):
                self.checkpoint.read(each, copy)
            if not torch.equal(copies[0].local, copies[1].local):
                raise CheckpointError(f"{first} and {name} were saved different, but are tied here")
        return tensor

    def _value(
        self,
        saved: Any,
        current: Any = None,
        parameter: Tensor | None = None,
        path: str = "A value",
    ) -> Any:
        """`saved` with tensors for its references: laid out like those in `current`, or else, in
        an optimizer's state, to suit their parameter, or else whole."""
        if (items := children(saved)) is not None:
            now = children(current) or {}
            for key, item in items.items():
                items[key] = self._value(item, now.get(key), parameter, f"{path}/{key}")
            return rebuilt(saved, items)
        if isinstance(saved, Ranked):
            own = self._value(self._own(saved, path), getattr(current, "value", None))
            return PerRank(own) if isinstance(current, PerRank) else own
        if not isinstance(saved, Ref):
            return self._value(saved.state) if isinstance(saved, Owned) else saved
        name, (dtype, shape) = saved.name, self.checkpoint.tensors[saved.name].form
        if parameter is not None and saved.kind == "elementwise":
            same = _form(current) == (dtype, *_form(parameter)[1:])
            made = current if same else torch.empty_like(parameter.detach(), dtype=dtype)
            if not same:
                self.reads.note_new(made)
            return self._fill(made, declared_layout(parameter), name, name)
        if isinstance(current, ShardedTensor) and current.shape == shape:
            return self._fill(torch.empty_like(current), None, name, name)
        whole = self.checkpoint.whole(name)
        if isinstance(parameter, ShardedTensor) and shape:
            local = whole if job.rank() in parameter.mesh else whole.new_empty(0)
            return wrap(local.to(parameter.device), Sharding.replicated(parameter.mesh, shape))
        if saved.kind == "array":
            return whole.numpy()
        return whole.to(current.device) if isinstance(current, Tensor) else whole

    def _match_model(self, model: nn.Module, saved: dict[Any, Any], path: str) -> None:
        entries = model.state_dict(keep_vars=True)
        self._require(entries, saved, f"{path}/")
        if extra := [key for key in saved if key not in entries]:
            raise CheckpointError(
                f"{path} has no place for {extra[0]} ({len(extra)} such keys). To load only a "
                "part, pass a dict of tensors, such as model.state_dict()"
            )
        own, computed = set(map(id, chain(model.parameters(), model.buffers()))), {}
        for key, value in entries.items():
            if id(value) in own:
                self._match(value, saved[key], f"{path}/{key}")
            else:  # extra state, or what a hook made
                computed[key] = self._value(saved[key], value)
        if computed:
            self._later(path, partial(model.load_state_dict, strict=False), computed)

    def _match_optimizer(self, optimizer: Optimizer, saved: dict[str, Any], path: str) -> None:
        pair = saved["param_groups"], optimizer.param_groups
        then, now = ([len(group["params"]) for group in each] for each in pair)
        if then != now:
            raise CheckpointError(f"{path} had groups of {then} parameters, but has {now}")
        groups, states, numbered = [], dict(saved["state"]), {}
        known, counter = set(map(id, self._named.values())), count()
        for group, live in zip(*pair):
            numbers = {id(parameter): next(counter) for parameter in live["params"]}
            groups.append(self._value(group, live) | {"params": list(numbers.values())})
            groups[-1].pop("param_names", None)  # the saved order may not be this one's
            for name, placed in zip(group["params"], live["params"]):
                # By name; by position only where one side was given no model to name it.
                unnamed = isinstance(name, int) or id(placed) not in known
                parameter = self._named.get(name, placed if unnamed else None)
                if parameter is None or (number := numbers.pop(id(parameter), None)) is None:
                    raise CheckpointError(
                        f"{path} had {name} in group {len(groups) - 1}; it is not there now"
                    )
                entry, current = states.pop(name, None), optimizer.state.get(parameter)
                if parameter.ndim == 0 and not current_local(parameter).numel():
                    # Another stage holds this scalar, whose state cannot be told from a step count.
                    numbered[number] = current or {}
                elif entry:
                    numbered[number] = self._value(entry, current, parameter)
        packed = self._value(saved | {"state": states, "param_groups": []})
        packed |= {"state": numbered | packed["state"], "param_groups": groups}
        self._later(path, optimizer.load_state_dict, packed)

    def _match_generators(self) -> None:
        """Each rank gets its own state back. An added rank gets one only if the old ones agreed."""
        rank, before = job.rank(), self.checkpoint.world_size
        for kind, current in generators.get_states().items():
            ref, form = self.checkpoint.random.get(kind), (torch.uint8, (before, len(current)))
            if ref and self.checkpoint.tensors[ref.name].form == form:
                # With fewer ranks than before, they share the other rows, so that all are checked.
                wanted = range(rank, before, job.world_size()) or range(before)
                rows = [torch.empty_like(current) for _ in wanted]
                for at, row in zip(wanted, rows):
                    region = ((at, at + 1),), ((0, len(row)),)
                    self.checkpoint.read(ref.name, Target(row[None], region))
                if rank < before or all(torch.equal(row, rows[0]) for row in rows):
                    self._later(f"the {kind} generator", generators.set_state, kind, rows[0])


def _is_plain(saved: object) -> bool:
    return saved.kind == "array" if isinstance(saved, Ref) else not isinstance(saved, Owned)


def _form(tensor: Any) -> tuple[Any, ...]:
    return tuple(getattr(tensor, name, None) for name in ("dtype", "shape", "device", "_sharding"))
