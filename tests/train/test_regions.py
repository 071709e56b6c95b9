"""What cannot be captured runs as one op of a program, split by rows only where that is right."""

import warnings

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from tests.models import one_device
from tests.parallel import assert_close, gradients_of, mesh_of, mine

WIDTH, CLASSES = 8, 11
STAGES = {"pipeline_stages": 2, "grad_accumulation_step": 2}


def through_numpy(function, *tensors):
    """As a Triton kernel does, this works on the tensors' memory, where torch sees no op."""
    return torch.from_numpy(np.asarray(function(*(each.detach().numpy() for each in tensors))))


class Scale(torch.autograd.Function):
    """Like Liger's kernels, its backward writes over what it is given."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return through_numpy(lambda x, w: np.tanh(x) * w, x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight, grad = (each.detach().numpy() for each in (*ctx.saved_tensors, grad))
        x[...] = np.tanh(x)
        for_weight = (grad * x).reshape(-1, WIDTH).sum(0)
        return torch.from_numpy(grad * weight * (1 - x * x)), torch.from_numpy(for_weight)


class HeadLoss(torch.autograd.Function):
    """A head and its mean cross-entropy, which differentiates as it goes."""

    @staticmethod
    def forward(ctx, x, weight, labels, ignore_index):
        x, weight = (through_numpy(np.copy, each).requires_grad_() for each in (x, weight))
        with torch.enable_grad():
            loss = F.cross_entropy(x @ weight.T, labels, ignore_index=ignore_index)
        ctx.gradients = torch.autograd.grad(loss, (x, weight))
        return loss.detach()

    @staticmethod
    def backward(ctx, grad):
        return *(grad * each for each in ctx.gradients), None, None


class Mixer(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code, self.weight = code, nn.Parameter(torch.rand(WIDTH))
        self.gate = nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.code(self, x)


def router(m, x, skips=False, capacity=None):
    flat = x.reshape(-1, WIDTH)
    score, chosen = m.gate(flat).softmax(-1).max(-1)
    out = torch.zeros_like(flat)
    for number, expert in enumerate(m.experts):
        mask = chosen == number
        if capacity:
            mask = mask & (mask.cumsum(0) <= capacity)
        if not skips or mask.any():
            out[mask] = expert(flat[mask]) * score[mask, None]
    return out.view(x.shape)


def scan(m, x):
    state, states = torch.zeros(len(x), WIDTH), []
    for step in x.unbind(1):
        state = (m.experts[0](state) + step * m.weight).tanh()
        states.append(state)
    return torch.stack(states, 1)


def first_few(x):
    flat = x.flatten(0, 1)
    chosen = (flat[:, 0] > 0).nonzero()[:14, 0]
    return torch.zeros_like(flat).index_add(0, chosen, flat[chosen]).view(x.shape)


def leaves_a_value(m, x):
    m.last = x.detach()
    return router(m, x)


SPLIT = {
    "kernel": lambda m, x: m.experts[0](Scale.apply(x, m.weight)),
    "kernel on tokens": lambda m, x: Scale.apply(x.flatten(0, 1), m.weight).view(x.shape),
    "router": router,
    "router that skips": lambda m, x: router(m, x, skips=True),
    "checkpointed": lambda m, x: checkpoint(Scale.apply, x.sin(), m.weight, use_reentrant=False),
}
WHOLE = {
    "capacity": lambda m, x: router(m, x, capacity=9),
    "threshold": lambda m, x: x * m.weight * (2 if x.abs().max() > 1e4 else 1),
    "hidden threshold": lambda m, x: x * m.weight * (2 if (x.tanh() > 2).any() else 1),
    "kernel across rows": lambda m, x: x * m.weight + through_numpy(lambda x: x.cumsum(0), x),
    "row count": lambda m, x: x * m.weight * bool(m.weight.all()) / len(x),
    "first few": lambda m, x: x * m.weight + first_few(x),
}


class Block(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)
        self.mixer = Mixer(code)

    def forward(self, x):
        x = x + self.down(self.up(x).relu())
        return x + self.mixer(x)


class Model(nn.Module):
    def __init__(self, code, fused=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.fused = nn.Embedding(CLASSES, WIDTH), fused
        self.layers = nn.Sequential(Block(code), Block(code))
        self.head = nn.Linear(WIDTH, CLASSES, bias=False)

    def forward(self, input_ids, labels):
        x, labels = self.layers(self.embed(input_ids)).flatten(0, 1), labels.flatten()
        if self.fused:
            return HeadLoss.apply(x, self.head.weight, labels, -100)
        return F.cross_entropy(self.head(x), labels)


def batch(rows=4, length=6):
    tokens = torch.randint(CLASSES, (rows, length), generator=torch.Generator().manual_seed(rows))
    labels = tokens.roll(1, 1)
    labels[0], labels[1, :2] = -100, -100
    return {"input_ids": tokens, "labels": labels}


def train(build, ranks, batches=None, **options):
    """Holds each step to one device. Gives the plan, the counts of calls and the warnings."""
    batches = batches or [batch()]

    def run():
        model, found = mw.parallelize(build(), mine(batches[0]), **options), []
        for given in batches:
            model.zero_grad()
            found.append((model.step(**mine(given)), gradients_of(model)))
        return found, model.plan, model.stats

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = mw.simulate(run, ranks)
    for found, *_ in results:
        assert_close(found, [one_device(build(), given) for given in batches])
    return *results[0][1:], " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("name", SPLIT)
def test_stages_and_micro_batches(name):
    plan, stats, told = train(lambda: Model(SPLIT[name]), 2, **STAGES)
    assert (plan.pipeline_stages, plan.micro_batches, stats.eager_calls) == (2, 2, 0), told
    assert "Opaque regions: one in layers.0.mixer and 1 more" in plan.summary()
    assert "whole batch" not in told


def test_a_long_loop(monkeypatch):
    monkeypatch.setattr("meshwright.train.parallelize.MOST_OPS", 25)
    plan, stats, _ = train(lambda: Model(scan), 2, **STAGES)
    assert plan._regions == ["layers.0.mixer", "layers.1.mixer"] and not stats.eager_calls


@pytest.mark.parametrize("name", WHOLE)
def test_rows_that_meet_are_not_split(name):
    layouts = {"*.up.weight": mesh_of((2,)).layout("x", None)}
    plan, stats, told = train(lambda: Model(WHOLE[name]), 2, layouts=layouts)
    assert "runs it on the whole batch" in told and not stats.eager_calls, told
    assert {words for name, words in plan._decisions.items() if ".region" in name} == {("repeat",)}


@pytest.mark.parametrize(
    ("code", "why"),
    [(leaves_a_value, "leaves a tensor"), (WHOLE["capacity"], "mixes the rows")],
)
def test_what_no_region_can_serve_runs_eagerly(code, why):
    _, stats, told = train(lambda: Model(code), 2, **STAGES)
    assert stats.eager_calls == 1 and why in told, told


def test_a_fused_loss_with_uneven_and_empty_shards():
    options = {"degrees": {"dp": 2, "pp": 2}, "grad_accumulation_step": 3}
    plan, stats, _ = train(lambda: Model(SPLIT["kernel"], fused=True), 4, [batch(5)], **options)
    assert len(plan._regions) == 3 and not stats.eager_calls, stats


def test_the_rest_is_split_by_features_with_sharded_state():
    options = {"degrees": {"dp": 2, "tp": 2}, "enable_parallel_optimizer": True}
    plan, stats, _ = train(lambda: Model(router), 4, parallel_optimizer_threshold=0, **options)
    assert not stats.eager_calls
    assert all(words[0] == "rows" for name, words in plan._decisions.items() if ".region" in name)


def test_one_program_serves_new_shapes():
    batches = [batch(4, 6), batch(6, 8), batch(4, 5), batch(8, 9)]
    build = lambda: Model(SPLIT["kernel on tokens"], fused=True)  # noqa: E731
    _, stats, _ = train(build, 2, batches, pipeline_schedule="zero_bubble", **STAGES)
    assert (stats.eager_calls, stats.captures) == (0, 1), stats


def test_backward_draws_what_forward_drew():
    def run():
        noisy = Model(lambda m, x: F.dropout(router(m, x), 0.5))
        model = mw.parallelize(noisy, mine(batch()), **STAGES)
        bias, losses = noisy.layers[1].mixer.experts[0].bias, []
        for shift in (0.01, -0.02, 0.01):
            with torch.no_grad():
                bias += shift
            model.zero_grad()
            torch.manual_seed(1)
            losses.append(model.step(**mine(batch())))
        assert not model.stats.eager_calls
        return (losses[0] - losses[1]) / 0.02, gradients_of(model)["layers.1.mixer.experts.0.bias"]

    for slope, gradient in mw.simulate(run, 2):
        assert slope != 0 and float(slope) == pytest.approx(float(gradient.sum()), rel=0.02)


def test_a_result_of_another_shape_is_an_error():
    def run():
        build = Model(lambda m, x: router(m, x)[:, : 1 if m.weight.tolist()[0] == 5 else None])
        model = mw.parallelize(build, mine(batch()), **STAGES)
        with torch.no_grad():
            build.layers[1].mixer.weight.fill_(5)
        model.step(**mine(batch()))

    with pytest.raises(RuntimeError, match=r"layers\.1\.mixer.*where the program expects"):
        mw.simulate(run, 2)


def flash(query, key, value, mask):
    """Attention without torch's fake tensors, which takes padding as a mask of [rows, keys]."""
    length = query.shape[2]
    allowed = torch.ones(length, length, dtype=torch.bool).tril()
    if mask is not None and not mask.all():
        allowed = allowed & mask[:, None, None] | torch.eye(length, dtype=torch.bool)
    query.data_ptr()
    return F.scaled_dot_product_attention(query, key, value, allowed, enable_gqa=True)


def test_a_hugging_face_model_with_an_attention_kernel_and_a_mask():
    hf.AttentionInterface.register(
        "kernel", lambda _, *args, **__: (flash(*args).transpose(1, 2), None)
    )
    hf.AttentionMaskInterface.register("kernel", hf.masking_utils.flash_attention_mask)

    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": CLASSES}
        return hf.LlamaForCausalLM(hf.LlamaConfig(attn_implementation="kernel", **sizes, **heads))

    given = batch() | {"attention_mask": (torch.arange(6) >= torch.arange(4)[:, None]).long()}
    plan, stats, _ = train(build, 2, [given], **STAGES)
    assert len(plan._regions) == 2 and not stats.eager_calls


def test_a_kernel_that_reorders_its_input_in_place_widens_the_region():
    def sorts(m, x):
        x.detach().numpy().sort()
        return x * m.weight

    plan, _, _ = train(lambda: Model(sorts), 2, **STAGES)
    assert plan._regions == ["layers.0", "layers.1"]


def test_degrees_say_where_to_put_code_that_no_region_can_hold():
    class Inline(nn.Linear):
        def forward(self, x):
            return super().forward(x)[x > 0].mean()

    with pytest.raises(ValueError, match=r"in no submodule.*move that code into a small submodule"):
        mw.simulate(lambda: mw.parallelize(Inline(4, 4), torch.ones(2, 4), degrees={"tp": 2}), 2)
