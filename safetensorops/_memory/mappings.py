"""Which files this process has mapped, and where. Linux tells; elsewhere, only torch's own mappings are known."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from typing import NamedTuple

from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from safetensorops._compat import private
from safetensorops._findings.interruptions import tolerating

_strong_reference = private.needed("torch.UntypedStorage._new_with_weak_ptr")

_PROCESS = "/proc/self"
_MOST_NOTES = 4096
# The top byte of a page's entry in pagemap: present 0x80, swapped 0x40, and still the file's own page 0x20.
_UNEDITED = bytes(flags for flags in range(256) if flags & 0x20 or not flags & 0xC0)


class Mapping(NamedTuple):
    start: int
    stop: int
    offset: int
    """In the file."""
    is_writable: bool
    is_shared: bool
    keeper: UntypedStorage | None = None
    """Where the system cannot confirm a mapping, this keeps it from being unmapped."""

    def offset_of(self, address: int) -> int:
        return self.offset + address - self.start

    def remains_from(self, address: int) -> bool:
        """Whether the rest is still there. Another thread may have unmapped it, and the addresses be in new hands."""
        links = f"{_PROCESS}/map_files"
        return os.path.lexists(f"{links}/{address:x}-{self.stop:x}") or not os.access(links, os.X_OK)


class _Row(NamedTuple):
    """A line of /proc/self/maps."""

    span: bytes
    permissions: bytes
    offset: bytes
    device: bytes
    inode: bytes
    path: bytes


_inodes: set[int] | None = None
"""Of all mapped files when the system was last asked. None if it has to be asked again."""
_noted: set[int] = set()
"""Of those that have been mapped since."""
_storages: dict[int, list[tuple[StorageWeakRef, int]]] = {}
"""With their addresses, by inode. Only where the system does not tell."""


def forget() -> None:
    """Mappings may have been made unseen."""
    global _inodes
    _inodes = None


def note(file: os.stat_result, storage: UntypedStorage | None = None) -> None:
    """A file is being mapped. Give the storage if it is a private mapping from the file's start."""
    if len(_noted) > _MOST_NOTES:
        forget()
        _noted.clear()
        for inode, entries in _storages.copy().items():
            if all(reference.expired() for reference, _ in entries):
                _storages.pop(inode, None)
    _noted.add(file.st_ino)
    if storage is not None and not _system_tells():
        living = [entry for entry in _storages.get(file.st_ino, ()) if not entry[0].expired()]
        _storages[file.st_ino] = [*living, (StorageWeakRef(storage), storage.data_ptr())]


def may_be_mapped(file: os.stat_result) -> bool:
    """In constant time. It misses what native code outside torch has mapped since the system was last asked."""
    inodes = _inodes
    if inodes is None:
        inodes = _remember(_rows())
    return file.st_ino in inodes or file.st_ino in _noted or file.st_ino in _storages


def of(file: os.stat_result) -> list[Mapping]:
    """The readable mappings of a file, unless it is loaded as code."""
    if not _system_tells():
        return list(_under_noted_storages(file))
    rows = _rows()
    _remember(rows)
    rows = [row for row in rows if int(row.inode) == file.st_ino and _is_on_device_of(row, file)]
    if any(b"x" in row.permissions for row in rows):
        return []
    return [_parse(row) for row in rows if b"r" in row.permissions]


def may_be_edited(address: int, length: int) -> bool:
    """Whether some of these pages of a private mapping have been written, and so differ from the file."""
    pages = length // mmap.PAGESIZE
    with tolerating(OSError), open(f"{_PROCESS}/pagemap", "rb", buffering=0) as table:
        entries = os.pread(table.fileno(), pages * 8, address // mmap.PAGESIZE * 8)
        return len(entries) < pages * 8 or bool(entries[7::8].translate(None, _UNEDITED))
    return True


def whole_pages(length: int) -> int:
    return -(-length // mmap.PAGESIZE) * mmap.PAGESIZE


def _system_tells() -> bool:
    return os.access(f"{_PROCESS}/maps", os.R_OK)


def _rows() -> list[_Row]:
    if not _system_tells():
        return []
    with open(f"{_PROCESS}/maps", "rb") as table:
        lines = [line.split(None, 5) for line in table.read().split(b"\n")]
    return [_Row(*fields) for fields in lines if len(fields) == 6]


def _remember(rows: list[_Row]) -> set[int]:
    global _inodes, _noted
    # A note comes just before its mapping, which another thread may not have made yet. So it lasts one more round.
    _inodes = inodes = {int(row.inode) for row in rows} | _noted
    _noted = set()
    return inodes


def _is_on_device_of(row: _Row, file: os.stat_result) -> bool:
    if os.makedev(*(int(number, 16) for number in row.device.split(b":"))) == file.st_dev:
        return True
    with tolerating(OSError):  # btrfs and overlayfs give another device here than they do to stat
        return os.path.samestat(os.stat(row.path), file)
    return False


def _parse(row: _Row) -> Mapping:
    start, stop = (int(address, 16) for address in row.span.split(b"-"))
    return Mapping(start, stop, int(row.offset, 16), b"w" in row.permissions, b"s" in row.permissions)


def _under_noted_storages(file: os.stat_result) -> Iterator[Mapping]:
    for reference, start in _storages.get(file.st_ino, ()):
        storage = _strong_reference(reference.cdata)
        if storage is not None and storage.data_ptr() == start:  # or it has been given other memory
            yield Mapping(start, start + whole_pages(storage.nbytes()), 0, True, False, storage)
