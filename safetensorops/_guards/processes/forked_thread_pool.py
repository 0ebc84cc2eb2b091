"""A forked child inherits GNU OpenMP's pool of workers, but not their threads."""

from __future__ import annotations

import sys

from safetensorops._checking.rule import Rule
from safetensorops._system import openmp


def _unneeded() -> str | None:
    return None if sys.platform != "win32" and openmp.is_gnu() else "only GNU's OpenMP runtime hangs after a fork"


FORKED_THREAD_POOL = Rule(
    "forked-thread-pool",
    summary="A forked child hangs in its first parallel operation.",
    explanation="Once a thread has run a parallel operation, GNU OpenMP keeps a pool of workers for it. A child "
    "inherits the pool without its threads, and waits for them for ever. The guard makes the child start a pool "
    "of its own, of the same size.",
    remedy="start processes with the spawn or forkserver method",
    unneeded=_unneeded,
    unsupported=lambda: None if openmp.thread_state() else "the OpenMP runtime's state cannot be found",
)


@FORKED_THREAD_POOL.after("os.fork", "os.forkpty")
def start_afresh(result: int | tuple[int, int]) -> None:
    # Stopping the parent's pool instead would hang a parent that has itself inherited one.
    # A fork is no fault, since most children start no parallel operation. So there is no finding, even without repairs.
    if (result if isinstance(result, int) else result[0]) == 0 and FORKED_THREAD_POOL.may_repair():
        openmp.forget_workers()
