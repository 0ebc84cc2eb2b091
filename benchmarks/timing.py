"""Comparing times on a machine that is never quiet: the best of many short, interleaved rounds."""

import gc
import itertools
import math
import random
import time


def best_times(setups, timers, *, seconds, costly=()):
    """`{timer: {setup: seconds}}`. A setup makes a context manager, and a timer takes one sample.

    In each round every timer is sampled under every setup, back to back and in a shuffled order.
    The `costly` setups join only one round in eight, which leaves more rounds for the close comparisons.
    """
    best = {name: dict.fromkeys(setups, math.inf) for name in timers}
    chance, deadline = random.Random(0), time.monotonic() + seconds
    for round in itertools.count():
        joining = [setup for setup in setups if round % 8 == 0 or setup not in costly]
        for name, timer in timers.items():
            for setup in chance.sample(joining, len(joining)):
                with setups[setup]():
                    best[name][setup] = min(best[name][setup], timer())
        if round >= 2 and time.monotonic() > deadline:
            break
    return best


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
