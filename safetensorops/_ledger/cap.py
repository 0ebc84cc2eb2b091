"""The limit on the memory that only the ledger keeps alive."""

from __future__ import annotations

import os
import re

VARIABLE = "SAFETENSOROPS_MAX_HELD_BYTES"
DEFAULT = 1 << 30

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def read_cap() -> int:
    text = os.environ.get(VARIABLE, "").strip()
    if not text:
        return DEFAULT
    match = re.fullmatch(r"([0-9]+)\s*(?:([kmg])(?:i?b)?)?", text.lower())
    if match is None:
        raise ValueError(f"{VARIABLE}: {text!r} is not a size; give a whole number of bytes, or one such as 512M or 4G")
    return int(match[1]) * _UNITS[match[2] or ""]
