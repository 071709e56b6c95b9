"""Stores, backends and process groups."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch._C._distributed_c10d import FileStore as FileStore
from torch._C._distributed_c10d import HashStore as HashStore
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import TCPStore as TCPStore


def default_store() -> Store:
    return torch.distributed.distributed_c10d._get_default_store()


def store_host(store: Any) -> str | None:
    """The host that serves a store, if it is one that is reached over the network."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None


def outlives_ranks(store: Store) -> bool:
    """Whether a store is a file or torchrun's, and not served by rank 0."""
    return store_host(store) is None or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def gloo_backend(store: Any, rank: int, size: int, timeout: Any) -> Any:
    return torch._C._distributed_c10d.ProcessGroupGloo(store, rank, size, timeout)


def nccl_backend(store: Any, rank: int, group: Sequence[int], name: str) -> Any:
    nccl = torch._C._distributed_c10d.ProcessGroupNCCL
    options = nccl.Options()
    options.is_high_priority_stream = True  # or its kernels queue behind the compute they overlap
    options.global_ranks_in_group = list(group)
    options.group_name = name  # type: ignore[assignment]
    return nccl(store, rank, len(group), options)


def set_backend_timeout(backend: Any, timeout: Any) -> None:
    backend._set_default_timeout(timeout)


def all_gather_into(backend: Any, target: torch.Tensor, source: torch.Tensor) -> Any:
    return backend._allgather_base(target, source)


def sum_scatter_into(backend: Any, target: torch.Tensor, source: torch.Tensor) -> Any:
    return backend._reduce_scatter_base(target, source)


def members_process_group(ranks: Sequence[int], name: str, timeout: Any) -> Any:
    """`new_group` for the members alone, in their own order.

    Its `use_local_synchronization` names a group after how many the caller has, so members that
    have made different numbers of groups never meet.
    """
    c10d: Any = torch.distributed.distributed_c10d
    default = c10d._get_default_group()
    backend, store = c10d._world.pg_map[default]
    me = ranks.index(c10d.get_rank())
    # With a bound device torch would split the default communicator, which all ranks must join.
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks), me, list(ranks), c10d.Backend(backend), store, name, timeout=timeout
        )
    finally:
        default.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def device_mesh_without_groups(
    device_type: str, ranks: torch.Tensor, names: tuple[str, ...]
) -> "torch.distributed.device_mesh.DeviceMesh":
    """A `DeviceMesh` without process groups, for a rank that is not one of its members."""
    return torch.distributed.device_mesh.DeviceMesh(
        device_type, ranks, mesh_dim_names=names, _init_backend=False
    )
