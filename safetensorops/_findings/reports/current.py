"""This process's report, which follows the variable and is renewed at a fork."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from functools import partial
from types import TracebackType

from safetensorops._findings import Finding, Verdict
from safetensorops._findings.interruptions import tolerating
from safetensorops._findings.reports import VARIABLE, ending, identity
from safetensorops._findings.reports.writer import Writer
from safetensorops._findings.wording import printable

logger = logging.getLogger("safetensorops")

_lock = threading.RLock()  # re-entrant for signal handlers
_writer: Writer | None = None
_setting = ""
_awaits_end_of: int | None = None

on_change: Callable[[Writer | None], None] = lambda _: None  # noqa: E731
"""Tells the crash handler where to write, and under which rank."""


def begin() -> bool:
    """Open the report file, if one is wanted: a clean run then leaves proof, and a bad folder shows at once."""
    with _lock:
        writer = _follow_variable()
        if writer is not None and (not identity.is_worker() or writer.has_own_rank()):  # workers come by the thousand
            writer.open()
        complaint = _complaint(writer)
    if complaint is not None:
        complaint()
    return writer is not None


def note_rank() -> None:
    """Called when the default process group has been made or destroyed."""
    ending.note_exception_in_flight()
    begin()
    on_change(_writer)


def note_uncaught(hook: object, kind: object, error: BaseException, trace: TracebackType | None) -> None:
    """Called before Python prints an exception. The exit may come much later, or never, if a thread or a peer hangs."""
    if ending.ends_the_program(trace) and threading.get_ident() == threading.main_thread().ident:
        with _lock:
            if _writer is not None:
                _writer.add_exception(ending.uncaught(error))


def add(finding: Finding, verdict: Verdict) -> Callable[[], None] | None:
    """Returns something to call if the user must be told that this has failed."""
    with _lock:
        writer = _follow_variable()
        if writer is not None:
            writer.add(finding, verdict)
        return _complaint(writer)


def renew() -> None:
    global _lock
    _lock = threading.RLock()
    if _writer is not None:
        _replace_writer(_writer.folder)


def _follow_variable() -> Writer | None:
    global _setting
    setting = os.environ.get(VARIABLE, "").strip()
    if setting != _setting:
        if setting and not os.path.isabs(setting):
            with tolerating(OSError):  # the working directory may have been deleted
                # For children too, which may start in another directory.
                setting = os.environ[VARIABLE] = os.path.abspath(os.path.expanduser(setting))
        _replace_writer(setting)
        if _writer is not None:
            _writer.make_folder()
        _setting = setting
    return _writer


def _replace_writer(folder: str) -> None:
    global _writer, _awaits_end_of
    previous, _writer = _writer, Writer(folder) if folder else None
    if previous is not None:
        previous.close()
    on_change(_writer)
    if _awaits_end_of != os.getpid():
        _awaits_end_of = os.getpid()
        ending.call_at_end(_end)


def _end(how: ending.Ending) -> None:
    with _lock:
        if _writer is not None:
            _writer.end(how)


def _complaint(writer: Writer | None) -> Callable[[], None] | None:
    if writer is None or (failure := writer.take_failure()) is None:
        return None
    # Not through `warnings`, which a filter can turn into an exception.
    text = "%s: cannot write to %s (%s); the job goes on without its report"
    return partial(logger.warning, text, VARIABLE, printable(writer.folder), printable(failure))
