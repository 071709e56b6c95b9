"""One program serves a range of rows and lengths, and pads only where that changes nothing."""

import gc
import random

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import meshwright as mw
from meshwright.program.executable import Executable
from meshwright.train.planned import program, programs
from tests.models import CASES, IGNORED, VOCABULARY, llama
from tests.parallel import assert_close, gradients_of, mesh_of

PADS = {"tokens": 0, "labels": IGNORED}


class Tagger(nn.Module):
    """Causal, so that padding is harmless unless `inside` or `shown` makes it otherwise."""

    def __init__(self, inside=lambda x: x, shown=lambda logits: logits):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)
        self.inside, self.shown = inside, shown

    def forward(self, tokens, labels, weight=1.0, count=1):
        x = self.inside(self.embed(tokens).cumsum(1))
        logits = self.head(x + self.down(self.up(x).tanh()))
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss * weight / count, "shown": self.shown(logits)}


def tagger(**functions):
    torch.manual_seed(0)
    return Tagger(**functions)


def tags(rows, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(11, (2, rows, length), generator=generator)
    return {"tokens": tokens, "labels": labels}


def joined(parts):
    """The ranks' batches as one, padded to the longest."""
    batch = {}
    for name in parts[0]:
        if not isinstance(parts[0][name], torch.Tensor):
            batch[name] = parts[0][name]
            continue
        longest = max(part[name].shape[1] for part in parts)
        value = IGNORED if name == "labels" else 0
        widths = [(0, longest - part[name].shape[1]) for part in parts]
        batch[name] = torch.cat([F.pad(p[name], w, value=value) for p, w in zip(parts, widths)])
    return batch


def expected(model, parts):
    output = model(**joined(parts))
    names, parameters = zip(*model.named_parameters())
    gradients = torch.autograd.grad(output["loss"], parameters, materialize_grads=True)
    return output["loss"].detach(), dict(zip(names, gradients))


def held_gradients(model):
    """Those of this rank's stage."""
    gradients = {name: p.grad for name, p in model.named_parameters()}
    here = {n: g for n, g in gradients.items() if not hasattr(g, "mesh") or mw.rank() in g.mesh}
    return {n: (g.full_tensor() if hasattr(g, "mesh") else g).clone() for n, g in here.items()}


def check_steps(build, calls, options=dict, **more):
    """Each call, a batch for each rank, gives one device's step. Returns rank 0's stats."""

    def train():
        model = mw.parallelize(build(), calls[0][mw.rank()], **options(), **more)
        found = []
        for parts in calls:
            loss = model.step(**parts[mw.rank()])
            found.append((loss, held_gradients(model)))
            model.zero_grad()
        return found, model.stats

    results, reference = mw.simulate(train, len(calls[0])), build()
    for step, parts in enumerate(calls):
        for found, _ in results:
            (loss, gradients), held = expected(reference, parts), found[step][1]
            assert held
            assert_close(found[step], (loss, {name: gradients[name] for name in held}))
    return results[0][1]


def megatron(columns=("up",), rows=("down",), ranks=2):
    mesh = mesh_of((ranks,))
    layouts = {f"*{name}.weight": mesh.layout("x", None) for name in columns}
    layouts |= {f"*{name}.weight": mesh.layout(None, "x") for name in rows}
    return {"layouts": layouts, "parallel_mode": "semi_auto_parallel"}


def by_position():
    mesh = mesh_of((2, 2))
    return {"layouts": {"up": mesh.layout("x", "y", None), "down.weight": mesh.layout(None, "y")}}


SETUPS = {
    "megatron": (3, lambda: megatron(ranks=3)),
    "positions": (4, by_position),
    "stages": (2, lambda: {"pipeline_stages": 2, "grad_accumulation_step": 3}),
    "recomputed": (2, lambda: {"recompute": "full", "grad_accumulation_step": 2}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_any_rows_and_lengths_give_one_devices_step(setup):
    (ranks, options), draw = SETUPS[setup], random.Random(setup)
    calls = [
        [tags(draw.randint(not rank, 4), draw.randint(2, 13), seed) for rank in range(ranks)]
        for seed in range(16)
    ]
    stats = check_steps(tagger, calls, options, pad_values=PADS, capture="always")
    assert stats.program_calls == len(calls) and stats.captures <= 8


def text(rows, length, seed, targets=None):
    batch = CASES["llama"].batch(rows, seed, length=length)
    if targets:
        batch["labels"] = CASES["llama"].batch(rows, seed + 1, length=targets)["labels"]
    return batch


def bart():
    half = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in half.items()}
    torch.manual_seed(0)
    config = hf.BartConfig(vocab_size=VOCABULARY, d_model=8, dropout=0.0, **sizes)
    return hf.BartForConditionalGeneration(config)


def test_a_causal_model_with_megatrons_layouts_needs_one_capture():
    def build():
        torch.manual_seed(0)
        return llama(num_hidden_layers=1)

    draw = random.Random(0)
    calls = [[text(2, draw.randint(5, 30), seed + rank) for rank in (0, 1)] for seed in range(5)]
    stats = check_steps(build, calls, lambda: megatron(["[qkv]_proj", "up_proj"], ["o_proj"]))
    assert (stats.captures, stats.eager_calls) == (1, 0)


def test_an_encoders_and_a_decoders_lengths_vary_separately_on_two_stages():
    draw = random.Random(1)
    calls = [
        [text(2, draw.randint(5, 30), seed + rank, draw.randint(5, 30)) for rank in (0, 1)]
        for seed in range(5)
    ]
    stats = check_steps(bart, calls, pipeline_stages=2, grad_accumulation_step=2)
    assert (stats.captures, stats.eager_calls) == (1, 0)


BRANCHES = {
    "equal": (lambda x: x * 2 if x.shape[1] == 37 else x, 2),
    "greater": (lambda x: x * 2 if x.shape[1] > 37 else x, 2),
    "parity": (lambda x: x * 2 if x.shape[1] % 2 else x, 2),
    "rows": (lambda x: x / len(x), 1),
    "scale": (lambda x: x * x.shape[1] ** -0.5, 1),
    "window": (lambda x: x - x[:, :37].sum(1, keepdim=True) / 40, 2),
    "read": (lambda x: x * 2 if torch.arange(x.shape[1]).max() > 36 else x, 2),
    "loop": (lambda x: x * sum(0.02 for _ in range(x.shape[1])), 5),
    "constant": (lambda x: x * torch.tensor([x.shape[1] / 40]), 5),
    "text": (lambda x: x * int(str(x.shape[1])[-1]) / 9, 5),
    "type": (lambda x: x * x.shape[1] / 40 if isinstance(x.shape[1], int) else x, 5),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_python_that_depends_on_a_size_is_right_on_both_sides(name):
    inside, most = BRANCHES[name]
    calls = [[tags(2, n, rank) for rank in (0, 1)] for n in (30, 36, 37, 38, 39, 35)]
    stats = check_steps(lambda: tagger(inside=inside), calls, megatron)
    assert stats.eager_calls == 0 and 1 <= stats.captures <= most


@pytest.mark.parametrize(("pays", "counts"), [(True, (2, 1)), (False, (5, 0))])
def test_a_plan_that_beats_eager_calls_serves_all_shapes_unasked(pays, counts, monkeypatch):
    monkeypatch.setattr("meshwright.train.choice._gain", lambda plan, _: 0.1 * pays)
    monkeypatch.setattr("meshwright.train.parallelize.calls_per_capture", lambda *_: 50)
    calls = [[tags(2, length, rank) for rank in range(2)] for length in range(4, 10)]
    stats = check_steps(tagger, calls)
    assert (stats.eager_calls, stats.captures) == counts


def test_a_new_shape_in_the_range_runs_no_python_and_no_solver(monkeypatch):
    def train():
        model = mw.parallelize(tagger(), tags(2, 5), **megatron())
        for length in (5, 6):
            model.step(**tags(2, length))
        mw.barrier()
        monkeypatch.setattr(program, "adapt_first", None)
        monkeypatch.setattr(programs.CaptureConfig, "capture", None)
        for length in range(7, 12):
            model.step(**tags(3, length))
        return model.stats.captures, model.stats.eager_calls

    assert mw.simulate(train, 2) == [(1, 0)] * 2


def test_numbers_that_change_at_every_step_share_a_program():
    numbers = [{"weight": 0.5 + step / 4, "count": 3 + step} for step in range(6)]
    calls = [[tags(2, 5, rank) | each for rank in (0, 1)] for each in numbers]
    stats = check_steps(tagger, calls, megatron)
    assert (stats.captures, stats.eager_calls) == (1, 0)


def test_a_range_ends_at_the_memory_limit():
    limit = mw.plan(tagger(), tags(4, 64), "cpu:2", **megatron()).peak_bytes

    def train():
        options = {"memory_limit": limit, "capture": "always", **megatron()}
        model = mw.parallelize(tagger(), tags(2, 8), **options)
        for length in (8, 9, 60, 30):
            model.step(**tags(2, length))
        captures = model.stats.captures
        with pytest.raises(mw.MemoryLimitError):
            model.step(**tags(2, 4000))
        model.step(**tags(2, 31))
        return captures, model.stats.captures

    assert mw.simulate(train, 2) == [(1, 1)] * 2


def outputs_of(build, parts, **options):
    def call():
        mine = parts[mw.rank()]
        model = mw.parallelize(build(), mine, pad_values=PADS, **megatron(), **options)
        output = model(**mine)["shown"]
        output.square().sum().backward()
        return output.detach(), gradients_of(model), model.stats.program_calls

    results, reference = mw.simulate(call, 2), build()
    outputs = [reference(**part)["shown"] for part in parts]
    (sum(output.square().sum() for output in outputs) / 2).backward()
    for (found, gradients, _), output in zip(results, outputs):
        assert_close((found, gradients), (output.detach(), gradients_of(reference)))
    return results[0][2]


RAGGED = [tags(2, 6), tags(3, 4, seed=1)]
SHOWN = {
    "shifted": lambda logits: logits[:, :-1].log_softmax(-1),
    "maps": lambda logits: (logits @ logits.mT / 20).tril(),
    "flattened": lambda logits: logits.flatten(0, 1),
}


@pytest.mark.parametrize("name", SHOWN)
def test_outputs_come_back_with_the_ranks_own_lengths(name):
    assert outputs_of(lambda: tagger(shown=SHOWN[name]), RAGGED) == 1


@pytest.mark.parametrize(
    "functions",
    [
        {"shown": lambda logits: logits[:, -1:]},
        {"inside": lambda x: x - x.mean(1, keepdim=True)},
        {"inside": lambda x: x * 2 if x.shape[1] == 4 else x},
    ],
)
def test_padding_that_a_result_would_read_makes_the_call_eager(functions):
    assert outputs_of(lambda: tagger(**functions), RAGGED) == 0


def test_forced_padding_gives_the_global_loss_but_shows_no_padded_position():
    def build():
        return tagger(inside=lambda x: x.flip(1), shown=lambda logits: logits[:, -1])

    def train():
        mine = RAGGED[mw.rank()]
        model = mw.parallelize(build(), mine, pad_values=PADS, capture="always")
        with pytest.raises(ValueError, match=r"aten.flip.* \(.*test_ranges.py:\d+\) reads it"):
            model(**mine)
        return model.step(**mine), gradients_of(model)

    for found in mw.simulate(train, 2):
        assert_close(found, expected(build(), RAGGED))


def test_hugging_face_outputs_have_each_ranks_own_lengths_on_two_stages():
    def build():
        torch.manual_seed(0)
        return llama(attn_implementation="eager")

    parts = [text(2, 9, seed=0), text(1, 6, seed=1)]

    def evaluate(model, mine):
        inputs = {name: mine[name] for name in ("input_ids", "attention_mask")}
        with torch.no_grad():
            maps = model(**inputs, output_attentions=True)
            last = model(**inputs, logits_to_keep=1)
        return maps.logits, maps.attentions, last.logits

    def call():
        model = mw.parallelize(build(), parts[mw.rank()], pipeline_stages=2)
        return evaluate(model, parts[mw.rank()]), model.stats.program_calls

    for (found, program_calls), part in zip(mw.simulate(call, 2), parts):
        assert_close(found, evaluate(build(), part))
        assert program_calls == 1


def test_a_shapes_bits_do_not_depend_on_the_shape_that_built_the_range():
    def train(lengths):
        model = mw.parallelize(tagger(inside=nn.Dropout()), tags(2, lengths[0]), **megatron())
        for length in lengths:
            model.zero_grad()
            torch.manual_seed(length)
            loss = model.step(**tags(2, length, mw.rank()))
        return loss, gradients_of(model)

    first, *others = (mw.simulate(train, 2, lengths) for lengths in ([9], [5, 9], [4, 8, 9]))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_memory_stops_growing_with_the_number_of_shapes(monkeypatch):
    monkeypatch.setattr(programs, "MAX_BOUND", 4)

    def train():
        model, alive = mw.parallelize(tagger(), tags(2, 5), capture="always"), []
        for length in range(5, 35):
            model.step(**tags(2, length))
            if length in (14, 34):
                alive.append(sum(type(each) is Executable for each in gc.get_objects()))
        return alive

    ((early, late),) = mw.simulate(train, 1)
    assert late <= early


def test_features_that_differ_between_ranks_are_not_padded():
    def call():
        features = torch.ones(2, 3, 8 - mw.rank())
        model = mw.parallelize(
            nn.Linear(8, 2),
            {"input": torch.ones(2, 3, 8)},
            loss_fn=lambda output, input: output.sum(),
            pad_values={"input": 0},
            capture="always",
        )
        with pytest.raises(ValueError, match=r"'input' must have the same shape.*\[7, 8\]"):
            model.step(input=features)

    mw.simulate(call, 2)


def test_pad_values_fit_inputs_however_they_are_passed():
    def train(pads):
        mine = tuple(RAGGED[mw.rank()].values())
        return mw.parallelize(tagger(), mine, pad_values=pads, capture="always").step(*mine)

    for loss in mw.simulate(train, 2, PADS):
        assert_close(loss, expected(tagger(), RAGGED)[0])


def test_a_misspelt_key_of_pad_values_is_refused():
    def train():
        with pytest.raises(TypeError, match=r"pad_values 'lables'.*Did you mean 'labels'"):
            mw.parallelize(tagger(), RAGGED[mw.rank()], pad_values={"tokens": 0, "lables": -100})

    mw.simulate(train, 2)
