"""What the guards add to compiling, and to a call of what was compiled: `python -m benchmarks.compiling`.

Inductor's cache is filled first. Time in the C++ compiler, which the guards cannot change, would only hide their cost.
"""

import gc
import sys
import time
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

import safetensorops
from benchmarks.markdown import duration, ratio, table
from benchmarks.setups import CONTROL, DEFAULT, PLAIN, SETUPS, STRICT
from benchmarks.timing import fastest_call, median_ratio, median_time, sample_times

TIERS = {name: SETUPS[name] for name in (PLAIN, DEFAULT, STRICT, CONTROL)}


def compiled_step(backend):
    """Batch norm makes it a graph that writes arguments, which is the kind that the guards stand round."""
    model = nn.Sequential(*(layer for _ in range(2) for layer in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU())))
    batch = torch.randn(8, 16)
    function = eval("lambda: model(batch).sum()", {"model": model, "batch": batch})  # new code has no graph yet
    forward = torch.compile(function, backend=backend)
    return lambda: forward().backward()


def compile_timer(backend):
    def sample():
        torch.compiler.reset()
        step = compiled_step(backend)
        gc.collect()
        gc.disable()  # a full collection costs as much as the compiling, and falls where it will
        try:
            start = time.process_time()
            step()
            return time.process_time() - start
        finally:
            gc.enable()

    sample()
    return sample


def sample_steps(seconds):
    """Each tier runs a graph that was compiled under it."""
    timers, present = {}, []

    @contextmanager
    def under(name):
        present[:] = [name]
        with TIERS[name]():
            yield

    for name in TIERS:
        with under(name):
            (step := compiled_step("inductor"))()
            timers[name] = fastest_call(step, times=20)
    setups = {name: partial(under, name) for name in TIERS}
    return sample_times(setups, {"A compiled step": lambda: timers[present[0]]()}, seconds=seconds)


def main(seconds=40):
    torch.set_num_threads(1)
    timers = {f"Compiling a step with {backend}": compile_timer(backend) for backend in ("aot_eager", "inductor")}
    gc.freeze()  # or each collection would walk all of torch
    samples = sample_times(TIERS, timers, seconds=0.8 * seconds)
    samples |= sample_steps(0.2 * seconds)
    others = [name for name in TIERS if name != PLAIN]
    rows = [
        (name, duration(median_time(by[PLAIN])), *(ratio(median_ratio(by[each], by[PLAIN])) for each in others))
        for name, by in samples.items()
    ]
    print(table(("Work", PLAIN, *others), rows))
    if found := safetensorops.findings():
        sys.exit(f"these steps were meant to be safe: {found}")


if __name__ == "__main__":
    main()
