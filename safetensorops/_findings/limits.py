"""How large the files that we read may be. Each limit is far above real use."""

from __future__ import annotations

import os
from pathlib import Path

MIB = 1 << 20
SETTINGS_FILE = 4 * MIB
BASELINE = 512 * MIB
REPORT_LINE = 16 * MIB


class TooLargeError(ValueError):
    def __init__(self, subject: object, limit: int) -> None:
        super().__init__(f"{subject} is larger than the limit of {limit // MIB} MiB")


def read_bytes(path: Path, limit: int) -> bytearray:
    """The content of a file, or of a pipe or device, whose size shows only as it is read."""
    data = bytearray()
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size <= limit:
            while len(data) <= limit:
                if not (chunk := file.read(MIB)):
                    return data
                data += chunk
    raise TooLargeError(path, limit)
