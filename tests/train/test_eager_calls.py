"""Calls of a planned model that run as its own Python, held to one device."""

import warnings

import pytest
import torch
import transformers as hf
from torch.nn import functional as F

import meshwright as mw
from tests.models import CASES, one_device
from tests.parallel import assert_close, gradients_of, mine
from tests.train import zoo
from tests.train.test_accumulation import BATCH, COUPLED, SEPARABLE, Scored

LLAMA = CASES["llama"]
CUT = {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}
STORAGES = {"whole": {}, "zero2": CUT, "zero3": CUT | {"reshard_after_forward": True}}
storages = pytest.mark.parametrize("storage", STORAGES.values(), ids=STORAGES)


def loss_of(output):
    return output if isinstance(output, torch.Tensor) else output["loss"]


def split(batch, counts):
    return {name: value.split(counts)[mw.rank()] for name, value in batch.items()}


def recorded(work, ranks=2):
    """Each rank's result, and the warnings of all ranks."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = mw.simulate(work, ranks)
    return results, [str(each.message) for each in caught if each.category is UserWarning]


class Uncapturable(Scored):
    def forward(self, x, y):
        self.hidden.bias.sum().item()
        return super().forward(x, y)


def sizes_of_classes(labels):
    _, inverse, counts = labels.unique(return_inverse=True, return_counts=True)
    return counts[inverse]


LOSSES = SEPARABLE | COUPLED
LOSSES |= {
    "sum over shape": lambda m, s, y: s.square().sum() / s.shape[0],
    "sum over numel": lambda m, s, y: s.square().sum() / s.numel(),
    "times a reciprocal": lambda m, s, y: s.square().sum() * (1.0 / s.size(0)),
    "rows times a reciprocal": lambda m, s, y: (s.square() * (1.0 / s.size(0))).sum(),
    "sum over rows less one": lambda m, s, y: s.square().sum() / (s.shape[0] - 1 + 1e-3),
    "sum over an item": lambda m, s, y: s.square().sum() / max((y >= 0).sum().item(), 1),
    "sum over a float": lambda m, s, y: s.square().sum() / float((y >= 0).sum()),
    "selected": lambda m, s, y: s[y >= 0].square().mean(),
    "branch on a mean": lambda m, s, y: s.mean() if s[:, 1].mean() > 0.2 else s.square().mean(),
    "branch on any": lambda m, s, y: s.mean() if (y == 2).any() else s.square().mean(),
    "branch on a count": lambda m, s, y: s.mean() if (y >= 0).sum() > 2 else s.square().mean(),
    "branch on the rows": lambda m, s, y: s.mean() if s.shape[0] > 6 else s.square().mean(),
    "covariance": lambda m, s, y: (s.T @ s).square().mean(),
    "variance": lambda m, s, y: s.var(0).sum(),
    "whitened": lambda m, s, y: ((s - s.mean()) / torch.std(s, False)).exp().mean(),
    "deviation": lambda m, s, y: F.pad(s, (0, 1)).T.std(-1, correction=2, keepdim=True).sum(),
    "hardest rows": lambda m, s, y: s[:, 0].topk(4).values.mean(),
    "loop over rows": lambda m, s, y: sum(row.square().sum() for row in s) / len(s),
    "class means": lambda m, s, y: s.new_zeros(3, 3).index_add(0, y.clamp(min=0), s).square().sum(),
    "branch on a remainder": lambda m, s, y: s.mean() if len(s) % 2 else s.square().mean(),
    "at least one": lambda m, s, y: s.square().sum() / max(1, len(y[(y == 0) | (y == 1)])),
    "several": lambda m, s, y: s.mean() * (2 if len(y[(y == 0) | (y == 1)]) > 1 else 3),
    "first picked": lambda m, s, y: s[y < 0][:2].sum(),
    "capacity": lambda m, s, y: s[torch.where(y < 0)[0][:2]].sum(),
    "neighbours": lambda m, s, y: (s[y < 0][1:] * s[y < 0][:-1]).sum(),
    "even rows": lambda m, s, y: s.mean() if len(s) % 2 == 0 else s.square().mean(),
    "labels times len": lambda m, s, y: (s[:, 0] * (y.clamp(min=0) * len(y))).mean(),
    "ranks of labels": lambda m, s, y: (s[:, 0] * y.argsort(stable=True).argsort()).mean(),
    "number of classes": lambda m, s, y: s.square().mean() / len(y.unique()),
    "renumbered": lambda m, s, y: (s[:, 0] * y.unique(return_inverse=True)[1]).mean(),
    "class sizes": lambda m, s, y: (s[:, 0] / sizes_of_classes(y)).mean(),
    "rolled labels": lambda m, s, y: F.cross_entropy(s, y.roll(1)),
}
# For these every rank may compute the whole batch.
NOT_JOINED = {
    *("contrastive", "softmax over rows", "largest", "rolled", "next row", "first row"),
    *("row number", "root of len", "times a reciprocal", "rows times a reciprocal"),
    *("sum over rows less one", "branch on the rows", "hardest rows"),
    *("loop over rows", "class means", "rolled labels", "sum over an item"),
    *("left sorted", "sorted labels", "every other row", "reversed"),
    *("table of rows", "branch on a remainder", "even rows", "labels times len"),
    *("ranks of labels", "number of classes", "renumbered", "class sizes"),
    *("at least one", "several", "first picked", "capacity", "neighbours"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_of_a_model_that_cannot_be_captured(name):
    shares = [(5, 3), (2, 6), (7, 1), (1, 7), (8, 0)]

    def train():
        model = mw.parallelize(Uncapturable(LOSSES[name]), mine(BATCH))
        found = []
        for counts in shares:
            model.zero_grad()
            loss = model(**split(BATCH, counts))
            loss.backward()
            found.append((loss.detach(), gradients_of(model)))
        return found

    results, told = recorded(train)
    assert_close(results, [[one_device(Scored(LOSSES[name]), BATCH)] * len(shares)] * 2)
    assert sum("runs eagerly" in each for each in told) == 2
    assert len(told) == 2 or name in NOT_JOINED


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_loss_in_micro_batches(name):
    def train():
        model = Uncapturable(LOSSES[name])
        model = mw.parallelize(model, mine(BATCH), grad_accumulation_step=3)
        return model.step(**split(BATCH, (6, 2))), gradients_of(model)

    assert_close(mw.simulate(train, 2), [one_device(Scored(LOSSES[name]), BATCH)] * 2)


def counted(y):
    return y.bincount(minlength=3)


def through_experts(model, scores, y):
    out, experts = torch.zeros_like(scores), model.head.weight.view(3, 2, 3)
    for expert in (counted(y) > 0).nonzero()[:, 0]:
        own = y == expert
        out[own] += (scores[own] @ experts[expert].T).sum(1, True) * scores[own, expert, None]
    return out.square().mean()


CHOICES = {
    "columns": lambda m, s, y: s[:, counted(y) > 0].square().mean(),
    "one column": lambda m, s, y: s[:, counted(y).argmax()].square().mean(),
    "weights": lambda m, s, y: F.linear(s, m.head.weight[y.unique(), :3]).square().mean(),
    "rows": lambda m, s, y: s[(counted(y) > 1)[y]].square().mean(),
    "output": lambda m, s, y: s * (y == counted(y).argmax())[:, None],
    "slice by a count": lambda m, s, y: s[:, : (y == 1).sum()].square().mean(),
    "range by a count": lambda m, s, y: s[:, torch.arange(counted(y)[1])].square().mean(),
    "classes present": lambda m, s, y: s.masked_fill(torch.isin(torch.arange(3), y), 1).mean(),
    "chunk of picked": lambda m, s, y: torch.cat([s[y > 0], s]).chunk(2)[0].square().mean(),
}
ON_OWN_ROWS = {
    "put back": through_experts,
    "slice to the largest": lambda m, s, y: s[:, : y.max()].square().mean(),
    "slice from the smallest": lambda m, s, y: s[:, y.min() :].square().mean(),
    "narrow": lambda m, s, y: s.narrow(1, 0, 1 + y.max()).square().mean(),
    "range": lambda m, s, y: s[:, torch.arange(1 + y.max())].square().mean(),
    "one bin": lambda m, s, y: (y.float().histc(1, 0, 0), s.square().mean())[1],
}
CHOICES |= ON_OWN_ROWS


@pytest.mark.parametrize("name", CHOICES)
def test_a_choice_by_counts_over_the_rows_is_the_global_batchs(name):
    batch = BATCH | {"y": torch.tensor([0, 0, 0, 1, 2, 2, 1, 2])}

    def call():
        model = mw.parallelize(Uncapturable(CHOICES[name]), mine(batch))
        watched, unwatched = (model(**mine(batch)).detach() for _ in range(2))
        assert_close(watched, unwatched)
        return watched

    results, told = recorded(call)
    expected = Scored(CHOICES[name])(**batch).detach()
    assert_close(results, list(expected.chunk(2)) if expected.ndim else [expected] * 2)
    assert any("whole batch" in each for each in told) == (name not in ON_OWN_ROWS)


def test_a_slice_to_the_largest_of_all_micro_batches():
    loss = ON_OWN_ROWS["narrow"]
    batch = BATCH | {"y": torch.tensor([0, 0, 0, 1, 0, 0, 1, 2])}

    def train():
        model = mw.parallelize(Uncapturable(loss), mine(batch), grad_accumulation_step=2)
        return model.step(**mine(batch)), gradients_of(model)

    assert_close(recorded(train)[0], [one_device(Scored(loss), batch)] * 2)


def preference(cut):
    def loss(model, scores, y):
        chosen, rejected = cut(torch.cat([scores, scores.sin()]).logsumexp(1), len(scores))
        return -F.logsigmoid(chosen - rejected).mean()

    return loss


DIVISIBLE = {
    "chunks": preference(lambda both, rows: both.chunk(2)),
    "slices": preference(lambda both, rows: (both[:rows], both[rows:])),
    "nanmean": lambda m, s, y: s.square().masked_fill(y[:, None] < 0, torch.nan).nanmean(),
}


@pytest.mark.parametrize("name", DIVISIBLE)
def test_losses_that_keep_their_micro_batches(name):
    def train():
        model = mw.parallelize(Uncapturable(DIVISIBLE[name]), mine(BATCH), grad_accumulation_step=2)
        return model.step(**split(BATCH, (5, 3))), gradients_of(model)

    results, told = recorded(train)
    assert_close(results, [one_device(Scored(DIVISIBLE[name]), BATCH)] * 2)
    assert all("runs eagerly" in each for each in told), told


def test_a_plain_size_that_parts_the_halves_by_chance():
    loss = preference(lambda both, rows: (both[:4], both[-4:]))

    def train():
        model = mw.parallelize(Uncapturable(loss), mine(BATCH))
        return model.step(**mine(BATCH)), gradients_of(model)

    assert_close(recorded(train)[0], [one_device(Scored(loss), BATCH)] * 2)


def picked(scores, y):
    return scores[y == 2].square()


CHANGING = {
    "dim": (1, 0, lambda m, s, y: s.softmax(m.setting).square().mean()),
    "dims": ((1,), (0, 1), lambda m, s, y: s.square().sum(m.setting).sqrt().mean()),
    "reduction": (
        "none",
        "mean",
        lambda m, s, y: torch.nn.CrossEntropyLoss(reduction=m.setting)(s, y).mean(),
    ),
    "slice": (None, 3, lambda m, s, y: s[: m.setting].square().mean()),
    "count or 1": (0, 0, lambda m, s, y: picked(s, y).sum() / (len(picked(s, y)) or 1)),
    "largest of": (0, 0, lambda m, s, y: picked(s, y).sum() / max((y == 2).sum(), 1)),
}


@pytest.mark.parametrize("name", CHANGING)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_line_that_comes_to_do_something_else_is_watched_again(name):
    before, after, loss = CHANGING[name]
    batches = [BATCH | {"y": torch.tensor([0, y, 0, 1, 1, 0, y, 0])} for y in (1, 1, 2)]

    def train(model, share):
        found = []
        for setting, batch in zip((before, before, after), batches):
            model.setting = setting
            model.zero_grad()
            model(**share(batch)).backward()
            found.append(gradients_of(model))
        return found

    def main():
        model = Uncapturable(loss)
        model.setting = before
        return train(mw.parallelize(model, mine(batches[0])), mine)

    assert_close(mw.simulate(main, 2), [train(Scored(loss), dict)] * 2)


def seeded(build):
    torch.manual_seed(0)
    return build()


# For each step, the lengths of each rank's rows.
LENGTHS = [
    ([9, 5], [4, 6]),
    ([3, 3, 3], [12]),
    ([7], [7, 2]),
    ([6, 8], []),
    ([5, 4], [10, 10]),
]


@pytest.mark.parametrize(("name", "storage"), list(zip(zoo.MODELS, [*STORAGES.values()] * 3)))
def test_each_rank_pads_its_own_batches(name, storage):
    build, draw = zoo.MODELS[name]
    steps = [
        [draw(each, 2 * at + rank) for rank, each in enumerate(step)]
        for at, step in enumerate(LENGTHS)
    ]

    def train():
        model, found = mw.parallelize(seeded(build), steps[0][mw.rank()], **storage), []
        for step in steps:
            model.zero_grad()
            output = model(**step[mw.rank()])
            output.loss.backward()
            found.append((output.logits.detach(), (output.loss.detach(), gradients_of(model))))
        assert (model.stats.captures, model.stats.eager_calls) == (0, len(steps))
        return found

    results, told = recorded(train)
    assert all("runs eagerly" in each for each in told) and len(told) <= 2, told
    reference = seeded(build)
    for at, step in enumerate(steps):
        expected = one_device(reference, zoo.joined(step))
        for (logits, found), own in zip((each[at] for each in results), step):
            assert_close(found, expected)
            if len(own["input_ids"]):
                assert_close(logits, reference(**own).logits.detach())
            else:
                assert len(logits) == 0


@pytest.mark.parametrize("options", [{}, CUT, {"parallel_mode": "data_parallel"}])
def test_packed_batches(options):
    collate = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)

    def rows(lengths, seed):
        batch = zoo.text(lengths, seed)["input_ids"]
        return [{"input_ids": row[:length].tolist()} for row, length in zip(batch, lengths)]

    steps = [[rows(each, at) for each in step] for at, step in enumerate(LENGTHS) if all(step)]

    def train():
        batches = [dict(collate(step[mw.rank()]), use_cache=False) for step in steps]
        model, found = mw.parallelize(LLAMA.build(), batches[0], **options), []
        for batch in batches:
            model.zero_grad()
            found.append((model.step(**batch), gradients_of(model)))
        assert model.stats.captures == 0
        return found

    results, told = recorded(train)
    packed = [dict(collate(first + second), use_cache=False) for first, second in steps]
    assert_close(results, [[one_device(LLAMA.build(), batch) for batch in packed]] * 2)
    assert all("runs eagerly" in each for each in told), told


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_masks_are_a_programs_on_any_number_of_ranks(reentrant):
    steps = [[zoo.classified(each, 1) for each in step] for step in LENGTHS]

    def train(capture):
        model = seeded(
            lambda: zoo.roberta(hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2)
        )
        if reentrant is not None:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        batches = [step[mw.rank()] if mw.world_size() > 1 else zoo.joined(step) for step in steps]
        model, found = mw.parallelize(model, batches[0], capture=capture), []
        for batch in batches[: 2 if capture == "always" else None]:
            model.zero_grad()
            found.append((model.step(**batch), gradients_of(model)))
        return found

    expected = mw.simulate(train, 1, "auto")[0]
    assert_close(mw.simulate(train, 2, "auto"), [expected] * 2)
    if reentrant is None:
        assert_close(mw.simulate(train, 2, "always"), [expected[:2]] * 2)
