"""Comparing times on a machine that is never quiet: the median of the ratios within many short rounds."""

import gc
import itertools
import math
import random
import statistics
import time


def sample_times(setups, timers, *, seconds, costly=()):
    """`{timer: {setup: {round: seconds}}}`. A setup makes a context manager, and a timer takes one sample.

    In each round every timer is sampled under every setup, back to back and in a shuffled order.
    The `costly` setups join only one round in eight, which leaves more rounds for the close comparisons.
    """
    samples = {name: {setup: {} for setup in setups} for name in timers}
    chance, deadline = random.Random(0), time.monotonic() + seconds
    for round in itertools.count():
        joining = [setup for setup in setups if round % 8 == 0 or setup not in costly]
        for name, timer in timers.items():
            for setup in chance.sample(joining, len(joining)):
                with setups[setup]():
                    samples[name][setup][round] = timer()
        if round >= 2 and time.monotonic() > deadline:
            break
    return samples


def median_times(setups, timers, **options):
    """`{timer: {setup: seconds}}`."""
    samples = sample_times(setups, timers, **options)
    return {name: {setup: median_time(times) for setup, times in by.items()} for name, by in samples.items()}


def median_time(times):
    return statistics.median(times.values())


def median_ratio(times, baseline):
    """Compares within each round, so that a slow spell of the machine cancels out."""
    return statistics.median(time / baseline[round] for round, time in times.items())


def median_added(times, baseline):
    return statistics.median(time - baseline[round] for round, time in times.items())


def fastest_call(function, times=6):
    """A timer for a call that is long enough to be timed alone. The first few warm what a change of setup chills."""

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
