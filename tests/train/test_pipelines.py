"""Pipelines on simulated ranks and on real processes, held to one device."""

import pytest
import torch
from torch import nn

import meshwright as mw
from tests.models import CASES, llama
from tests.parallel import assert_close, mine, slow_devices

TWO = {"pipeline_stages": 2, "grad_accumulation_step": 3}


class Stack(nn.Module):
    """Residual blocks between an embedding and the head that is tied to it."""

    def __init__(self, depth=4, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(61, 8), nn.Linear(8, 61, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Dropout(dropout), nn.Linear(12, 8))
            for _ in range(depth)
        )
        self.head.weight = self.embed.weight
        self.unused = nn.Linear(2, 2)

    def forward(self, input_ids, attention_mask, labels):
        first = hidden = self.embed(input_ids) / 4
        for block in self.blocks:
            hidden = hidden + block(hidden) * attention_mask[..., None]
        logits = self.head(hidden + first)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}


def text(rows=8, **options):
    return CASES["llama"].batch(rows, **options)


def loss_of(output):
    return output["loss"] if isinstance(output, dict) else output


def training(build, batches, options, optimizer=torch.optim.SGD, max_norm=None):
    """Losses, gradient norms and the final state of this rank; without options, of one device."""
    model, history = build(), []
    if options is not None:
        batches = [each if options.get("full_batch") else mine(each) for each in batches]
        model = mw.parallelize(model, batches[0], **options)
    optimizer = optimizer(model.parameters(), lr=0.3)
    for batch in batches:
        if options is None:
            history.append(loss_of(model(**batch)))
            history[-1].backward()
        else:
            history.append(model.step(**batch))
        if max_norm and options is None:
            history.append(nn.utils.clip_grad_norm_(model.parameters(), max_norm))
        elif max_norm:
            history.append(model.clip_grad_norm_(max_norm))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(history).detach(), mw.full_state_dict(model), getattr(model, "plan", None)


def check(build, batches, ranks, options, start=mw.simulate, **how):
    """Every rank ends with one device's losses and state. Returns the plan."""
    results = start(lambda: training(build, batches, options, **how), ranks)
    expected = training(build, batches, None, **how)
    for found in results:
        assert_close(found[:2], expected[:2])
    return results[0][2]


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "vit", "mixtral"])
def test_unmodified_models_on_two_stages(name):
    case = CASES[name]
    plan = check(case.build, [case.batch(6)], 2, TWO)
    assert (plan.pipeline_stages, plan.micro_batches, plan.mesh.size) == (2, 3, 1)


def test_batch_norm_trains_on_stages_with_one_micro_batch():
    case = CASES["resnet"]
    check(case.build, [case.batch(4)], 4, {"pipeline_stages": 2, "cluster": slow_devices(4)})


@pytest.mark.parametrize(
    ("ranks", "stages", "count", "options"),
    [
        (2, 2, 3, {"pipeline_schedule": "gpipe"}),
        (4, 4, 3, {"full_batch": True}),
        (3, 3, 7, {"pipeline_schedule": "interleaved"}),
        (4, 2, 3, {"pipeline_schedule": "interleaved", "recompute": "full"}),
        (6, 2, 2, {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}),
    ],
)
def test_schedules_with_uneven_micro_batches_new_shapes_and_clipping(ranks, stages, count, options):
    options = options | {"pipeline_stages": stages, "grad_accumulation_step": count}
    options["cluster"] = slow_devices(ranks)
    check(Stack, [text(8), text(5, length=7)], ranks, options, max_norm=0.1)


def test_data_tensor_optimizer_and_pipeline_parallelism_on_sixteen_ranks():
    mesh = mw.Mesh((2, 4, 2), ("pp", "dp", "tp"))
    layouts = {"*.0.weight": mesh.layout("tp", None), "*.3.weight": mesh.layout(None, "tp")}
    options = {
        "parallel_mode": "semi_auto_parallel",
        "layouts": layouts,
        "enable_parallel_optimizer": True,
        "parallel_optimizer_threshold": 0,
        "pipeline_stages": 2,
        "grad_accumulation_step": 2,
    }
    batches = [text(16), text(16, seed=1)]
    plan = check(lambda: Stack(2), batches, 16, options, optimizer=torch.optim.Adamax, max_norm=0.1)
    first, last = plan.layouts["blocks.0.0.weight"], plan.layouts["blocks.1.3.weight"]
    assert (first.mesh.ranks.min(), last.mesh.ranks.min()) == (0, 8)
    assert first.repeat_num == last.repeat_num == 1


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor])
def test_other_optimizers(optimizer):
    check(Stack, [text(6), text(6, seed=1)], 2, TWO, optimizer=optimizer)


@pytest.mark.parametrize("transport", ["auto", "torch"])
def test_real_processes(transport, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_TRANSPORT", transport)
    options = TWO | {"pipeline_schedule": "interleaved"}
    check(Stack, [text(8), text(8, seed=1)], 2, options, start=mw.launch, max_norm=0.1)


def test_each_rank_holds_its_own_stage_and_tied_weights_stay_equal():
    def train():
        cuts = ["blocks.1", "blocks.3"]
        model = mw.parallelize(Stack(), mine(text()), pipeline_stages=3, pipeline_cuts=cuts)
        with mw.trace() as trace:
            model.step(**mine(text()))
        torch.optim.AdamW(model.parameters()).step()
        held = [name for name, p in model.named_parameters() if p.to_local().numel()]
        senders = {event.group[0] for event in trace.events if event.kind == "recv"}
        modules = {".".join(name.split(".")[: 1 + ("blocks" in name)]) for name in held}
        return modules, model.data_shard, senders, model.head.weight.to_local().detach()

    modules, shards, senders, tied = zip(*mw.simulate(train, 3))
    assert modules == (
        {"embed", "blocks.0"},
        {"blocks.1", "blocks.2"},
        {"blocks.3", "embed", "unused"},
    )
    assert shards == ((0, 3), (1, 3), (2, 3))
    assert senders[2] == {0, 1}, "the embedding's output skips the middle stage"
    assert torch.equal(tied[0], tied[2])


def test_stages_with_norms_three_and_four_both_clip_by_five():
    class Terms(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)

        def forward(self, x):
            return (3 * self.a(x) + 4 * self.b(x)).mean()

    def train():
        model = mw.parallelize(Terms(), (torch.ones(1, 1),), pipeline_stages=2)
        model.step(torch.ones(1, 1))
        norm = model.clip_grad_norm_(1.0)
        return norm.item(), sum(p.grad.to_local().sum().item() for p in model.parameters())

    assert_close(mw.simulate(train, 4), [(5.0, 0.6)] * 2 + [(5.0, 0.8)] * 2)


@pytest.mark.parametrize("full_batch", [False, True])
def test_evaluation_gives_each_rank_its_own_rows(full_batch):
    def passed(batch):
        return batch if full_batch else mine(batch)

    def evaluate():
        options = TWO | {"full_batch": full_batch, "cluster": slow_devices(4)}
        model = mw.parallelize(Stack(dropout=0.5), passed(text()), **options).eval()
        with pytest.raises(RuntimeError, match=r"model\.step"):
            model(**passed(text()))
        with torch.no_grad():
            found, expected = model(**passed(text(7))), Stack().eval()(**text(7))
        assert_close(found, expected | passed({"logits": expected["logits"]}))

    mw.simulate(evaluate, 4)


def test_dropout_differs_between_micro_batches_and_steps_and_repeats_with_the_seed():
    def train(count):
        batch = {name: value.repeat(count, 1) for name, value in text(1).items()}
        options = {"pipeline_stages": 2, "grad_accumulation_step": count, "full_batch": True}
        model = mw.parallelize(Stack(dropout=0.5), batch, **options)
        losses = []
        for seed in (1, 2, 1):
            torch.manual_seed(seed)
            losses.append(model.step(**batch).item())
        return losses

    (one, other_rank), (two, _) = mw.simulate(train, 2, 1), mw.simulate(train, 2, 2)
    assert one == other_rank
    assert one[0] == one[2] != one[1]
    assert abs(two[0] - one[0]) > 1e-4


def test_master_weights_stay_float32():
    options = TWO | {"param_dtype": torch.bfloat16, "cluster": slow_devices(4)}
    found = mw.simulate(lambda: training(Stack, [text()], options), 4)[0]
    expected = training(Stack, [text()], None)
    torch.testing.assert_close(found[1], expected[1], rtol=0.02, atol=0.005)


def test_a_saved_plan_runs_again_and_is_refused_for_other_stages(tmp_path):
    path = str(tmp_path / "plan.json")
    saved = mw.plan(Stack(), text(), "cpu:2", strategy_ckpt_save_file=path, **TWO)
    loaded = check(Stack, [text()], 2, {"strategy_ckpt_load_file": path, "pipeline_stages": "auto"})
    assert (loaded.timeline, loaded.layouts) == (saved.timeline, saved.layouts)
    with pytest.raises(ValueError, match="stages=2"):
        mw.plan(Stack(), text(), "cpu:2", strategy_ckpt_load_file=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_stages": 3}, "must divide the 16 ranks"),
        ({"pipeline_stages": 16}, "cut into 10 at most"),
        ({"pipeline_cuts": ["block.2"]}, r"nearest are blocks\.2"),
        ({"pipeline_cuts": ["embed"]}, "leaves a stage empty"),
        ({"pipeline_cuts": ["blocks.1", "blocks.2"]}, "makes 3 chunks"),
        ({"mesh": mw.Mesh((4, 4), ("dp", "tp"))}, "stages as its first axis"),
        ({"layouts": {"*bias": mw.Mesh((2, 8), ("pp", "dp")).layout("pp")}}, "holds the stages"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        mw.plan(Stack(), text(), "cpu:16", **{"pipeline_stages": 2} | options)


def test_cuts_balance_the_cost():
    def cuts(vocabulary):
        with torch.device("meta"):
            model = llama(num_hidden_layers=4, hidden_size=256, vocab_size=vocabulary)
        return mw.plan(model, text(64), "cpu:2", pipeline_stages=2).pipeline_cuts

    assert cuts(64) == ("model.layers.2",)
    assert cuts(50_000) in [("model.norm",), ("lm_head",)]


def test_schedules_trade_memory_for_bubble():
    def plan(schedule, **options):
        options |= {"pipeline_stages": 2, "grad_accumulation_step": 8, "recompute": "none"}
        return mw.plan(Stack(8), text(512), slow_devices(2), pipeline_schedule=schedule, **options)

    gpipe, alternating, interleaved = map(plan, ("gpipe", "1f1b", "interleaved"))
    assert alternating.peak_bytes < gpipe.peak_bytes / 2
    assert 0 < interleaved.bubble_seconds < alternating.bubble_seconds
    assert len(alternating.timeline) == 2 * 2 * 8
    assert max(bar.end for bar in alternating.timeline) <= alternating.step_seconds
    with pytest.raises(ValueError, match="memory_limit"):
        plan("gpipe", memory_limit=alternating.peak_bytes)


def test_auto_takes_stages_for_a_slow_network_or_little_memory_and_not_otherwise():
    def cluster(bandwidth):
        table = slow_devices(2).to_dict()
        table["device"]["bandwidth"] = 1e10
        for link in table["links"].values():
            link["bandwidth"] = bandwidth
        return mw.Cluster(table)

    class Untied(Stack):
        def __init__(self):
            super().__init__(16)
            self.head = nn.Linear(8, 61)

    auto, batch = {"pipeline_stages": "auto"}, text(8, length=3)
    fast = mw.plan(Untied(), text(64), cluster(1e10), **auto)
    assert (fast.pipeline_stages, fast.micro_batches) == (1, 1)
    slow = check(Untied, [batch], 2, auto | {"cluster": cluster(2e5)})
    assert slow.pipeline_stages == 2 < slow.micro_batches
    tight = mw.plan(Untied(), text(64), cluster(1e10), memory_limit=fast.peak_bytes // 4, **auto)
    assert tight.micro_batches > 1


def test_the_models_own_checkpointing_and_frozen_first_stage():
    def build():
        torch.manual_seed(0)
        model = llama(use_cache=False)
        model.activation_checkpointing_enable()
        model.model.embed_tokens.requires_grad_(False)
        model.model.layers[0].requires_grad_(False)
        return model

    check(build, [text(4)], 2, {"pipeline_stages": 2, "grad_accumulation_step": 2})


def test_torchs_own_clipping_takes_the_norm_of_all_stages():
    def train():
        model = mw.parallelize(Stack(2), mine(text()), pipeline_stages=2)
        model.step(**mine(text()))
        expected = model.clip_grad_norm_(1e9)
        torch.testing.assert_close(nn.utils.clip_grad_norm_(model.parameters(), 0.1), expected)
        clipped = nn.utils.clip_grad_norm_(model.parameters(), 1e9, foreach=False)
        assert float(clipped) == pytest.approx(0.1, rel=1e-4)

    mw.simulate(train, 2)


def test_one_process_lowers_as_a_rank_of_a_later_stage():
    model = mw.parallelize(Stack(2), text(2), device_num=4, global_rank=3, **TWO)
    held = {name for name, p in model.named_parameters() if p._local.numel()}
    assert "blocks.1.3.weight" in held and "blocks.0.0.weight" not in held


def test_one_activation_and_one_gradient_cross_a_cut():
    def train():
        options = TWO | {"pipeline_cuts": ["model.layers.1"], "full_batch": True}
        model = mw.parallelize(llama(), text(6), **options)
        with mw.trace() as trace:
            model.step(**text(6))
        return [e.bytes for e in trace.events if e.kind == "recv" and "between" in e.op]

    assert mw.simulate(train, 2) == [[2 * 12 * 32 * 4] * 3] * 2
