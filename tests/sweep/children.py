"""Making many calls in forked children, and finding out which of them kill one."""

import json
import os
import resource
import signal
import traceback
from pathlib import Path

from safetensorops._checking import containment
from tests.sweep.calls import attempt
from tests.sweep.fence import Fences

SPARE_MEMORY = 256 << 20
CPU_SECONDS = 0.3  # a valid sample takes about a thousandth of this
CPU_SECONDS_ALONE = 1.5
BLOCKED_SECONDS = 120  # for a deadlock, which uses no CPU
DEATHS = ("crash", "hang")


def run_all(changes, *, spare_after_hang=True):
    """The ending of each of {name: Change}.

    One child makes call after call. A death counts only if the call also kills a fresh child by itself.
    Hangs are costly, so by default an argument that has caused one is not changed again.
    """
    endings, waiting = {}, list(changes)
    while waiting:
        finished, death = _in_child([changes[name] for name in waiting], CPU_SECONDS)
        endings.update(zip(waiting, finished, strict=False))
        if death is None:
            break
        suspect, *waiting = waiting[len(finished) :]
        change = changes[suspect]
        alone, death_alone = _in_child([change], CPU_SECONDS_ALONE)
        endings[suspect] = death_alone or alone[0]
        if death_alone is None and death["end"] == "crash":
            endings[suspect]["stray"] = True  # an earlier call must have damaged the heap
        if death_alone and death_alone["end"] == "hang" and spare_after_hang:
            waiting = [name for name in waiting if changes[name].argument != change.argument]
    return endings


def _in_child(changes, cpu_seconds):
    """The endings of the calls that the child survived, and its death if it died."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            _serve(changes, cpu_seconds, writer)
        except BaseException:
            os.write(writer, json.dumps({"broken": traceback.format_exc()}).encode() + b"\n")
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, encoding="utf-8") as pipe:
        finished = [json.loads(line) for line in pipe]
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if finished and "broken" in finished[-1]:
        raise RuntimeError(f"the sweep itself failed in a child:\n{finished[-1]['broken']}")
    if len(finished) == len(changes):
        return finished, None
    cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return finished, {"end": "hang" if cause in ("SIGPROF", "SIGALRM") else "crash", "why": cause}


def _serve(changes, cpu_seconds, pipe):
    _confine()
    fences = Fences()
    for change in changes:
        call = change.make()
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        signal.alarm(BLOCKED_SECONDS)
        ending = attempt(call, fences)
        if containment.bugs:
            ending["bugs"] = dict(containment.bugs)
            containment.bugs.clear()
        os.write(pipe, json.dumps(ending).encode() + b"\n")


def _confine():
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)  # LAPACK complains here
    os.dup2(nowhere, 2)
    for timer in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(timer, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    cap = data_pages * resource.getpagesize() + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
