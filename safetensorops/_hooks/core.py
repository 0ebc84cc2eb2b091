"""The compiled module, or stand-ins for the parts of it that the rest of the package needs."""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Callable, Container
from types import FrameType
from typing import Any

native: Any = None
import_problem: str | None = None

if os.environ.get("_SAFETENSOROPS_NO_NATIVE"):  # for the tests of the fallback
    import_problem = "it is disabled by _SAFETENSOROPS_NO_NATIVE"
else:
    try:
        native = importlib.import_module("safetensorops._hooks._core")
    except ImportError as error:
        import_problem = f"it could not be imported ({error}); install a C compiler and reinstall safetensorops"


class _ThreadState(threading.local):
    operation: str | None = None


_thread = _ThreadState()


def _current_operation() -> str | None:
    return _thread.operation


def _call_as(operation: str, function: Callable[..., Any], *args: Any) -> Any:
    outer, _thread.operation = _thread.operation, operation
    try:
        return function(*args)
    finally:
        _thread.operation = outer


current_operation: Callable[[], str | None] = native.current_operation if native else _current_operation
"""The operation whose handler this thread is running."""

call_as: Callable[..., Any] = native.call_as if native else _call_as
"""`call_as(operation, function, *args)` runs a function as a handler: no hook fires inside it."""

AddressSet: Callable[[], Any] = native.AddressSet if native else set


def _frame_outside(codes: Container[int]) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame.f_code) in codes:
        frame = frame.f_back
    return frame


frame_outside: Callable[[Any], FrameType | None] = native.frame_outside if native else _frame_outside
"""The innermost frame whose code's address is not in an AddressSet."""


def _no_description(source: Any, destination: Any) -> None:
    return None


describe_copy: Callable[[Any, Any], Any] = native.describe_copy if native else _no_description
"""In one call, what several of torch's getters would say of a copy's ends. None unless the case is simple."""
