"""Finding the user's own line on the stack."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from types import FrameType

_NOT_THE_USER = {"safetensorops", "torch", "functorch", "numpy", "typing_extensions", "wrapt"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


@lru_cache(maxsize=4096)
def _is_users(module: object, file: str) -> bool:
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:  # a user's module may share a standard one's name
        return not file.startswith((_STANDARD_LIBRARY, "<frozen "))
    return package not in _NOT_THE_USER


def user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        # A mode or subclass that passes a call on is not where the call was made.
        if _is_users(frame.f_globals.get("__name__"), code.co_filename) and code.co_name != "__torch_function__":
            return frame
        frame = frame.f_back
    return None


def here() -> str | None:
    """The user's present line, as "file:line", to be named later as a cause."""
    frame = user_frame()
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
