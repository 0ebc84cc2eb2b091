"""Keeping other threads from writing or unmapping memory while it is being moved."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from safetensorops._checking.access import on_access
from safetensorops._checking.guards import Order
from safetensorops._checking.rule import Tracker
from safetensorops._hooks import core
from safetensorops._hooks.flag import Flag
from safetensorops._memory.access import Kind
from safetensorops._memory.spans import Spans
from safetensorops._system.mappings import Mapping

_MOST_SECONDS = 2.0  # another thread's call may be waiting for this very thread
_NO_KERNELS = ("distributed", "synchronize", "FileIO", "os.", "Engine")

GATE = Tracker("moving mappings")

_lock = threading.RLock()
"""Held while a file's mappings are dealt with. No thread may truncate a file while another is still copying it."""

_moving: Spans[None] = Spans()
_IS_SHUT = Flag()
_at_the_gate: set[int] = set()


def _open_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _moving.discard(_moving)
    _IS_SHUT.set(False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_in_child)


@contextmanager
def locked() -> Iterator[None]:
    try:
        _at_the_gate.add(threading.get_ident())
        with _lock:
            yield
    finally:
        _at_the_gate.discard(threading.get_ident())


@GATE.before("mmap.mmap.close", "mmap.mmap.__exit__", "mmap.mmap.resize", when=_IS_SHUT.when_set)
@on_access(GATE, Kind.WRITE | Kind.MOVE, _moving.touched, order=Order.FIRST)
def wait_for_the_move(*_: Any, **__: Any) -> None:
    with locked():
        pass


@contextmanager
def shut_on(found: Iterable[Mapping]) -> Iterator[None]:
    """Under the lock: new writes to these mappings wait, and the calls that other threads are in have ended."""
    try:
        _IS_SHUT.set(True)
        for mapping in found:
            _moving.add(mapping.start, mapping.stop, None)
        _let_calls_end()
        yield
    finally:
        _moving.discard(_moving)
        _IS_SHUT.set(False)


def _let_calls_end() -> None:
    deadline, calls = time.monotonic() + _MOST_SECONDS, _running_calls()
    while calls and time.monotonic() < deadline:
        time.sleep(0.001)
        calls &= _running_calls()


def _running_calls() -> set[tuple[int, str, int]]:
    threads = sys._current_frames().keys() - _at_the_gate  # a fork leaves the calls of threads that are no more
    calls = core.native.calls_in_progress()
    return {call for call in calls if call[0] in threads and not any(word in call[1] for word in _NO_KERNELS)}
