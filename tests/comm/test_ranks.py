"""`simulate` and `launch`: what each rank starts with, and what comes back."""

import os
import pickle
import random
import signal
import threading
import time
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.comm import job


@dataclass
class Report:
    rank: int
    total: torch.Tensor
    draws: tuple
    setting: object


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def report(tensor):
    tensor += mw.rank()
    return Report(mw.rank(), mw.all_reduce(tensor), draws(), job.settings().get("colour"))


def test_launched_and_simulated_ranks_start_alike(monkeypatch):
    monkeypatch.setitem(job.settings(), "colour", "red")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    argument, mesh = torch.zeros(()), mw.Mesh.from_ranks([[3, 1], [2, 0]], ["x", "y"])

    def with_torch_groups(tensor):
        assert torch.get_num_threads() <= max(1, os.cpu_count() // 4)
        if mw.rank() in (1, 3):  # A group needs only its members.
            assert dist.get_process_group_ranks(mesh.group("y")) == [3, 1]
        total = torch.tensor(mw.rank())
        dist.all_reduce(total, group=mesh.group("x"))
        assert total == sum(mesh.ranks_along("x", mw.rank()))
        assert mw.Mesh.from_torch(mesh.to_torch()) == mesh
        pair = mw.Mesh.from_ranks([0, 2], ["z"])
        assert (pair.to_torch().get_coordinate() is None) == (mw.rank() not in pair)
        return report(tensor)

    simulated = mw.simulate(report, 4, argument)
    assert mw.launch(with_torch_groups, 4, argument) == simulated
    assert [(r.rank, r.total.item(), r.setting) for r in simulated] == [
        (r, 6, "red") for r in range(4)
    ]
    assert len({r.draws for r in simulated}) == 4
    assert argument == 0


def test_each_simulated_rank_has_its_own_globals():
    def main():
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        torch.set_default_dtype(torch.float64)
        job.settings()["colour"] = mw.rank()
        first = draws()
        mw.barrier()
        return first, draws(), job.settings()["colour"] == mw.rank()

    before = torch.get_rng_state(), random.getstate()
    results = mw.simulate(main, 3)
    assert results[0] == results[1] == results[2] and results[0][2]
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert torch.get_default_dtype() == torch.float32 and "colour" not in job.settings()


def test_simulations_nest_and_scale():
    def main():
        inner = mw.simulate(mw.world_size, 3)
        return inner, mw.all_reduce(torch.ones(())).item()

    assert mw.simulate(main, 64) == [([3, 3, 3], 64)] * 64


def test_an_argument_may_have_a_history():
    assert mw.simulate(torch.Tensor.item, 2, torch.ones((), requires_grad=True) * 2) == [2, 2]


def test_the_first_failure_is_reported_as_its_own_type():
    class Odd(OSError):
        def __init__(self, *, code):
            self.code = code

    def main():
        if mw.rank() == 2:
            raise Odd(code=7)
        mw.barrier()

    with pytest.raises(Odd, match=r"(?s)rank 2 failed.*raise Odd") as caught:
        mw.simulate(main, 4)
    assert (caught.value.code, caught.value.rank) == (7, 2)
    with pytest.raises(ZeroDivisionError) as caught:
        mw.simulate(lambda: 1 / 0, 2)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(RuntimeError, match="SystemExit"):
        mw.simulate(exit, 2)


@pytest.mark.parametrize(
    ("main", "words"),
    [
        (lambda: mw.rank() and mw.barrier(), r"rank 0 returned\n.*rank 1 waited in barrier"),
        (lambda: mw.recv(1 - mw.rank()), r"rank 0 waited in recv from rank 1 at .*test_ranks"),
        (lambda: mw.recv(0) if mw.rank() else mw.barrier(), r"barrier.*\n.*recv"),
        (lambda: mw.rank() or mw.send(torch.ones(1), 1), r"rank 1 returned without its recv"),
    ],
)
def test_a_simulation_never_hangs(main, words):
    with pytest.raises(mw.CollectiveError, match=words):
        mw.simulate(main, 2)


def test_ctrl_c_ends_a_simulation():
    def main():
        if mw.rank() == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while True:
                time.sleep(0.01)
        mw.barrier()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            mw.simulate(main, 3)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rank ")]
    assert mw.simulate(mw.rank, 2) == [0, 1]


@pytest.mark.parametrize("run", [mw.simulate, mw.launch])
def test_bad_requests_are_refused_at_once(run):
    for world_size in (0, 10**6):
        with pytest.raises(ValueError, match=f"world_size.*{world_size}"):
            run(print, world_size)
    with pytest.raises(TypeError, match="integer"):
        run(print, 2.0)
    with pytest.raises(TypeError, match="function"):
        run(2, print)


def test_looking_for_locks_keeps_no_tensor_alive(monkeypatch):
    monkeypatch.setattr("meshwright.comm.launch.simulate._SECONDS_BETWEEN_LOOKS", 0.01)

    def hold():
        tensor = torch.ones(1)
        time.sleep(0.1)
        return weakref.ref(tensor)

    assert mw.simulate(lambda: hold()() is None, 1) == [True]


def test_a_lock_that_is_held_across_a_collective_warns(monkeypatch):
    monkeypatch.setattr("meshwright.comm.launch.simulate._SECONDS_BETWEEN_LOOKS", 0.01)
    lock = threading.Lock()

    def run():
        lock.acquire(timeout=0.5)
        mw.barrier()

    with pytest.warns(match=r"Rank 1 is waiting for a lock at .*test_ranks.py:\d+.*mw.launch"):
        mw.simulate(run, 2)
