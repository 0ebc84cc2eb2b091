"""Threads that copy temporaries and never synchronise, on the simulated device: memory must stay flat.

Run it as `python -m benchmarks.transfers_soak`.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import torch

import safetensorops
from benchmarks.markdown import table
from tests.simdev import device as sim

ELEMENTS = 256
STAGES = 10
LAG = 100  # copies that each thread leaves in flight
MOST_GROWTH = 16 << 20  # a leak of even 20 bytes a copy would exceed this


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def feed(stream, copies):
    with stream or nullcontext():
        on_device = torch.empty(ELEMENTS, device="sim")
        for number in range(copies):
            if number % 2:
                torch.empty(ELEMENTS).copy_(on_device, non_blocking=True)
            else:
                torch.empty(ELEMENTS).to("sim", non_blocking=True)
            if number >= LAG:
                sim.step(1)
        sim.step(LAG)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--copies", type=int, default=1_000_000)
    options = parser.parse_args()
    sim.start()
    safetensorops.install()
    streams = [torch.Stream("sim") if thread % 2 else None for thread in range(options.threads)]
    share = options.copies // (STAGES * options.threads)
    rows, sizes = [], []
    with ThreadPoolExecutor(options.threads) as pool:
        for stage in range(1, STAGES + 1):
            list(pool.map(feed, streams, [share] * options.threads))
            sizes.append(resident_bytes())
            copies = stage * share * options.threads
            rows.append((f"{copies:,}", f"{sizes[-1] / 2**20:.1f} MiB", sim.state.events, sim.state.dangling))
    print(table(("Copies", "Resident", "Events made", "Met freed memory"), rows, text_columns=0))
    growth = sizes[-1] - sizes[0]
    print(f"Growth after the first tenth: {growth / 2**20:.1f} MiB. The host waited {sim.state.waits} times.")
    return int(growth > MOST_GROWTH or sim.state.dangling > 0)


if __name__ == "__main__":
    sys.exit(main())
