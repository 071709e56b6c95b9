"""The job that this rank belongs to."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Literal

import torch.distributed as dist

from meshwright.comm.launch import gpus
from meshwright.comm.launch.launchers import host_identity, placement
from meshwright.comm.options import Options
from meshwright.comm.trace import Trace
from meshwright.comm.transport.calls import CollectiveError
from meshwright.comm.transport.joining import ProcessTransport, start_default_group
from meshwright.comm.transport.simulator import SimulatedTransport, Simulation
from meshwright.comm.transport.transport import Group, Transport
from meshwright.mesh.mesh import Mesh

_process_settings: dict[str, Any] = {}


@dataclass(eq=False)
class Job:
    """One rank's view of the job."""

    rank: int
    hosts: tuple[str, ...]
    """The identity of each rank's host."""
    transport: Transport
    options: Options
    shared_memory: bool = True
    """Whether CPU tensors travel through memory inside a host."""
    has_rdma: bool = False
    """Whether NCCL can reach every host over InfiniBand or its like, and not just sockets."""
    simulated: bool = False
    state: dict[Any, Any] = field(default_factory=dict)
    """This rank's storage for other packages. It starts empty."""
    settings: dict[str, Any] = field(default_factory=lambda: _process_settings)
    unfinished: list[Callable[[], None]] = field(default_factory=list)
    """Collective calls that wait for work in the background, such as a save."""

    def __post_init__(self) -> None:
        self.world_size = len(self.hosts)
        self.world: Group = tuple(range(self.world_size))
        self.is_alone = self.world_size == 1 and not self.simulated


# Simulated ranks take turns, so one variable serves them all, and autograd's threads too.
_job: Job | None = None


def running() -> Job | None:
    """The job, if this process has joined one."""
    return _job


def current() -> Job:
    """The job; joins it on first use."""
    if _job is None or (_job.is_alone and _default_group_has_peers()):
        init()
    assert _job is not None
    return _job


def finish_background_work() -> None:
    while _job is not None and _job.unfinished:
        _job.unfinished.pop(0)()


def switch_to(job: Job | None) -> None:
    global _job
    _job = job


def settings() -> dict[str, Any]:
    """This rank's defaults, which `launch` and `simulate` hand on. Needs no running job."""
    return _process_settings if _job is None else _job.settings


def init(
    *,
    transport: Literal["auto", "torch"] | None = None,
    timeout: float | timedelta | None = None,
    check: bool | None = None,
) -> None:
    """Join the job, or change its settings. The first use of any rank's function calls it.

    It joins the job that torchrun, srun or mpirun started, adopts torch's default process group if
    there is one, or else makes a job of one rank. All ranks may call it again to change a setting;
    what is left out stays as it was.

    Args:
        transport: "auto" uses shared memory for CPU tensors inside a host, and torch.distributed
            for the rest. "torch" always uses the latter. The default is `MESHWRIGHT_TRANSPORT`, or
            "auto".
        timeout: How long to wait for another rank, in seconds or as a timedelta. The default is
            `MESHWRIGHT_TIMEOUT`, or ten minutes.
        check: True compares all of the ranks' calls over NCCL, and False none. The CPU waits for
            the other ranks at each that is compared. The default is `MESHWRIGHT_CHECK`, or else
            to compare your own collectives and ops on sharded tensors, but not a step's calls.
            Calls that do not use NCCL are always compared.

    Raises:
        TypeError: `timeout` or `check` has the wrong type.
        ValueError: `transport` is unknown, or `timeout` is not from a millisecond to 20 days.

    Examples:
        >>> def main():
        ...     mw.init(timeout=60)
        ...     return mw.rank()
        >>> mw.simulate(main, 2)
        [0, 1]
    """
    job = _job
    old = Options.from_environment() if job is None else replace(job.options)
    new = old.updated(transport, timeout, check)
    if job is None or job.is_alone:
        _join(new)
        return
    collective = (new.transport, new.check) != (old.transport, old.check)
    vars(job.options).update(vars(new))
    if collective and isinstance(job.transport, ProcessTransport):
        try:
            job.hosts, job.shared_memory, job.has_rdma = job.transport.configure()
        except CollectiveError:
            vars(job.options).update(vars(old))
            raise


def _join(options: Options) -> None:
    if not dist.is_initialized() and (place := placement()) is not None:
        start_default_group(place, options.timeout)
    if not _default_group_has_peers():
        gpus.warn_of_fault("This process", gpus.fault())
        alone = SimulatedTransport(0, Simulation(1))
        switch_to(_job or Job(0, (host_identity(),), alone, options))
        current().options = options
        return
    transport = ProcessTransport(options)
    atexit.register(transport.close)
    os.register_at_fork(after_in_child=transport.disown)
    hosts, shared_memory, has_rdma = transport.configure()
    switch_to(Job(transport.rank, hosts, transport, options, shared_memory, has_rdma))


def _default_group_has_peers() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def rank() -> int:
    """This rank's number in the job, from 0.

    Examples:
        >>> mw.simulate(mw.rank, 3)
        [0, 1, 2]
    """
    return current().rank


def world_size() -> int:
    """The number of ranks in the job.

    Examples:
        >>> mw.simulate(mw.world_size, 3)
        [3, 3, 3]
    """
    return current().world_size


def world_mesh() -> Mesh:
    return Mesh((world_size(),), ("world",))


@contextmanager
def trace(control: bool = False) -> Iterator[Trace]:
    """Record this rank's communication inside a `with` block. Traces may be nested.

    Args:
        control: Also list the small messages with which the ranks agree on what to do, as events
            of the kind "control". They never count towards `bytes_received`.

    Yields:
        The `Trace`, which fills as the block runs.

    Raises:
        TypeError: `control` is not True or False.

    Examples:
        >>> def main():
        ...     with mw.trace() as trace:
        ...         mw.all_gather(torch.ones(4))
        ...     return trace.bytes_received
        >>> mw.simulate(main, 2)
        [16, 16]
    """
    if not isinstance(control, bool):
        raise TypeError(f"control must be True or False; got {control!r}")
    traces, recording = current().transport.traces, Trace(control=control)
    traces.append(recording)
    try:
        yield recording
    finally:
        traces.remove(recording)
