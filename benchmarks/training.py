"""What the rules on training add: `python -m benchmarks.training`. The default tier is timed with and without them."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import nn

from benchmarks import pipelines, steps
from benchmarks.markdown import duration, ratio, table
from benchmarks.setups import installed
from benchmarks.timing import fastest_call, median_ratio, median_time, sample_times

RULES = """
    lost-write dropped-result view-swap stale-optimizer unregistered-parameter lost-tie aliased-snapshot
    shared-optimizer-state stale-autocast skipped-first-step mutated-dataset unwritten-parameter
"""
PLAIN, WITHOUT, WITH = "plain", "without", "with"
SETUPS = {
    PLAIN: nullcontext,
    WITHOUT: partial(installed, rules=dict.fromkeys(RULES.split(), "off")),
    WITH: installed,
}


class Gain(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        nn.init.ones_(self.weight)


def step_over_many_parameters(**options):
    parameters = [nn.Parameter(torch.ones(4)) for _ in range(10_000)]
    for parameter in parameters:
        parameter.grad = torch.ones(4)
    return torch.optim.SGD(parameters, lr=1e-6, **options).step


def small_calls():
    a, b = torch.ones(8), torch.zeros(8)

    def assign():
        for _ in range(200):
            a[3] = 1.0

    def add():
        for _ in range(200):
            a.add_(b)

    return {"200 times `a[3] = 1.0`": assign, "200 times `a.add_(b)`": add}


def timers():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(100)))
    quick = {
        "Step of a tiny CNN": steps.step_of(steps.cnn, lr=1e-6, momentum=0.9),
        "Epoch of a DataLoader over NumPy rows": pipelines.epoch_over(pipelines.SAMPLES),
        "`state_dict()` of 100 layers": model.state_dict,
        **small_calls(),
    }
    long = {
        "SGD step over 10,000 parameters": step_over_many_parameters(),
        "Building 1,000 `nn.Linear` layers": lambda: [nn.Linear(4, 4) for _ in range(1000)],
        "Building 1,000 layers of your own": lambda: [Gain(4) for _ in range(1000)],
    }
    return {name: fastest_call(call) for name, call in quick.items()} | {
        name: fastest_call(call, 2) for name, call in long.items()
    }


def main():
    torch.set_num_threads(1)
    rows = [
        (
            name,
            duration(median_time(times[PLAIN])),
            ratio(median_ratio(times[WITH], times[PLAIN])),
            ratio(median_ratio(times[WITH], times[WITHOUT])),
        )
        for name, times in sample_times(SETUPS, timers(), seconds=40).items()
    ]
    print(table(["", "Plain torch", "Default tier", "Of which these rules"], rows))


if __name__ == "__main__":
    main()
