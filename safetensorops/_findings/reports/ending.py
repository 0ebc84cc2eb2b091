"""Noticing that this process is ending, and whether cleanly."""

from __future__ import annotations

import atexit
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple

from safetensorops._findings import Frame, places
from safetensorops._findings.interruptions import tolerating
from safetensorops._findings.reports import identity

_FORKING = ("multiprocessing.popen_fork", "multiprocessing.forkserver")
_LONGEST_MESSAGE = 4000
_LAST = -1000  # among the finalizers of multiprocessing


class Uncaught(NamedTuple):
    """An exception that ends the process. It holds no frame."""

    exception: str
    message: str
    stack: tuple[Frame, ...]
    timestamp: float


class Ending(NamedTuple):
    status: int = 0
    """As far as Python code can know it: nothing shows it the argument of the main process's `sys.exit`."""
    uncaught: Uncaught | None = None


_in_flight: tuple[object, float] = None, 0


def call_at_end(callback: Callable[[Ending], None]) -> None:
    """It may be called more than once. A forked child needs a call of its own."""

    def in_worker(_: object = None) -> None:
        if identity.is_worker():
            util.Finalize(None, lambda: callback(_ending_of_worker()), exitpriority=_LAST)

    util: Any = sys.modules.get("multiprocessing.util")
    atexit.register(lambda: callback(_ending(_last_error())))
    # A worker leaves by os._exit, and drops the finalizers that it has when it starts its target.
    if util is not None:
        util.register_after_fork(callback, in_worker)
        in_worker()


def note_exception_in_flight() -> None:
    """A rank that leaves its group in a `finally` makes its peers fail, and they may well reach the top before it."""
    global _in_flight
    if (error := sys.exc_info()[1]) is not None:
        _in_flight = _identity_of(error), time.time()


def _identity_of(error: BaseException) -> object:
    """Most exceptions take no weak reference, and a strong one would keep their tensors."""
    raised_at = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)][-1:]
    return id(error), type(error), raised_at


def ends_the_program(trace: TracebackType | None) -> bool:
    """pytest, interactive shells and the callbacks of C libraries print errors that they go on to survive."""
    return trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")


def uncaught(error: BaseException) -> Uncaught:
    timestamp = _in_flight[1] if _in_flight[0] == _identity_of(error) else time.time()
    frames = [
        Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if places.is_users(frame)
    ]
    message = ""
    with tolerating(Exception):
        message = str(error)[:_LONGEST_MESSAGE]
    return Uncaught(type(error).__name__, message, tuple(frames[-places.STACK_DEPTH :]), timestamp)


def _last_error() -> BaseException | None:
    return getattr(sys, "last_value", None) if ends_the_program(getattr(sys, "last_traceback", None)) else None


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
    if not isinstance(error, SystemExit):
        return Ending(1, uncaught(error))
    status = int(error.code) if isinstance(error.code, int) else int(error.code is not None)
    # torch.multiprocessing.spawn catches a rank's exception, and exits while it is handling it.
    return Ending(status, uncaught(error.__context__) if status and error.__context__ is not None else None)
