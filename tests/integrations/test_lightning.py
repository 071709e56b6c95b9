"""Lightning on two real ranks, against its own run on one process."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import meshwright as mw
from tests.integrations.pages import run_examples
from tests.models import CASES
from tests.parallel import assert_close

SHARDED = {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}
PLANNED = {"parallel_mode": "auto_parallel", **SHARDED}
LINE = mw.Mesh((2,), ("tp",))
TENSOR = {"mesh": LINE, "layouts": {"*up_proj.weight": LINE.layout("tp", None)}}


class Model(lightning.LightningModule):
    """Its rows have different numbers of labels, and it uses a parameter of its own."""

    def __init__(self):
        super().__init__()
        self.llama = CASES["llama"].build()
        self.temperature = torch.nn.Parameter(torch.ones(61))

    def forward(self, batch):
        return self.llama(batch["input_ids"], batch["attention_mask"]).logits * self.temperature

    def training_step(self, batch, index):
        logits, labels = self(batch)[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
        loss = torch.nn.functional.cross_entropy(logits, labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("size", self(batch).square().mean(), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, index):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        loss = self(batch).square().mean()
        self.manual_backward(loss)
        self.optimizers().step()
        self.optimizers().zero_grad()
        self.log("loss", loss)


def run(folder, options=None, resume=None, kind=Model):
    ranks, batch = mw.world_size(), CASES["llama"].batch(16)
    rows = [dict(zip(batch, row)) for row in zip(*batch.values())]
    # Unshuffled, each step's rows are the same on any number of ranks.
    loader = torch.utils.data.DataLoader(rows[mw.rank() :: ranks], 4 // ranks)

    def trainer(**more):
        strategy = "auto" if options is None else mw.LightningStrategy(**options)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        more |= {"use_distributed_sampler": False, "default_root_dir": folder}
        return lightning.Trainer(
            accelerator="cpu", devices=ranks, strategy=strategy, **quiet, **more
        )

    automatic = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5} if kind is Model else {}
    saver, model = ModelCheckpoint(folder, "{epoch}", save_top_k=-1), kind()
    fitter = trainer(max_epochs=2, callbacks=[saver], **automatic)
    fitter.fit(model, loader, loader, ckpt_path=resume)
    assert "loss" in fitter.callback_metrics
    is_cut = any(isinstance(each, mw.ShardedTensor) for each in model.parameters())
    assert is_cut == bool(options)
    sizes = [
        fitter.validate(model, loader, verbose=False),
        trainer().test(model, loader, verbose=False),
    ]
    first_row = fitter.predict(model, loader, ckpt_path=folder / "epoch=1.ckpt")[0][0]
    return sizes, first_row, kind.load_from_checkpoint(folder / "epoch=1.ckpt").state_dict()


def run_everything(root, choices):
    run_examples("lightning.md", root)
    results = [run(root / str(n), options) for n, options in enumerate(choices)]
    results.append(run(root / "resumed", SHARDED, root / "one/epoch=0.ckpt"))
    return results, run(root / "manual", SHARDED, kind=Manual)


@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|batch_size|dirpath)")
@pytest.mark.parametrize(
    "choices", [[{}, SHARDED], pytest.param([PLANNED, TENSOR], marks=pytest.mark.slow)]
)
def test_two_ranks_fit_evaluate_and_resume_as_one_process_does(tmp_path, choices):
    expected, manual = run(tmp_path / "one"), run(tmp_path / "one-manual", kind=Manual)
    results, found = mw.launch(run_everything, 2, tmp_path, choices)[0]
    assert_close(results, [expected] * len(results))
    assert_close(found, manual)
    assert_close(run(tmp_path / "plain", None, tmp_path / "1/epoch=0.ckpt"), expected)


def test_a_later_strategy_cannot_change_the_options():
    def set_up(**options):
        strategy = mw.LightningStrategy(**options)
        trainer = lightning.Trainer(strategy=strategy, accelerator="cpu", devices=1, logger=False)
        strategy.connect(model)
        strategy.setup(trainer)
        return strategy.parallel

    model = Model()
    assert set_up(recompute="full") is set_up(recompute="full") is set_up()
    with pytest.raises(ValueError, match="recompute='full', so recompute='selective' cannot"):
        set_up(recompute="selective")


def test_options_choose_the_mode_or_are_refused_by_name():
    strategy = mw.LightningStrategy(**SHARDED)
    assert isinstance(strategy, mw.LightningStrategy)
    assert strategy._context.parallel_mode == "data_parallel"
    assert mw.LightningStrategy(memory_limit="1GiB")._context.parallel_mode == "auto_parallel"
    assert (
        mw.LightningStrategy(layouts=None, weights=None)._context.parallel_mode == "data_parallel"
    )
    assert mw.LightningStrategy(compile=True, **SHARDED)._context.parallel_mode == "auto_parallel"
    named = mw.ParallelContext(parallel_mode="auto_parallel").replace(**SHARDED)
    assert mw.LightningStrategy(named)._context.parallel_mode == "auto_parallel"
    with pytest.raises(ValueError, match="pipeline_stages"):
        mw.LightningStrategy(pipeline_stages=2)


@pytest.mark.parametrize(
    "options",
    [
        {"parallel_mode": "stand_alone"},
        {"parallel_mode": "hybrid_parallel"},
        {"gradients_mean": False},
    ],
)
def test_what_misreads_each_ranks_rows_is_refused_before_joining(options, monkeypatch):
    strategy = mw.LightningStrategy(**options)
    lightning.Trainer(strategy=strategy, accelerator="cpu", devices=2, logger=False)
    monkeypatch.setattr(strategy, "_seat", lambda: pytest.fail("It tried to join"))
    with pytest.raises(ValueError, match=f"{next(iter(options))}=.* does not suit a trainer"):
        strategy.setup_distributed()
