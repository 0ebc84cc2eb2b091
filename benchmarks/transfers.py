"""What the guards add to a non-blocking copy, by default on the simulated device: `python -m benchmarks.transfers`."""

import argparse
import time
from contextlib import nullcontext
from functools import partial

import torch

from benchmarks.markdown import duration, table
from benchmarks.setups import installed
from benchmarks.timing import median_added, median_time, sample_times
from tests.simdev import device as sim

ELEMENTS = 256
COPIES = 1024
STRIDE = 8  # copies that are timed together
DEPTHS = (10, 10_000)
COLUMNS = (60, 600, 2400)
SETUPS = {"plain": nullcontext, "default": installed, "strict": partial(installed, strict=True)}


def host(device, *shape):
    return torch.ones(shape, pin_memory=device.type != "mps")


def routes(device):
    pinned, on_device = host(device, ELEMENTS), torch.ones(ELEMENTS).to(device)
    return {
        "`to(device)`, one source": lambda _: pinned.to(device, non_blocking=True),
        "`to(device)`, a source each": lambda source: source.to(device, non_blocking=True),
        '`to("cpu")`': lambda _: on_device.to("cpu", non_blocking=True),
        "`copy_` to the device": lambda _: on_device.copy_(pinned, non_blocking=True),
        "`copy_` to the host": lambda _: pinned.copy_(on_device, non_blocking=True),
    }


def per_copy(copy, sources, depth):
    """A timer. The simulated device runs one copy for each that is queued, so that `depth` stay in flight.

    The time includes the ledger's events and its release of finished copies, but not the device's work.
    """

    def sample():
        for source in sources[:depth]:
            copy(source)
        spent = 0
        for start in range(depth, depth + COPIES, STRIDE):
            chunk, before = sources[start : start + STRIDE], time.thread_time()
            for source in chunk:
                copy(source)
            spent += time.thread_time() - before
            if sim.state is not None:
                sim.step(STRIDE)
        torch.accelerator.synchronize()
        return spent / COPIES

    return sample


def per_step(copy):
    """A timer for the two copies of a step that ends by waiting, each of which gets an event."""

    def sample():
        spent = 0
        for _ in range(COPIES // STRIDE):
            before = time.thread_time()
            copy(None), copy(None)
            spent += time.thread_time() - before
            torch.accelerator.synchronize()
        return spent / (2 * COPIES // STRIDE)

    return sample


def per_column(device, count):
    """A timer for filling and sending a buffer's columns one by one, while all the earlier ones are in flight."""
    columns = host(device, 8, count).unbind(1)

    def sample():
        before = time.thread_time()
        for column in columns:
            column.fill_(2).to(device, non_blocking=True)
        spent = time.thread_time() - before
        torch.accelerator.synchronize()
        return spent / count

    return sample


def timers(device):
    """A real device sets its own pace, so there the number in flight is not known."""
    is_simulated = device.type == "sim"
    depths = DEPTHS if is_simulated else DEPTHS[:1]
    sources, copies = [host(device, ELEMENTS) for _ in range(max(depths) + COPIES)], routes(device)
    return {
        **{
            (name, f"{depth:,}" if is_simulated else "any"): per_copy(copy, sources, depth)
            for name, copy in copies.items()
            for depth in depths
        },
        ("`to(device)`, twice a step", "2"): per_step(copies["`to(device)`, one source"]),
        **{("A column, filled and sent", f"{count:,}"): per_column(device, count) for count in COLUMNS},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="sim", choices=("sim", "cuda", "xpu", "mps"))
    parser.add_argument("--seconds", type=float, default=30, help="how long to measure")
    parser.add_argument("--side-stream", action="store_true", help="copy on a stream other than the default")
    options = parser.parse_args()
    if options.device == "sim":
        sim.start()
    device = torch.device(options.device, 0)
    with torch.Stream(device) if options.side_stream else nullcontext():
        samples = sample_times(SETUPS, timers(device), seconds=options.seconds)
    rows = [
        (
            *row,
            duration(median_time(times["plain"])),
            *(duration(median_added(times[tier], times["plain"])) for tier in ("default", "strict")),
        )
        for row, times in samples.items()
    ]
    print(table(("Copy", "In flight", "Plain torch", "Added, default", "Added, strict"), rows))


if __name__ == "__main__":
    main()
