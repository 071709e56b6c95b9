"""What the checks of a steady step cost: guards, inputs' roles, parameters, replicas and outputs.

It trains the small Llama of `step.py` with the defaults on two real ranks, and times the checks
where they run, inside whole steps.
"""

import statistics
import time
from collections import Counter
from functools import wraps

import torch
from step import RANKS, batch, llama

import meshwright as mw
from meshwright.graph.capture.guards import Guards
from meshwright.program.intermediates import GradientWatch
from meshwright.train import optimizers
from meshwright.train.eager.drift import Replicas
from meshwright.train.eager.outside import OutsideLoss
from meshwright.train.inputs.call import ModelCall
from meshwright.train.inputs.precision import RoundingCheck
from meshwright.train.module import ParallelModule

STEPS, WARMUP, TARGET = 300, 20, 0.02
CHECKS = {
    "guards": [(Guards, "failure")],
    "inputs": [(ModelCall, "of"), (RoundingCheck, "check")],
    "new parameters": [(ParallelModule, "_adopt_new_parameters")],
    "replicas": [(Replicas, "before_call")],
    "outputs": [(GradientWatch, name) for name in ("__init__", "_arrive", "_end")]
    + [(OutsideLoss, "after_call")],
    "optimizer": [(optimizers, "_before_step")],
}


def timed(function, kind, spent):
    @wraps(function)
    def call(*args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        spent[kind] += time.perf_counter() - start
        return result

    return call


def measure():
    torch.set_num_threads(1)
    spent, steps = Counter(), []
    for kind, places in CHECKS.items():
        for owner, name in places:
            setattr(owner, name, timed(getattr(owner, name), kind, spent))
    model = mw.parallelize(llama("small"), batch("small", 0))
    optimizer = torch.optim.AdamW(model.parameters())
    for index in range(WARMUP + STEPS):
        inputs, start = batch("small", index), time.perf_counter()
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append({**spent, "step": time.perf_counter() - start})
        spent.clear()
    return {kind: statistics.mean(s.get(kind, 0) for s in steps[WARMUP:]) for kind in steps[-1]}


if __name__ == "__main__":
    seconds = mw.launch(measure, RANKS)[0]
    step = seconds.pop("step")
    for kind, each in (*seconds.items(), ("all", sum(seconds.values()))):
        print(f"{kind:20}{each * 1e6:8.0f} µs{each / step:8.2%}")
    print(f"of a step of {step * 1e3:.1f} ms; the target is {TARGET:.0%}")
