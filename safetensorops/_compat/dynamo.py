"""Keeping torch.compile out of our own code. This imports neither the compiler nor, before the user does, torch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar, cast

from safetensorops._compat import private

Function = TypeVar("Function", bound=Callable[..., Any])

_eval_frame: Any = None
_is_compiling: Callable[[], bool]
_skipped: dict[CodeType, bool] = {}  # whether the callees are skipped too


def is_dynamo_tracing() -> bool:
    """True only in the eyes of torch.compile, while it traces the caller."""
    return _attach() and _is_compiling()


def skip(function: Function, *, and_callees: bool) -> Function:
    """Have the compiler run this function as it is when it meets it between graphs.

    Use the result: old releases can skip the callees only through a wrapper.
    """
    code, is_attached = function.__code__, _attach()
    if code not in _skipped:
        _skipped[code] = and_callees
        if is_attached:
            _mark(code, and_callees)
    if and_callees and not _has_strategies():
        return cast(Function, _with_compiler_paused(function))
    return function


def skip_as_soon_as_possible() -> None:
    """For a function that may be handed to the compiler before anything else of ours has run."""
    if not _attach():
        import wrapt

        wrapt.register_post_import_hook(lambda _: _attach(), "torch")


def _with_compiler_paused(function: Callable[..., Any]) -> Callable[..., Any]:
    def paused(*args: Any, **kwargs: Any) -> Any:
        if not hasattr(_eval_frame, "set_eval_frame"):
            return function(*args, **kwargs)
        compiler = _eval_frame.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _eval_frame.set_eval_frame(compiler)

    return skip(paused, and_callees=False)


def _attach() -> bool:
    """Whether torch is imported. The first time that it is, catch up on what was to be skipped."""
    global _eval_frame, _is_compiling
    if _eval_frame is None and "torch" in sys.modules:
        import torch  # noqa: F401  # to wait, if another thread is importing it

        older = private.optional("torch._utils.is_compiling", lambda: False)
        _is_compiling = private.optional("torch.compiler.is_dynamo_compiling", older)
        _eval_frame = private.optional("torch._C._dynamo.eval_frame", object())
        for code, and_callees in _skipped.copy().items():
            _mark(code, and_callees)
    return _eval_frame is not None


# As torch.compiler.assume_constant_result does: the compiler calls it instead of tracing it.
_attach._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _has_strategies() -> bool:
    return all(hasattr(_eval_frame, name) for name in ("set_code_exec_strategy", "_FrameAction", "_FrameExecStrategy"))


def _mark(code: CodeType, and_callees: bool) -> None:
    if _has_strategies():
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if and_callees else action.DEFAULT)
        _eval_frame.set_code_exec_strategy(code, strategy)
    elif hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(code)


def skipped(function: Function) -> Function:
    """`skip` as a decorator, for a function that calls the user's code."""
    return skip(function, and_callees=False)


def skipped_with_callees(function: Function) -> Function:
    return skip(function, and_callees=True)


skipped(is_dynamo_tracing)
skipped(_attach)
