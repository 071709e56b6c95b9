"""Running several ranks inside this process."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import linecache
import pickle
import random
import re
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

import numpy as np
import torch

from meshwright._torch import prepare_for_threads
from meshwright.comm import job
from meshwright.comm.launch.ranks import (
    check_request,
    describe,
    first_seed,
    pickled,
    rank_error,
    seed_rank,
)
from meshwright.comm.options import Options
from meshwright.comm.transport.calls import CollectiveError
from meshwright.comm.transport.simulator import SimulatedTransport, Simulation

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

MAX_SIMULATED_RANKS = 1024

_SECONDS_BETWEEN_LOOKS, _LOOKS_BEFORE_WARNING = 1.0, 5
_TAKES_LOCK = re.compile(r"with [\w.]*(lock|mutex)\w*:|(lock|mutex)\w*\.acquire\(", re.IGNORECASE)

_one_at_a_time = threading.Lock()


class _Globals:
    """A copy of the process-wide state that each real rank would have to itself."""

    def __init__(self) -> None:
        self.job = job.running()
        self.dtype = torch.get_default_dtype()
        self.torch = torch.get_rng_state()
        self.cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
        self.python = random.getstate()
        self.numpy = np.random.get_state()

    def restore(self) -> None:
        job.switch_to(self.job)
        torch.set_default_dtype(self.dtype)
        torch.set_rng_state(self.torch)
        torch.cuda.set_rng_state_all(self.cuda)
        random.setstate(self.python)
        np.random.set_state(self.numpy)


class _RankThread(threading.Thread):
    pass


def simulate(fn: Callable[[*Ts], T], world_size: int, *args: *Ts) -> list[T]:
    """Run a function as several ranks inside this process, for tests, notebooks and debugging.

    Ranks take turns, switching at collectives, so a run repeats exactly. Each has its own random
    state and its own parallel context. They have no torch.distributed: use `launch` for that.

    Args:
        fn: What each rank runs. What it reaches through a closure or a global is shared.
        world_size: The number of ranks, from 1 to 1,024.
        *args: The arguments of `fn`. Each rank gets its own copy.

    Returns:
        What `fn` returned on each rank, in rank order.

    Raises:
        RuntimeError: A rank failed. The error names the rank, holds its traceback, and is also an
            instance of the rank's own exception where Python allows.
        ValueError: `world_size` is out of range.

    Examples:
        >>> mw.simulate(lambda step: mw.rank() * step, 4, 10)
        [0, 10, 20, 30]
    """
    world_size = check_request(fn, world_size, MAX_SIMULATED_RANKS)
    nested = isinstance(threading.current_thread(), _RankThread)
    with contextlib.nullcontext() if nested else _one_at_a_time:
        prepare_for_threads()
        callers = _Globals()
        try:
            return _run(fn, [_own_copy(args) for _ in range(world_size)])
        finally:
            callers.restore()


def _own_copy(args: tuple[Any, ...]) -> tuple[Any, ...]:
    try:
        return copy.deepcopy(args)
    except RuntimeError:  # A tensor with a history can be pickled, as `launch` would, not copied.
        return tuple(pickle.loads(pickled(args)))


def _run(fn: Callable[..., T], arguments: list[tuple[Any, ...]]) -> list[T]:
    ranks = range(len(arguments))
    simulation = Simulation(len(ranks))
    saved = _starting_globals(simulation, len(ranks))
    results: dict[int, T] = {}
    failures: list[tuple[int, BaseException]] = []

    def switch(old: int, new: int) -> None:
        saved[old] = _Globals()
        saved[new].restore()

    def main(rank: int) -> None:
        simulation.begin(rank)
        try:
            if not simulation.broken:
                # One autograd thread serves a GPU; a rank that waited in it would stop them all.
                with torch.autograd.set_multithreading_enabled(False):
                    results[rank] = fn(*arguments[rank])
                job.finish_background_work()
        except BaseException as error:
            failures.append((rank, error))
            simulation.broken = simulation.broken or f"rank {rank} failed: {error!r}"
        finally:
            simulation.end(rank)

    simulation.on_switch = switch
    saved[0].restore()
    threads = [_RankThread(target=main, args=(r,), name=f"rank {r}", daemon=True) for r in ranks]
    try:
        for thread in reversed(threads):  # Rank 0 has the first turn, so it starts last.
            thread.start()
        _wait(simulation, threads)
    except BaseException:
        _interrupt(simulation, threads)
        raise
    finally:
        for thread in threads if simulation.over.is_set() else ():
            thread.join()
    if failures:
        rank, error = failures[0]  # Whatever came later is only its consequence.
        if isinstance(error, KeyboardInterrupt):
            raise error
        raise rank_error(rank, error, describe(error)).with_traceback(error.__traceback__)
    for (source, destination), sends in simulation.sends.items():
        if sends:
            raise CollectiveError(
                f"rank {source} called send, but rank {destination} returned without its recv"
            )
    return [results[rank] for rank in ranks]


def _wait(simulation: Simulation, threads: list[_RankThread]) -> None:
    """Wait for the end, and warn of a rank that stays at a lock, which nothing can interrupt."""
    last: object = None
    looks = 0
    while not simulation.over.wait(_SECONDS_BETWEEN_LOOKS):
        rank = simulation.turn
        if (place := _place_of(threads[rank])) is None:
            continue
        last, looks = place, looks + 1 if place == last else 1
        stays = looks == _LOOKS_BEFORE_WARNING and len(threads) > 1
        if stays and _TAKES_LOCK.search(linecache.getline(*place[2:])):
            warnings.warn(
                f"Rank {rank} is waiting for a lock at {place[2]}:{place[3]}. Simulated ranks take "
                "turns, so if another took it into a collective, this never ends. Release the lock "
                "before the collective, or use mw.launch",
                stacklevel=4,
            )


def _place_of(thread: _RankThread) -> tuple[str, int, str, int] | None:
    """Where the thread is. Its frame is not returned, as that would keep its tensors alive."""
    frame = sys._current_frames().get(thread.ident or 0)
    return frame and (thread.name, id(frame), frame.f_code.co_filename, frame.f_lineno)


def _starting_globals(simulation: Simulation, world_size: int) -> list[_Globals]:
    seed, settings, hosts = first_seed(), job.settings(), ("simulated",) * world_size
    states = []
    for rank in range(world_size):
        transport = SimulatedTransport(rank, simulation)
        own = job.Job(rank, hosts, transport, Options(), simulated=True, settings=dict(settings))
        job.switch_to(own)
        seed_rank(seed + rank)
        states.append(_Globals())
    return states


def _interrupt(simulation: Simulation, threads: list[_RankThread]) -> None:
    """Passes Ctrl-C, which only the main thread gets, to the rank that is running."""
    simulation.broken = "The simulation was interrupted"
    ident = threads[simulation.turn].ident
    if ident is not None:
        interrupt = ctypes.py_object(KeyboardInterrupt)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), interrupt)
        simulation.over.wait(2)
    simulation.on_switch = lambda old, new: None  # A straggler must not change the caller's state.
