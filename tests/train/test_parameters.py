"""What a script does to parameters between calls: right as on one device, or else named."""

import copy
import re
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.nn.utils import (
    clip_grad_norm_,
    parameters_to_vector,
    parametrizations,
    parametrize,
    vector_to_parameters,
)

import meshwright as mw
from meshwright.search.planner import collector_paused
from tests.parallel import assert_close, mine
from tests.train.test_eager_calls import CUT, recorded

DATA = {"parallel_mode": "data_parallel"}
STAGES = {"pipeline_stages": 2}
SHARDED = {"auto": CUT, "data": DATA | CUT, "stages": STAGES}
sharded = pytest.mark.parametrize("options", SHARDED.values(), ids=SHARDED)
whole = pytest.mark.parametrize("options", [{}, DATA], ids=["auto", "data"])
pytestmark = pytest.mark.filterwarnings("ignore:The model runs eagerly")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))

    def forward(self, x):
        return F.mse_loss(self.layers(x), x)


def rows(seed=0):
    return {"x": torch.randn(4, 4, generator=torch.Generator().manual_seed(seed))}


def backward(model, seed=0):
    if hasattr(model, "step"):
        return model.step(**mine(rows(seed)))
    (loss := model(**rows(seed))).backward()
    return loss.detach()


def check(script, options):
    """`script(parallelize)` returns the same on each rank as on one device."""
    parallelize = lambda model: mw.parallelize(model, mine(rows()), **options)  # noqa: E731
    assert_close(mw.simulate(script, 2, parallelize), [script(lambda model: model)] * 2)


@sharded
def test_references_from_before_parallelize_stay_good(options):
    def script(parallelize):
        model, seen = Net(), []
        earlier, optimizer = list(model.parameters()), optim.Adagrad(model.parameters(), 0.1)
        averages, first = [each.detach().clone() for each in earlier], weakref.ref(earlier[0])
        earlier[0].lr_scale = 0.5
        handle = earlier[0].register_hook(lambda gradient: seen.append(1) or 2 * gradient)
        earlier[2].register_post_accumulate_grad_hook(lambda _: seen.append(1))
        model = parallelize(model)
        assert next(model.parameters()) is first() and first().lr_scale == 0.5
        for step in range(3):
            earlier[1].requires_grad_(not step)
            backward(model, step)
            handle.remove()
            clip_grad_norm_(earlier, 0.1)
            optimizer.step()
            optimizer.zero_grad()
            earlier[2].data.clamp_(-0.3, 0.3)
            for average, parameter in zip(averages, earlier):
                average.lerp_(parameter.detach(), 0.5)
        return averages, len(seen), mw.full_state_dict(model)

    check(script, options)


class Listing(Net):
    def __init__(self, frozen):
        super().__init__()
        self.held = [self.layers[0][0].weight.requires_grad_(not frozen)]

    def forward(self, x):
        return super().forward(F.linear(x, self.held[0])) + self.held[0].square().sum()


@sharded
@pytest.mark.parametrize("frozen", [False, True])
def test_a_model_that_keeps_its_parameters_in_a_list(options, frozen):
    def script(parallelize):
        model = parallelize(Listing(frozen))
        optimizer = optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            backward(model, step)
            optimizer.step()
            optimizer.zero_grad()
            model.held[0].data.mul_(0.9)
        twin = copy.deepcopy(model)
        assert twin.held[0] is twin.layers[0][0].weight
        return mw.full_state_dict(model)

    check(script, options)


def test_a_view_from_before_parallelize_is_named_in_backward():
    def run():
        model = Net()
        view = model.layers[0][0].weight.t()
        mw.parallelize(model, **DATA, **CUT)
        with pytest.raises(RuntimeError, match=r"layers\.0\.0\.weight from before"):
            view.sum().backward()

    mw.simulate(run, 2)


@pytest.mark.parametrize("options", [CUT, DATA | CUT], ids=["auto", "data"])
def test_views_from_before_parallelize_are_named_once(options):
    def run():
        model = Net()
        views = list(model.state_dict().values()) if mw.rank() == 0 else []
        model = mw.parallelize(model, mine(rows()), **options)
        for step in range(4):
            backward(model, step)
        return len(views)

    (warning,) = recorded(run)[1]
    assert re.search(r"view of layers.0.0.weight .*3 more.*test_parameters.py.*EMA", warning)


def test_old_memory_that_no_view_reads_is_not_named():
    def run():
        model = Net()
        first, second = (layer[0] for layer in model.layers)
        first.weight.data, spare = torch.ones(4, 8).chunk(2, dim=1)
        graph = model(**rows()) + (rows()["x"].requires_grad_() @ second.weight.t()).sum()
        model.unused = nn.utils.spectral_norm(nn.Linear(4, 4))
        frozen = second.bias.requires_grad_(False).data
        garbage = [first.bias.detach()] if mw.rank() == 0 else []
        garbage.append(garbage)
        model = mw.parallelize(model, **DATA, **CUT)
        backward(model)
        del garbage
        backward(model)
        return len([spare, graph, frozen])

    with collector_paused():
        assert not recorded(run)[1]


@sharded
def test_nothing_keeps_the_whole_values_alive(options):
    def run():
        model = Net()
        old = [StorageWeakRef(each.untyped_storage()) for each in model.parameters()]
        model = mw.parallelize(model, mine(rows()), **options)
        return all(each.expired() for each in old)

    with collector_paused():
        assert mw.simulate(run, 2) == [True, True]


@sharded
def test_assigning_data_keeps_the_layout(options):
    def script(parallelize):
        model = parallelize(Net())
        weight, losses = model.layers[1][0].weight, []
        for change in (
            lambda w: w.T.contiguous(),
            lambda w: w @ w.T,
            lambda w: torch.eye(4).flip(0),
        ):
            weight.data = change(weight.data)
            losses.append(backward(model))
        vector = parameters_to_vector(model.parameters()).detach()
        vector_to_parameters(0.9 * vector, model.parameters())
        return losses, backward(model), mw.full_state_dict(model)

    check(script, options)


class Sharp(optim.Optimizer):
    """Sharpness-aware descent, whose first half is scaled by the norm of all gradients."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        parameters = [each for each in self.param_groups[0]["params"] if each.grad is not None]
        scale = 0.5 / torch.stack([each.grad.norm() for each in parameters]).norm()
        before = [each.data.clone() for each in parameters]
        for each in parameters:
            each.add_(each.grad * scale)
        if closure:
            torch.enable_grad()(closure)()
        for each, old in zip(parameters, before):
            each.data = old - 0.1 * each.grad


@pytest.mark.parametrize("make", [Sharp, partial(optim.LBFGS, max_iter=3)], ids=["SAM", "LBFGS"])
def test_optimizers_that_span_pipeline_stages(make):
    def script(parallelize):
        model = parallelize(Net())
        optimizer = make(model.parameters())
        backward(model)
        optimizer.step(lambda: optimizer.zero_grad() or backward(model))
        return mw.full_state_dict(model)

    check(script, STAGES)


def test_what_sees_only_one_stage_says_so():
    def run():
        model = mw.parallelize(Net(), mine(rows()), **STAGES)
        backward(model)
        with pytest.raises(RuntimeError, match="another pipeline stage"):
            model.layers[1 - mw.rank()][0].weight.grad.norm().item()
        Sharp(model.parameters()).step()

    assert ["Sharp.step" in each for each in recorded(run)[1]] == [True] * 2


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, x):
        return output * self.scale


@whole
def test_a_loss_fn_trains_only_as_part_of_the_model(options):
    def run():
        criterion = Tempered()
        model = mw.parallelize(Net(), mine(rows()), loss_fn=criterion, **options)
        backward(model)
        optim.SGD(model.parameters()).step()
        with pytest.raises(RuntimeError, match=r"test_parameters.py.*Tempered\.scale"):
            optim.SGD(criterion.parameters()).step()
        model = Net()
        model.criterion = criterion = Tempered()
        backward(mw.parallelize(model, mine(rows()), loss_fn=criterion, **options))
        optim.SGD(criterion.parameters()).step()
        return criterion.scale.grad

    assert_close(mw.simulate(run, 2), [Net()(**rows()).detach()] * 2)


@pytest.mark.parametrize("is_parallel", [False, True])
def test_a_head_outside_the_model_is_named_once(is_parallel):
    def run():
        body, head = mw.parallelize(nn.Linear(4, 4), **DATA), nn.Linear(4, 1, bias=False)
        head = mw.parallelize(head, **DATA) if is_parallel else head
        optimizer = optim.SGD([*body.parameters(), *head.parameters()])
        for _ in range(2):
            head(body(mine(rows())["x"])).mean().backward()
            optimizer.step()

    told = recorded(run)[1]
    assert ["shape (1, 4)" in each for each in told] == [True] * (0 if is_parallel else 2)


@whole
@pytest.mark.parametrize("cause", [None, "noise", "no_sync"])
def test_replicas_that_come_to_differ_are_named(options, cause):
    def run():
        model = mw.parallelize(Net(), mine(rows()), **options)
        optimizer = optim.SGD(model.parameters(), 0.1)
        for step in range(9):
            with model.no_sync() if cause == "no_sync" and step == 5 else nullcontext():
                model(**mine(rows(step))).backward()
            if cause == "noise" and step == 5:
                model.layers[0][0].weight.grad += rows(mw.rank())["x"] / 100
            optimizer.step()
            optimizer.zero_grad()

    told = recorded(run)[1]
    assert len(told) == (2 if cause else 0)
    assert all("0.0.weight differs" in each and "test_parameters.py" in each for each in told)


def test_only_copies_of_one_shard_are_compared():
    def run():
        model = mw.parallelize(Net(), **DATA, **CUT, optimizer_weight_shard_size=2)
        for step in range(4):
            backward(model)
            if step == 2 and mw.rank() == 3:
                model.layers[1][0].bias.detach().to_local().add_(1)

    told = recorded(run, 4)[1]
    assert ["1.0.bias differs between ranks 1 and 3" in each for each in told] == [True] * 4


def test_comparing_replicas_adds_no_message():
    def run():
        model, counts = mw.parallelize(Net(), mine(rows())), []
        for step in range(8):
            with mw.trace(control=True) as trace:
                backward(model, step)
            counts.append(len(trace.events))
        return counts

    assert len(set(mw.simulate(run, 2)[0][5:])) == 1


def test_autograd_grad_in_data_mode_says_whose_gradient_it_gives():
    def run():
        model = mw.parallelize(Net(), **DATA)
        torch.autograd.grad(model(**mine(rows())), list(model.parameters()))

    assert ["torch.autograd.grad" in each for each in recorded(run)[1]] == [True] * 2


def trained(model, steps=2):
    optimizer = optim.SGD(model.parameters(), 0.5)
    for step in range(steps):
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad()
    return mw.full_state_dict(model)


def with_shared_memory():
    model = Net()
    first, second = (layer[0] for layer in model.layers)
    second.weight = nn.Parameter(first.weight.t())
    second.views = [first.bias.detach()[1:]]
    second.register_forward_hook(lambda layer, _, output: output + layer.views[0].sum())
    return model


@whole
def test_parameters_that_share_memory_stay_whole(options):
    check(lambda parallelize: trained(parallelize(with_shared_memory())), options | CUT)


def test_shared_memory_that_stages_must_cut_is_named():
    with pytest.warns(UserWarning, match=r"layers.0.0.weight shares memory with layers.1.0.weight"):
        mw.simulate(lambda: mw.parallelize(with_shared_memory(), mine(rows()), **STAGES) and 0, 2)


def test_parts_of_one_storage_that_do_not_overlap_are_sharded():
    def main():
        model = Net()
        first, second = (layer[0] for layer in model.layers)
        first.weight.data, second.weight.data = torch.ones(4, 8).chunk(2, dim=1)
        first.bias.data, second.bias.data = torch.ones(8).chunk(2)
        model.listed = [first.weight]
        nn.utils.spectral_norm(second)
        model = mw.parallelize(model, **DATA, **CUT)
        return all(isinstance(each, mw.ShardedTensor) for each in model.parameters())

    assert mw.simulate(main, 2) == [True, True]


def test_a_subclass_of_parameter_that_is_sharded_is_named():
    class Slow(nn.Parameter):
        pass

    def main():
        model = Net()
        model.layers[0][0].bias = Slow(torch.ones(4))
        mw.parallelize(model, **DATA, **CUT)

    with pytest.warns(UserWarning, match=r"layers.0.0.bias is a Slow.*test_parameters.py"):
        mw.simulate(main, 2)


@whole
def test_parametrizations_come_and_go_on_sharded_parameters(options):
    def script(parallelize):
        model = Net()
        first, second = (layer[0] for layer in model.layers)
        parametrizations.spectral_norm(first)
        model = parallelize(model)
        trained(model, 1)
        parametrize.remove_parametrizations(first, "weight")
        parametrize.register_parametrization(second, "weight", nn.Tanh())
        trained(model, 1)
        parametrize.remove_parametrizations(second, "weight")
        return trained(model, 1)

    check(script, options | CUT)


def test_a_parametrization_is_removed_from_a_stage():
    def script(parallelize):
        model = Net()
        parametrize.register_parametrization(layer := model.layers[1][0], "weight", nn.Tanh())
        trained(model := parallelize(model), 1)
        parametrize.remove_parametrizations(layer, "weight")
        return mw.full_state_dict(model)

    check(script, STAGES)
