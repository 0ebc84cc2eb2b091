"""What the guards add to a non-blocking copy, on the simulated device: `python -m benchmarks.transfers`."""

import argparse
import time
from contextlib import nullcontext
from functools import partial

import torch

from benchmarks.markdown import duration, table
from benchmarks.setups import installed
from benchmarks.timing import best_times
from tests.simdev import device as sim

ELEMENTS = 256
COPIES = 256
DEPTHS = (10, 10_000)


def routes():
    device = torch.device("sim", 0)
    pinned, on_device = torch.ones(ELEMENTS).pin_memory(), torch.ones(ELEMENTS).to(device)
    return {
        "`to(device)`, one source": lambda _: pinned.to(device, non_blocking=True),
        "`to(device)`, a source each": lambda source: source.to(device, non_blocking=True),
        '`to("cpu")`': lambda _: on_device.to("cpu", non_blocking=True),
        "`copy_` to the device": lambda _: on_device.copy_(pinned, non_blocking=True),
        "`copy_` to the host": lambda _: pinned.copy_(on_device, non_blocking=True),
    }


def per_copy(copy, sources, depth):
    """A timer. The device runs one copy for each that is queued, so that `depth` stay in flight.

    The time includes the ledger's events and its release of finished copies, but not the device's work.
    """

    def sample():
        stream = torch.accelerator.current_stream()
        for source in sources[:depth]:
            copy(source)
        best = float("inf")
        for start in range(depth, depth + 4 * COPIES, COPIES):
            spent = 0
            for source in sources[start : start + COPIES]:
                before = time.perf_counter()
                copy(source)
                spent += time.perf_counter() - before
                sim.step(1, stream)
            best = min(best, spent)
        assert sim.pending() == depth
        torch.accelerator.synchronize()
        return best / COPIES

    return sample


def measure(seconds):
    sources = [torch.ones(ELEMENTS) for _ in range(max(DEPTHS) + 4 * COPIES)]
    setups = {"plain": nullcontext, "default": installed, "strict": partial(installed, strict=True)}
    timers = {(name, depth): per_copy(copy, sources, depth) for name, copy in routes().items() for depth in DEPTHS}
    return best_times(setups, timers, seconds=seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="how long to measure")
    parser.add_argument("--side-stream", action="store_true", help="copy on a stream other than the default")
    options = parser.parse_args()
    sim.start()
    with torch.Stream("sim") if options.side_stream else nullcontext():
        times = measure(options.seconds)
    rows = [
        (name, f"{depth:,}", duration(t["plain"]), *(duration(t[tier] - t["plain"]) for tier in ("default", "strict")))
        for (name, depth), t in times.items()
    ]
    print(table(("Copy", "In flight", "Plain torch", "Added, default", "Added, strict"), rows))


if __name__ == "__main__":
    main()
