"""Reading memory that may have been freed. The kernel does the reading, so a bad address is an error and no crash."""

from __future__ import annotations

import os
import zlib

from safetensorops._findings.interruptions import tolerating
from safetensorops._system import raw_memory

_CHUNK = 4096  # any pipe takes this much without blocking


def why_no_probing() -> str | None:
    return None if os.name == "posix" else "this system cannot read memory safely"


def checksum_if_mapped(address: int, length: int) -> int | None:
    """None if the memory cannot be read."""
    with tolerating(OSError):
        reader, writer = os.pipe()
        try:
            checksum = 0
            for start in range(address, address + length, _CHUNK):
                written = os.write(writer, raw_memory.view(start, min(_CHUNK, address + length - start)))
                checksum = zlib.crc32(os.read(reader, written), checksum)
            return checksum
        finally:
            os.close(reader)
            os.close(writer)
    return None
