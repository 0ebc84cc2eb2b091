"""Noticing that this process is ending, and whether cleanly."""

from __future__ import annotations

import atexit
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple

from safetensorops._findings import Frame, places
from safetensorops._findings.reports import identity

_FORKING = ("multiprocessing.popen_fork", "multiprocessing.forkserver")
_LAST = -1000  # among the finalizers of multiprocessing


class Ending(NamedTuple):
    status: int = 0
    """As far as Python code can know it: nothing shows it the argument of the main process's `sys.exit`."""
    exception: str | None = None
    stack: tuple[Frame, ...] = ()


def call_at_end(callback: Callable[[Ending], None]) -> None:
    """It may be called more than once. A forked child needs a call of its own."""

    def in_worker(_: object = None) -> None:
        if identity.is_worker():
            util.Finalize(None, lambda: callback(_ending_of_worker()), exitpriority=_LAST)

    util: Any = sys.modules.get("multiprocessing.util")
    atexit.register(lambda: callback(_ending(_uncaught())))
    # A worker leaves by os._exit, and drops the finalizers that it has when it starts its target.
    if util is not None:
        util.register_after_fork(callback, in_worker)
        in_worker()


def _uncaught() -> BaseException | None:
    """pytest and interactive shells set `sys.last_value` too, for errors that they go on to survive."""
    trace: TracebackType | None = getattr(sys, "last_traceback", None)
    reached_the_top = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return getattr(sys, "last_value", None) if reached_the_top else None


def _ending_of_worker() -> Ending:
    """Finalizers run while the target's exception is in flight or, from Python 3.12.4, once it has become a status."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "_bootstrap":
            break
        if frame.f_globals.get("__name__") in _FORKING and isinstance(status := frame.f_locals.get("code"), int):
            return Ending(status)
    return _ending(sys.exc_info()[1])


def _ending(error: BaseException | None) -> Ending:
    if error is None:
        return Ending()
    if isinstance(error, SystemExit):
        return Ending(int(error.code) if isinstance(error.code, int) else int(error.code is not None))
    frames = [
        Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if places.is_users(frame)
    ]
    return Ending(1, type(error).__name__, tuple(frames[-places.STACK_DEPTH :]))
