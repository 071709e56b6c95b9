import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from tests.models import CASES
from tests.train.eager import ZERO3, data_parallel, gradients

ROWS = torch.linspace(-1, 1, 16).view(4, 4)


class Scaled(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layer, self.dropout, self._scale = nn.Linear(4, 4), nn.Dropout(dropout), 1.0

    def forward(self, x):
        return self.dropout(self.layer(x)).pow(2).mean() * self._scale


def test_the_model_keeps_its_names_attributes_and_ties():
    def run():
        plain = CASES["llama"].build()
        expected = copy.deepcopy(plain.state_dict())
        model = data_parallel(plain, **ZERO3)
        assert list(model.state_dict()) == list(expected)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert (model.module, model.config, model.plan) == (plain, plain.config, None)
        assert not model.eval().training and not plain.training
        assert_close(mw.full_state_dict(model), expected)
        return model.data_shard

    assert mw.simulate(run, 2) == [(0, 2), (1, 2)]


def test_an_attribute_set_on_the_result_reaches_the_model():
    def run():
        model = data_parallel(nn.LeakyReLU(0.1))
        model.negative_slope = 0.5
        return model(torch.tensor([-1.0])).item()

    assert mw.simulate(run, 2) == [-0.5, -0.5]


def test_so_does_a_private_one_and_the_options_cannot_be_set():
    def run():
        model = data_parallel(Scaled())
        before = model(ROWS)
        model._scale, model._note = 2.0, "a library's"
        assert_close(model(ROWS), 2 * before)
        assert not hasattr(model.module, "_note")
        with pytest.raises(AttributeError, match=r"model\.module\.loss_fn"):
            model.loss_fn = torch.sum

    mw.simulate(run, 1)


def test_names_that_the_result_also_has_reach_the_model():
    def run():
        plain = Scaled()
        plain.step, plain.plan, plain.loss_fn = 0, "warm-up", torch.mean
        model = data_parallel(plain)
        assert model.loss_fn is torch.mean
        model.step, model.plan, model.loss_fn, model.training = 5, "decay", torch.sum, False
        assert (plain.step, plain.plan, plain.loss_fn) == (5, "decay", torch.sum)
        assert model.plan is None and not plain.training
        model.step(ROWS)
        model.data_shard = 1

    with pytest.warns(UserWarning, match=r"\.py:\d+.*model\.module\.") as caught:
        mw.simulate(run, 1)
    assert len(caught) == 3


@pytest.mark.parametrize("options", [{"parallel_mode": "data_parallel"}, {"pipeline_stages": 2}])
def test_step_runs_the_hooks_of_the_result(options):
    def hooked(model):
        return [
            model.register_forward_pre_hook(lambda _, args: args[0] + 1),
            model.register_forward_hook(lambda _, args, loss: 3 * loss),
        ]

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), Scaled())

    def run():
        rows = ROWS.chunk(2)[mw.rank()]
        model = mw.parallelize(build(), rows, **options)
        handles = hooked(model)
        first = model.step(rows)
        for handle in handles:
            handle.remove()
        return first, model.step(rows)

    plain = build()
    hooked(plain)
    assert_close(mw.simulate(run, 2), [(plain(ROWS), build()(ROWS))] * 2)


def test_a_shared_trunk_is_named():
    def run():
        trunk = nn.Linear(4, 4)
        for _ in range(2):
            data_parallel(nn.Sequential(trunk, Scaled()))

    with pytest.raises(ValueError, match=r"shares its parameter 0\.weight .* one module"):
        mw.simulate(run, 2)


def test_a_side_effect_on_one_rank_makes_all_run_eagerly():
    class Noting(Scaled):
        def forward(self, x):
            if self.notes is not None:
                self.notes.append("called")
            return super().forward(x)

    def run():
        plain, rows = Noting(), ROWS.chunk(2)[mw.rank()]
        plain.notes = [] if mw.rank() else None
        model = mw.parallelize(plain, rows)
        model.step(rows)
        return model.stats.eager_calls, plain.notes

    with pytest.warns(UserWarning, match="runs eagerly.*changes `notes`"):
        assert mw.simulate(run, 2) == [(1, None), (1, ["called"])]


@pytest.mark.parametrize("full_batch", [False, True])
def test_a_checkpoint_survives_a_change_from_eager_calls_to_a_program(full_batch):
    def gradient(model, rows):
        for _ in range(2):
            given = rows.clone().requires_grad_()
            checkpoint(lambda x: model(x.sin()).exp(), given, use_reentrant=False).backward()
        return model.layer.weight.grad

    def run():
        rows = ROWS if full_batch else ROWS.chunk(2)[mw.rank()]
        model = mw.parallelize(copy.deepcopy(plain), rows, full_batch=full_batch)
        model._dispatcher.counts.threshold = 1
        return gradient(model, rows)

    plain = Scaled()
    with pytest.warns(UserWarning, match="frees none of the model's activations"):
        found = mw.simulate(run, 2)
    assert_close(found, [gradient(plain, ROWS)] * 2)


@pytest.mark.parametrize(
    ("reentrant", "dropout", "first_rows", "options"),
    [
        (False, 0.5, 1, {"param_dtype": "bfloat16"}),
        (False, 0.0, 0, ZERO3),
        (True, 0.5, 1, {}),
        (True, 0.0, 1, {"parallel_mode": "semi_auto_parallel"}),
    ],
)
def test_a_checkpoint_around_the_model_changes_nothing(reentrant, dropout, first_rows, options):
    def run():
        rows = ROWS.tensor_split([first_rows])[mw.rank()].clone().requires_grad_()
        model = mw.parallelize(
            Scaled(dropout), rows, **{"parallel_mode": "data_parallel"} | options
        )
        found = []
        for call in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
            torch.manual_seed(0)
            model.zero_grad()
            rows.grad = None
            call(rows).backward()
            found.append((gradients(model), rows.grad))
        assert_close(*found)

    mw.simulate(run, 2)


def test_a_copy_runs_no_program_once_a_parameter_was_replaced():
    def run():
        model = mw.parallelize(Scaled(), ROWS, parallel_mode="semi_auto_parallel", **ZERO3)
        model.layer = nn.Linear(4, 4)
        twin = copy.deepcopy(model)
        twin._dispatcher.counts.threshold = 1
        for _ in range(2):
            assert_close(twin.step(ROWS), model.step(ROWS))

    mw.simulate(run, 2)


def test_expanded_and_sparse_buffers_are_broadcast():
    def run():
        model, own = Scaled(), torch.eye(2) + mw.rank()
        model.register_buffer("expanded", own[0].expand(3, 2))
        model.register_buffer("sparse", own.to_sparse())
        data_parallel(model).step(ROWS)
        return model.expanded, model.sparse.to_dense()

    assert_close(mw.simulate(run, 2)[1], (torch.eye(2)[0].expand(3, 2), torch.eye(2)))


@pytest.mark.filterwarnings("ignore:.*differs between ranks")
@pytest.mark.parametrize("broadcast", [True, False])
def test_parameter_broadcast(broadcast):
    def build(seed):
        model = CASES["mlp"].build(seed)
        model.register_buffer("seed", torch.tensor(seed))
        return model

    def run():
        return data_parallel(build(mw.rank()), parameter_broadcast=broadcast).state_dict()

    assert_close(mw.simulate(run, 3)[2], build(0 if broadcast else 2).state_dict())


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (3, {}, r"rank 0 has weight \(\(2, 2\).*rank 1 has weight \(\(3, 2\)"),
        (2, {"full_batch": True}, "full_batch=False where rank 1 has full_batch=True"),
        (2, {"global_rank": 0}, "global_rank=0 on the job's rank 1"),
    ],
)
def test_every_rank_hears_of_a_difference(width, options, message):
    def run():
        with pytest.raises(ValueError, match=message):
            if mw.rank() == 0:
                data_parallel(nn.Linear(2, 2))
            else:
                data_parallel(nn.Linear(2, width), **options)

    mw.simulate(run, 2)


def test_device_num_must_be_the_jobs():
    with pytest.raises(ValueError, match="device_num=8, but the job has 2"):
        mw.simulate(lambda: data_parallel(nn.Linear(2, 2), device_num=8), 2)


def test_a_model_is_parallelised_once_and_not_pickled():
    def run():
        model = data_parallel(nn.Linear(2, 2))
        with pytest.raises(ValueError, match="already"):
            data_parallel(model.module)
        with pytest.raises(TypeError, match="full_state_dict"):
            pickle.dumps(model)

    mw.simulate(run, 2)


def test_apply_meets_the_root_by_its_own_class():
    plain, met = nn.Sequential(nn.Linear(2, 2)), []
    model = mw.parallelize(plain, parallel_mode="data_parallel")
    assert model.apply(met.append) is model
    assert met == [plain[0], plain]


@pytest.mark.filterwarnings("ignore:The model runs eagerly")
@pytest.mark.parametrize(("dtype", "programs"), [(torch.float32, 1), (torch.float64, 0)])
def test_forward_may_move_a_submodule(dtype, programs):
    class Moving(nn.Sequential):
        def forward(self, x):
            return self[0].to(x.device, dtype)(x.to(dtype)).square().mean()

    def build():
        torch.manual_seed(0)
        return Moving(nn.Linear(11, 13))

    def train():
        own = x.chunk(2)[mw.rank()]
        model = mw.parallelize(build(), (own,))
        model(own).backward()
        return model.module[0].weight.grad, model.stats.program_calls

    x, plain = torch.randn(4, 11), build()
    plain(x).backward()
    torch.testing.assert_close(mw.simulate(train, 2), [(plain[0].weight.grad, programs)] * 2)
