"""Print what the guards cost, as Markdown tables, and draw the README's chart. It takes two minutes."""

import argparse
import importlib.util
import math
import os
import platform
import re
import sys
from pathlib import Path

import torch

import safetensorops
from benchmarks import calls, chart, steps, switching
from benchmarks.markdown import duration, ratio, table
from benchmarks.setups import CONTROL, COSTLY_IN_A_STEP, DEFAULT, PLAIN, SETUPS, STRICT
from benchmarks.timing import best_of, fastest_call, median_ratio, sample_times
from safetensorops._checking import containment

CHART = Path(__file__).resolve().parent.parent / "docs" / "overhead.png"
CHARTED = (
    "`a + b`",
    "`a.to(torch.float64)`",
    "`a.resize_(16)`",
    "Step of a tiny CNN",
    "Step of a small transformer",
    "Step under FSDP2",
)


def machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.*)", info.read_text(), re.M) if info.exists() else None
    processor = model[1] if model else platform.processor() or platform.machine()
    return f"torch {torch.__version__}, Python {platform.python_version()}, {processor}, one thread"


def ratio_table(samples, targets):
    others = [name for name in SETUPS if name != PLAIN]
    header = ["Call", PLAIN, *(["target"] if targets else []), *others]
    rows = []
    for label, by_setup in best_of(samples).items():
        ratios = {name: by_setup[name] / by_setup[PLAIN] for name in others}
        cells = {name: ratio(value) for name, value in ratios.items()}
        if round(ratios[DEFAULT], 2) > targets.get(label, math.inf):
            cells[DEFAULT] += " (missed)"
        rows.append([label, duration(by_setup[PLAIN]), *([ratio(targets[label])] if targets else []), *cells.values()])
    return table(header, rows)


def median_table(samples):
    columns = (DEFAULT, STRICT, CONTROL)
    rows = [
        [label, f"{len(by[PLAIN]):,}", *(f"{median_ratio(by[name], by[PLAIN]):.3f}×" for name in columns)]  # noqa: RUF001
        for label, by in samples.items()
    ]
    return table(["Median of the rounds", "rounds", *columns], rows)


def sample_calls(some, seconds):
    return sample_times(SETUPS, {call.label: call.timer() for call in some}, seconds=seconds)


def sample_steps(seconds):
    functions = steps.all_steps()
    timers = {label: fastest_call(step) for label, step in functions.items()}
    samples = sample_times(SETUPS, timers, seconds=seconds, costly=COSTLY_IN_A_STEP)
    if not all(math.isfinite(step()) for step in functions.values()):
        sys.exit("a model diverged, so its time means nothing")
    return samples


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--seconds", type=float, default=110, help="time to measure for; more lowers the noise")
    parser.add_argument("--chart", type=Path, default=CHART, help="where to draw (default: docs/overhead.png)")
    arguments = parser.parse_args()
    os.environ.pop("SAFETENSOROPS", None)
    safetensorops.uninstall()
    torch.set_num_threads(1)

    print(f"{machine()}\n", flush=True)
    samples = sample_calls(calls.BUDGETED, 0.15 * arguments.seconds)
    step_samples = sample_steps(0.65 * arguments.seconds)
    samples |= step_samples
    targets = dict.fromkeys(samples, steps.TARGET) | {call.label: call.target for call in calls.BUDGETED}
    print(ratio_table(samples, targets), flush=True)
    print(median_table(step_samples), flush=True)
    print(ratio_table(sample_calls(calls.OTHERS, 0.12 * arguments.seconds), {}), flush=True)
    print(table(["Switching", "time", "target"], switching.rows(0.08 * arguments.seconds)))
    if problems := safetensorops.findings() or containment.bugs:
        sys.exit(f"these calls were meant to be safe: {problems}")

    if importlib.util.find_spec("matplotlib") is None:
        print("The chart needs matplotlib: pip install matplotlib")
    else:
        chart.draw({label: samples[label] for label in CHARTED}, machine(), arguments.chart)
        print(f"The chart is in {arguments.chart}")


if __name__ == "__main__":
    main()
