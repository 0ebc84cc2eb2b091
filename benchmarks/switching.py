"""What it costs to have the package, and to switch the guards on and off."""

import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import timeit
import venv
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import safetensorops
from benchmarks.markdown import duration
from benchmarks.setups import installed
from benchmarks.timing import fastest_call, median_times

FIRST_INSTALL = """
import time, torch
start = time.perf_counter()
import safetensorops
safetensorops.install()
print(time.perf_counter() - start)
"""


def _statement(statement, setup, number, seconds):
    timer = timeit.Timer(statement, globals={**vars(safetensorops), "step": safetensorops.guard(lambda: None)})
    return median_times({"": setup}, {"": lambda: min(timer.repeat(5, number)) / number}, seconds=seconds)[""][""]


def _environment(**settings):
    return {name: value for name, value in os.environ.items() if not name.startswith("SAFETENSOROPS")} | settings


def _start_up(seconds):
    """In two empty environments, of which one has the start-up hook."""
    hook = Path(sysconfig.get_path("purelib"), "safetensorops.pth")
    if not hook.exists():
        return [("Interpreter start-up", "not measured: the package is not installed")]
    with tempfile.TemporaryDirectory() as folder:
        bare, hooked = Path(folder, "bare"), Path(folder, "hooked")
        for environment in (bare, hooked):
            venv.create(environment, symlinks=True)
        shutil.copy(hook, next(hooked.glob("lib/*/site-packages")))

        def starting(environment, **settings):
            command = [environment / "bin" / "python", "-c", "pass"]
            return fastest_call(partial(subprocess.run, command, env=_environment(**settings), check=True), 1)

        timers = {
            "Interpreter start-up without the package": starting(bare),
            "The same with it": starting(hooked),
            "The same with `SAFETENSOROPS=1`": starting(hooked, SAFETENSOROPS="1"),
        }
        times = median_times({"": nullcontext}, timers, seconds=seconds)
    return [(label, duration(time[""])) for label, time in times.items()]


def _first_install():
    """With bytecode cached, as it is after `pip install`. The first run writes it."""
    with tempfile.TemporaryDirectory() as cache:
        environment = _environment(PYTHONPYCACHEPREFIX=cache, PYTHONDONTWRITEBYTECODE="")
        times = [
            float(subprocess.check_output([sys.executable, "-c", FIRST_INSTALL], env=environment)) for _ in range(6)
        ]
    return statistics.median(times[1:])


def rows(seconds):
    """What was measured, and its time."""
    statements = [
        ("`install()` and `uninstall()`, once warm", "install(); uninstall()", nullcontext, 1),
        ("The same in the strict tier", "install(strict=True); uninstall()", nullcontext, 1),
        ("A guarded call that switches the hooks on and off", "step()", nullcontext, 1),
        ("A guarded call, while installed", "step()", installed, 50),
        ("An empty `with guard():`, while installed", "with guard(): pass", installed, 50),
    ]
    return [
        *((label, duration(_statement(*how, seconds / 8))) for label, *how in statements),
        ("Importing the package and the first `install()`", duration(_first_install())),
        *_start_up(seconds / 2),
    ]
