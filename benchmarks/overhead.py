"""Print what the guards cost, as Markdown tables, and draw the README's chart. It takes four minutes."""

import argparse
import importlib.util
import math
import os
import platform
import re
import sys
import warnings
from pathlib import Path

import torch

import safetensorops
from benchmarks import calls, chart, pipelines, steps, switching
from benchmarks.markdown import duration, ratio, table
from benchmarks.setups import CONTROL, COSTLY, DEFAULT, PLAIN, SETUPS, STRICT
from benchmarks.timing import fastest_call, median_ratio, median_time, sample_times
from safetensorops._checking import containment

CHART = Path(__file__).resolve().parent.parent / "docs" / "overhead.png"
TIERS = {name: SETUPS[name] for name in (PLAIN, DEFAULT, STRICT, CONTROL)}
COMPARED_RUNS = ("DataLoader over NumPy rows", "Step of a tiny CNN", "Step of a small transformer")


def machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.*)", info.read_text(), re.M) if info.exists() else None
    processor = model[1] if model else platform.processor() or platform.machine()
    return f"torch {torch.__version__}, Python {platform.python_version()}, {processor}, one thread"


def ratio_table(title, samples, setups):
    others = [name for name in setups if name != PLAIN]
    rows = [
        [label, duration(median_time(by[PLAIN])), *(ratio(median_ratio(by[name], by[PLAIN])) for name in others)]
        for label, by in samples.items()
    ]
    return table([title, PLAIN, *others], rows)


def sample(timers, seconds):
    """Those that the chart shows are timed under every setup, and the others in the tiers alone."""
    compared = {label for label in timers if label in COMPARED_RUNS} | {call.label for call in calls.COMPARED}
    samples = {}
    for label, timer in timers.items():
        setups = SETUPS if label in compared else TIERS
        samples |= sample_times(setups, {label: timer}, seconds=seconds / len(timers), costly=COSTLY)
    return samples


def sample_runs(functions, seconds):
    for function in functions.values():
        function()  # which may compile
    return sample({label: fastest_call(function) for label, function in functions.items()}, seconds)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--seconds", type=float, default=200, help="time to measure for; more lowers the noise")
    parser.add_argument("--chart", type=Path, default=CHART, help="where to draw (default: docs/overhead.png)")
    arguments = parser.parse_args()
    os.environ.pop("SAFETENSOROPS", None)
    safetensorops.uninstall()
    torch.set_num_threads(1)

    print(f"{machine()}\n", flush=True)
    warnings.simplefilter("ignore")  # that an array is read-only
    samples = sample({call.label: call.timer() for call in calls.COMPARED + calls.OTHERS}, 0.25 * arguments.seconds)
    print(ratio_table("Call", samples, TIERS), flush=True)
    runs = sample_runs(pipelines.all_pipelines(), 0.15 * arguments.seconds)
    training = steps.all_steps()
    runs |= sample_runs(training, 0.55 * arguments.seconds)
    if not all(math.isfinite(step()) for step in training.values()):
        sys.exit("a model diverged, so its time means nothing")
    print(ratio_table("Work", runs, TIERS), flush=True)
    compared = {label: by for label, by in (samples | runs).items() if len(by) == len(SETUPS)}
    print(ratio_table("Other ways to watch", compared, [name for name in SETUPS if name not in TIERS]), flush=True)
    print(table(["Switching", "time"], switching.rows(0.05 * arguments.seconds)))
    if problems := safetensorops.findings() or containment.bugs:
        sys.exit(f"these calls were meant to be safe: {problems}")

    if importlib.util.find_spec("matplotlib") is None:
        print("The chart needs matplotlib: pip install matplotlib")
    else:
        chart.draw(compared, machine(), arguments.chart)
        print(f"The chart is in {arguments.chart}")


if __name__ == "__main__":
    main()
