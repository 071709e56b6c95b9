"""The usual ways to save write the whole model."""

import io
import subprocess
import sys
import types

import peft
import pytest
import torch
import transformers as hf

import meshwright as mw
from meshwright.checkpoint.gathering import cut_optimizer_state, gathered_optimizer_state
from meshwright.integrations import patches
from meshwright.integrations.placing import parallelize_onto
from tests.models import CASES
from tests.parallel import assert_close, mine

SHARDED = {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}
DATA = {"parallel_mode": "data_parallel", **SHARDED}
STAGES = {"pipeline_stages": 2}
BATCH = CASES["llama"].batch(4)


def with_adapter():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(CASES["llama"].build(), config)


@pytest.mark.parametrize(("name", "options"), [("llama", STAGES), ("mixtral", DATA)])
def test_save_pretrained_writes_the_whole_model(tmp_path, name, options):
    def save():
        model = mw.parallelize(CASES[name].build(), mine(BATCH), **options)
        model.save_pretrained(tmp_path)
        return hf.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()

    for loaded in mw.simulate(save, 2):
        assert_close(loaded, CASES[name].build().state_dict())


@pytest.mark.parametrize("save", [mw.export, lambda model, to: model.save_pretrained(to)])
def test_an_adapter_is_saved_without_its_base(tmp_path, save):
    mw.simulate(lambda: save(mw.parallelize(with_adapter(), **DATA), tmp_path), 2)
    loaded = peft.PeftModel.from_pretrained(CASES["llama"].build(), tmp_path)
    assert_close(loaded(**BATCH).logits, with_adapter()(**BATCH).logits)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_merged_adapter_is_saved(tmp_path):
    def save():
        mw.parallelize(with_adapter(), **DATA).merge_and_unload().save_pretrained(tmp_path)

    mw.simulate(save, 2)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded(**BATCH).logits, with_adapter()(**BATCH).logits)


@pytest.mark.parametrize("options", [DATA, STAGES])
def test_torch_save_writes_whole_plain_tensors(options):
    def save():
        model, file = mw.parallelize(CASES["llama"].build(), mine(BATCH), **options), io.BytesIO()
        torch.save(model.state_dict(), file)
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        model.load_state_dict(state)
        return state

    for state in mw.simulate(save, 2):
        assert_close(state, CASES["llama"].build().state_dict())


@pytest.mark.parametrize(
    ("build", "save"),
    [
        (CASES["llama"].build, lambda model, to: model.save_pretrained(to)),
        (with_adapter, lambda model, to: model.save_pretrained(to)),
        (CASES["llama"].build, lambda model, to: torch.save(model.state_dict(), to / "model.pt")),
    ],
)
def test_one_rank_alone_is_told_that_all_must_save(tmp_path, build, save):
    def alone():
        model = mw.parallelize(build(), **DATA)
        with pytest.raises(
            mw.CollectiveError, match="barrier" if mw.rank() else "Every rank must call"
        ):
            mw.barrier() if mw.rank() else save(model, tmp_path)

    mw.simulate(alone, 2)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
@pytest.mark.parametrize("options", [DATA, STAGES])
def test_an_optimizers_state_goes_to_one_device_and_back(kind, options):
    def train():
        model = mw.parallelize(CASES["llama"].build(), mine(BATCH), **options)
        optimizer = kind(model.parameters())
        model.step(**mine(BATCH))
        optimizer.step()
        state = gathered_optimizer_state(optimizer, "a test", wanted=True)
        optimizer = kind(model.parameters())
        optimizer.load_state_dict(cut_optimizer_state(optimizer, state))
        optimizer.step()
        return gathered_optimizer_state(optimizer, "a test", wanted=mw.rank() == 0)

    reference = CASES["llama"].build()
    optimizer = kind(reference.parameters())
    reference(**BATCH).loss.backward()
    optimizer.step()
    optimizer.step()
    first, second = mw.simulate(train, 2)
    assert_close(first["state"], optimizer.state_dict()["state"])
    assert second is None


def test_a_large_model_reaches_the_device_only_as_shards(monkeypatch):
    cluster = mw.Cluster.parse("cpu:2").to_dict()
    cluster["device"]["memory"] = sum(each.nbytes for each in CASES["llama"].build().parameters())
    # Not on each rank: they would undo their patches in any order, and one would stay.
    monkeypatch.setattr(mw.Cluster, "detect", lambda kind: mw.Cluster(cluster))

    def place():
        model, context = CASES["llama"].build(seed=mw.rank()), mw.ParallelContext(**SHARDED)
        model.to = (seen := []).append
        device = torch.device("cpu")
        parallel = parallelize_onto(device, model, mine(BATCH), context, cluster="cpu:2")
        assert parallel.context == context
        return seen, mw.full_state_dict(parallel), parallel.step(**mine(BATCH))

    reference = CASES["llama"].build()
    for moves, state, loss in mw.simulate(place, 2):
        assert not moves
        assert_close((state, loss), (reference.state_dict(), reference(**BATCH).loss))


def test_libraries_are_patched_when_imported_and_never_imported_for_that():
    code = """
import sys, torch, meshwright as mw
mw.parallelize(torch.nn.Linear(2, 2), parallel_mode="data_parallel"), mw.parallelize_trainer
mw.LightningStrategy
assert not {"transformers", "accelerate", "peft", "trl", "lightning"} & sys.modules.keys()
from accelerate import Accelerator
assert "meshwright" in Accelerator.prepare.__code__.co_filename
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_first_capture_sees_the_patched_library(monkeypatch):
    library = types.ModuleType("transformers.integrations.moe")
    library._weighted_sum = lambda rows, **options: rows.sum()
    patches.install()
    monkeypatch.setitem(sys.modules, library.__name__, library)
    monkeypatch.setattr(patches, "_installed", patches._installed - {library.__name__})

    class Summing(torch.nn.Linear):
        def forward(self, x):
            return library._weighted_sum(super().forward(x))

    x = torch.ones(2, 2)
    model = mw.parallelize(Summing(2, 2), (x,))
    model.step(x)
    assert (model.stats.program_calls, model.stats.captures) == (1, 0)


def test_an_adapter_over_max_file_size_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="over max_file_size=100, since peft"):
        mw.export(with_adapter(), tmp_path, max_file_size=100)
    with pytest.raises(ValueError, match="lots"):
        mw.export(with_adapter(), tmp_path, max_file_size="lots")
