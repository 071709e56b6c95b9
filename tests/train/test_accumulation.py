"""Micro-batches give the whole batch's loss and gradients, or are refused."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from tests.models import CASES, IGNORED, llama, one_device
from tests.parallel import assert_close, check_step, gradients_of, mesh_of, mine, slow_devices


class Scored(nn.Module):
    """Scores for three classes, and any loss of them."""

    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.head, self.loss = nn.Linear(4, 6), nn.Linear(6, 3), loss
        self.register_buffer("weights", torch.tensor([0.5, 2.0, 1.0]))

    def forward(self, x, y):
        return self.loss(self, self.head(self.hidden(x).tanh()), y)


# As three micro-batches, these have two, no and one valid labels.
LABELS = torch.tensor([0, IGNORED, 2, IGNORED, IGNORED, IGNORED, 1, IGNORED])
BATCH = {"x": torch.randn(8, 4, generator=torch.Generator().manual_seed(0)), "y": LABELS}


def per_row(scores, y):
    return F.cross_entropy(scores, y, reduction="none")


def while_sorted(change, scores, y):
    order = y.argsort()
    return (change(scores[order])[order.argsort()] * scores).mean()


SEPARABLE = {
    "sorted and put back": lambda m, s, y: while_sorted(torch.tanh, s, y),
    "mean": lambda m, s, y: F.cross_entropy(s, y),
    "class weights": lambda m, s, y: F.cross_entropy(s, y, weight=m.weights),
    "smoothing": lambda m, s, y: F.cross_entropy(s, y, label_smoothing=0.2),
    "sum": lambda m, s, y: F.cross_entropy(s, y, reduction="sum") / 3,
    "squared error": lambda m, s, y: F.mse_loss(s, s.new_ones(s.shape)),
    "sum over count": lambda m, s, y: per_row(s, y).sum() / (y >= 0).sum(),
    "clamped count": lambda m, s, y: per_row(s, y).sum() / (y >= 0).sum().clamp(min=1),
    "normalised mask": lambda m, s, y: (s[:, 0] * ((y >= 0) / (y >= 0).sum())).sum(),
    "sum over len": lambda m, s, y: s.square().sum() / len(s) / 2,
    "batchmean": lambda m, s, y: F.kl_div(s.log_softmax(1), s.exp(), reduction="batchmean"),
    "two counts": lambda m, s, y: F.cross_entropy(s, y) + F.cross_entropy(s, y.clamp(min=0)) / 2,
    "z-loss": lambda m, s, y: F.cross_entropy(s, y) + 0.1 * s.logsumexp(1).square().mean(),
    "weight penalty": lambda m, s, y: F.cross_entropy(s, y) + m.hidden.weight.square().sum(),
    "own row": lambda m, s, y: s[torch.arange(len(s)), y.clamp(min=0)].mean(),
    "centred targets": lambda m, s, y: (s[:, 0] - (y - y.float().mean()) / 50).square().mean(),
}
COUPLED = {
    "root of a mean": lambda m, s, y: s.square().mean().sqrt(),
    "centred scores": lambda m, s, y: (s - s.mean(0)).square().mean(),
    "contrastive": lambda m, s, y: F.cross_entropy(s @ s.T, torch.arange(len(s))),
    "softmax over rows": lambda m, s, y: s.softmax(0).square().mean(),
    "largest": lambda m, s, y: s.max(),
    "rolled": lambda m, s, y: (s * s.roll(1, 0)).mean(),
    "next row": lambda m, s, y: (s * s[(torch.arange(len(s)) + 1) % len(s)]).mean(),
    "every other row": lambda m, s, y: (s * s[torch.arange(len(s)) // 2]).mean(),
    "reversed": lambda m, s, y: (s * s[torch.arange(len(s) - 1, -1, -1)]).mean(),
    "table of rows": lambda m, s, y: (s.T * m.hidden.weight.flatten()[torch.arange(len(s))]).mean(),
    "left sorted": lambda m, s, y: (s * s[y.argsort()]).mean(),
    "sorted labels": lambda m, s, y: (s[:, 0] * y.sort().values).mean(),
    "first row": lambda m, s, y: (s * s[0]).mean(),
    "row number": lambda m, s, y: (s[:, 0] * torch.arange(len(s))).mean(),
    "sum plus mean": lambda m, s, y: s.sum() + s.square().mean(),
    "root of len": lambda m, s, y: s.sum() / len(s) ** 0.5,
    "count of scores": lambda m, s, y: s.sum() / (s > 0).sum(),
    "own labels": lambda m, s, y: F.cross_entropy(s, s.argmax(1)),
    "checkpointed count": lambda m, s, y: checkpoint(F.cross_entropy, s, y, use_reentrant=False),
}


@pytest.mark.parametrize("name", SEPARABLE)
def test_the_loss_is_the_whole_batchs_however_the_labels_fall(name):
    check_step(lambda: Scored(SEPARABLE[name]), BATCH, 1, grad_accumulation_step=3)


@pytest.mark.parametrize("name", ["mean", "sum over len", "sum over count"])
@pytest.mark.parametrize("options", [{}, {"full_batch": True}])
def test_more_micro_batches_than_rows_on_uneven_shares(name, options):
    options = options | {"grad_accumulation_step": 20, "cluster": slow_devices(3)}
    assert check_step(lambda: Scored(SEPARABLE[name]), BATCH, 3, **options).micro_batches == 8


@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_couples_rows_is_refused(name):
    with pytest.raises(ValueError, match=r"test_accumulation\.py.*grad_accumulation_step=1"):
        mw.plan(Scored(COUPLED[name]), BATCH, "cpu:1", grad_accumulation_step=2)


def test_batch_norm_in_training_is_refused():
    resnet = CASES["resnet"]
    with pytest.raises(ValueError, match="batch_norm"):
        mw.plan(resnet.build(), resnet.batch(4), "cpu:1", grad_accumulation_step=2)
    check_step(lambda: resnet.build().eval(), resnet.batch(4), 1, grad_accumulation_step=2)


def test_one_label_with_loss_four_and_three_with_none_give_one():
    class Given(nn.Linear):
        def forward(self, scores, labels):
            return F.nll_loss(scores + 0 * self.bias, labels)

    scores = torch.tensor([-4.0, -9, -9, 0, 0, 0])[:, None]
    batch = scores, torch.tensor([0, IGNORED, IGNORED, 0, 0, 0])

    def train():
        return mw.parallelize(Given(1, 1), batch, grad_accumulation_step=2).step(*batch)

    assert mw.simulate(train, 1) == [1]


def test_sequence_classification_picks_each_rows_last_token():
    def build():
        config = llama(pad_token_id=0, num_hidden_layers=1).config
        torch.manual_seed(0)
        return hf.LlamaForSequenceClassification(config)

    batch = CASES["llama"].batch(4) | {"labels": torch.tensor([0, 1, IGNORED, 1])}
    check_step(build, batch, 1, grad_accumulation_step=2)


def test_a_buffer_that_counts_calls_advances_once():
    def counting(model, scores, y):
        model.weights.add_(1)
        return F.cross_entropy(scores * model.weights, y)

    check_step(lambda: Scored(counting), BATCH, 2, grad_accumulation_step=2)


def test_steps_add_up_and_call_the_parameters_hooks():
    def train():
        model = mw.parallelize(Scored(SEPARABLE["mean"]), BATCH, grad_accumulation_step=2)
        model.head.bias.register_hook(torch.zeros_like)
        model.step(**BATCH)
        model(**BATCH).backward()
        model.step(**BATCH)
        return gradients_of(model)

    expected = one_device(Scored(SEPARABLE["mean"]), BATCH)[1]
    expected = {name: 3 * (name != "head.bias") * each for name, each in expected.items()}
    assert_close(mw.simulate(train, 1)[0], expected)


@pytest.mark.parametrize(
    ("options", "gathers", "reductions"),
    [
        ({"reshard_after_forward": False}, 1, 4),
        ({"reshard_after_forward": False, "grad_accumulation_shard": False}, 1, 1),
        ({"reshard_after_forward": True}, 4, 4),
    ],
)
def test_sharded_parameters_travel_once_or_with_each_micro_batch(options, gathers, reductions):
    def train(count):
        model = mw.parallelize(
            Scored(SEPARABLE["mean"]),
            mine(BATCH),
            parallel_mode="semi_auto_parallel",
            mesh=mesh_of((2,)),
            enable_parallel_optimizer=True,
            parallel_optimizer_threshold=0,
            grad_accumulation_step=count,
            **options,
        )
        with mw.trace() as trace:
            model.step(**mine(BATCH))
        assert_close(gradients_of(model), one_device(Scored(SEPARABLE["mean"]), BATCH)[1])
        kinds = "all_gather", "reduce_scatter"
        return [sum(e.bytes for e in trace.events if e.kind == kind) for kind in kinds]

    once, four = (mw.simulate(train, 2, count)[0] for count in (1, 4))
    assert min(once) > 0
    assert four == [gathers * once[0], reductions * once[1]]


def test_micro_batches_lower_the_predicted_peak():
    case = CASES["mlp"]
    whole, parts = (
        mw.plan(case.build(), case.batch(4096), "cpu:1", grad_accumulation_step=count)
        for count in (1, 8)
    )
    assert parts.peak_bytes < whole.peak_bytes / 4


class WithAuxiliaryLoss(torch.autograd.Function):
    """Megatron's way to train on a second loss: backward gives it a gradient of 1."""

    @staticmethod
    def forward(ctx, hidden, auxiliary):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(())


def test_a_gradient_that_does_not_come_from_the_loss_is_not_counted_twice():
    class Model(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return WithAuxiliaryLoss.apply(hidden, hidden.square().mean()).sin().mean()

    with pytest.raises(ValueError, match="adds a gradient that does not come from the loss"):
        mw.plan(Model(4, 4), (torch.ones(8, 4),), "cpu:2", grad_accumulation_step=2)
