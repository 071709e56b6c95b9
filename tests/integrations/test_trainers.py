"""The real trainers on two real ranks, against the same script on one plain process."""

import warnings
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
import trl
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from trl.kernels import ChunkedLogProbFunction

import meshwright as mw
from meshwright.integrations.last_batch import leave_out_repeated_rows
from meshwright.integrations.modes import without_plan
from meshwright.integrations.trl import plain_head
from meshwright.train.updates import PARALLELISED
from tests.integrations import scripts
from tests.integrations.pages import run_examples
from tests.models import CASES
from tests.parallel import assert_close

SHARDED = {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}
LINE = mw.Mesh((2,), ("tp",))
COLUMNS, ROWS = LINE.layout("tp", None), LINE.layout(None, "tp")
OPTIONS = {
    "default": {},
    "sharded": {"parallel_mode": "auto_parallel", **SHARDED},
    "data": {"parallel_mode": "data_parallel", **SHARDED},
    "tensor": {
        "mesh": LINE,
        "layouts": {"*gate_proj.weight": COLUMNS, "*up_proj.weight": COLUMNS}
        | {"*down_proj.weight": ROWS},
    },
    "stages": {"pipeline_stages": 2},
}
# For each script, the options that it runs with.
RUNS = {
    "causal": ["data"],
    "sampling": ["data"],
    "classification": ["data"],
    "translation": ["data"],
    "resumable": ["stages"],
    "plain_module": ["stages"],
    "sft": ["default", "sharded"],
    "packed": ["data"],
    "sft_lora": ["data"],
    "dpo_synced": ["data"],
    "reward": ["data"],
    "grpo": ["data"],
    "accelerate": ["data"],
}
MORE_RUNS = {
    "causal": ["default", "tensor"],
    "resumable": ["sharded"],
    "sampling": ["stages"],
    "classification": ["default", "stages"],
    "own_loss": ["sharded"],
    "translation": ["sharded"],
    "plain_module": ["sharded"],
    "sft": ["tensor"],
    "sft_lora": ["sharded"],
    "dpo": ["default", "sharded", "tensor"],
    "dpo_lora": ["sharded"],
    "reward": ["sharded", "tensor"],
    "grpo": ["sharded", "tensor"],
    "accelerate": ["default", "sharded", "tensor"],
}


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def run_trainers(root, runs):
    """Each run's outcome, and for those that save checkpoints, a resumed run's."""
    warnings.filterwarnings("error", "(?i).*(results (may )?differ|Every rank computes)")
    results = {}
    for script, names in runs.items():
        for name in names:
            folder, make = str(root / f"{script}-{name}"), getattr(scripts, script)
            trainer = mw.parallelize_trainer(make(folder), **OPTIONS[name])
            results[script, name] = scripts.outcome(trainer, folder)
            is_cut = any(isinstance(p, mw.ShardedTensor) for p in trainer.model.parameters())
            assert is_cut or name == "default"
            if trainer.args.save_strategy != "no":
                trainer = mw.parallelize_trainer(make(f"{folder}-again"), **OPTIONS[name])
                resumed = scripts.outcome(trainer, f"{folder}-again", f"{folder}/checkpoint-2")
                results[script, f"{name}, resumed"] = resumed
    return results


def run_other_ways(root):
    """A model that was parallelised first, and one that is on `meta` until training starts."""
    model = mw.parallelize(CASES["llama"].build(), **OPTIONS["data"])
    first = scripts.outcome(scripts.causal(str(root / "first"), model=model), root / "first")
    with torch.device("meta"):
        blank = CASES["llama"].build()
    kind = mw.parallelize_trainer(hf.Trainer, weights=root / "start", **OPTIONS["data"])
    trainer = scripts.causal(str(root / "meta"), kind, blank)
    found = {
        ("causal", "first"): first,
        ("causal", "meta"): scripts.outcome(trainer, root / "meta"),
    }
    with torch.device("meta"):
        blank = CASES["llama"].build()
    trainer = scripts.causal(str(root / "late"), model=blank)
    mw.parallelize_trainer(trainer, weights=root / "start", **OPTIONS["data"])
    return found | {("causal", "late"): scripts.outcome(trainer, root / "late")}


def accelerate_loop(folder, options=None, resume=None):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    batch, model = CASES["llama"].batch(16), CASES["llama"].build()
    rows = [dict(zip(batch, row)) for row in zip(*batch.values())]
    loader = torch.utils.data.DataLoader(rows, scripts.ROWS // accelerator.num_processes)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if options is not None:
        model = mw.parallelize(model, next(iter(loader)), **options)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if resume:
        accelerator.load_state(resume)
    seen = []
    for epoch in range(bool(resume), 2):
        for batch in loader:
            with accelerator.accumulate(model):
                output = model(**batch)
                accelerator.backward(output.loss)
                if accelerator.sync_gradients:
                    seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                optimizer.zero_grad()
            seen.append(accelerator.gather_for_metrics(output.logits.detach()))
        if epoch == 0:
            accelerator.save_state(f"{folder}/state")
    accelerator.save_model(model, folder)
    accelerator.unwrap_model(model).save_pretrained(
        f"{folder}/pretrained",
        is_main_process=accelerator.is_main_process,
        state_dict=accelerator.get_state_dict(model),
    )
    accelerator.wait_for_everyone()
    files = (f"{folder}/model.safetensors", f"{folder}/pretrained/model.safetensors")
    return seen[-6:], *map(load_file, files)


def run_everything(root, runs, loop_options):
    trainers = run_trainers(root, runs) | run_other_ways(root)
    loops = [accelerate_loop(root / f"loop-{name}", OPTIONS[name]) for name in loop_options]
    for saved in (loop_options[-1], "one"):
        loops.append(accelerate_loop(root / "again", OPTIONS["data"], root / f"loop-{saved}/state"))
    return trainers, loops


def run_the_rest(root):
    for page in ("accelerate.md", "trainer.md"):
        run_examples(page, root)
    with pytest.raises(ValueError, match="use_cpu=True"):
        mw.parallelize_trainer(scripts.causal(str(root), use_cpu=False))
    trainer = scripts.dpo(str(root), loss_type=["sigmoid", "sft"])
    with pytest.warns(UserWarning, match="loss_type='sft'"):
        mw.parallelize_trainer(trainer, **OPTIONS["data"])
    trainer.train_dataset = trainer.train_dataset.select(range(9))
    warnings.filterwarnings("ignore", "TRL takes loss_type")
    with pytest.warns(UserWarning, match="1 of 4 rows.*dataloader_drop_last"):
        trainer.train()
    assert isinstance(trainer.ref_model.lm_head.weight, mw.ShardedTensor)
    # A reference model that is too large is sharded before the constructor can move it.
    with mock.patch("trl.DPOTrainer", mw.parallelize_trainer(trl.DPOTrainer, memory_limit=10**5)):
        trainer = scripts.dpo(str(root))
    assert all(PARALLELISED in vars(each) for each in trainer.ref_model.parameters())


@pytest.mark.timeout(900)
@pytest.mark.parametrize("runs", [RUNS, pytest.param(MORE_RUNS, marks=pytest.mark.slow)])
def test_two_ranks_log_and_save_what_one_process_does(tmp_path, subtests, runs):
    CASES["llama"].build().save_pretrained(tmp_path / "start")
    runs, expected = dict(runs), {}
    loop_options = runs.pop("accelerate")
    for script in runs:
        folder = str(tmp_path / script)
        expected[script] = scripts.outcome(getattr(scripts, script)(folder), folder)
    loop = accelerate_loop(tmp_path / "loop-one")

    def work():
        results = run_everything(tmp_path, runs, loop_options)
        run_the_rest(tmp_path)
        return results

    trainers, loops = mw.launch(work, 2)[0]
    for (script, name), found in trainers.items():
        with subtests.test(f"{script}: {name}"):
            assert all(value for key, value in found[0].items() if "grad_norm" in key)
            assert_close(found, expected[script])
    for index, found in enumerate(loops):
        with subtests.test(f"accelerate {index}"):
            assert_close(found, loop)
    with subtests.test("the plain libraries take over"):
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / f"sft-{runs['sft'][0]}")
        adapter = tmp_path / f"sft_lora-{runs['sft_lora'][0]}"
        peft.PeftModel.from_pretrained(CASES["llama"].build(), adapter)
        folder = str(tmp_path / "plain")
        checkpoint = tmp_path / f"resumable-{runs['resumable'][0]}/checkpoint-2"
        resumed = scripts.outcome(scripts.resumable(folder), folder, str(checkpoint))
        assert_close(resumed, expected["resumable"])


def test_the_plain_head_is_trls_fused_one():
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in [(40, 8), (5, 8), (5,)]]
    wanted = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    arguments = *tensors, torch.randint(5, (40,)), 0.7, 4, 3.0, 1.5, wanted

    def outcome(head):
        outputs = head(*arguments)
        return outputs, torch.autograd.grad((outputs[0] + outputs[1]).sum(), tensors)

    assert_close(outcome(plain_head), outcome(ChunkedLogProbFunction.apply))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"auto_find_batch_size": True}, {}, "auto_find_batch_size"),
        ({"optim": "paged_adamw_8bit"}, {}, "paged_adamw_8bit .* bitsandbytes"),
        ({"optim": "lomo"}, {}, "lomo"),
        ({"label_smoothing_factor": 0.1}, {"pipeline_stages": 2}, "pipeline_stages needs"),
        ({}, {"full_batch": True}, "full_batch"),
        ({}, {"pipline_stages": 2}, "pipeline_stages"),
    ],
)
def test_settings_are_refused_by_name(tmp_path, changes, options, message):
    trainer = scripts.causal(str(tmp_path), **changes)
    with pytest.raises(ValueError, match=message):
        mw.parallelize_trainer(trainer, **options)
    assert type(trainer) is hf.Trainer


def test_a_named_mode_that_cannot_be_planned_is_reported(tmp_path):
    trainer = scripts.causal(str(tmp_path))
    mw.parallelize_trainer(trainer, parallel_mode="auto_parallel")
    trainer.compute_loss = lambda model, inputs, **_: model.lm_head.weight.sum()
    with pytest.warns(UserWarning, match="data_parallel mode, not auto_parallel"):
        trainer._parallelize(trainer.get_train_dataloader)


def test_repeated_rows_lose_their_shifted_labels_too(tmp_path):
    trainer = scripts.causal(str(tmp_path))
    loader = mock.Mock(total_batch_size=4)
    state = mock.Mock(end_of_dataloader=True, remainder=1, active_dataloader=loader)

    def run():
        batch = {name: torch.ones(2, 1, dtype=torch.long) for name in ("labels", "shift_labels")}
        leave_out_repeated_rows(trainer, batch)
        return batch["shift_labels"].flatten().tolist()

    with mock.patch.object(trainer.accelerator, "gradient_state", state):
        assert mw.simulate(run, 2) == [[1, -100], [-100, -100]]


def test_compile_keeps_the_chosen_data_mode_unsharded():
    model, cpu = torch.nn.Linear(2, 2), torch.device("cpu")
    assert without_plan(mw.ParallelContext(), model, cpu).enable_parallel_optimizer
    assert not without_plan(mw.ParallelContext(compile=True), model, cpu).enable_parallel_optimizer


def test_rivals_and_strangers_are_refused_by_name(tmp_path):
    trainer = scripts.causal(str(tmp_path))
    trainer.model.quantization_method = "bitsandbytes"
    with pytest.raises(ValueError, match=r"bitsandbytes.*QLoRA"):
        mw.parallelize_trainer(trainer)
    trainer.args.deepspeed = "zero.json"
    with pytest.raises(ValueError, match="DeepSpeed"):
        mw.parallelize_trainer(trainer)
    with pytest.raises(TypeError, match="LlamaForCausalLM"):
        mw.parallelize_trainer(trainer.model)
