"""Print what it costs to keep the call in progress, for crash records. It builds the core with and without that."""

import shutil
import subprocess
import sysconfig
import tempfile
import time
import timeit
from contextlib import contextmanager
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import torch

from benchmarks.markdown import table
from benchmarks.timing import median_ratio, sample_times
from safetensorops._hooks.handlers import CacheKey, Outcome, Stage, find_target
from safetensorops._operators.selectors import NOTHING

SOURCES = Path(__file__).parent.parent / "safetensorops" / "_hooks" / "native"
FLAGS = ["-shared", "-fPIC", "-std=c11", "-O2", "-DNDEBUG", "-fvisibility=hidden", f"-I{sysconfig.get_path('include')}"]

# The record becomes a local that nothing reads, and the compiler drops the stores.
WITHOUT = "\n#define progress_of_this_thread() (&(Progress){0})\n"


def built(folder, addition):
    shutil.copytree(SOURCES, folder)
    with open(folder / "progress.h", "a") as header:
        header.write(addition)
    subprocess.run(["cc", *FLAGS, *folder.glob("*.c"), "-o", folder / "core.so"], check=True)
    return module_from_spec(spec_from_file_location(f"{folder.name}._core", folder / "core.so"))


@contextmanager
def hooking_add(core):
    """With a handler that never fires, as on a safe call."""
    never = core.Trigger("any_of", NOTHING, NOTHING, 0, 0, ())
    hook = core.Hook(((never, print, Stage.BEFORE, Outcome.ANY, CacheKey.NONE),), NOTHING, False)
    plan, target = core.Plan(None), find_target("torch.Tensor.__add__")
    plan.add(target.native, target.path, None, hook)
    core.activate(plan)
    try:
        yield
    finally:
        core.activate(None)


def main():
    torch.set_num_threads(1)
    add = timeit.Timer("a + b", globals={"a": torch.ones(4), "b": torch.ones(4)}, timer=time.thread_time)
    with tempfile.TemporaryDirectory() as scratch:
        builds = {"kept": "", "not kept": WITHOUT}
        setups = {name: partial(hooking_add, built(Path(scratch, name), text)) for name, text in builds.items()}
        times = sample_times(setups, {"": partial(add.timeit, 200)}, seconds=10)[""]
    ratio = median_ratio(times["kept"], times["not kept"])
    print(table(["Crash records", "measured"], [("`a + b`, against a core that keeps no call", f"{ratio:.3f}x")]))


if __name__ == "__main__":
    main()
