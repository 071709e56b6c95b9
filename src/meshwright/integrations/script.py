"""Running a user's script on one rank, with every trainer that it makes parallelised."""

from __future__ import annotations

import atexit
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from meshwright.comm import job
from meshwright.comm.launch.launchers import placement
from meshwright.integrations import patches
from meshwright.integrations.construction import EVERY_TRAINER
from meshwright.train.config.context import ParallelContext


class ScriptFailed(Exception):
    """The script has ended with this exit status, and has said why."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


def run_script(path: str, arguments: list[str], context: ParallelContext, quiet: bool) -> list[str]:
    """Run it as `python` would. Returns the names of its trainers' classes.

    With `quiet`, what it prints goes to standard error.
    """
    own = job.current()
    trainers: list[str] = own.state.setdefault(EVERY_TRAINER, [])
    job.settings()["context"] = context
    describe_job_to_accelerate()
    patches.install()
    patches.around(dist, "init_process_group", _unless_joined)
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    try:
        with _printing_to(2 if quiet else 1):
            runpy.run_path(path, run_name="__main__")
    except SystemExit as end:
        if isinstance(end.code, int | None):
            status = end.code
        else:
            print(end.code, file=sys.stderr)
            status = 1
        if status:
            raise ScriptFailed(status) from None
    except Exception:
        print(f"On rank {own.rank}: {traceback.format_exc()}", end="", file=sys.stderr)
        raise ScriptFailed(1) from None
    finally:
        # A launched rank skips exit handlers, in which loggers write their last lines.
        atexit.unregister(own.transport.close)
        with _printing_to(2 if quiet else 1):
            atexit._run_exitfuncs()
        atexit.register(own.transport.close)
    return trainers


def describe_job_to_accelerate() -> None:
    """Accelerate reads only torchrun's variables, and sees no ranks on CPUs unless it is told."""
    own = job.current()
    if own.world_size > 1:
        seat, host = placement(), own.hosts[own.rank]
        local_rank = seat.local_rank if seat else own.hosts[: own.rank].count(host)
        os.environ.update(RANK=str(own.rank), WORLD_SIZE=str(own.world_size))
        os.environ.setdefault("LOCAL_RANK", str(local_rank))
        os.environ.setdefault("LOCAL_WORLD_SIZE", str(own.hosts.count(host)))
        if seat:
            os.environ.setdefault("MASTER_ADDR", seat.address)
    if not torch.cuda.is_available():
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")


def _unless_joined(join: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if not dist.is_initialized():
        join(*args, **kwargs)


@contextmanager
def _printing_to(descriptor: int) -> Iterator[None]:
    """Redirect standard output, including that of the script's child processes and C code."""
    sys.stdout.flush()
    before = os.dup(1)
    os.dup2(descriptor, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(before, 1)
        os.close(before)
