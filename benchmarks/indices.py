"""What `device-indices` adds to an upload, on the simulated device: `python -m benchmarks.indices`."""

import argparse
from functools import partial

import torch

from benchmarks.markdown import duration, table
from benchmarks.setups import installed
from benchmarks.timing import fastest_call, median_added, median_ratio, median_time, sample_times
from tests.simdev import device as sim

TOKENS = (8, 4096)


def batches():
    ids = torch.randint(128_000, TOKENS, generator=torch.Generator().manual_seed(0))
    return {
        "8 x 4,096 token ids": ids,
        "the same as int32": ids.int(),
        "the same from NumPy": torch.from_numpy(ids.numpy().copy()),
        "the same in shared memory": ids.clone().share_memory_(),
        "8 x 4,096 labels, most of them -100": ids.where(ids % 7 == 0, -100),
        "32 labels": ids[0, :32].clone(),
        "8 x 4,096 floats": ids.float(),
        "8 x 3 x 32 x 32 bytes of images": torch.zeros(8, 3, 32, 32, dtype=torch.uint8),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="how long to measure")
    seconds = parser.parse_args().seconds
    sim.start()
    torch.set_num_threads(1)
    sources, device = batches(), torch.device("sim", 0)
    setups = {"without": partial(installed, rules={"device-indices": "off"}), "with": installed}
    timers = {name: fastest_call(partial(batch.to, device), times=20) for name, batch in sources.items()}
    rows = []
    for name, times in sample_times(setups, timers, seconds=seconds).items():
        without = median_time(times["without"])
        added = median_added(times["with"], times["without"])
        ratio, each = median_ratio(times["with"], times["without"]), added / sources[name].numel()
        rows.append((name, duration(without), f"{ratio:.2f}x", f"{added * 1e6:.2f} µs", f"{each * 1e9:.2f} ns"))
    print(table(("`to(device)` of", "Rule off", "Rule on", "Added", "Added an element"), rows))


if __name__ == "__main__":
    main()
