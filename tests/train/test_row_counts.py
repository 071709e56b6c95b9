"""Eager calls whose Python knows something of the rows: how many there are, or their values."""

import math
from collections import Counter, UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import meshwright as mw
from tests.models import one_device
from tests.parallel import assert_close, gradients_of, mine
from tests.train.differential.model import Reversed
from tests.train.test_accumulation import BATCH, Scored
from tests.train.test_eager_calls import Uncapturable, recorded, split

BATCH = BATCH | {"y": torch.tensor([0, 1, 1, 0, 2, 2, 1, 2])}


def penalty(m):
    return m.hidden.weight.square().sum()


def hooked(s, hook):
    s.register_hook(hook)
    return s


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, s):
        return s.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.02, 0.02)


def class_weights(m, s, y):
    seen = Counter(y.tolist())
    return F.cross_entropy(s, y, weight=torch.tensor([1 / (1 + seen[c]) for c in range(3)]))


def through_numpy(m, s, y):
    values = s.detach().numpy()
    return (s * torch.from_numpy(values / np.abs(values).max())).mean()


def attention_like(m, s, y):
    rows, width = s.shape
    return (s.view(rows, width) * (1.0 / math.sqrt(width))).square().mean()


def counted_in_a_buffer(m, s, y):
    m.weights += len(s)
    return (s * m.weights).mean()


def counted_for_the_next_call(m, s, y):
    loss = s.mean() * (1 + getattr(m, "seen", 0))
    m.seen = getattr(m, "seen", 0) + len(s)
    return loss


def mean_of_the_last_call(m, s, y):
    last, m.last = getattr(m, "last", torch.zeros(4, 3)), s.detach()
    return (s - last.mean(0)).square().mean()


def by_frequency(m, s, y):
    return (s * F.embedding(y, m.head.weight[:, :3], scale_grad_by_freq=True)).mean()


def time_major(s):
    return torch.stack([s, s.cos()])


def batch_norm_by_call(*training):
    def loss(m, s, y):
        m.calls = getattr(m, "calls", -1) + 1
        flag = training[m.calls]
        return F.batch_norm(s, torch.zeros(3), torch.ones(3), training=flag).exp().mean()

    return loss


def largest_is_nan(m, s, y):
    return s.mean() * torch.where(y == 2, math.nan, s[:, 0].detach()).max().nan_to_num(5.0)


def class_counts(y):
    return torch.bincount(y, minlength=3)


# These stay on each rank's own rows.
JOINED = {
    "tensor of len": lambda m, s, y: s.square().sum() / torch.tensor(len(s)),
    "sum of ones": lambda m, s, y: s.square().sum() / torch.ones(len(s)).sum(),
    "negatives": lambda m, s, y: s.mean() * (len(y) - y.float().sum() / 4),
    "penalty times len": lambda m, s, y: s.mean() + len(y) * penalty(m),
    "penalty over len": lambda m, s, y: s.mean() + penalty(m) / len(y),
    "trimmed": lambda m, s, y: s[:, : int(y.max()) + 1].mean(),
    "reversed gradient": lambda m, s, y: Reversed.apply(s).square().mean(),
    "halved gradient": lambda m, s, y: hooked(s, lambda g: g / 2).square().mean(),
    "root of the width": attention_like,
    "a quarter by chance": lambda m, s, y: (s.view(len(s), 3) * (s.shape[1] + 1.0) ** -1).mean(),
    "einsum of one row": lambda m, s, y: torch.einsum("bi,bj->jbi", s, s.exp()).square().mean(),
    "sum over copies": lambda m, s, y: s.repeat(2, 1).view(2, -1, 3).sum(0).square().mean(),
    "counted in a buffer": counted_in_a_buffer,
    "mean of the last call": mean_of_the_last_call,
    "triplets by time": lambda m, s, y: F.triplet_margin_loss(*map(time_major, (s, 2 * s, -s))),
    "batch norm turned off": batch_norm_by_call(True, True, False, False, True),
    "batch norm turned on": batch_norm_by_call(False, False, True, True, False),
    "largest is NaN": largest_is_nan,
    "contains": lambda m, s, y: s.mean() if 2 in y else s.square().mean(),
    "equal": lambda m, s, y: s.mean() if torch.equal(y % 2, y) else s.square().mean(),
}
OTHERS = {
    "filled": lambda m, s, y: (s[:, 0] * torch.full((s.shape[0],), 1 / s.shape[0])).sum(),
    "float on the left": lambda m, s, y: (s * (0.3 / s.shape[0])).square().mean(),
    "share of a hundred": lambda m, s, y: s.mean() * (len(y) / 100),
    "einsum of two rows": lambda m, s, y: torch.einsum("ai,bi->ab", s, s).square().mean(),
    "logarithm": lambda m, s, y: (s * math.log(s.shape[0] + 1)).square().mean(),
    "numpy's root": lambda m, s, y: (s * np.sqrt(len(s))).square().mean(),
    "other=": lambda m, s, y: torch.div(s.sum(), other=len(s)),
    "alpha=": lambda m, s, y: torch.add(s.mean(), penalty(m), alpha=len(s)),
    "identity": lambda m, s, y: (s * torch.eye(len(s), 3)).mean(),
    "ramp": lambda m, s, y: (s[:, 0] * torch.linspace(0, 1, len(s))).mean(),
    "slice of a table": lambda m, s, y: (s * m.hidden.weight.view(8, 3)[: len(s)]).mean(),
    "plain int": lambda m, s, y: s.square().sum() / torch.ones(int(s.shape[0])).sum(),
    "class weights": class_weights,
    "through numpy": through_numpy,
    "largest label": lambda m, s, y: s.square().mean() / y.max().item(),
    "one_hot": lambda m, s, y: (s[:, :1] * F.one_hot(y)).mean(),
    "clipping hook": lambda m, s, y: F.cross_entropy(hooked(s, lambda g: g.clamp(-0.02, 0.02)), y),
    "normalising hook": lambda m, s, y: F.cross_entropy(hooked(s, lambda g: g / g.norm()), y),
    "clipping function": lambda m, s, y: F.cross_entropy(Clipped.apply(s), y),
    "by frequency": by_frequency,
    "counted for the next call": counted_for_the_next_call,
    "batchmean by time": lambda m, s, y: F.kl_div(
        *[time_major(s).exp()] * 2, reduction="batchmean"
    ),
    "histogram of its own range": lambda m, s, y: (s * torch.histc(s.detach(), 3)).mean(),
    "absent classes": lambda m, s, y: s.masked_fill(class_counts(y) == 0, -9.0).mean(),
    "counts as weights": lambda m, s, y: F.cross_entropy(s, y, weight=1 / (1 + class_counts(y))),
    "count of each row's class": lambda m, s, y: (s[:, 0] / class_counts(y)[y]).mean(),
    "has the largest label": lambda m, s, y: (s[:, 0] * (y == y.max())).mean(),
}
SHARES = [(4, 4), (4, 4), (4, 4), (1, 7), (5, 3)]


def losses_and_gradients(model, batches, gradients):
    found = []
    for batch in batches:
        model.zero_grad()
        loss = model(**batch)
        loss.backward()
        found.append((loss.detach(), gradients(model)))
    return found


def plain_gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize("name", JOINED | OTHERS)
def test_the_result_is_one_devices(name):
    loss = (JOINED | OTHERS)[name]

    def train():
        model = mw.parallelize(Uncapturable(loss), mine(BATCH))
        return losses_and_gradients(model, [split(BATCH, each) for each in SHARES], gradients_of)

    results, told = recorded(train)
    expected = losses_and_gradients(Scored(loss), [BATCH] * len(SHARES), plain_gradients)
    assert_close(results, [expected] * 2)
    assert not [each for each in told if "runs eagerly" not in each] or name in OTHERS, told
    assert not any("may differ" in each for each in told), told
    assert len.__module__ == "builtins"


def test_made_up_rows_stay_out_of_a_wide_minimum():
    def loss(m, s, y):
        return (s.repeat(1, 8) * y[:, None].float().expand(-1, 24).amin(0)).mean()

    batch = BATCH | {"y": BATCH["y"] + 5}

    def train():
        model = mw.parallelize(Uncapturable(loss), mine(batch))
        return model.step(**split(batch, (8, 0))), gradients_of(model)

    assert_close(recorded(train)[0], [one_device(Scored(loss), batch)] * 2)


def test_random_numbers_that_differ_between_ranks_are_named():
    def train():
        generator = np.random.default_rng(mw.rank())
        model = Scored(lambda m, s, y: s.mean() * generator.uniform())
        model = mw.parallelize(model, mine(BATCH))
        model(**mine(BATCH)).backward()
        return gradients_of(model)

    (first, second), told = recorded(train)
    assert_close(first, second)
    assert any("seed them alike" in each for each in told), told


def test_rows_that_the_last_call_left_and_that_meet_the_next_are_named():
    def against_the_last_call(m, s, y):
        last, m.last = getattr(m, "last", None), s.detach()
        return s.mean() if last is None else (s @ last.T).logsumexp(1).mean()

    def train():
        model = mw.parallelize(Scored(against_the_last_call), mine(BATCH))
        return [model.step(**mine(BATCH)) for _ in range(2)]

    assert any("reads `last`" in each for each in recorded(train)[1])


def test_python_numbers_in_the_output_are_global_or_named():
    def train(kind):
        model = mw.parallelize(
            kind(lambda m, s, y: {"loss": s.mean(), "rows": len(s)}), mine(BATCH)
        )
        return model(**split(BATCH, (5, 3)))["rows"]

    assert recorded(lambda: train(Scored))[0] == [8, 8]
    assert any("Only this rank's rows" in each for each in recorded(lambda: train(Uncapturable))[1])


def test_an_output_that_is_as_long_as_the_global_batch_by_chance_stays_whole():
    def outputs(m, s, y):
        return {"loss": s.softmax(0).square().mean(), "s": s, "table": m.hidden.weight.view(8, 3)}

    def train():
        output = mw.parallelize(Uncapturable(outputs), mine(BATCH))(**mine(BATCH))
        return len(output["s"]), len(output["table"])

    assert recorded(train)[0] == [(4, 8)] * 2


def test_a_batch_in_a_user_dict():
    class Takes(Scored):
        def forward(self, batch):
            return super().forward(**batch)

    def train():
        batch = UserDict(mine(BATCH))
        model = mw.parallelize(Takes(JOINED["sum of ones"]), (batch,))
        return [model.step(batch), model.step(UserDict(split(BATCH, (5, 3))))]

    assert_close(mw.simulate(train, 2), [[Scored(JOINED["sum of ones"])(**BATCH).detach()] * 2] * 2)


def test_functional_call_is_for_the_model_inside():
    def train():
        model = mw.parallelize(nn.Linear(4, 1), (mine(BATCH)["x"],), loss_fn=lambda o, x: o.mean())
        doubled = {name: 2 * each for name, each in model.named_parameters()}
        with pytest.raises(RuntimeError, match=r"functional_call `model\.module`"):
            torch.func.functional_call(model, doubled, mine(BATCH)["x"])
        torch.func.functional_call(model.module, doubled, mine(BATCH)["x"]).mean().backward()
        return gradients_of(model)["weight"]

    assert_close(mw.simulate(train, 2), [2 * BATCH["x"].mean(0, keepdim=True)] * 2)


def test_a_list_with_one_tensor_for_each_row():
    rows = [torch.randn(n, 4, generator=torch.Generator().manual_seed(n)) for n in range(1, 9)]

    class Pooled(Scored):
        def forward(self, rows, y):
            return super().forward(torch.stack([each.mean(0) for each in rows]), y)

    def build():
        return Pooled(lambda m, s, y: F.cross_entropy(s, y))

    def train():
        parts = [(slice(cut), slice(cut, None))[mw.rank()] for cut in (4, 4, 5, 1)]
        batches = [{"rows": rows[part], "y": BATCH["y"][part]} for part in parts]
        return losses_and_gradients(mw.parallelize(build(), batches[0]), batches, gradients_of)

    results, told = recorded(train)
    expected = losses_and_gradients(build(), [{"rows": rows, "y": BATCH["y"]}] * 4, plain_gradients)
    assert_close(results, [expected] * 2)
    assert not [each for each in told if "runs eagerly" not in each], told


def test_a_key_that_a_program_does_not_add_is_named():
    class Adds(Scored):
        def forward(self, batch):
            batch["loss"] = super().forward(batch["x"], batch["y"])
            return batch["loss"]

    with pytest.warns(UserWarning, match="adds 'loss' to a dict"):
        mw.parallelize(Adds(JOINED["sum of ones"]), (dict(BATCH),))


class Patches(nn.Module):
    """As a vision tower does, it takes all images' patches in one tensor, and their counts."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.positions = nn.Embedding(4, 3)

    def forward(self, counts, patches):
        x = patches + self.positions(counts.repeat_interleave(counts))
        images = [each.softmax(0).square().sum() for each in x.split(counts.tolist())]
        return (torch.stack(images) / counts).mean()


def test_patches_stay_on_their_rank_when_each_row_has_one_image():
    batch = {"counts": torch.tensor([2, 3, 3, 3]), "patches": torch.randn(11, 3)}

    def train():
        own = {"counts": batch["counts"].chunk(2)[mw.rank()]}
        own["patches"] = batch["patches"].split([5, 6])[mw.rank()]
        model = mw.parallelize(Patches(), own)
        return model.step(**own), gradients_of(model)

    results, told = recorded(train)
    assert_close(results, [one_device(Patches(), batch)] * 2)
    assert not [each for each in told if "runs eagerly" not in each]
