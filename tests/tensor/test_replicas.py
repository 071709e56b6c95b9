"""What eager ops assume of their operands, and what happens when it is not so."""

import math
import warnings

import pytest
import torch
from torch.testing import assert_close

import meshwright as mw


def warned(main, ranks=2):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mw.simulate(main, ranks)
    return [str(each.message) for each in caught]


def columns():
    return mw.ones(4, 4, mw.Mesh((2,), ("tp",)).layout(None, "tp"))


@pytest.mark.parametrize(
    "plain",
    [
        lambda: torch.full((4, 4), 1.0 + mw.rank()),
        lambda: torch.arange(16.0).roll(mw.rank()).view(4, 4),
        lambda: torch.eye(4).masked_fill(torch.eye(4) == mw.rank(), -math.inf),
    ],
)
@pytest.mark.parametrize("op", [torch.add, torch.matmul, torch.Tensor.add_, torch.kron])
def test_a_plain_operand_that_differs_is_named_on_every_rank(op, plain):
    def main():
        for _ in range(3):
            op(columns(), plain()).full_tensor()

    messages = [each for each in warned(main) if "plain tensor" in each]
    assert len(messages) == 2 and messages[0] == messages[1]
    assert "test_replicas.py" in messages[0] and "rank 0 and rank 1" in messages[0]


def test_a_plain_operand_that_comes_to_differ_is_noticed():
    def main():
        x = columns()
        for step in range(130):
            (x * torch.full((4,), 1.0 + mw.rank() * (step > 70))).full_tensor()

    assert len(warned(main)) == 2


def test_equal_or_unread_operands_and_one_ranks_own_ops_raise_no_alarm():
    def scaled(x, factor):
        return x * torch.full((4,), factor)

    def main():
        x = columns()
        if mw.rank() == 0:
            scaled(x, 7.0)
        torch.full((4, 4), float(mw.rank())).copy_(scaled(x, 2.0))
        scaled(x, 3.0).full_tensor()

    assert warned(main) == []


def test_ranks_that_never_combine_their_shards_may_have_their_own_data():
    def main():
        mesh = mw.Mesh((2, 2), ("dp", "tp"))
        weight = mw.ones(4, 4, mesh.layout("tp", None))
        own = mw.rank() // 2
        if own:
            weight.full_tensor()
        assert_close((torch.full((4,), 1.0 + own) @ weight).tolist(), [4.0 + 4 * own] * 4)

    assert warned(main, 4) == []


@pytest.mark.parametrize(("drift", "count"), [(1e-6, 0), (0.1, 2)])
def test_replicas_that_drift_apart_are_named(drift, count):
    def main():
        x = columns()
        scale = mw.ones(4, 1, x.mesh.layout(None, None), requires_grad=True)
        for _ in range(3):
            (x * scale).sum().sqrt().backward()
            scale.detach().to_local().add_(drift * mw.rank())

    messages = warned(main)
    assert len(messages) == count and all("replicas of a ShardedTensor" in m for m in messages)


@pytest.mark.parametrize(
    "op",
    [
        torch.mul,
        torch.matmul,
        lambda a, b: b @ a,
        lambda a, b: a.clone().mul_(b),
        lambda a, b: torch.addmm(a, a, b),
    ],
)
def test_a_partial_sum_times_an_infinity_is_one_devices(op):
    terms = torch.tensor([[[3.0, 0], [-4, 2]], [[-1, 5], [1, 1]], [[0, 0], [1, -1]]])
    factor = torch.tensor([[math.inf, 2], [3, 4]])

    def main():
        mesh = mw.Mesh((3,), ("tp",))
        total = mw.from_local(terms[mw.rank()], mesh, [mw.Partial()])
        assert_close(op(total, factor).full_tensor(), op(terms.sum(0), factor))

    mw.simulate(main, 3)
