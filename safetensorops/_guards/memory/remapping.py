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
from safetensorops._memory import mappings
from safetensorops._memory.mappings import Mapping
from safetensorops._system import raw_memory

_PIECE = 4 << 20  # bytes moved at a time: what another thread writes to a piece while it is copied would be lost


class _Piece(NamedTuple):
    mapping: Mapping
    address: int
    length: int
    contents: object
    """Equal for pieces that hold the same bytes. Lazy loaders map the whole file once for each tensor."""


def move(found: list[Mapping], file_size: int, beside: str) -> str | None:
    """Afterwards, nothing that is done to the file shows in these mappings. Says why if they could not be moved."""
    size = sum({piece.contents: piece.length for piece in _pieces(found, file_size)}.values())
    if size == 0:
        return None
    places, progress = _folders(beside), {mapping.start: mapping.start for mapping in found}
    for folder in places:
        with tolerating(OSError):  # a quota, say: what is left goes to the next folder
            if _room_in(folder) >= size + file_size:  # the new contents of the file may need the same disk
                _move_into(folder, found, file_size, progress)
                return None
    return f"none of {', '.join(places)} can take a copy of {size:,} bytes"


def _pieces(found: list[Mapping], file_size: int) -> Iterator[_Piece]:
    for mapping in found:
        stop = min(mapping.stop, mapping.start + mappings.whole_pages(file_size) - mapping.offset)
        for address in range(mapping.start, stop, _PIECE):
            length = min(_PIECE, stop - address)
            is_own = mapping.is_writable and mappings.may_be_edited(address, length)
            yield _Piece(mapping, address, length, address if is_own else (mapping.offset_of(address), length))


def _move_into(folder: str, found: list[Mapping], file_size: int, progress: dict[int, int]) -> None:
    offsets: dict[object, int] = {}
    with tempfile.TemporaryFile(dir=folder, buffering=0) as copy:
        for mapping, address, length, contents in _pieces(found, file_size):
            if address != progress[mapping.start] or not mapping.remains_from(address):
                continue
            if contents not in offsets:
                offset = copy.tell()
                # Only the kernel reads the pages, so one that has gone gives an error, not a signal.
                if copy.write(raw_memory.view(address, length)) != length:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                offsets[contents] = offset
            if mapping.remains_from(address):
                protection = mmap.PROT_READ | (mmap.PROT_WRITE if mapping.is_writable else 0)
                raw_memory.map_over(address, length, protection, copy.fileno(), offsets[contents])
                progress[mapping.start] = address + length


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
