"""A file that stays open for the life of a program that may close any descriptor, and reuse its number."""

from __future__ import annotations

import os
import sys

from safetensorops._findings.interruptions import tolerating

_WRITE = os.O_WRONLY | getattr(os, "O_BINARY", 0)
_STANDARD_STREAMS = 3


class OwnFile:
    """Each method raises OSError if the file cannot be written.

    The descriptor is parked at a random offset that no real file reaches, by which it is recognised before each
    use. An inode would not do: its number is reused too, and asking for it makes NFS flush.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._mark = 1 << 39 | int.from_bytes(os.urandom(4), "little")
        self._descriptor: int | None = None
        self._open(os.O_CREAT)

    def append(self, data: bytes) -> int:
        """Returns the offset of the data. The crash handler appends too, so the size cannot be remembered."""
        size = os.fstat(self._usable()).st_size
        self.overwrite(size, data)
        return size

    def overwrite(self, offset: int, data: bytes) -> None:
        while data:
            written = self._write_at(self._usable(), offset, data)
            offset, data = offset + written, data[written:]

    def sync(self) -> None:
        os.fsync(self._usable())

    def close(self) -> None:
        descriptor, self._descriptor = self._if_still_ours(), None
        if descriptor is not None:
            with tolerating(OSError):
                os.close(descriptor)

    def _usable(self) -> int:
        return self._if_still_ours() or self._open()

    def _if_still_ours(self) -> int | None:
        with tolerating(OSError):
            if self._descriptor is not None and os.lseek(self._descriptor, 0, os.SEEK_CUR) == self._mark:
                return self._descriptor
        return None

    def _open(self, flags: int = 0) -> int:
        opened = [os.open(self._path, _WRITE | flags, 0o666)]
        while opened[-1] < _STANDARD_STREAMS:  # a program that has closed its output may still print
            opened.append(os.dup(opened[-1]))
        descriptor = self._descriptor = opened.pop()
        for low in opened:
            os.close(low)
        os.lseek(descriptor, self._mark, os.SEEK_SET)
        return descriptor

    def _write_at(self, descriptor: int, offset: int, data: bytes) -> int:
        if sys.platform != "win32":
            return os.pwrite(descriptor, data, offset)
        try:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, data)
        finally:
            os.lseek(descriptor, self._mark, os.SEEK_SET)
