"""Making many calls in forked children, and finding out which of them kill one."""

import json
import os
import resource
import signal
import traceback
from collections import Counter
from pathlib import Path

from safetensorops._checking import containment
from tests.sweep.calls import attempt
from tests.sweep.fence import Fences

SPARE_MEMORY = 48 << 20
CPU_SECONDS = 0.15  # a valid sample takes about a thousandth of this
CPU_SECONDS_ALONE = 0.75
SLOWEST_CLOCK = 15  # times the CPU limit: for a deadlock, which uses no CPU
DEATHS = ("crash", "hang")


def run_all(changes, *, spare_after=None):
    """The ending of each of {(operator, name): Change}.

    One child makes call after call. A death counts only if the call also kills a fresh child by itself. Deaths are
    costly, so an argument of an operator is left alone once it has caused `spare_after` crashes, or one hang.
    """
    endings, waiting, toll = {}, list(changes), Counter()
    while waiting:
        finished, death = _in_child(list(map(changes.get, waiting)), CPU_SECONDS)
        endings.update(zip(waiting, finished, strict=False))
        if death is None:
            break
        suspect, *waiting = waiting[len(finished) :]
        is_confirmed = not finished and death["end"] == "crash"
        alone, death_alone = ([], death) if is_confirmed else _in_child([changes[suspect]], CPU_SECONDS_ALONE)
        endings[suspect] = death_alone or alone[0]
        if death_alone is None and death["end"] == "crash":
            endings[suspect]["stray"] = True  # an earlier call must have damaged the heap
        if spare_after:
            is_slow = "hang" in (death["end"], endings[suspect]["end"])
            toll.update(dict.fromkeys(_causes(suspect, changes), spare_after if is_slow else 1))
            if spared := {cause for cause in _causes(suspect, changes) if toll[cause] >= spare_after}:
                waiting = [key for key in waiting if spared.isdisjoint(_causes(key, changes))]
    return endings


def _causes(key, changes):
    packet = key[0].partition(".")[0]
    return [(packet, argument) for argument in changes[key].arguments]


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
        _cap_memory()
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        signal.setitimer(signal.ITIMER_REAL, cpu_seconds * SLOWEST_CLOCK)
        try:
            ending = attempt(change.make(), fences)
        except (RuntimeError, AttributeError):  # torch cannot build such a tensor, or unpickle its dtype
            ending = {"end": "skipped"}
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


def _cap_memory():
    """Anew for each call, since oneDNN keeps the code that it generates."""
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    cap = data_pages * resource.getpagesize() + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.getrlimit(resource.RLIMIT_DATA)[1]))
