"""Recognising the calls that FSDP makes."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

_PASSING_ON = ("safetensorops.", "torch.storage", "torch.distributed.utils")


def moment_in_fsdp() -> tuple[CodeType, int] | None:
    """The code and instruction of FSDP that made the present call, if it was FSDP."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _module_of(frame).startswith(_PASSING_ON):
        frame = frame.f_back
    if frame is None or not _module_of(frame).startswith("torch.distributed.") or ".fsdp." not in _module_of(frame):
        return None
    return frame.f_code, frame.f_lasti


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
