"""A capture's guards cover what forward read and nothing else, and a capture leaves no trace."""

# ruff: noqa: F401 (statements given as text use these imports)
import argparse
import collections
import contextvars
import copy
import ctypes
import dataclasses
import datetime
import functools
import gc
import itertools
import logging
import operator
import os
import pathlib
import random
import sys
import threading
import time
import types
import typing
import warnings
import weakref

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.graph.capture.capture import InputSpec, capture
from meshwright.graph.capture.snapshot import Snapshot
from meshwright.graph.structure import flatten
from tests.models import CASES, llama

X = {"x": torch.randn(6, 4, generator=torch.Generator().manual_seed(0))}
SCALE, COUNT, LOG = 2.0, 0, []
FLAGS = types.ModuleType("flags")
VARIABLE = contextvars.ContextVar("VARIABLE", default=2.0)
LOCAL = threading.local()


def captured(model, batch=X, **options):
    def forward(tensors):
        output = model(**dict(zip(batch, tensors)))
        return output, getattr(output, "loss", output)

    return capture(model, forward, [InputSpec.of(tensor) for tensor in batch.values()], **options)


@dataclasses.dataclass
class Settings:
    t: float = 2.0
    step: int = 0

    @property
    def twice(self):
        return 2 * self.t


@dataclasses.dataclass(slots=True)
class Slotted:
    t: float = 2.0
    step: int = 0


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Defaults:
    t = 2.0


class Meta(type):
    t = 2.0


class OfMeta(metaclass=Meta):
    pass


Pair = collections.namedtuple("Pair", "options other")


@pytest.fixture
def make(monkeypatch):
    """Builds a linear layer followed by `body(model, hidden)`, among state of many kinds."""
    for name, value in {"SCALE": 2.0, "COUNT": 0, "LOG": []}.items():
        monkeypatch.setitem(globals(), name, value)
    monkeypatch.setenv("MODEL_SCALE", "2")
    monkeypatch.setitem(sys.modules, "other_flags", types.ModuleType("other_flags"))
    FLAGS.t = LOCAL.t = Defaults.t = Meta.t = 2.0
    token = VARIABLE.set(2.0)

    class Model(nn.Module):
        shared = 2.0

        def __init__(self, body):
            super().__init__()
            self.linear, self.body, self.drop = nn.Linear(4, 4), body, nn.Dropout(0.5)
            self.layers = nn.ModuleList([nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)])
            self.register_buffer("total", torch.zeros(4))
            self.t, self.t_0, self.step, self.epoch, self.loss, self.cache = 2.0, 2.0, 0, 0, 0, None
            self.config = {"t": 2.0, "step": 0, "inner": {"t": 2.0, "step": 0}}
            self.weights, self.names, self.log = [1.0, 2.0], {"a"}, []
            self.settings, self.slotted, self.dotted = Settings(), Slotted(), Dotted(t=2.0, step=0)
            self.args = argparse.Namespace(t=2.0, step=0)
            self.simple = types.SimpleNamespace(t=2.0, step=0)
            self.pair, self.all = Pair({"t": 2.0}, 0), [Settings()]
            self.weak, self.proxy = weakref.ref(self.settings), weakref.proxy(self.settings)
            self.table, self.array = torch.arange(4.0), np.ones(4, dtype=np.float32)
            self.scalar, self.counts = torch.tensor(2.0), collections.Counter()
            self.python, self.numpy = random.Random(0), np.random.default_rng(0)
            self.generator, self.ticks = torch.Generator().manual_seed(0), itertools.count()
            self.recent, self.number = collections.deque(maxlen=3), ctypes.c_double(2)

        def forward(self, x):
            return self.body(self, self.linear(x)).square().mean()

        def get_settings(self):
            return self.settings

    yield Model
    VARIABLE.reset(token)


@functools.cache
def singleton():
    return Settings()


@functools.lru_cache(maxsize=1)
def cached_scale():
    return SCALE


def new_defaults():
    return Defaults()


def by_eval(settings):
    return eval("settings.t")


def by_locals(settings):
    return locals()["settings"].t


def through_a_local(m, h):
    config = m.config
    return h * config["t"]


def look_up(config, key):
    return config[key]


def through_a_helper(m, h):
    return h * look_up(m.config, "t")


def in_a_loop(m, h):
    for layer in m.layers:
        h = layer(h)
    return h


def over_lines(m, h):
    return torch.mul(
        h,
        m.config.get(
            "t" if h.ndim == 2 else "u",
            1.0,
        ),
    )


def in_a_function(m, h):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * m.t

    return Scaled.apply(h)


def in_a_tensor_hook(m, h):
    h.register_hook(lambda gradient: gradient * m.config["t"])
    return h


def unless_absent(m, h):
    try:
        return h * m.extra
    except AttributeError:
        return h


def by_pattern(m, h):
    match m.settings:
        case Settings(t=2.0):
            return h
    return -h


def sets_and_resets(m, h):
    old, m.t = m.t, 5.0
    h = h * m.t
    m.t = old
    return h * m.t


# What forward does, a statement that changes what it read, and the name that the failure gives.
READS = [
    (lambda m, h: h * m.t, "m.t = 3.0", "`t`"),
    (lambda m, h: h * m.t, "m.t = 2", "`t`"),
    (lambda m, h: h * m.t, "del m.t", "`t`"),
    (lambda m, h: h * getattr(m, "extra", 1), "m.extra = 2", "`extra`"),
    (lambda m, h: h * hasattr(m, "extra"), "m.extra = nn.ReLU()", "`extra`"),
    (unless_absent, "m.extra = 2", "`extra`"),
    (lambda m, h: h * getattr(m, f"t_{h.ndim - 2}", 1), "m.t_0 = 3.0", "t_0"),
    (lambda m, h: h * getattr(m, "T".lower()), "m.t = 3.0", "t"),
    (lambda m, h: h * vars(m)["t"], "m.t = 3.0", "`t`"),
    (lambda m, h: h * m.__dict__["t"], "m.t = 3.0", "`t`"),
    (lambda m, h: h * operator.attrgetter("settings.t")(m), "m.settings.t = 3.0", "settings.t"),
    (lambda m, h: h * m.shared, "type(m).shared = 3.0", "Model.shared"),
    (lambda m, h: h * m.shared, "m.shared = 3.0", "`shared`"),
    (lambda m, h: h * type(m).shared, "type(m).shared = 3.0", "Model.shared"),
    (lambda m, h: h * m.config["t"], "m.config['t'] = 3.0", "`config['t']`"),
    (lambda m, h: h * m.config["t"], "m.config = {'t': 3.0}", "`config`"),
    (lambda m, h: h * m.config["inner"]["t"], "m.config['inner']['t'] = 3.0", "['inner']['t']"),
    (lambda m, h: h * m.config.get("u", 1), "m.config['u'] = 3.0", "config['u']"),
    (lambda m, h: h * ("u" in m.config), "m.config['u'] = 3.0", "config['u']"),
    (lambda m, h: h * m.config["T".lower()], "m.config['t'] = 3.0", "config['t']"),
    (lambda m, h: h * dict(**m.config)["inner"]["t"], "m.config['inner']['t'] = 3.0", "inner"),
    (through_a_local, "m.config['t'] = 3.0", "config['t']"),
    (through_a_helper, "m.config['t'] = 3.0", "config['t']"),
    (over_lines, "m.config['t'] = 3.0", "config['t']"),
    (lambda m, h: h * m.weights[-1], "m.weights.append(3.0)", "weights[-1]"),
    (lambda m, h: h * sum(m.weights), "m.weights[0] = 3.0", "weights"),
    (lambda m, h: h * len(m.log), "m.log.append(1)", "log"),
    (lambda m, h: h * ("b" in m.names), "m.names.add('b')", "names"),
    (lambda m, h: h * m.settings.t, "m.settings.t = 3.0", "settings.t"),
    (lambda m, h: h * m.settings.twice, "m.settings.t = 3.0", "settings.t"),
    (lambda m, h: h * m.get_settings().t, "m.settings.t = 3.0", "settings.t"),
    (lambda m, h: h * copy.copy(m.settings).t, "m.settings.t = 3.0", "settings"),
    (lambda m, h: h * copy.deepcopy(m.simple).t, "m.simple.t = 3.0", "simple"),
    (lambda m, h: h * dataclasses.asdict(m.settings)["t"], "m.settings.t = 3.0", "settings"),
    (lambda m, h: h * sum([each.t for each in m.all]), "m.all[0].t = 3.0", "all[0].t"),
    (lambda m, h: h * sum(each.t for each in m.all), "m.all[0].t = 3.0", "all[0].t"),
    (by_pattern, "m.settings.t = 3.0", "settings"),
    (lambda m, h: h * m.weak().t, "m.settings.t = 3.0", ".t"),
    (lambda m, h: h * m.proxy.t, "m.settings.t = 3.0", ".t"),
    (lambda m, h: h * m.slotted.t, "m.slotted.t = 3.0", "slotted.t"),
    (lambda m, h: h * m.dotted.t, "m.dotted['t'] = 3.0", "dotted['t']"),
    (lambda m, h: h * m.args.t, "m.args.t = 3.0", "args.t"),
    (lambda m, h: h * m.simple.t, "m.simple.t = 3.0", "simple.t"),
    (lambda m, h: h * m.pair.options["t"], "m.pair.options['t'] = 3.0", "['t']"),
    (lambda m, h: h * singleton().t, "singleton().t += 1", "singleton().t"),
    (lambda m, h: h * singleton().t, "singleton().t += 2", "singleton().t"),  # now from the cache
    (lambda m, h: h * cached_scale(), "cached_scale.cache_clear()", "cached_scale"),
    (lambda m, h: h * Defaults().t, "Defaults.t = 3.0", "Defaults.t"),
    (lambda m, h: h * new_defaults().t, "Defaults.t = 4.0", "Defaults.t"),
    (lambda m, h: h * OfMeta.t, "Meta.t = 3.0", "Meta.t"),
    (lambda m, h: h * typing.cast(dict, m.config)["t"], "m.config['t'] = 4.0", "config['t']"),
    (lambda m, h: h * by_eval(m.settings), "m.settings.t = 4.0", "settings.t"),
    (lambda m, h: h * by_locals(m.settings), "m.settings.t = 5.0", "settings.t"),
    (
        lambda m, h: h * getattr(sys.modules["other_flags"], "T".lower(), 1),
        "sys.modules['other_flags'].t = 3.0",
        "other_flags",
    ),
    (lambda m, h: h * SCALE, "globals()['SCALE'] = 3.0", "SCALE"),
    (lambda m, h: h * FLAGS.t, "FLAGS.t = 3.0", "flags.t"),
    (lambda m, h: h * LOCAL.t, "LOCAL.t = 3.0", "LOCAL.t"),
    (lambda m, h: h * VARIABLE.get(), "VARIABLE.set(3.0)", "VARIABLE"),
    (lambda m, h: h * int(os.getenv("MODEL_SCALE")), "os.environ['MODEL_SCALE'] = '3'", "environ"),
    (lambda m, h, t=2.0: h * t, "m.body.__defaults__ = (3.0,)", "__defaults__"),
    (lambda m, h, o={"t": 2}: h * o["t"], "m.body.__defaults__[0]['t'] = 3", "['t']"),
    (functools.partial(lambda m, h, t: h * t, t=2.0), "m.body.keywords['t'] = 3.0", "['t']"),
    (lambda m, h: h * torch.from_numpy(m.array), "m.array[1] = 3", "array"),
    (lambda m, h: h * float(m.array.sum()), "m.array[1] = 3", "array"),
    (lambda m, h: h * m.table, "m.table = m.table + 1", "table"),
    (lambda m, h: h * m.table, "m.table.data = torch.ones(1)", "table"),
    (lambda m, h: h * m.table.tolist()[1], "m.table[1] = 3", "table"),
    (lambda m, h: h * getattr(m.linear.bias, "u", 1), "m.linear.bias.u = 3", "bias.u"),
    (lambda m, h: h * m.scalar.item(), "m.scalar += 1", "values of `scalar`"),
    (lambda m, h: h * torch.tensor([m.scalar]) * m.scalar, "m.scalar += 1", "values of `scalar`"),
    (lambda m, h: h * m.number.value, "m.number.value = 3", "number.value"),
    (lambda m, h: m.drop(h), "m.eval()", "drop.training"),
    (lambda m, h: m.drop(h), "m.drop.p = 0.1", "drop.p"),
    (lambda m, h: m.drop(h), "m.drop = nn.Dropout(0.1)", "`drop`"),
    (lambda m, h: m.layers[1](h), "m.layers[1].negative_slope = 0.5", "layers.1.negative_slope"),
    (lambda m, h: m.layers[1](h), "m.layers[1] = nn.ReLU()", "layers"),
    (in_a_loop, "m.layers.append(nn.ReLU())", "layers"),
    (in_a_function, "m.t = 3.0", "`t`"),
    (in_a_tensor_hook, "m.config['t'] = 3.0", "config['t']"),
    (lambda m, h: checkpoint(lambda h: h * m.t, h, use_reentrant=False), "m.t = 3.0", "`t`"),
    (sets_and_resets, "m.t = 5.0", "`t`"),
    (lambda m, h: h, "m.linear.__class__ = nn.Identity", "linear.__class__"),
    (lambda m, h: h, "m.linear.forward = torch.sin", "linear.forward"),
    (lambda m, h: h, "type(m).forward = lambda self, x: x", "Model.forward"),
    (lambda m, h: h, "m.linear.register_forward_hook(print)", "linear._forward_hooks"),
    (lambda m, h: h, "m.register_forward_pre_hook(print)", "_forward_pre_hooks"),
    (lambda m, h: h, "m.linear.register_full_backward_hook(print)", "linear._backward_hooks"),
    (lambda m, h: h, "m.linear.bias.requires_grad_(False)", "linear.bias"),
    (lambda m, h: h, "m.linear.bias = None", "linear.bias"),
    (lambda m, h: h, "m.double()", "linear.weight"),
    (lambda m, h: h, "m.total = torch.zeros(5)", "total"),
]


@pytest.mark.parametrize(("body", "change", "name"), READS, ids=[row[1] for row in READS])
def test_a_change_to_what_forward_read_is_named(make, body, change, name):
    model = make(body)
    found = captured(model)
    assert found.side_effect is None
    model(**X).backward()
    assert found.guards.failure() is None
    exec(change, globals(), {"m": model})
    assert name in found.guards.failure()


def output_of(h):
    return types.SimpleNamespace(loss=h.sum())


def reads_a_little_of_everything(m, h):
    config = m.config
    h = m.layers[0](h) * config["t"] * m.config["inner"].get("t") * m.weights[0] * SCALE
    h = h * m.settings.twice * m.get_settings().t * m.slotted.t * m.args.t * m.simple.t * m.dotted.t
    h = h * types.SimpleNamespace(step=1).step * Settings(step=1).step * getattr(m, f"t_{0}")
    h = h * through_a_helper(m, h) * m.table * m.scalar + m.total
    return h[:: slice(0, 1, 1).step] * output_of(h).loss * m.t


@pytest.mark.parametrize(
    "change",
    [
        "m.step += 1; m.epoch += 1; m.loss = 0.5; m.new = []; m.log.append(1)",
        "m.config['step'] += 1; m.config['new'] = 1; m.config['inner']['step'] += 1",
        "m.settings.step = m.slotted.step = m.args.step = m.simple.step = m.dotted['step'] = 1",
        "m.weights[1] = 5.0; m.array[0] = 5; globals()['COUNT'] += 1; FLAGS.step = 1",
        "m.drop.p = 0.1; m.layers[1].negative_slope = 0.5; m.drop.register_forward_hook(print)",
        "m.t = float('2'); m.config['t'] = float('2')",
        "m.table += 1; m.scalar.fill_(3); m.total += 1; m.linear.weight.data.zero_()",
        "m.total = torch.ones(4); m.linear.bias = nn.Parameter(torch.ones(4))",
    ],
)
def test_other_changes_cost_nothing(make, change):
    model = make(reads_a_little_of_everything)
    guards = captured(model).guards
    exec(change, globals(), {"m": model})
    assert guards.failure() is None


def test_closures_of_hooks_are_guarded_each_by_itself(make):
    def scaling(scale):
        def change(new):
            nonlocal scale
            scale = new

        return (lambda module, args, output: output * scale), change

    model, (used, change_used), (unused, change_unused) = make(in_a_loop), scaling(2), scaling(3)
    handle = model.linear.register_forward_hook(used)
    model.drop.register_forward_hook(unused)
    guards = captured(model).guards
    change_unused(4)
    handle.remove()
    assert "hooks" in guards.failure()
    model.linear.register_forward_hook(used)
    assert guards.failure() is None
    change_used(4)
    assert guards.failure() == "`scale` changed"


def test_global_settings_are_guarded(make):
    guards = captured(make(in_a_loop)).guards
    with torch.autocast("cpu"):
        assert "autocast" in guards.failure()
    with nn.modules.module.register_module_forward_hook(print):
        assert "global hooks" in guards.failure()
    torch.set_default_dtype(torch.float64)
    try:
        assert "default dtype" in guards.failure()
    finally:
        torch.set_default_dtype(torch.float32)
    assert guards.failure() is None


def test_a_parameters_own_attributes_are_seen(make):
    model = make(lambda m, h: h * getattr(m.linear.bias, "multiplier", 1))
    model.linear.bias.multiplier = 7
    assert any(7 in node.args for node in captured(model).graph.nodes)


def test_a_capture_lets_go_of_the_parameters_at_once(make):
    model = make(lambda m, h: h * getattr(m, "T".lower()))
    captured(model)  # the first capture imports modules, which leaves cycles
    gc.collect()
    gc.disable()
    try:
        found, bias = captured(model), weakref.ref(model.linear.bias)
        model.linear.bias = nn.Parameter(torch.ones(4))
        assert bias() is None and found.guards.failure() is None
    finally:
        gc.enable()


def test_another_threads_globals_are_left_alone(make):
    asked, answered = threading.Lock(), threading.Lock()

    def count():
        global COUNT
        with asked:
            COUNT += 1
        answered.release()

    def wait(m, h):
        h = h * SCALE
        asked.release()
        with answered:
            return h

    asked.acquire(), answered.acquire()
    (thread := threading.Thread(target=count, daemon=True)).start()
    assert captured(make(wait)).side_effect is None and COUNT == 1
    thread.join()


class ScaledLoss(Settings):
    def __call__(self, output, x):
        return output * self.t


@pytest.mark.parametrize(
    "form",
    [
        lambda loss: loss,
        lambda loss: loss.__call__,
        lambda loss: lambda output, x: output * loss.t,
        lambda loss: functools.partial(lambda output, x, given: output * given.t, given=loss),
    ],
    ids=["object", "method", "closure", "partial"],
)
def test_what_loss_fn_reads_is_current_at_each_step(form):
    def run():
        loss, model = ScaledLoss(), nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))
        model.register_forward_hook(lambda module, args, output: output.sum())
        wrapped = mw.parallelize(model, (X["x"],), loss_fn=form(loss), capture="always")
        first, loss.t = wrapped.step(X["x"]), 6.0
        return (wrapped.step(X["x"]) / first).item()

    assert mw.simulate(run, 1) == [pytest.approx(3.0)]


def frozen(seed):
    torch.manual_seed(seed)
    return nn.Linear(4, 4).requires_grad_(False)


class Scaling(nn.Module):
    def __init__(self, t):
        super().__init__()
        self.t = t

    def forward(self, h):
        return h * self.t


class Applying(nn.Linear):
    def forward(self, x, function):
        return function(super().forward(x)).square().mean()


@pytest.mark.parametrize(
    "build",
    [frozen, Scaling, lambda t: Scaling(t).forward, lambda t: functools.partial(Scaling(t))],
    ids=["weights", "attribute", "method", "partial"],
)
def test_arguments_that_print_alike_get_their_own_programs(build):
    functions, plain = [build(2), build(3)] * 2, Applying(4, 4)

    def run():
        model = mw.parallelize(copy.deepcopy(plain), (X["x"], functions[0]), capture="always")
        return [model.step(X["x"], function).item() for function in functions]

    expected = [plain(X["x"], function).item() for function in functions]
    assert mw.simulate(run, 1) == [pytest.approx(expected)]


def test_equal_modules_without_weights_share_a_program():
    assert len({flatten(nn.CrossEntropyLoss(ignore_index=0))[1].outline for _ in range(2)}) == 1


@pytest.mark.parametrize("base", [list, tuple, str])
def test_a_subclass_is_known_by_its_value_and_its_attributes(base):
    class Tagged(base):
        pass

    def tagged(value, tag):
        made = Tagged(value)
        made.tag = tag
        return made

    items = [tagged("a", "x"), tagged("a", "y"), tagged("b", "x"), Tagged(""), base("")]
    assert len({flatten(each)[1].outline for each in [*items, tagged("a", "x")]}) == len(items)
    other = torch.ones(1)
    built = flatten(tagged("a", torch.zeros(1)))[1].build([other])
    assert type(built) is Tagged and built == base("a") and built.tag is other


def statement(text, file="body.py"):
    """A body that runs one statement."""
    scope = {}
    source = f"def body(m, h):\n    global COUNT\n    {text}\n    return h"
    exec(compile(source, file, "exec"), globals(), scope)
    return scope["body"]


def visible_state(m):
    plain = {k: v for k, v in vars(m).items() if k not in ("weak", "proxy", "_parameters")}
    generators = random.getstate(), np.random.get_state()[1:], m.python.getstate()
    others = m.numpy.bit_generator.state, m.generator.get_state().tolist(), vars(m.linear)
    outside = COUNT, LOG, type(m).shared, FLAGS.t, LOCAL.t, VARIABLE.get()
    return repr((plain, generators, others, outside, torch.get_rng_state().tolist()))


WRITES = [
    ("m.balance = h.sum()", "leaves a tensor in `balance`"),
    ("m.linear.balance = h.sum()", "`linear.balance`"),
    ("setattr(m, 'balance', h.sum())", "`balance`"),
    ("m.table = m.table + h.detach().mean(0)", "`table`"),
    ("m.step += 1", "changes `step`"),
    ("del m.step", "`step`"),
    ("m.log.append(h)", "`log`"),
    ("m.log += [1]", "`log`"),
    ("m.recent.append(h)", "`recent`"),
    ("m.names.add('b')", "`names`"),
    ("m.config['last'] = h", "`config['last']`"),
    ("m.config['inner'].update(step=1)", "`config['inner']['step']`"),
    ("m.config.setdefault('all', []).append(h)", "`config['all']`"),
    ("m.counts['calls'] += 1", "`counts['calls']`"),
    ("m.settings.step += 1", "`settings.step`"),
    ("m.get_settings().step = 1", "`settings.step`"),
    ("m.slotted.step += 1", "`slotted.step`"),
    ("m.args.last = h", "`args.last`"),
    ("m.array[0] += 1", "`array`"),
    ("type(m).shared += 1", "`Model.shared`"),
    ("COUNT += 1", "COUNT`"),
    ("LOG.append(h)", "LOG`"),
    ("m.drop.eval()", "`drop.training`"),
    ("m.register_buffer('new', h.detach())", "`new`"),
    ("m.linear.register_forward_hook(lambda *_: None)", "`linear._forward_hooks"),
    ("h = h * random.random()", "random numbers from `random`"),
    ("h = h * np.random.rand()", "random numbers from `numpy.random`"),
    ("h = h * m.python.gauss(0, 1)", "`python"),
    ("h = h * m.numpy.random()", "random numbers from `numpy`"),
    ("h = h * torch.rand(4, generator=m.generator)", "a generator of its own"),
]
OTHER_EFFECTS = [
    ("FLAGS.t = h", "`flags.t`"),
    ("LOCAL.t = h", "`LOCAL.t`"),
    ("VARIABLE.set(h)", "`VARIABLE`"),
    ("h = h * np.random.default_rng().random()", "from the system"),
    ("h = h * random.Random().random()", "from the system"),
    ("h = h * time.time()", "reads a clock"),
    ("h = h * datetime.datetime.now().second", "reads a clock"),
    ("from time import perf_counter; h = h * perf_counter()", "reads a clock"),
    ("torch.manual_seed(0)", "seeds"),
    ("print(h.shape)", "prints"),
    ("h = h * len(pathlib.Path(__file__).read_text())", "opens a file"),
    ("h = h * (m.linear.bias.grad is None)", "`linear.bias.grad`"),
    ("m.total = h.sum(0)", "with a gradient in `total`"),
]


@pytest.mark.parametrize(("text", "effect"), WRITES + OTHER_EFFECTS)
def test_side_effects_are_named_with_their_line_and_undone(make, text, effect):
    model = make(statement(text))
    before = visible_state(model)
    found = captured(model)
    assert effect in found.side_effect
    assert mw.CaptureError.because(found.side_effect).line == "body.py:3"
    assert found.graph.gradients and visible_state(model) == before
    assert found.guards.failure() is None


@pytest.mark.parametrize(("text", "effect"), WRITES)
def test_a_snapshot_takes_back_a_real_call(make, text, effect):
    model = make(statement(text + "; m.total += 1; m.scalar += torch.rand([])"))
    before, snapshot = visible_state(model), Snapshot(model, buffers=True)
    for _ in range(2):
        model(**X)
        assert visible_state(model) != before
        snapshot.restore()
        assert visible_state(model) == before


def test_hooks_that_keep_things_are_side_effects_and_are_undone_after_a_failure(make):
    seen, calls = {}, 0

    def keep(module, args, output):
        nonlocal calls
        seen[module] = output
        calls += 1

    model = make(lambda m, h: h * h.sum().item())
    model.linear.register_forward_hook(keep)
    with pytest.raises(mw.CaptureError):
        captured(model)
    assert (seen, calls) == ({}, 0)
    model.body = in_a_loop
    assert "test_guards.py" in captured(model).side_effect
    snapshot = Snapshot(model)
    model(**X)
    snapshot.restore()
    assert (seen, calls) == ({}, 0)


def test_what_backward_leaves_is_a_side_effect(make):
    model = make(statement("h.register_hook(lambda g: m.log.append(g.norm()))"))
    assert "`log`" in captured(model).side_effect and not model.log
    model.body = statement("h.register_hook(lambda g: (m.total.add_(g.sum(0)), None)[1])")
    assert "backward pass changes the buffer `total`" in captured(model).side_effect


@torch.autocast("cpu", enabled=False)
def in_float32(layer, h):
    return layer(h)


@functools.lru_cache
def cached_ones(size):
    return torch.ones(size)


@pytest.mark.parametrize(
    "text",
    [
        "m.t = 1.0 + 1.0; m.weights = [1.0, 2.0]; m.names.add('a')",
        "m.log.append(h); h = m.log.pop()",
        "m.temporary = []; m.temporary.append(h); del m.temporary",
        "token = VARIABLE.set(h); VARIABLE.reset(token)",
        "logging.getLogger('model').debug('%s', h.shape); warnings.warn('once')",
        "h = h * np.random.default_rng(0).random() * random.Random(0).random()",
        "h = h * cached_ones(4)",
        "h = in_float32(m.linear, h)",
        "m.total += h.detach().sum(0)",
    ],
)
@pytest.mark.filterwarnings("ignore:once")
def test_what_leaves_nothing_behind_is_no_side_effect(make, text):
    model = make(statement(text))
    found = captured(model)
    assert found.side_effect is None
    assert type(model(**X)) is torch.Tensor
    assert found.guards.failure() is None


def test_a_cache_counts_only_until_a_real_call_has_filled_it(make):
    model = make(
        statement("m.cache = torch.ones(4) if m.cache is None else m.cache; h = h * m.cache")
    )
    first = captured(model)
    assert "`cache`" in first.side_effect and model.cache is None
    model(**X)
    assert "`cache`" in first.guards.failure() and captured(model).side_effect is None


def test_what_cannot_be_followed_is_a_side_effect(make):
    model = make(lambda m, h: h * len(m.log))
    for _ in range(2000):
        model.log = [model.log]
    assert "cannot be followed" in captured(model).side_effect


def test_a_librarys_state_is_told_from_its_one_time_bookkeeping(make):
    file = "site-packages/library.py"
    once = make(statement("m.names.add('warned'); m.ready = True", file))
    found = captured(once)
    once(**X)
    assert (found.side_effect, found.guards.failure()) == (None, None)
    for text in ("m.step += 1", "m.log.append('call')", "h, m.cache = h if m.cache else -h, True"):
        model = make(statement(text, file))
        before = visible_state(model)
        assert file in captured(model).side_effect and visible_state(model) == before


def test_an_error_that_the_model_catches_is_not_hidden(make):
    model = make(statement("try: h = h * h.sum().item()\n    except Exception: pass"))
    assert "depend on a tensor's values" in captured(model).side_effect


@torch.library.custom_op("meshwright_tests::without_shapes", mutates_args=())
def without_shapes(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("h = h[h > 0]", "depend on a tensor's values"),
        ("m.linear.bias.data.mul_(2)", "the parameter `linear.bias`"),
        ("m.linear.bias.data = m.linear.bias.data * 2", "the parameter `linear.bias`"),
        ("m.table.add_(1)", "the tensor `table`"),
        ("m.table[1:].add_(1)", "the tensor `table`"),
        ("m.table.data.add_(1)", "the tensor `table`"),
        ("m.table.data = m.table + 1", "the tensor `table`"),
        ("h.sum().backward(retain_graph=True)", "runs `backward()`"),
        ("ctypes.c_void_p(h.data_ptr())", "as a Triton kernel"),
        ("h = without_shapes(h.detach())", "does not declare the shapes"),
        ("h = h * next(m.ticks)", "the iterator `ticks`"),
        ("for _ in range(10_000): h = h.sin()", "more than 50 ops"),
        ("for _ in range(10_000): h = m.linear(h)", "`linear` runs more than 50 ops"),
    ],
)
def test_refusals_have_a_reason_and_a_line(make, text, reason):
    model = make(statement("m.step += 1\n    " + text))
    before = visible_state(model)
    with pytest.raises(mw.CaptureError, match='"auto"') as caught:
        captured(model, max_ops=50)
    assert reason in caught.value.reason and caught.value.line == "body.py:4"
    assert visible_state(model) == before


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused(make):
    model = make(in_a_loop)
    model.linear = torch.jit.script(model.linear)
    with pytest.raises(mw.CaptureError) as caught:
        captured(model)
    assert (caught.value.reason, caught.value.line) == ("`linear` is TorchScript", "")


def test_the_limit_on_ops_allows_any_depth(make):
    model = make(in_a_loop)
    model.layers = nn.ModuleList(nn.Tanh() for _ in range(60))
    assert len(captured(model, max_ops=10).graph.nodes) > 120


def test_a_trace_function_that_was_set_stays(make):
    def trace(*_):
        return None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        assert captured(make(in_a_loop)).side_effect is None and sys.gettrace() is trace
    finally:
        sys.settrace(previous)


def test_a_snapshot_does_not_walk_through_long_logs_or_data(make):
    class Data(torch.utils.data.Dataset):
        def __init__(self):
            self.served = 0

    model = make(statement("m.log.append(h); m.data.served += 1"))
    model.log, model.data = [{"step": step} for step in range(10_000)], Data()
    snapshot = Snapshot(model)
    model(**X)
    model.log[0]["step"] = -1
    snapshot.restore()
    assert (len(model.log), model.log[0], model.data.served) == (10_000, {"step": -1}, 1)


SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = SIZES | {"vocab_size": 64, "num_key_value_heads": 2}


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config), CASES["llama"].batch(2)


def qwen3():
    return hf.Qwen3ForCausalLM(hf.Qwen3Config(**TEXT, head_dim=8)), CASES["llama"].batch(2)


def roberta():
    return hf.RobertaForMaskedLM(hf.RobertaConfig(**SIZES, vocab_size=64)), CASES["llama"].batch(2)


def bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    both = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    config = hf.BartConfig(vocab_size=64, d_model=16, **both)
    return hf.BartForConditionalGeneration(config), CASES["t5"].batch(2)


def llava():
    vision = hf.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    config = hf.LlavaConfig(
        vision_config=vision, text_config=hf.LlamaConfig(**TEXT), image_token_index=63
    )
    tokens = torch.tensor([[63] * 4 + [1, 2, 3]] * 2)
    batch = {"input_ids": tokens, "labels": tokens, "pixel_values": torch.ones(2, 3, 8, 8)}
    return hf.LlavaForConditionalGeneration(config), batch


def lstm():
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0].mean()

    return Recurrent(4, 4), X


MODELS = {name: lambda case=case: (case.build(), case.batch(2)) for name, case in CASES.items()}
MODELS |= {build.__name__: build for build in (lora, qwen3, roberta, bart, llava, lstm)}


@pytest.mark.parametrize("name", MODELS)
def test_real_models_have_no_side_effects_and_stable_guards(name, monkeypatch):
    # Llava checks on the data that every image has its tokens, which no graph can do.
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")
    model, batch = MODELS[name]()
    found = captured(model.train(), batch, max_ops=2000)
    assert found.side_effect is None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        output = model.train()(**batch)
        getattr(output, "loss", output).backward()
        optimizer.step()
        assert found.guards.failure() is None
        with torch.no_grad():
            model.eval()(**batch)


def test_adapters_and_configs_are_guarded():
    model, batch = lora()
    guards = captured(model, batch).guards
    model.merge_adapter()
    assert "merged_adapters" in guards.failure()
    model.unmerge_adapter()
    assert guards.failure() is None
    with model.disable_adapter():
        assert guards.failure() is not None
    model.config.note = "never read"
    assert guards.failure() is None
    model.config.use_cache = not model.config.use_cache
    assert "config.use_cache" in guards.failure()


@pytest.mark.parametrize("mode", ["auto_parallel", "data_parallel"])
def test_guards_hold_on_sharded_parameters_and_keep_no_tensor_alive(mode):
    def run():
        model, batch = llama(num_hidden_layers=1), CASES["llama"].batch(2)
        guards = captured(model, batch).guards
        wholes = {name: weakref.ref(p.untyped_storage()) for name, p in model.named_parameters()}
        sharding = {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}
        wrapped = mw.parallelize(model, batch, parallel_mode=mode, **sharding)
        wrapped.step(**batch)
        gc.collect()  # the wrapper's own cycles
        cut = [name for name, p in model.named_parameters() if isinstance(p, mw.ShardedTensor)]
        return guards.failure(), bool(cut), [name for name in cut if wholes[name]() is not None]

    assert mw.simulate(run, 2) == [(None, True, [])] * 2


def test_the_first_lookup_of_an_op_is_no_side_effect():
    class Model(nn.Linear):
        def forward(self, x):
            return torch.ops.aten.special_entr.default(super().forward(x)).sum()

    def main():
        vars(torch.ops.aten).pop("special_entr", None)
        mw.parallelize(Model(4, 4), X, capture="always").step(**X)

    known = torch.ops.aten.special_entr
    try:
        mw.simulate(main, 1)
    finally:
        torch.ops.aten.special_entr = known
