"""What the guard on mapped files costs correct programs, at two sizes: `python -m benchmarks.files`."""

import itertools
import os
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch

import safetensorops
from benchmarks.markdown import duration, ratio, table
from benchmarks.setups import DEFAULT, PLAIN, installed
from benchmarks.timing import median_added, median_ratio, median_time, sample_times

CHUNK = bytes(1 << 17)


def each_takes(action, times):
    """The first call is left out: it reads the process's mappings, once after each install()."""

    def sample():
        action()
        start = time.perf_counter()
        for _ in range(times):
            action()
        return (time.perf_counter() - start) / times

    return sample


@contextmanager
def appending(folder, count):
    """The file of so many chunks is mapped anew after each append, and the last mapping is alive at the next."""
    path, mapped = folder / "features", []
    path.write_bytes(CHUNK * count)

    def append():
        with path.open("ab") as file:
            file.write(CHUNK)
        mapped[:] = [torch.from_file(str(path), size=count * len(CHUNK), dtype=torch.uint8)]

    def sample():
        mapped.clear()
        os.truncate(path, count * len(CHUNK))
        return each_takes(append, 20)()

    yield sample


@contextmanager
def mapping(folder, count):
    paths = [folder / f"shard-{number}" for number in range(count)]
    for path in paths:
        path.write_bytes(bytes(4096))
    with installed():
        yield [torch.from_file(str(path), size=1024) for path in paths]


@contextmanager
def saving(folder, count):
    state = torch.nn.Linear(16, 16).state_dict()
    with mapping(folder, count) as shards:
        safetensorops.uninstall()
        yield each_takes(lambda: shards and torch.save(state, folder / "last.pt"), 10)


@contextmanager
def updating(folder, count):
    path, rows = folder / "table", itertools.cycle(range(256))
    path.write_bytes(bytes(1 << 20))

    def update():
        np.memmap(path, "float32", "r+", shape=(256, 1024))[next(rows)] = 1

    with mapping(folder, count) as shards:
        safetensorops.uninstall()
        yield each_takes(lambda: shards and update(), 20)


@contextmanager
def upsampling(_, side):
    images = torch.randn(1, 16, side, side).contiguous(memory_format=torch.channels_last)
    out = torch.empty(1, 16, 2 * side, 2 * side, memory_format=torch.channels_last)
    yield each_takes(lambda: torch._C._nn.upsample_nearest2d(images, out.shape[2:], out=out), 10)


WORK = {
    "An append to a mapped file of {:,} chunks of 128 kB": (appending, 200, 2000),
    "A save beside {:,} mapped files": (saving, 2000, 20_000),
    "`np.memmap` in `r+` mode beside {:,} mapped files": (updating, 2000, 20_000),
    "A channels-last upsample of {0} × {0} pixels into `out=`": (upsampling, 64, 203),  # noqa: RUF001
}


def main(seconds=3):
    torch.set_num_threads(1)
    rows = []
    for label, (prepare, *sizes) in WORK.items():
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder, prepare(Path(folder), size) as timer:
                by = sample_times({PLAIN: nullcontext, DEFAULT: installed}, {label: timer}, seconds=seconds)[label]
            added = duration(max(median_added(by[DEFAULT], by[PLAIN]), 0))
            rows.append(
                (
                    label.format(size),
                    duration(median_time(by[PLAIN])),
                    ratio(median_ratio(by[DEFAULT], by[PLAIN])),
                    added,
                )
            )
    print(table(("Work", PLAIN, DEFAULT, "added"), rows))
    assert not safetensorops.findings()


if __name__ == "__main__":
    main()
