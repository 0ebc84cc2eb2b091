"""The compiled module, or stand-ins for the parts of it that the rest of the package needs."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

from safetensorops._compat import dynamo, switches
from safetensorops._findings import interruptions, places

native: Any = None
import_problem: str | None = None

if os.environ.get("_SAFETENSOROPS_NO_NATIVE"):  # for the tests of the fallback
    import_problem = "it is disabled by _SAFETENSOROPS_NO_NATIVE"
else:
    try:
        native = importlib.import_module("safetensorops._hooks._core")
    except ImportError as error:
        import_problem = f"it could not be imported ({error}); install a C compiler and reinstall safetensorops"
    else:
        switches.Switches = native.Switches
        native.judge_frames_by(dynamo.skipped_with_callees(lambda frame: places.is_users(frame)))

Action = Callable[[], object]
CodeLocation = tuple[CodeType | None, int]
"""Code and an instruction in it, which cost far less to note than a line does."""


class _ThreadState(threading.local):
    check: tuple[str, list[Action]] | None = None


_thread = _ThreadState()


def _operation_checked() -> str | None:
    return _thread.check and _thread.check[0]


def _call_as(operation: str, function: Callable[..., Any], *args: Any) -> Any:
    outer, actions = _thread.check, list[Action]()
    try:
        _thread.check = operation, actions
        result = function(*args)
    finally:
        _thread.check = outer
    for action in actions:
        _after_check(action)
    return result


def _after_check(action: Action) -> None:
    if _thread.check is None:
        action()
    else:
        _thread.check[1].append(action)


def _now() -> CodeLocation:
    frame = places.user_frame()
    return (None, 0) if frame is None else (frame.f_code, frame.f_lasti)


class _AddressSet(dict[int, Any]):
    def add(self, address: int) -> None:
        self[address] = None

    def discard(self, address: int, otherwise: object = None) -> None:
        self.pop(address, None)


def from_core(name: str, stand_in: Callable[..., Any] = lambda *_: None) -> Callable[..., Any]:
    """A function of the compiled module, or else its stand-in."""
    return getattr(native, name) if native else stand_in


operation_checked: Callable[[], str | None] = from_core("operation_checked", _operation_checked)
"""The operation whose handler this thread is running, for findings to name."""

call_as: Callable[..., Any] = from_core("call_as", _call_as)
"""`call_as(operation, function, *args)` runs a function as a handler: no hook fires inside it."""

_defer_until_check_ends = from_core("after_check", _after_check)
_defer_until_call_ends = from_core("on_call_exit", lambda action: False)


@dynamo.skipped_with_callees
def _run_uncompiled(action: Action) -> None:
    action()


def after_check(action: Action) -> None:
    """Call this once the handler has returned, and torch and the hooks are again as the program has them.

    That is the time for other people's code, such as log handlers.
    """
    _defer_until_check_ends(partial(_run_uncompiled, action))


def on_call_exit(action: Action) -> bool:
    """Call this when the handler's call has ended, however it ends. False unless a native hook has made the call.

    It undoes a check's change to torch's state even if a signal handler raises: register it first, and make it
    idempotent. An action that runs no Python cannot be cut short at all, and so is left bare.
    """
    is_python = interruptions.function_of(action) is not None
    return bool(_defer_until_call_ends(partial(_run_uncompiled, action) if is_python else action))


now: Callable[[], CodeLocation] = from_core("now", _now)
"""Where the user's code is."""

origin: Callable[[Any], CodeLocation] = from_core("origin", lambda storage: (None, 0))
note_origin: Callable[[Any], None] = from_core("note_origin")
"""As a RESULT handler, it notes where a tensor was made. About the last thousand notes are kept."""

log_base: Callable[[list[Any], Any], None] = from_core("log_base")
"""`log_base(log, array)` appends a weak reference to the tensor beneath an array, and clears out dead ones."""

AddressSet: Callable[[], Any] = from_core("AddressSet", _AddressSet)
"""A set of addresses that triggers can see. `addresses[address] = note` adds one with a note, which `get` returns."""
