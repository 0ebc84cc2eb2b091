"""Finding the user's own line on the stack."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from types import CodeType, FrameType

_NOT_THE_USER = {"safetensorops", "torch", "functorch", "numpy", "typing_extensions", "wrapt"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


@lru_cache(maxsize=4096)
def _is_users_module(module: object, file: str) -> bool:
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:  # a user's module may share a standard one's name
        return not file.startswith((_STANDARD_LIBRARY, "<frozen "))
    return package not in _NOT_THE_USER


def is_users(frame: FrameType) -> bool:
    code = frame.f_code
    # A mode or subclass that passes a call on is not where the call was made.
    return _is_users_module(frame.f_globals.get("__name__"), code.co_filename) and code.co_name != "__torch_function__"


def user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return frame


def spell(code: CodeType | None, instruction: int) -> str | None:
    """The place of an instruction, as "file:line"."""
    if code is None:
        return None
    line = next((line for start, end, line in code.co_lines() if start <= instruction < end), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"
