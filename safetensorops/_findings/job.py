"""Handing the settings file down to child processes as it was read, so that a job keeps what it started with."""

from __future__ import annotations

import binascii
import json
import logging
import os
import zlib
from typing import Any, NamedTuple

from safetensorops._findings.interruptions import tolerating

VARIABLE = "_SAFETENSOROPS_JOB"

_ROOM = 30_000 if os.name == "nt" else 120_000  # for one variable

logger = logging.getLogger("safetensorops")


class Reading(NamedTuple):
    """The outcome of one search for the settings file."""

    named: str
    """The value of SAFETENSOROPS_CONFIG at the time."""
    file: str | None
    table: Any
    owners: list[int]
    """Those of the file and, if it is a link, of the link."""
    passed: list[str]
    """The files that were missing or held nothing of ours."""
    holds_everywhere: bool = False
    """Whether it also binds a child that starts in another project."""


_own: tuple[int, str] | None = None
"""The id of the process that made the latest reading, and that reading."""


def inherited() -> Reading | None:
    """The reading of the nearest ancestor that has made one."""
    pid, own = _own or (None, None)
    text = os.environ.get(VARIABLE) or own
    if text and (text != own or pid != os.getpid()):
        with tolerating(ValueError, TypeError, zlib.error):  # a launcher has mangled it, or another release made it
            return Reading(*json.loads(zlib.decompress(binascii.a2b_base64(text))))
    return None


def hand_down(reading: Reading) -> None:
    global _own
    if reading == inherited():
        return
    text = encoded(reading)
    if _own == (os.getpid(), text) and os.environ.get(VARIABLE, "") == (text if reading.file else ""):
        return
    _own = os.getpid(), text
    if reading.file:
        os.environ[VARIABLE] = text
    else:  # a program without a settings file finds os.environ unchanged, and its workers are told all the same
        os.environ.pop(VARIABLE, None)
        os.putenv(VARIABLE, text)


def withdraw() -> None:
    global _own
    if _own is not None and _own[0] == os.getpid() and os.environ.get(VARIABLE, _own[1]) == _own[1]:
        os.environ.pop(VARIABLE, None)
        os.unsetenv(VARIABLE)
        _own = None


def encoded(reading: Reading) -> str:
    """The value of the variable. It needs no quotes, for launchers that pass variables through a shell."""
    text = binascii.b2a_base64(zlib.compress(json.dumps(reading).encode()), newline=False).decode()
    if len(text) <= _ROOM:
        return text
    logger.warning("the settings in %r are too large to hand down, so each child process reads the file", reading.file)
    return ""
