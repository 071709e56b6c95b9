"""What a loop computes around the model either matches one device, or is warned of."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw

SHARDED = {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}
MODES = {
    "program": {"capture": "always"},
    "auto": {},
    "data": {"parallel_mode": "data_parallel"},
    "zero": {"parallel_mode": "data_parallel", **SHARDED},
}


def warnings_of(train):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mw.simulate(train, 2)
    return [str(each.message) for each in caught]


def layer(seed=0, outputs=5):
    torch.manual_seed(seed)
    return nn.Linear(6, outputs)


def batch(rows, ignored=0):
    generator = torch.Generator().manual_seed(mw.rank())
    labels = torch.randint(5, (rows, 4), generator=generator)
    labels[0, :ignored] = -100
    return torch.randn(rows, 4, 6, generator=generator), labels


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def train_with(loss_of, batches, **options):
    def train():
        model = mw.parallelize(layer(), (batch(3)[0],), **options)
        for x, labels in batches():
            loss_of(model(x), labels).backward()

    return warnings_of(train)


@pytest.mark.parametrize("mode", MODES)
def test_a_mean_over_an_uneven_last_batch_warns_on_every_rank(mode):
    def batches():
        return [batch(3)] * 4 + [batch(3 - mw.rank())]

    found = train_with(
        lambda out, _: (out.square().mean() / 2).sqrt().mean(), batches, **MODES[mode]
    )
    assert len(found) == 2
    for message in found:
        assert "60 terms on rank 0 and 40 on rank 1" in message
        assert "test_outside.py:" in message and "loss_fn" in message


@pytest.mark.parametrize("mode", MODES)
def test_a_cross_entropy_over_unequally_many_labels_warns_once(mode):
    found = train_with(entropy, lambda: [batch(3, ignored=3 * mw.rank())] * 5, **MODES[mode])
    assert len(found) == 2 and all("12 terms on rank 0 and 9 on" in each for each in found)


def test_class_weights_warn():
    def loss_of(logits, labels):
        return entropy(logits, labels, weight=torch.arange(1.0, 6))

    def train():
        model, (x, labels) = mw.parallelize(layer(), **MODES["data"]), batch(3)
        # The second call's hook finds the first's loss with its weights still in the checkpoint.
        losses = [checkpoint(loss_of, model(x), labels, use_reentrant=False) for _ in range(2)]
        sum(losses).backward()

    found = warnings_of(train)
    assert len(found) == 2 and "class weights" in found[0]


def test_a_mean_for_each_row_may_have_any_length():
    def loss_of(out, _):
        return sum(row[: 1 + mw.rank()].mean() for row in out) / len(out)

    assert not train_with(loss_of, lambda: [batch(3)], **MODES["data"])


@pytest.mark.parametrize("mode", ["auto", "data"])
def test_equal_counts_and_global_divisors_do_not_warn(mode):
    assert not train_with(entropy, lambda: [batch(3, ignored=2)] * 4, **MODES[mode])

    def summed(logits, labels):
        return entropy(logits, labels, reduction="sum") * 2 / 20

    assert not train_with(summed, lambda: [batch(3 - mw.rank())] * 2, **MODES[mode])


@pytest.mark.parametrize("mode", ["auto", "data"])
def test_the_loss_of_a_second_model_does_not_warn(mode):
    class Critic(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean()

    def train():
        x = batch(3 - mw.rank())[0]
        first = mw.parallelize(layer(), (x,), **MODES[mode])
        second = mw.parallelize(Critic(5, 1), (x[..., :5],), **MODES[mode])
        for _ in range(2):
            (second(first(x)) / 2).backward()

    assert not warnings_of(train)


@pytest.mark.parametrize("mode", ["auto", "data"])
@pytest.mark.parametrize("is_reduced", [False, True])
def test_a_head_with_its_own_optimizer_warns_unless_the_loop_reduces_it(mode, is_reduced):
    def train():
        x, labels = batch(3)
        model, head = mw.parallelize(layer(outputs=6), (x,), **MODES[mode]), layer(1)
        optimizer = torch.optim.SGD(head.parameters(), 0.1)
        for _ in range(2):
            entropy(head(model(x)), labels).backward()
            for parameter in head.parameters() if is_reduced else ():
                parameter.grad = mw.all_reduce(parameter.grad, "avg")
            optimizer.step()

    found = warnings_of(train)
    assert len(found) == 2 * (not is_reduced)
    assert all("Parameter 0 of the optimizer at" in each for each in found)
