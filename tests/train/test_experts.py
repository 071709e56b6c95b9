"""Tokens travel to their experts' ranks, and the result is one device's."""

import warnings
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn

import meshwright as mw
from tests.models import CASES, VOCABULARY, Case, one_device, share
from tests.parallel import assert_close, check_step, gradients_of, mine

TEXT = CASES["mixtral"].batch
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 24}
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
ROUTED = SMALL | {"num_experts_per_tok": 2, "output_router_logits": True}


def deepseek():
    sizes = {"kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8, "moe_intermediate_size": 16}
    sizes |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "num_key_value_heads": 4}
    routing = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    return hf.DeepseekV3Config(**SMALL | sizes, **routing, first_k_dense_replace=0)


CONFIGS = {
    "mixtral": lambda: hf.MixtralConfig(**ROUTED, num_local_experts=4, router_aux_loss_coef=0.5),
    "qwen3": lambda: hf.Qwen3MoeConfig(**ROUTED, num_experts=8, moe_intermediate_size=16),
    "olmoe": lambda: hf.OlmoeConfig(**ROUTED, num_experts=5, eos_token_id=2),
    "deepseek": deepseek,
    "gpt-oss": lambda: hf.GptOssConfig(**ROUTED, num_local_experts=4, head_dim=8),
}


def pretrained_like(name):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name]())
    for key, tensor in model.state_dict().items():
        if "bias" in key:  # these start as zeros
            tensor.normal_(std=0.1)
    return model


def routing_words(plan):
    (words,) = {w for name, w in plan._decisions.items() if "meshwright.expert" in name}
    return [word.split()[1] if " " in word else word for word in words]


@pytest.mark.parametrize(
    ("name", "ranks", "degrees", "words"),
    [
        ("mixtral", 3, "dp=3,ep=3", ["sent"]),  # the last rank has no expert
        ("qwen3", 4, "dp=4,ep=2", ["rows", "sent"]),
        ("olmoe", 2, "dp=2,ep=2", ["sent"]),
        ("deepseek", 2, "dp=2,ep=2", ["sent"]),
        ("gpt-oss", 2, "dp=2,ep=2", ["sent"]),
        ("gpt-oss", 2, "tp=2", ["width"]),
    ],
)
def test_models_train_as_one_device_does(name, ranks, degrees, words):
    plan = check_step(partial(pretrained_like, name), TEXT(3), ranks, degrees=degrees)
    assert routing_words(plan) == words


class Layer(nn.Module):
    """Experts written by hand. The scores pick two for a token, and `style` is how it gets back."""

    def __init__(self, style="copy", experts=8, width=64):
        super().__init__()
        self.style, self.before = style, nn.Linear(width, width)
        self.gate, self.up = (nn.Parameter(torch.randn(experts, width, 16) / 8) for _ in range(2))
        self.down = nn.Parameter(torch.randn(experts, 16, width) / 4)

    def forward(self, x, scores):
        x, ids = self.before(x), scores.topk(2).indices.flatten()
        order = ids.argsort()
        counts = ids.new_zeros(len(self.up)).scatter_add(0, ids, torch.ones_like(ids))
        product = partial(torch._grouped_mm, offs=counts.cumsum(0).int())
        rows = x[order // 2]
        hidden = product(rows, self.gate).sigmoid() * product(rows, self.up)
        rows = product(hidden.cumsum(0) / 20 if self.style == "in order" else hidden, self.down)
        if self.style == "add":
            return x.index_add(0, order // 2, rows).square().mean()
        if self.style == "gather":
            rows = rows[order.argsort()]
        else:
            rows = torch.empty_like(rows).index_copy(0, order, rows)
        return (x + rows.view(len(x), 2, -1).sum(1)).square().mean()


def layer(*args):
    return Case(partial(Layer, *args), None).build


def tokens(count, experts=8):
    generator = torch.Generator().manual_seed(count)
    scores = torch.rand(count, 8, generator=generator) * (torch.arange(8) >= 8 - experts)
    return {"x": torch.randn(count, 64, generator=generator), "scores": scores}


@pytest.mark.parametrize("style", ["copy", "gather", "add"])
@pytest.mark.parametrize("degrees", ["dp=3,ep=3", "tp=3"])
def test_other_ways_to_sort_are_recognised(style, degrees):
    assert routing_words(check_step(layer(style), tokens(7), 3, degrees=degrees))


def test_an_op_that_depends_on_the_sorted_order_keeps_it():
    plan = check_step(layer("in order"), tokens(7), 2, degrees="dp=2,ep=2")
    assert not any("meshwright.route" in name for name in plan._decisions)


def test_micro_batches_take_a_sort_whose_order_is_shown_not_to_matter():
    options = {"grad_accumulation_step": 2, "enable_alltoall": False}
    check_step(layer("add"), tokens(7), 1, **options)
    with pytest.raises(ValueError, match=r"sort.*mixes the rows"):
        mw.plan(layer("in order")(), tokens(7), "cpu:1", **options)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_routing_that_outgrows_the_memory_limit_is_named(micro_batches):
    options = {"degrees": "dp=2,ep=2", "grad_accumulation_step": micro_batches, "recompute": "none"}

    def planned(limit=None):
        return mw.parallelize(layer()(), mine(tokens(512)), memory_limit=limit, **options)

    def run():
        model = planned(int(1.03 * planned().plan.peak_bytes))
        model.step(**mine(tokens(512)))
        mw.barrier()
        assert not caught
        model.step(**mine(tokens(512, experts=2)))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mw.simulate(run, 2)
    (message,) = (str(each.message) for each in caught)
    assert "rank 1" in message and "2.0 times" in message and "memory_limit" in message


def test_one_program_serves_any_routing_and_any_number_of_tokens():
    batches = [tokens(9), tokens(9, experts=2), tokens(13, experts=3), tokens(22), tokens(2)]

    def train():
        model = mw.parallelize(layer()(), mine(batches[0]), degrees="dp=4,ep=4", capture="always")
        for batch in batches:
            model.zero_grad()
            found = model.step(**mine(batch)), gradients_of(model)
            assert_close(found, one_device(reference, batch))

    reference = layer()()
    mw.simulate(train, 4)


@pytest.mark.parametrize("ranks", [4, 8])
def test_a_rank_receives_one_copy_of_a_token_for_each_of_its_experts(ranks):
    batch = tokens(32 * ranks)

    def train():
        model = mw.parallelize(layer()(), mine(batch), degrees={"dp": ranks, "ep": ranks})
        with mw.trace() as trace:
            model.step(**mine(batch))
        return [event for event in trace.events if "before" not in event.op]

    owners = batch["scores"].topk(2).indices // (8 // ranks)
    homes = torch.arange(ranks).repeat_interleave(32)[:, None]
    for rank, events in enumerate(mw.simulate(train, ranks)):
        arriving = ((owners == rank) & (homes != rank)).sum()
        returning = ((owners != rank) & (homes == rank)).sum()
        least = 2 * (arriving + returning) * 64 * 4  # forward and backward
        assert least <= sum(event.bytes for event in events) <= 1.1 * least


def test_the_search_chooses_it_and_can_do_without_an_all_to_all():
    with torch.device("meta"):
        model = Layer(experts=64, width=4096)
        batch = {"x": torch.empty(512, 4096), "scores": torch.empty(512, 64)}
    assert routing_words(mw.plan(model, batch, "cpu:2")) == ["sent"]
    plan = check_step(layer(), tokens(7), 2, enable_alltoall=False)
    assert not any("meshwright.route" in name for name in plan._decisions)
    with pytest.raises(ValueError, match="needs enable_alltoall"):
        mw.ParallelContext(degrees="dp=2,ep=2", enable_alltoall=False)


@pytest.mark.parametrize("masked", [False, True])
def test_each_micro_batch_has_its_own_balancing_loss(masked):
    """Beside a mean over the whole batch's labels, or a sum over `num_items_in_batch`."""
    batch, reference = TEXT(5), pretrained_like("mixtral")
    count = (batch["labels"][:, 1:] >= 0).sum()
    extra = {"num_items_in_batch": count} if masked else {}
    if not masked:
        del batch["attention_mask"]
    loss = 0
    for part in (share(batch, index, 2) for index in range(2)):
        output = reference(**part, num_items_in_batch=count)
        loss = loss + output.loss + 0.5 * output.aux_loss * (len(part["labels"]) / 5 - 1)
    loss.backward()

    def train():
        options = {"grad_accumulation_step": 2, "degrees": "dp=2,ep=2", "full_batch": True}
        model = mw.parallelize(pretrained_like("mixtral"), batch | extra, **options)
        return model.step(**batch, **extra), gradients_of(model)

    with pytest.warns(UserWarning, match="balancing loss.*for each micro-batch"):
        found = mw.simulate(train, 2)[0]
    assert_close(found, (loss.detach(), gradients_of(reference)))


def test_micro_batches_that_nobody_asked_for_leave_a_balancing_loss_alone():
    with warnings.catch_warnings(action="error"):
        plan = mw.plan(pretrained_like("mixtral"), TEXT(4), "cpu:2", degrees="pp=2")
    assert plan.micro_batches == 1


def test_a_batch_that_transformers_sums_in_chunks_is_planned_whole():
    with torch.device("meta"):
        model = hf.MixtralForCausalLM(hf.MixtralConfig(num_hidden_layers=1))
        ids = torch.zeros(16, 4096, dtype=torch.int64)
    options = {"degrees": "dp=8,ep=8", "grad_accumulation_step": 2}
    plan = mw.plan(model, {"input_ids": ids, "labels": ids}, "h100:1x8", **options)
    assert plan.micro_batches == 2 and routing_words(plan) == ["sent"]
