"""Print how the guards' time and memory grow with the job."""

import gc
import os
import time
import warnings
from functools import partial

import numpy as np
import torch

import safetensorops
from benchmarks.markdown import ratio, table
from benchmarks.setups import DEFAULT, PLAIN, SETUPS, STRICT
from benchmarks.timing import fastest_call, median_ratio, sample_times
from tests.isolation import CONTEXT

SIZES = (100, 1000, 10_000)
CACHED_SAMPLES = 500_000


def list_as_out(count):
    source, outs = torch.ones(count, 4), list(torch.zeros(count, 4))
    return partial(torch.unbind_copy, source, out=outs)


def foreach_on_one_buffer(count):
    weights, gradients = (list(half) for half in torch.ones(2, count, 4))
    return partial(torch._foreach_add_, weights, gradients)


def among_borrowed_tensors(count):
    with SETUPS[DEFAULT]():  # operands are looked at only once the guards have seen a buffer borrowed
        alive = [torch.frombuffer(bytearray(16), dtype=torch.float32) for _ in range(count)]
    return lambda: torch.stack(alive)


def among_freed_storages(count):
    freed, x = [torch.ones(4) for _ in range(count)], torch.ones(4)
    with SETUPS[DEFAULT]():
        for tensor in freed:
            tensor.untyped_storage().resize_(0)
    return lambda: [x + x for _ in range(100)] and freed


JOBS = {
    "`out=` is a list of so many tensors": list_as_out,
    "`_foreach_add_` on so many views of one buffer": foreach_on_one_buffer,
    "`stack` of so many `frombuffer` tensors": among_borrowed_tensors,
    "Additions beside so many freed storages": among_freed_storages,
}


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def cache_samples(setup):
    """Per sample: the bytes, the objects that the collector tracks, and its time."""
    rows = list(np.ones((CACHED_SAMPLES, 4), "float32"))
    with SETUPS[setup]():
        torch.from_numpy(rows[0])
        gc.collect()
        objects, before = len(gc.get_objects()), resident_bytes()
        cached = [torch.from_numpy(row) for row in rows]
        grown, start = resident_bytes() - before, time.thread_time()
        gc.collect()
        seconds = time.thread_time() - start
        return [each / len(cached) for each in (grown, len(gc.get_objects()) - objects, seconds)]


def main():
    os.environ.pop("SAFETENSOROPS", None)
    safetensorops.uninstall()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    setups, rows = {name: SETUPS[name] for name in (PLAIN, DEFAULT)}, []
    for label, make in JOBS.items():
        samples = sample_times(setups, {size: fastest_call(make(size), 3) for size in SIZES}, seconds=4)
        rows.append([label, *(ratio(median_ratio(by[DEFAULT], by[PLAIN])) for by in samples.values())])
    print(table(["Default tier", *(f"{size:,}" for size in SIZES)], rows), flush=True)

    rows = []
    for setup in (PLAIN, DEFAULT, STRICT):
        with CONTEXT.Pool(1) as pool:  # a fresh heap for each
            nbytes, objects, seconds = pool.apply(cache_samples, (setup,))
        rows.append([setup, f"{nbytes:.0f}", f"{objects:.1f}", f"{seconds * 1e9:.0f} ns"])
    print(table([f"Each of {CACHED_SAMPLES:,} `from_numpy` tensors", "bytes", "objects", "a collection"], rows))


if __name__ == "__main__":
    main()
