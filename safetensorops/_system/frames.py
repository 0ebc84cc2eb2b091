"""Finding a caller's frame, for what torch keeps only in its locals."""

from __future__ import annotations

import sys
from types import FrameType


def innermost_of(module: str, *, function: str | None = None) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        frame.f_globals.get("__name__") != module or function not in (None, frame.f_code.co_name)
    ):
        frame = frame.f_back
    return frame


def innermost_in(package: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(package):
        frame = frame.f_back
    return frame


def of_hooked_call() -> FrameType | None:
    """The frame that made the call which is being checked."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("safetensorops."):
        frame = frame.f_back
    return frame
