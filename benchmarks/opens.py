"""What opening an unrelated file costs while checkpoints are mapped: `python -m benchmarks.opens`."""

import tempfile
import time
import timeit
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch

from benchmarks.markdown import duration, ratio, table
from benchmarks.setups import PLAIN, installed
from benchmarks.timing import median_ratio, median_time, sample_times

COUNTS = {"1 mapping": 1, "1,000 mappings": 1000}


@contextmanager
def mapped(paths):
    with installed():
        storages = [torch.UntypedStorage.from_file(str(path), False, 4096) for path in paths]
        yield storages


def opening(path, mode):
    timer = timeit.Timer(lambda: open(path, mode).close(), timer=time.thread_time)
    return lambda: min(timer.repeat(3, 50)) / 50


def main(seconds=10):
    with tempfile.TemporaryDirectory() as folder:
        other, *paths = (Path(folder, str(number)) for number in range(max(COUNTS.values()) + 1))
        for path in other, *paths:
            path.write_bytes(bytes(4096))
        setups = {PLAIN: nullcontext} | {name: partial(mapped, paths[:count]) for name, count in COUNTS.items()}
        timers = {f'`open(path, "{mode}")`': opening(other, mode) for mode in ("rb", "r+b")}
        samples = sample_times(setups, timers, seconds=seconds)
    rows = [
        (name, duration(median_time(by[PLAIN])), *(ratio(median_ratio(by[each], by[PLAIN])) for each in COUNTS))
        for name, by in samples.items()
    ]
    print(table(("Call", PLAIN, *COUNTS), rows))


if __name__ == "__main__":
    main()
