"""Running code in a child process, so that a crash ends only that child."""

import ctypes
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import textwrap
import traceback
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
MEMORY_CAP = 12 << 30
M_PERTURB = -6

# The server imports torch once and never runs it, so each child is both fresh and quick to start.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "numpy", "pytest", "safetensorops._runtime.engine"])


class Ending(NamedTuple):
    outcome: str
    """ok, raised, wrong (a failed assert), crash or hang."""
    detail: str = ""
    refused_by: str | None = None
    findings: tuple = ()
    bugs: tuple = ()


def _attempt(function, options, around, caps_memory, pipe):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if caps_memory and sys.platform == "linux" and "asan" not in os.environ.get("LD_PRELOAD", ""):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(M_PERTURB, 165)  # glibc scribbles over freed and fresh memory
    warnings.simplefilter("ignore")

    import safetensorops
    from safetensorops._checking.containment import bugs

    if options is not None:
        safetensorops.install(**options)
    try:
        with around():
            function()
        ending = Ending("ok")
    except Exception as error:
        finding = getattr(error, "finding", None)
        outcome = "wrong" if type(error) is AssertionError else "raised"
        ending = Ending(outcome, traceback.format_exc(), finding and finding.rule)
    pipe.send(ending._replace(findings=tuple(safetensorops.findings()), bugs=tuple(bugs.items())))


def isolated(function, options=None, *, seconds=120, around=nullcontext, caps_memory=True):
    """Call a module-level function in a child, after `install(**options)` unless options is None."""
    reader, writer = CONTEXT.Pipe(duplex=False)
    child = CONTEXT.Process(target=_attempt, args=(function, options, around, caps_memory, writer))
    child.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(seconds) else Ending("hang", f"over {seconds} s")
    except EOFError:
        child.join()
        return Ending("crash", signal.Signals(-child.exitcode).name if child.exitcode < 0 else str(child.exitcode))
    finally:
        reader.close()
        child.kill()
        child.join()


def python(*arguments, env=None, seconds=300, **options):
    """Run a fresh interpreter, as a user would."""
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=seconds, **options)


def script(source, **options):
    return python("-c", textwrap.dedent(source), **options)
