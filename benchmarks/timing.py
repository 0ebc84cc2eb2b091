"""Comparing times on a machine that is never quiet: the best of many short, interleaved rounds."""

import gc
import math
import random
import time
from collections import defaultdict


def best_times(setups, timers, *, seconds, rounds=3):
    """`{timer: {setup: seconds}}`. A setup makes a context manager, and a timer takes one sample.

    Each round samples every timer under every setup. There are at least `rounds`, and more while time remains.
    """
    best = {name: defaultdict(lambda: math.inf) for name in timers}
    order, chance, deadline = list(setups), random.Random(0), time.monotonic() + seconds
    while rounds > 0 or time.monotonic() < deadline:
        rounds -= 1
        chance.shuffle(order)
        for setup in order:
            with setups[setup]():
                for name, timer in timers.items():
                    best[name][setup] = min(best[name][setup], timer())
    return {name: {setup: times[setup] for setup in setups} for name, times in best.items()}


def fastest_call(function, times=3):
    """A timer for a call that is long enough to be timed alone."""

    def sample():
        best = math.inf
        gc.disable()  # as timeit does
        try:
            for _ in range(times):
                start = time.perf_counter()
                function()
                best = min(best, time.perf_counter() - start)
        finally:
            gc.enable()
        return best

    return sample
