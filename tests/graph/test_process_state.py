"""What forward learns from the process or the system is guarded, or makes the call eager."""

# ruff: noqa: F401 (expressions given as text use these imports)
import builtins
import contextlib
import contextvars
import io
import logging
import os
import random
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import markupsafe
import numpy as np
import pytest
import torch
from torch import nn
from torch._inductor.runtime.cache_dir_utils import cache_dir

import meshwright as mw
from meshwright.graph.capture.capture import InputSpec, capture

X = torch.randn(2, 4, generator=torch.Generator().manual_seed(0))


class Scaled(nn.Linear):
    """Its loss is multiplied by an expression, which may use the model as `m`."""

    def __init__(self, expression, source="body.py", **attributes):
        super().__init__(4, 1)
        self.scale = eval(compile(f"lambda m: {expression}", source, "eval"))
        vars(self).update(attributes)

    def forward(self, x):
        return super().forward(x).sum() * (1 + self.scale(self))


def captured(model):
    return capture(model, lambda inputs: (model(*inputs),) * 2, [InputSpec.of(X)], tangents=())


@pytest.mark.parametrize(
    ("expression", "change", "is_eager"),
    [
        ("os.path.exists(m.path)", "open(m.path, 'w').close()", True),
        ("torch.backends.cudnn.enabled", "", True),
        ("LEVEL", "builtins.LEVEL = 2", False),
        ("len(dir(m.options))", "m.options.new = 1", False),
        ("torch.backends.cudnn.benchmark", "torch.backends.cudnn.benchmark = True", False),
    ],
)
def test_each_step_has_one_devices_loss(expression, change, is_eager, tmp_path, monkeypatch):
    monkeypatch.setattr(builtins, "LEVEL", 1, raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    attributes = {"path": str(tmp_path / "flag"), "options": types.SimpleNamespace()}
    plain, model = Scaled(expression, **attributes), Scaled(expression, **attributes)
    model.load_state_dict(plain.state_dict())

    def run():
        wrapped = mw.parallelize(model, (X,), capture="auto" if is_eager else "always")
        for statement in (change, ""):
            torch.testing.assert_close(wrapped.step(X), plain(X).detach())
            exec(statement, globals(), {"m": model})

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mw.simulate(run, 1)
    assert any("body.py:1" in str(each.message) for each in caught) == is_eager


@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("len(os.getcwd())", "patch.chdir(path)"),
        ("len(m.path.cwd().name)", "patch.chdir(path)"),
        ("torch.is_anomaly_enabled()", "undo(torch.autograd.set_detect_anomaly(True))"),
        ("torch.backends.cuda.math_sdp_enabled()", "undo(nn.attention.sdpa_kernel([]))"),
        ("len(np.geterr()['over'])", "undo(np.errstate(over='ignore'))"),
        ("m.generator.initial_seed() % 2", "m.generator.manual_seed(1)"),
        ("m.logger.isEnabledFor(logging.DEBUG)", "m.logger.disabled = True"),
        ("m.lock.locked()", "m.lock.acquire()"),
        ("'optional' in sys.modules", "patch.setitem(sys.modules, 'optional', os)"),
        ("'new' in dir(m)", "m.new = 1"),
        ("OPTIONS.t", "OPTIONS.t = 2"),
    ],
)
def test_a_getter_is_asked_again(expression, change, tmp_path, monkeypatch):
    monkeypatch.setattr(builtins, "OPTIONS", types.SimpleNamespace(t=1), raising=False)
    others = {"lock": threading.Lock(), "logger": logging.Logger("model"), "path": tmp_path}
    model = Scaled(expression, generator=torch.Generator().manual_seed(0), **others)
    found, before = captured(model), model(X)
    assert (found.side_effect, found.guards.failure()) == (None, None)
    with contextlib.ExitStack() as stack:
        names = {"m": model, "patch": monkeypatch, "path": tmp_path, "undo": stack.enter_context}
        exec(change, globals(), names)
        assert model(X) != before and found.guards.failure() is not None


@pytest.mark.parametrize(
    ("expression", "effect"),
    [
        ("m.path.exists()", "`os.stat()`"),
        ("len(list(m.path.glob('*')))", "uses the system"),
        ("len(m.file.getvalue())", "an open file"),
        ("torch.initial_seed() % 2", "initial_seed()`, which differs in a capture"),
        ("torch.get_rng_state().numel()", "get_rng_state()`"),
        ("len(random.getstate())", "state of a random generator"),
        ("len(np.random.get_state())", "state of a random generator"),
        ("len(contextvars.copy_context())", "context variables"),
        ("len(markupsafe._escape_inner('a'))", "cannot be watched"),
    ],
)
def test_what_cannot_be_asked_again_is_a_side_effect(expression, effect, tmp_path):
    torch.manual_seed(1)
    found = captured(Scaled(expression, path=tmp_path, file=io.StringIO()))
    assert effect in found.side_effect and found.side_effect.endswith("(body.py:1)")


def test_a_library_may_use_the_system_to_set_itself_up():
    source = "site-packages/library.py"
    assert "os.stat" in captured(Scaled("os.path.exists('.')", source)).side_effect
    once = Scaled(
        "(m.known or m.known.append(os.path.exists('.')) or m.known)[0]", source, known=[]
    )
    assert captured(once).side_effect is None


def test_torch_may_use_the_system_for_itself():
    # `torch.compile` does this each time that it is called.
    assert captured(Scaled("len(cache_dir())")).side_effect is None


def test_another_thread_has_other_thread_locals():
    model = Scaled("getattr(m.local, 't', 0)", local=threading.local())
    model.local.t = 1
    guards = captured(model).guards
    with ThreadPoolExecutor(1) as other:
        assert other.submit(model, X).result() != model(X)
        assert other.submit(guards.failure).result() and guards.failure() is None


@pytest.mark.filterwarnings("ignore:The model runs eagerly")
@pytest.mark.parametrize("mode", ["auto_parallel", "data_parallel"])
def test_forward_sees_the_users_seed(mode):
    def train(expression):
        torch.manual_seed(7)
        return mw.parallelize(Scaled(expression), (X + mw.rank(),), parallel_mode=mode).step(X)

    found, expected = (mw.simulate(train, 2, each) for each in ("torch.initial_seed()", "7"))
    torch.testing.assert_close(found, expected)
