"""What the default tier costs when each call has a new shape: `python -m benchmarks.shapes`."""

import itertools
import sys
import time
import timeit

import torch
import torch.nn.functional as F
from torch import nn

import safetensorops
from benchmarks.markdown import duration, ratio, table
from benchmarks.setups import CONTROL, DEFAULT, PLAIN, SETUPS
from benchmarks.timing import median_ratio, median_time, sample_times

SAMPLE_SECONDS = 2e-3
PAIRS = [*itertools.product(range(4, 54), repeat=2)]  # more than a check remembers by their exact sizes


def calls():
    """By name, a function and the arguments that it is called with in turn."""
    cache, memory = torch.ones(1, 2, 1024, 8), torch.ones(1 << 14)

    def ones(*shape):
        return memory[: torch.Size(shape).numel()].view(shape)

    images = [(ones(1, 2, height, width),) for height, width in PAIRS]
    sequences = [(ones(batch, length, 4),) for batch, length in PAIRS]
    library = torch.library.Library("benchmark", "FRAGMENT")
    library.define("negate(Tensor x) -> Tensor")
    library.impl("negate", torch.neg, "CPU")
    return {
        "Embedding bag": (
            nn.EmbeddingBag(1000, 32),
            [
                (torch.zeros(count, dtype=torch.long), torch.arange(bags))
                for count in range(64, 200)
                for bags in range(1, 64)
            ],
        ),
        "Attention over a growing cache": (
            F.scaled_dot_product_attention,
            [(cache[:, :, :new], cache[:, :, :old], cache[:, :, :old]) for old in range(1, 600) for new in range(1, 5)],
        ),
        "Max pooling": (lambda image: F.max_pool2d(image, 2), images),
        "Convolution": (nn.Conv2d(2, 2, 3), images),
        "Batch norm": (nn.BatchNorm2d(2).eval(), images),
        "Reflection padding": (nn.ReflectionPad2d(1), images),
        "Linear layer and layer norm": (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), sequences),
        "LSTM": (nn.LSTM(4, 4), sequences),
        "A custom operator": (lambda x, _library=library: torch.ops.benchmark.negate(x), sequences),
    }


def timer_of(function, arguments):
    turns = itertools.cycle(arguments)
    timer = timeit.Timer(lambda: function(*next(turns)), timer=time.thread_time)
    number = max(3, int(SAMPLE_SECONDS / timer.timeit(20) * 20))

    def sample():
        timer.timeit(number // 3)  # which warms what a change of setup has chilled
        return timer.timeit(number) / number

    return sample


@torch.no_grad()
def main(seconds=30):
    torch.set_num_threads(1)
    timers = {name: timer_of(*call) for name, call in calls().items()}
    samples = sample_times({name: SETUPS[name] for name in (PLAIN, DEFAULT, CONTROL)}, timers, seconds=seconds)
    rows = [
        (
            name,
            duration(median_time(by[PLAIN])),
            *(ratio(median_ratio(by[each], by[PLAIN])) for each in (DEFAULT, CONTROL)),
        )
        for name, by in samples.items()
    ]
    print(table(("A new shape in each call", PLAIN, DEFAULT, CONTROL), rows))
    if found := safetensorops.findings():
        sys.exit(f"these calls were meant to be safe: {found}")


if __name__ == "__main__":
    main()
