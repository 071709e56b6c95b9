"""What each option does in semi-auto and auto mode: to values, to collectives or to memory."""

import json

import pytest
import torch

import meshwright as mw
from tests.models import CASES, llama, one_device
from tests.parallel import check_step, gradients_of, mesh_of, mine, slow_devices, whole

LLAMA, MLP = CASES["llama"], CASES["mlp"]
SEMI = {"parallel_mode": "semi_auto_parallel"}
CUT = {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}


def traced(case, ranks, rows=8, **options):
    """Rank 0's model and the collectives of its second step."""

    def train():
        batch = mine(case.batch(rows))
        model = mw.parallelize(case.build(), batch, **SEMI | options)
        model.step(**batch)
        model.zero_grad()
        with mw.trace() as trace:
            model.step(**batch)
        return model, [event for event in trace.events if event.kind != "control"]

    return mw.simulate(train, ranks)[0]


def kinds(events):
    return [event.kind for event in events]


def test_the_parallel_optimizer_cuts_what_is_over_the_threshold():
    options = CUT | {"parallel_optimizer_threshold": 1000}
    model, events = traced(MLP, 3, **options)
    for parameter in model.parameters():
        assert isinstance(parameter, mw.ShardedTensor) == (parameter.nbytes >= 1000)
    assert model.up.weight.shape == model.up.weight.grad.shape == (48, 32)
    assert model.up.weight.to_local().shape == model.up.weight.grad.to_local().shape == (16, 32)
    assert {"all_gather", "reduce_scatter"} <= set(kinds(events))


def test_reshard_after_forward_gathers_twice():
    def gathered(again):
        events = traced(LLAMA, 2, reshard_after_forward=again, **CUT)[1]
        return sum(event.bytes for event in events if event.kind == "all_gather")

    assert 1.8 * gathered(False) < gathered(True) <= 2 * gathered(False)


def test_storage_is_cut_within_groups():
    options = CUT | {"optimizer_weight_shard_size": 2}
    model, events = traced(MLP, 4, **options)
    assert model.up.weight.to_local().numel() == 48 * 32 // 2
    assert {event.group for event in events if event.kind == "all_gather"} == {(0, 1)}
    check_step(MLP.build, MLP.batch(8), 4, **options)
    with pytest.raises(ValueError, match="must divide the 3 replicas"):
        traced(MLP, 3, **options)


@pytest.mark.parametrize(
    ("options", "buckets"),
    [
        ({}, 1),
        ({"enable_all_reduce_fusion": False}, 8),
        ({"all_reduce_fusion_split_indices": [1, 4]}, 3),
        ({"all_reduce_fusion_split_sizes": [50]}, 2),
    ],
)
def test_gradients_travel_in_buckets(options, buckets):
    # One more all-reduce adds up the loss and counts the labels.
    assert kinds(traced(MLP, 2, **options)[1]) == ["all_reduce"] * (1 + buckets)


@pytest.mark.parametrize("in_float32", [True, False])
def test_mixed_precision_keeps_float32_masters(in_float32):
    model, events = traced(MLP, 2, param_dtype="bfloat16", gradient_fp32_sync=in_float32)
    assert {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(torch.float32,) * 2}
    elements = sum(p.numel() for p in model.parameters())
    assert events[-1].bytes == elements * (4 if in_float32 else 2)
    expected = one_device(MLP.build(), MLP.batch(8))[1]
    torch.testing.assert_close(gradients_of(model), expected, rtol=0.05, atol=0.01)


def test_mixed_precision_gathers_in_the_narrow_type():
    def gathered(**options):
        return sum(e.bytes for e in traced(MLP, 2, **CUT, **options)[1] if e.kind == "all_gather")

    assert 2 * gathered(param_dtype=torch.bfloat16) == gathered()


@pytest.mark.parametrize("name", ["llama", "resnet", "mlp"])
@pytest.mark.parametrize("policy", ["selective", "full"])
def test_recomputation_changes_no_value(name, policy):
    check_step(CASES[name].build, CASES[name].batch(5), 2, recompute=policy, **SEMI)


def test_recomputation_trades_time_for_memory():
    model, batch = llama(num_hidden_layers=6), LLAMA.batch(16, length=64)
    none, selective, full = (
        mw.plan(model, batch, "cpu:2", recompute=policy, **SEMI)
        for policy in ("none", "selective", "full")
    )
    assert none.peak_bytes > selective.peak_bytes > full.peak_bytes
    assert none.step_seconds < selective.step_seconds < full.step_seconds
    forced = mw.plan(model, batch, "cpu:2", memory_limit=int(1.1 * full.peak_bytes))
    assert "Recomputation" in forced.summary()


def test_without_all_to_all_values_move_by_gathering():
    layouts = {"up": mesh_of((2,)).layout(None, "x")}
    assert "all_to_all" in kinds(
        traced(MLP, 2, layouts=layouts | {"norm": mesh_of((2,)).layout("x", None)})[1]
    )
    assert "all_to_all" not in kinds(traced(MLP, 2, layouts=layouts, enable_alltoall=False)[1])


def test_a_repeated_loss_can_count_once_per_rank():
    model, _ = traced(MLP, 2, loss_repeated_mean=False)
    expected = one_device(MLP.build(), MLP.batch(8))[1]
    torch.testing.assert_close(gradients_of(model), {k: 2 * v for k, v in expected.items()})


def test_plan_heeds_dataset_strategy_and_writes_the_groups(tmp_path):
    def plan(**options):
        mesh = mw.Mesh((2, 2), ("dp", "tp"))
        return mw.plan(MLP.build(), batch, slow_devices(4), mesh=mesh, **SEMI | options)

    batch, path = MLP.batch(8), tmp_path / "groups.json"
    pieces = [(2,) + (1,) * (each.ndim - 1) for each in batch.values()]
    found = plan(dataset_strategy=pieces, group_ckpt_save_file=path)
    assert found.step_seconds == plan(full_batch=True).step_seconds
    assert {"name": "dp", "ranks": [1, 3]} in json.loads(path.read_text())["groups"]
    with pytest.raises(ValueError, match="one entry for each"):
        plan(dataset_strategy=pieces * 2)


def test_dataset_strategy_splits_any_dim():
    batch = LLAMA.batch(rows=4)
    expected = LLAMA.build()(**batch)

    def piece(tensor):
        return tensor.chunk(2)[mw.rank() // 2].chunk(2, dim=1)[mw.rank() % 2]

    def train():
        own = {name: piece(value) for name, value in batch.items()}
        options = {"dataset_strategy": ((2, 2),) * 3, "cluster": slow_devices(4)}
        model = mw.parallelize(LLAMA.build(), own, **options)
        output = model(**own)
        output.loss.backward()
        torch.testing.assert_close(output.logits, piece(expected.logits))
        assert model.data_shard == (mw.rank() // 2, 2)
        return output.loss, whole(model.lm_head.weight.grad)

    loss, gradients = one_device(LLAMA.build(), batch)
    for found in mw.simulate(train, 4):
        torch.testing.assert_close(found, (loss, gradients["model.embed_tokens.weight"]))


def test_one_process_plans_and_lowers_as_any_rank():
    batch = {name: value[:2] for name, value in MLP.batch(8).items()}
    model = mw.parallelize(MLP.build(), batch, device_num=8, global_rank=3, **SEMI, **CUT)
    assert (model.plan.mesh.size, model.data_shard) == (8, (3, 8))
    assert torch.equal(model.up.weight.to_local(), MLP.build().up.weight[18:24])
    with pytest.raises(RuntimeError, match="device_num=8"):
        model.step(**batch)
    assert mw.world_size() == 1
