"""What Linux tells of the files that processes have mapped. Elsewhere it finds none."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from typing import NamedTuple

from safetensorops._findings.interruptions import tolerating

_PROCESSES = "/proc"
# The top byte of a page's entry in pagemap: present 0x80, swapped 0x40, and still the file's own page 0x20.
_UNEDITED = bytes(flags for flags in range(256) if flags & 0x20 or not flags & 0xC0)


class FileId(NamedTuple):
    device: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> FileId:
        return cls(status.st_dev, status.st_ino)


class Mapping(NamedTuple):
    start: int
    stop: int
    offset: int
    """In the file."""
    is_writable: bool
    is_shared: bool

    def offset_of(self, address: int) -> int:
        return self.offset + address - self.start

    def address_of(self, offset: int) -> int:
        return self.start + offset - self.offset

    def between(self, start: int, stop: int) -> Mapping | None:
        """The part that lies between two addresses, if there is one."""
        start, stop = max(start, self.start), min(stop, self.stop)
        return self._replace(start=start, stop=stop, offset=self.offset_of(start)) if start < stop else None


class Row(NamedTuple):
    """A line of a process's table of mappings."""

    span: bytes
    permissions: bytes
    offset: bytes
    device: bytes
    inode: bytes
    path: bytes

    @property
    def mapping(self) -> Mapping:
        start, stop = (int(address, 16) for address in self.span.split(b"-"))
        return Mapping(start, stop, int(self.offset, 16), b"w" in self.permissions, b"s" in self.permissions)

    @property
    def file(self) -> FileId:
        with tolerating(OSError):  # btrfs and overlayfs give another device here than they do to stat
            if (status := os.stat(self.path)).st_ino == int(self.inode):
                return FileId.of(status)
        return FileId(os.makedev(*(int(number, 16) for number in self.device.split(b":"))), int(self.inode))


def rows(process: str = "self") -> list[Row]:
    """The mappings of files that can be read and hold no code, in order of their addresses."""
    with tolerating(OSError), open(f"{_PROCESSES}/{process}/maps", "rb") as table:
        lines = (line.split(None, 5) for line in table.read().split(b"\n"))
        return [Row(*each) for each in lines if len(each) == 6 and each[4] != b"0" and each[1][:3] in (b"r--", b"rw-")]
    return []


def other_processes_with(file: FileId) -> Iterator[int]:
    """Those on this host that map the file privately, as far as this user may see."""
    names, inode = [], b"%d" % file.inode
    with tolerating(OSError):
        names = [name for name in os.listdir(_PROCESSES) if name.isdigit() and int(name) != os.getpid()]
    for name in names:
        if any(row.inode == inode and b"p" in row.permissions and row.file == file for row in rows(name)):
            yield int(name)


def may_be_edited(address: int, length: int) -> bool:
    """Whether some of these pages of a private mapping have been written, and so differ from the file."""
    pages = length // mmap.PAGESIZE
    with tolerating(OSError), open(f"{_PROCESSES}/self/pagemap", "rb", buffering=0) as table:
        entries = os.pread(table.fileno(), pages * 8, address // mmap.PAGESIZE * 8)
        return len(entries) < pages * 8 or bool(entries[7::8].translate(None, _UNEDITED))
    return True


def whole_pages(length: int) -> int:
    return -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
