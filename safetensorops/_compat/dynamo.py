"""Keeping torch.compile out of our own code, without importing it."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

_eval_frame: Any = torch._C._dynamo.eval_frame
_skipped: set[CodeType] = set()

is_tracing: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", lambda: False)


def skip(function: Callable[..., Any], *, and_callees: bool) -> None:
    """Have the compiler run this function as it is when it meets it between graphs."""
    code = function.__code__
    if code in _skipped:
        return
    _skipped.add(code)
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if and_callees else action.DEFAULT)
        _eval_frame.set_code_exec_strategy(code, strategy)
    elif hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(code)
