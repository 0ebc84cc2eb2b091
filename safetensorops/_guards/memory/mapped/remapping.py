"""Moving mappings off their file, onto a copy at the same addresses. The copy is a temporary file without a name."""

from __future__ import annotations

import errno
import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from safetensorops._findings.interruptions import tolerating
from safetensorops._system import mappings, raw_memory
from safetensorops._system.mappings import Mapping

_PIECE = 4 << 20  # bytes that are judged at a time to be edited or not


class _Piece(NamedTuple):
    mapping: Mapping
    contents: object
    """Equal for pieces that hold the same bytes. Lazy loaders map the whole file once for each tensor."""

    @property
    def length(self) -> int:
        return self.mapping.stop - self.mapping.start


def move(found: list[Mapping], spare: int, beside: str) -> bool:
    """Afterwards, nothing that is done to the file shows in these mappings. False if no folder has room for them.

    `spare` bytes are left free for the program's own writing. The caller holds the mappings and keeps writers off.
    """
    pieces = [piece for mapping in found for piece in _pieces(mapping)]
    size = sum({piece.contents: piece.length for piece in pieces}.values())
    for folder in _folders(beside):
        with tolerating(OSError):
            if _room_in(folder) >= size + spare:
                _move_into(folder, pieces, size, spare)
                return True
    return False


def _pieces(mapping: Mapping) -> Iterator[_Piece]:
    for address in range(mapping.start, mapping.stop, _PIECE):
        if (part := mapping.between(address, address + _PIECE)) is not None:
            is_own = part.is_writable and mappings.may_be_edited(part.start, part.stop - part.start)
            yield _Piece(part, address if is_own else (part.offset, part.stop - part.start))


def _move_into(folder: str, pieces: list[_Piece], size: int, spare: int) -> None:
    """All is copied before anything is mapped, so that a copy which fails takes up no room afterwards."""
    offsets: dict[object, int] = {}
    with tempfile.TemporaryFile(dir=folder, buffering=0) as copy, tempfile.TemporaryFile(dir=folder) as reserve:
        for file, length in ((copy, size), (reserve, spare)) if hasattr(os, "posix_fallocate") else ():
            os.posix_fallocate(file.fileno(), 0, max(length, 1))  # which a quota answers too
        for piece in pieces:
            if piece.contents not in offsets:
                offsets[piece.contents] = copy.tell()
                # Only the kernel reads the pages, so one that has gone gives an error, not a signal.
                if copy.write(raw_memory.view(piece.mapping.start, piece.length)) != piece.length:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        for piece in pieces:
            protection = mmap.PROT_READ | (mmap.PROT_WRITE if piece.mapping.is_writable else 0)
            raw_memory.map_over(piece.mapping.start, piece.length, protection, copy.fileno(), offsets[piece.contents])


def _folders(beside: str) -> list[str]:
    """Disks come first: people map a checkpoint because it does not fit in memory."""
    # tempfile.gettempdir() would settle the program's own temporary folder before the program has chosen it.
    wanted = (tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp", "/var/tmp", beside, "/dev/shm")
    return sorted(filter(os.path.isdir, dict.fromkeys(map(os.fsdecode, wanted))), key=_is_in_memory)


def _room_in(folder: str) -> int:
    free = shutil.disk_usage(folder).free
    available = re.search(r"MemAvailable: +(\d+) kB", _read("/proc/meminfo")) if _is_in_memory(folder) else None
    return free if available is None else min(free, int(available[1]) << 10)


def _is_in_memory(folder: str) -> bool:
    device = os.stat(folder).st_dev
    mount = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (tmpfs|ramfs) "
    return re.search(mount, _read("/proc/self/mountinfo"), re.MULTILINE) is not None


def _read(path: str) -> str:
    with tolerating(OSError), open(path, encoding="latin-1") as file:
        return file.read()
    return ""
