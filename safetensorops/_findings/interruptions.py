"""Telling the program's exceptions from our own.

A signal handler or a debugger runs between any two bytecodes, ours included.
What it raises there belongs to the program, whatever its type, so every `except` that swallows asks here first.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # without the conversions to enums, which take ten times as long
from functools import partial
from inspect import CO_VARARGS
from types import FrameType, FunctionType, MethodType


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler, a trace function or another thread has raised this into the code that caught it."""
    if not isinstance(error, Exception) or (isinstance(error, TimeoutError) and error.errno is None):
        return True
    entered = []
    entry = error.__traceback__
    while entry is not None and (entry := entry.tb_next) is not None:
        entered.append(entry.tb_frame)
    if not entered:
        return False
    # A handler may have uninstalled itself, or deleted its arguments, but hardly both.
    handlers = {function.__code__ for function in map(function_of, signal_handlers()) if function is not None}
    return any(frame.f_code in handlers or _was_given_its_caller(frame) for frame in entered)


def signal_handlers() -> list[object]:
    return list(filter(callable, map(_signal.getsignal, range(1, _signal.NSIG))))


def function_of(handler: object) -> FunctionType | None:
    """The Python function that a call of this handler begins with."""
    while isinstance(handler, (partial, MethodType)):
        handler = handler.func if isinstance(handler, partial) else handler.__func__
    found = handler if isinstance(handler, FunctionType) else type(handler).__call__
    return found if isinstance(found, FunctionType) else None


def _was_given_its_caller(frame: FrameType) -> bool:
    """Python passes a signal handler or a trace function the frame that it has interrupted."""
    if str(frame.f_globals.get("__name__")).startswith("safetensorops."):
        return False
    code, variables = frame.f_code, frame.f_locals
    arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & CO_VARARGS:
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if isinstance(rest, tuple) else ()
    return any(type(argument) is FrameType and argument is frame.f_back for argument in arguments)


class tolerating:
    """`contextlib.suppress`, for all but interruptions."""

    __slots__ = ("_kinds",)

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, self._kinds) and not is_interruption(error)
