"""Giving values to a model that was built on `meta`, with no rank ever holding all of it."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from meshwright._torch import swap_contents, tensor_tables, version
from meshwright.comm import job
from meshwright.comm.consensus import on_every_rank
from meshwright.comm.dry_run import is_dry_run
from meshwright.comm.objects import all_gather_object
from meshwright.comm.reshard.transfer import move, take_shard
from meshwright.layout.sharding import Sharding
from meshwright.layout.split import Axis, Cut, Split
from meshwright.mesh.mesh import Mesh
from meshwright.storage.files import CheckpointError
from meshwright.storage.pretrained import Pretrained, is_transformers_model
from meshwright.storage.regions import Target
from meshwright.tensor.random import agreed_generator
from meshwright.tensor.sharded import ShardedTensor, current_local, wrap
from meshwright.train.inputs.share import tensors_in
from meshwright.train.layerwise import declared_layout, declared_sharding
from meshwright.train.lost_writes import HF_INITIALISER, INITIALISERS, warn_of_lost_writes


@contextmanager
def materializing(
    model: nn.Module, weights: str | os.PathLike[str] | None, example: Any, alone: bool
) -> Iterator[None]:
    """Load or initialise the model's meta tensors, once the `with` block has sharded them.

    Inside the block, each is a stand-in on the real device that owns one element.
    """
    if weights is None and not any(tensor.is_meta for tensor in _named(model).values()):
        yield
        return
    group = (job.rank(),) if alone else job.current().world
    files = None if weights is None else on_every_rank(lambda: Pretrained(weights, model), group)
    stored = {} if files is None else on_every_rank(lambda: _match(model, files, weights), group)
    blank = {name: tensor for name, tensor in _named(model).items() if tensor.is_meta}
    built = {name: version(tensor) for name, tensor in blank.items()}
    device = _device([*tensors_in(example), *_named(model).values()])
    swapped = [(tensor, _stand_in(tensor, device)) for tensor in set(blank.values())]
    for pair in swapped:
        swap_contents(*pair)
    try:
        yield
    except BaseException:
        for pair in swapped:
            swap_contents(*pair)
        raise
    if is_dry_run():
        return
    placed = {tensor: name for name, tensor in reversed(_named(model).items())}
    fresh = {t: name for t, name in placed.items() if name in blank and name not in stored}
    if fresh:
        repeated = _initialise(model, fresh, Mesh((len(group),), ("ranks",), group), device)
        warn_of_lost_writes(model, fresh, [n for n in repeated if built[n] > repeated[n]])

    def read(files: Pretrained) -> None:
        for tensor, name in reversed(placed.items()):
            if key := stored.get(name):
                if name in blank and not isinstance(tensor, ShardedTensor):
                    tensor.data = tensor.new_empty(tensor.shape)
                files.read(key, Target.of(name, tensor, declared_layout(tensor), files.forms[key]))

    if files is not None:
        on_every_rank(lambda: read(files), group)


def _named(model: nn.Module) -> dict[str, Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return dict(parameters) | dict(model.named_buffers(remove_duplicate=False))


def _device(tensors: Sequence[Tensor]) -> torch.device:
    usual = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
    return next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device(usual))


def _stand_in(tensor: Tensor, device: torch.device | str) -> Tensor:
    made = torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape).detach()
    return nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made


def _match(model: nn.Module, files: Pretrained, source: object) -> dict[str, str]:
    """Map each name that the files can fill to its key there. Raises if one is missing.

    Weights that the model ties, but that differ in the files, are untied.
    """
    named, saved, stored = _named(model), model.state_dict(), {}
    holders: dict[Tensor, str] = {}
    for name in filter(files.forms.__contains__, named):
        tensor = named[name]
        Target.of(name, tensor, declared_layout(tensor), files.forms[name])
        stored[name] = holders.setdefault(tensor, name)
        if stored[name] != name and files.differ(stored[name], name):
            stored[name] = name
    stored = {name: holders[t] for name, t in named.items() if t in holders} | stored
    missing = [name for name in saved if name in named.keys() - stored and named[name].is_meta]
    missing = _not_ignored(model, "missing", missing)
    # As in from_pretrained, a model for another task than the files' gets a new head.
    other_task = type(model).__name__ not in (files.config.get("architectures") or [])
    body = getattr(model, "base_model", model) if other_task else model
    in_body = set(_named(body).values())
    if needed := [name for name in missing if named[name] in in_body] or (not stored and [*saved]):
        raise CheckpointError(
            f"{source} lacks {_some(needed)}; its unused keys are {_some(files.unused) or 'none'}. "
            "To keep a part that is not stored, build that part on a real device"
        )
    if missing:
        warnings.warn(f"{source} lacks {_some(missing)}, which start anew", stacklevel=2)
    if unused := _not_ignored(model, "unexpected", [k for k in files.unused if k not in named]):
        warnings.warn(f"The model has no place for {_some(unused)} of {source}", stacklevel=2)
    for name, key in stored.items():
        if key != holders[named[name]]:  # tied by the configuration, but not in the files
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, _stand_in(named[name], "meta"))
    return stored


def _not_ignored(model: nn.Module, kind: str, names: list[str]) -> list[str]:
    """Drop the names that a transformers model allows to be "missing" or "unexpected"."""
    patterns = getattr(model, f"_keys_to_ignore_on_load_{kind}", None) or ()
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _initialise(
    model: nn.Module, fresh: dict[Tensor, str], mesh: Mesh, device: Any
) -> dict[str, int]:
    """Run the model's own initialisers, and return how often each tensor was written in place.

    They run on tensors that are cut evenly over all ranks, which are then moved into place. A
    random value depends only on its index in the whole tensor, so the layout does not change it.
    """
    declared = {t: declared_sharding(t, layout) for t in fresh if (layout := declared_layout(t))}
    for tensor in fresh:
        if isinstance(tensor, ShardedTensor):  # free its memory until it gets its values
            tensor._local.untyped_storage().resize_(0)
    made = {name: _unset(t, declared.get(t, t).shape, mesh, device) for t, name in fresh.items()}
    versions = {name: _writes(tensor) for name, tensor in made.items()}
    with _holding_only(model, made), torch.no_grad(), agreed_generator(mesh, device, None), device:
        _run_initialisers(model, set())
        results = {name: tensor for name, tensor in _named(model).items() if name in made}
    unset = {n for n, t in results.items() if _is_unset(t, versions[n] if t is made[n] else None)}
    repeated = {name: version(t) for name, t in results.items() if t is made[name]}
    made.clear()
    if unset := unset.union(*all_gather_object(unset, tuple(mesh.ranks.tolist()))):
        raise ValueError(
            f"Nothing gives a value to {_some(sorted(unset))}: what a constructor does on meta is "
            "lost. Set it in the module's reset_parameters(), or build it on a real device"
        )
    # Sorting by the reversed name interleaves the layers. Each pipeline stage then frees its even
    # cuts about as fast as it fills its own parameters.
    for tensor, name in sorted(fresh.items(), key=lambda item: item[1][::-1]):
        _place(results.pop(name).detach(), tensor, declared.get(tensor), mesh)
    return repeated


def _unset(like: Tensor, shape: Sequence[int], mesh: Mesh, device: torch.device) -> Tensor:
    """A tensor that is cut over the mesh and full of NaN, which shows what no initialiser set."""
    dims = [Split.whole(length) for length in shape]
    if shape:
        dim = next((dim for dim, length in enumerate(shape) if length >= mesh.size), 0)
        dims[dim] = Split.from_cuts(shape[dim], [Cut(Axis(0, mesh.size))])
    sharding, inexact = Sharding(mesh, dims), like.is_floating_point() or like.is_complex()
    size = sharding.local_shape(mesh.coordinate(job.rank()))
    local = torch.full(size, torch.nan if inexact else 0, dtype=like.dtype, device=device)
    tensor = wrap(local, sharding)
    return nn.Parameter(tensor, like.requires_grad) if isinstance(like, nn.Parameter) else tensor


def _writes(tensor: Tensor) -> int:
    return version(tensor) + version(current_local(tensor))


def _is_unset(tensor: Tensor, writes: int | None) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.is_meta or bool(current_local(tensor).isnan().any())
    return tensor.is_meta or _writes(tensor) == writes


@contextmanager
def _holding_only(model: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    """Put these tensors into the model for a while, and meta ones in place of all the others.

    A tied weight is there under its first name only, as a constructor initialises before it ties.
    """
    tables = [
        (f"{path}.".lstrip("."), table, dict(table.items()))
        for path, module in model.named_modules()
        for table in tensor_tables(module)
    ]
    for prefix, table, held in tables:
        for key, old in held.items():
            if old is not None:
                table[key] = (
                    tensors[prefix + key] if prefix + key in tensors else _stand_in(old, "meta")
                )
    try:
        yield
    finally:
        for _, table, held in tables:
            table.update(held)


def _run_initialisers(module: nn.Module, done: set[nn.Module]) -> None:
    """Initialise the children before their parent, in the order that constructors do."""
    done.add(module)
    vars(module).pop("_is_hf_initialized", None)
    for child in module.children():
        if child not in done:
            _run_initialisers(child, done)
    known = (HF_INITIALISER, *INITIALISERS) if is_transformers_model(module) else INITIALISERS
    if name := next((name for name in known if hasattr(module, name)), None):
        getattr(module, name)()


def _place(value: Tensor, tensor: Tensor, declared: Sharding | None, mesh: Mesh) -> None:
    everywhere = Sharding.replicated(mesh, value.shape)
    source = value._sharding if isinstance(value, ShardedTensor) else everywhere
    cut = tensor._sharding if isinstance(tensor, ShardedTensor) else None
    local = move(current_local(value), source, declared or cut or everywhere)
    if declared and cut:
        local = take_shard(local, cut, cut.mesh.coordinate(job.rank()))
    if isinstance(tensor, ShardedTensor):
        tensor._local.untyped_storage().resize_(tensor._local.nbytes)
        tensor._local.copy_(local)
    else:
        tensor.data = local.to(tensor.device, tensor.dtype).contiguous()
