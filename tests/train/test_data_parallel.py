import copy
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from tests.models import CASES, IGNORED, one_device, share
from tests.train.eager import (
    STORAGES,
    ZERO3,
    assert_like_one_device,
    data_parallel,
    events,
    gradients,
    mine,
)

MLP, LLAMA = CASES["mlp"], CASES["llama"]
storages = pytest.mark.parametrize("storage", STORAGES.values(), ids=STORAGES)
calls = pytest.mark.parametrize("call", ["step", "ordinary"])


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"resnet"}))
@pytest.mark.parametrize(("call", "storage"), [("step", ZERO3), ("ordinary", {})])
def test_unmodified_models_with_unequal_rows_and_labels(name, call, storage):
    assert_like_one_device(CASES[name].build, CASES[name].batch(7), 3, call, **storage)


def pairwise(choices):
    """A seeded set of combinations in which every two values of two options meet."""

    def pairs(row):
        return set(itertools.combinations(row, 2))

    rows = list(itertools.product(*([(n, v) for v in values] for n, values in choices.items())))
    random.Random(0).shuffle(rows)
    missing = set().union(*map(pairs, rows))
    while missing:
        best = max(rows[:200], key=lambda row: len(pairs(row) & missing))
        missing -= pairs(best)
        yield dict(best)


COVERING = pairwise(
    {
        "call": ["step", "ordinary"],
        "storage": ["whole", "zero2", "zero3", "groups"],
        "parallel_mode": ["data_parallel", "hybrid_parallel"],
        "full_batch": [False, True],
        "grad_accumulation_step": [1, 3],
        "grad_accumulation_shard": [True, False],
        "enable_all_reduce_fusion": [True, False],
        "communi_parallel_mode": ["all_group_parallel", "no_group_parallel"],
        "enable_alltoall": [True, False],
    }
)


@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.parametrize("options", list(COVERING))
def test_options_in_pairs(options):
    options = dict(options)
    storage = STORAGES.get(options.pop("storage"), ZERO3 | {"optimizer_weight_shard_size": 2})
    assert_like_one_device(MLP.build, MLP.batch(14), 4, **options, **storage)


@storages
def test_ranks_and_micro_batches_without_rows_or_labels(storage):
    batch = MLP.batch(4)
    batch["labels"][0] = IGNORED
    assert_like_one_device(MLP.build, batch, 5, grad_accumulation_step=2, **storage)
    assert_like_one_device(MLP.build, batch, 4, "ordinary", **storage)


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 4)

    def forward(self, x, mask=None):
        errors = self.layer(x).square()
        return errors.mean() if mask is None else (errors * mask).sum() / mask.sum()


@calls
def test_other_losses_are_weighted_by_rows_or_by_their_own_count(call):
    x = torch.arange(15.0).view(5, 3).sin()
    assert_like_one_device(Regression, {"x": x}, 2, call)
    assert_like_one_device(Regression, {"x": x, "mask": torch.ones(5, 4).tril()}, 2, call)


MASKED = {
    "product": lambda e, m: (e.sum(1) * m).sum() / m.sum().clamp(min=1),
    "where": lambda e, m: torch.where(m, e.sum(1), 0).sum() / max(1, m.sum().item()),
    "fill": lambda e, m: e.sum(1).masked_fill(~m, 0).sum() / m.sum().clamp(min=1),
    "index": lambda e, m: e[m].sum() / m.sum().clamp(min=1),
    "ignored": lambda e, m: (
        F.cross_entropy(e, torch.where(m, 1, -100), reduction="sum") / m.sum().clamp(min=1)
    ),
    "mean": lambda e, m: e.sum(1)[m].mean(),
    "mse": lambda e, m: F.mse_loss(e[m], torch.ones_like(e[m])),
}


class Masked(Regression):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, x, mask):
        return self.loss(self.layer(x).square(), mask) + self.layer.weight.square().mean()


def masked_rows(*kept):
    mask = torch.tensor([row in kept for row in range(8)])
    return {"x": torch.arange(24.0).view(8, 3).sin(), "mask": mask}


@pytest.mark.parametrize("name", MASKED)
def test_masked_losses_are_weighted_by_what_the_mask_keeps(name):
    build = lambda: Masked(MASKED[name])  # noqa: E731
    assert_like_one_device(build, masked_rows(0, 4, 5, 6), 2, "ordinary")
    assert_like_one_device(build, masked_rows(5), 2, "ordinary")
    assert_like_one_device(build, masked_rows(2, 6, 7), 2, grad_accumulation_step=2)
    if name not in ("mean", "mse"):
        assert_like_one_device(build, masked_rows(), 2, grad_accumulation_step=2)


def test_a_mean_over_inputs_that_were_picked_is_reported():
    class Picking(Regression):
        def forward(self, x, mask):
            return super().forward(x[mask])

    def main():
        model = data_parallel(Picking())
        model.step(**mine(masked_rows(0, 4, 5), model))

    with pytest.warns(UserWarning, match="weighted by rows, but has a mean over other counts"):
        mw.simulate(main, 2)


@pytest.mark.filterwarnings("error")
def test_samples_before_the_rows_and_a_constant_penalty_are_weighted_by_rows():
    class Sampling(Regression):
        def forward(self, x):
            return super().forward(x.expand(2, -1, -1)) + super().forward(torch.ones(7, 3))

    assert_like_one_device(Sampling, {"x": masked_rows()["x"][:7]}, 2)


def test_a_count_that_may_have_been_clamped_is_reported():
    def main():
        loss = lambda y, x: (y - y).sum() / torch.tensor(0).clamp(min=1)  # noqa: E731
        data_parallel(nn.Linear(3, 4), loss_fn=loss).step(torch.ones(2, 3))

    with pytest.warns(UserWarning, match="may be a clamped 0"):
        mw.simulate(main, 2)


def test_a_loss_from_outside_is_averaged_over_ranks_and_gradients_add_up():
    x = torch.arange(12.0).view(4, 3).sin()

    def run():
        model = data_parallel(Regression().layer)
        for _ in range(2):
            (model(x.tensor_split(2)[mw.rank()]).square().mean() / 2).backward()
        return {f"layer.{name}": value for name, value in gradients(model).items()}

    assert_close(mw.simulate(run, 2), [one_device(Regression(), {"x": x})[1]] * 2)


def test_loss_fn_and_its_absence():
    x = torch.arange(15.0).view(5, 3).sin()

    def run(loss_fn):
        model = data_parallel(Regression().layer, loss_fn=loss_fn)
        return model.step(x.tensor_split(2)[mw.rank()])

    losses = mw.simulate(run, 2, lambda output, x: output.square().mean())
    assert_close(losses, [Regression()(x)] * 2)
    with pytest.raises(ValueError, match="loss_fn"):
        mw.simulate(run, 2, None)


@storages
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_gradients_mean_false_sums_the_ranks_losses(storage, micro_batches):
    batch = MLP.batch(9)

    def run():
        options = {"gradients_mean": False, "grad_accumulation_step": micro_batches}
        model = data_parallel(MLP.build(), **options, **storage)
        return model.step(**mine(batch, model)), gradients(model)

    first, second = (one_device(MLP.build(), share(batch, rank, 2))[1] for rank in range(2))
    summed = {name: first[name] + second[name] for name in first}
    assert_close(mw.simulate(run, 2), [(one_device(MLP.build(), batch)[0], summed)] * 2)


class Experts(nn.Module):
    """The data picks the expert. Nothing ever picks the last."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
        self.frozen = nn.Linear(2, 2).requires_grad_(False)

    def forward(self, x):
        return torch.stack([self.frozen(self.experts[int(row[0])](row).tanh()) for row in x]).mean()


@storages
def test_ranks_that_use_different_parameters(storage):
    steps = [torch.tensor([[a, 0.5], [b, 0.2]]) for a, b in [(0.0, 0.0), (0.0, 1.0), (1.0, 0.0)]]

    def train(model, rows):
        found = []
        for x in steps:
            model.zero_grad()
            model(x[rows]).backward()
            found.append(gradients(model))
        return found

    results = mw.simulate(lambda: train(data_parallel(Experts(), **storage), [mw.rank()]), 2)
    assert_close(results, [train(Experts(), [0, 1])] * 2)  # unused and frozen: no gradient at all


@storages
def test_a_parameter_unfrozen_later_is_reduced(storage):
    batch = MLP.batch(4)

    def run():
        model = MLP.build()
        model.up.requires_grad_(False)
        model = data_parallel(model, **storage)
        model.step(**mine(batch, model))
        model.requires_grad_().zero_grad()
        model.step(**mine(batch, model))
        return gradients(model)

    assert_close(mw.simulate(run, 2)[0], one_device(MLP.build(), batch)[1])


class Looped(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.shared, self.reentrant = nn.Linear(3, 3), nn.Linear(3, 3), reentrant

    def forward(self, x):
        x = self.first(x)
        for _ in range(3):
            x = checkpoint(lambda x: self.shared(x).tanh(), x, use_reentrant=self.reentrant)
        return x.square().mean()


@storages
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_checkpointing_of_a_shared_layer(storage, reentrant):
    x = torch.arange(15.0).view(5, 3).sin()

    def train(model, rows):
        for _ in range(2):
            model(x[rows]).backward()
        return gradients(model)

    def run():
        model = data_parallel(Looped(reentrant), enable_all_reduce_fusion=False, **storage)
        return train(model, slice(mw.rank(), None, 2))

    assert_close(mw.simulate(run, 2)[1], train(Looped(reentrant), slice(None)))


@pytest.mark.filterwarnings("ignore:In data_parallel mode torch.autograd.grad")
def test_autograd_grad_stays_local_and_leaves_grad_alone():
    def run():
        model = data_parallel(MLP.build())
        batch = mine(MLP.batch(4), model)
        model.step(**batch)
        before, loss = copy.deepcopy(gradients(model)), model(**batch)
        with mw.trace() as trace:
            torch.autograd.grad(loss, list(model.parameters()))
        assert_close(gradients(model), before)
        return trace.events

    assert mw.simulate(run, 2) == [[], []]


def test_full_batch_returns_every_row_and_the_global_loss():
    batch = LLAMA.batch(5)

    def run():
        model = data_parallel(LLAMA.build(), full_batch=True)
        rows = []
        model.lm_head.register_forward_hook(lambda module, args, out: rows.append(len(out)))
        output = model(**batch)
        (output.loss + output.logits.square().mean()).backward()
        return (output.loss, output.logits, gradients(model)), rows, model.data_shard

    reference = LLAMA.build()
    output = reference(**batch)
    (output.loss + output.logits.square().mean()).backward()
    for (found, rows, shard), expected_rows in zip(mw.simulate(run, 2), ([3], [2])):
        assert_close(found, (output.loss, output.logits, gradients(reference)))
        assert (rows, shard) == (expected_rows, (0, 1))


def test_full_batch_joins_an_output_of_any_class():
    x = torch.arange(5.0)[:, None]

    def run():
        layer = nn.Linear(1, 2)
        layer.register_forward_hook(lambda module, args, out: SimpleNamespace(logits=out))
        model = data_parallel(layer, full_batch=True)
        assert_close(model(x).logits, F.linear(x, layer.weight, layer.bias))

    mw.simulate(run, 2)


def test_stand_alone_does_not_communicate():
    def run():
        with mw.trace() as trace:
            model = data_parallel(
                MLP.build(seed=mw.rank()), parallel_mode="stand_alone", grad_accumulation_step=3
            )
            loss = model.step(**MLP.batch(8))
        assert_close((loss, gradients(model)), one_device(MLP.build(mw.rank()), MLP.batch(8)))
        return trace.events, model.data_shard

    assert mw.simulate(run, 2) == [([], (0, 1))] * 2


def test_batch_norm_is_warned_of_and_the_first_ranks_buffers_prevail():
    case = CASES["resnet"]

    def run():
        model = data_parallel(case.build())
        model.step(**mine(case.batch(4), model))
        return dict(model.named_buffers())

    reference = case.build()
    reference(**share(case.batch(4), 0, 2))
    with pytest.warns(UserWarning, match="batch norm"):
        assert_close(mw.simulate(run, 2), [dict(reference.named_buffers())] * 2)


def test_evaluation_needs_no_other_rank():
    def run():
        model = data_parallel(MLP.build()).eval()
        with torch.no_grad():
            return model(**MLP.batch(3)) if mw.rank() == 0 else None

    assert_close(mw.simulate(run, 2)[0], MLP.build()(**MLP.batch(3)))


@storages
def test_param_dtype_computes_low_and_stores_float32(storage):
    batch = MLP.batch(8)

    def run():
        model = data_parallel(MLP.build(), param_dtype=torch.bfloat16, **storage)
        seen = []
        model.up.register_forward_hook(lambda module, args, out: seen.append(out.dtype))
        model.step(**mine(batch, model))
        assert (seen, model.up.weight.dtype) == ([torch.bfloat16], torch.float32)
        return gradients(model)

    assert_close(mw.simulate(run, 2)[0], one_device(MLP.build(), batch)[1], rtol=0.05, atol=0.01)


@pytest.mark.parametrize("low", ["param_dtype", "parameters"])
def test_gradient_fp32_sync_doubles_the_bytes(low):
    def run(in_float32):
        model, options = MLP.build(), {"gradient_fp32_sync": in_float32}
        if low == "parameters":
            model = data_parallel(model.bfloat16(), **options)
        else:
            model = data_parallel(model, param_dtype="bfloat16", **options)
        batch = mine(MLP.batch(4), model)
        with mw.trace() as trace:
            model.step(batch["features"].bfloat16(), batch["labels"])
        assert model.up.weight.grad.dtype == model.up.weight.dtype
        return trace.bytes_received

    assert mw.simulate(run, 2, True)[0] == 2 * mw.simulate(run, 2, False)[0] > 0


def test_micro_batches_are_reduced_once():
    def run():
        model = data_parallel(MLP.build(), grad_accumulation_step=3)
        rows = []
        model.up.register_forward_hook(lambda module, args, out: rows.append(len(out)))
        with mw.trace() as trace:
            model.step(**MLP.batch(8))
        return rows, len(events(trace, "all_reduce"))

    assert mw.simulate(run, 2)[0] == ([3, 3, 2], 1)


def test_one_valid_label_against_three():
    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.zeros(2))

        def forward(self, scores, labels):
            return F.nll_loss(scores + self.bias, labels)

    def run():
        scores, labels = [([[-4.0, 0.0]], [0]), ([[0.0, 0.0]] * 3, [1] * 3)][mw.rank()]
        model = data_parallel(Logits())
        return model.step(torch.tensor(scores), torch.tensor(labels)), model.bias.grad.tolist()

    assert mw.simulate(run, 2) == [(1, [-0.25, -0.75])] * 2


class Twins(nn.Module):
    """Autograd hands both parameters one and the same gradient, which is an expanded view."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

    def forward(self, x):
        return (self.first + self.second).sum() * x.mean()


@pytest.mark.parametrize("options", [ZERO3, ZERO3 | {"grad_accumulation_shard": False}])
def test_gradients_that_share_memory(options):
    def run():
        model = data_parallel(Twins(), **accumulation, **options)
        model.step(x.tensor_split(2)[mw.rank()])
        return gradients(model)

    x, accumulation = torch.arange(7.0), {"grad_accumulation_step": 3}
    assert_close(mw.simulate(run, 2)[0], one_device(Twins(), {"x": x})[1])


def test_loss_fn_may_call_the_model_again():
    x = torch.arange(24.0).view(8, 3).sin()

    def run():
        def loss_fn(output, x):
            return (output - model(2 * x)).square().mean()

        model = data_parallel(
            Regression().layer, loss_fn=loss_fn, grad_accumulation_step=2, **ZERO3
        )
        model.step(x.tensor_split(2)[mw.rank()])
        return gradients(model)

    layer = Regression().layer
    (layer(x) - layer(2 * x)).square().mean().backward()
    assert_close(mw.simulate(run, 2)[0], gradients(layer))


class Scorer(nn.Module):
    """Scores four rows against each other, or against four classes."""

    def __init__(self, contrastive):
        super().__init__()
        self.left, self.right, self.contrastive = nn.Linear(4, 4), nn.Linear(4, 4), contrastive

    def forward(self, x):
        others = self.right(x) if self.contrastive else self.right.weight
        scores = F.normalize(self.left(x)) @ F.normalize(others).T
        return F.cross_entropy(scores / 0.1, torch.arange(4))


@storages
@pytest.mark.filterwarnings("error:.*contrastive")
def test_a_contrastive_loss_warns_but_a_cosine_classifier_does_not(storage):
    def run(contrastive):
        data_parallel(Scorer(contrastive), **storage).step(torch.randn(4, 4))

    mw.simulate(run, 2, False)
    with pytest.warns(match="as a contrastive loss does.*auto_parallel"):
        mw.simulate(run, 2, True)
