"""Which files tensors are mapped from, and the objects that keep those mappings alive.

Notes are made as mappings are, so that asking about a file takes constant time however many others are mapped.
"""

from __future__ import annotations

import gc
import mmap
import os
import stat
import weakref
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops._checking.rule import Tracker
from safetensorops._compat import dlpack, storages
from safetensorops._compat.tensors import storage_of
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.memory import lenders
from safetensorops._hooks import AddressSet
from safetensorops._hooks.triggers import in_unknown_mmap
from safetensorops._memory import file_writers
from safetensorops._operators.selectors import ANY_ARGUMENT
from safetensorops._system import mappings, raw_memory
from safetensorops._system.mappings import FileId, Mapping

_FEWEST_TO_PRUNE = 4096


@dataclass(eq=False)
class Owner:
    """A storage or an mmap object, known weakly."""

    hold: Callable[[], object]
    """Returns something that keeps the addresses ours while it is held, or None if they are no longer."""
    mappings: list[Mapping]
    """The parts that still show the file."""
    moves: int = 0


_owners: defaultdict[FileId, list[Owner]] = defaultdict(list)
_python_inodes: dict[int, None] = {}
"""Of the files that `mmap.mmap` has been called on, oldest first. Python does not say which object that made."""
_known_mmaps = AddressSet()
"""The ids of those that a tensor has borrowed from."""
_unplaced: dict[int, weakref.ref[mmap.mmap]] = {}
"""Those among them whose file the system has yet to be asked for."""
_earlier_inodes: set[int] | None = None
"""Of the files that may have been mapped while the guards were off. None until it is first needed."""
_notes_until_pruning = _FEWEST_TO_PRUNE


def _start_afresh(_: bool) -> None:
    global _earlier_inodes
    _earlier_inodes = None


OWNERS = Tracker("mapped files", on_switch=_start_afresh)


def status_of(path: Any, folder: int | None = None) -> os.stat_result | None:
    """None for anything but an existing regular file. The call itself has its say on a bad path."""
    with tolerating(OSError, TypeError, ValueError, OverflowError):
        file = os.stat(path, dir_fd=folder)
        return file if stat.S_ISREG(file.st_mode) else None
    return None


def of(file: FileId) -> list[Owner]:
    """The living owners of mappings of a file."""
    global _earlier_inodes
    if _earlier_inodes is None:
        _earlier_inodes = {int(row.inode) for row in mappings.rows()}
    if file.inode in _earlier_inodes:
        _earlier_inodes.discard(file.inode)
        _search_for_earlier(file)
    if _unplaced and file.inode in _python_inodes:
        _place_mmaps()
    return _pruned(file) if file in _owners else []


def may_be_mapped(file: FileId) -> bool:
    """A quicker test, which never asks the system but for once."""
    if _earlier_inodes is None:
        return bool(of(file))
    return file in _owners or file.inode in _earlier_inodes or (bool(_unplaced) and file.inode in _python_inodes)


@OWNERS.after(*file_writers.MAPPERS)
def note_torch_mapping(result: Any, /, filename: Any, shared: bool | None = False, *_: Any, **__: Any) -> None:
    storage = storages.untyped(result) if storage_of(result) is None else storage_of(result)
    if storage is not None and storage.nbytes() and (status := status_of(filename)) is not None:
        start = storage.data_ptr()
        mapping = Mapping(start, start + mappings.whole_pages(storage.nbytes()), 0, True, bool(shared))
        _owners[FileId.of(status)].append(Owner(_holder_of([storage]), [mapping]))
        _count_note()


def note_python_mapping(descriptor: int, *_: Any) -> None:
    if descriptor >= 0 and (status := status_of(descriptor)) is not None:
        _python_inodes.pop(status.st_ino, None)
        _python_inodes[status.st_ino] = None
        _count_note()


@OWNERS.after(*lenders.BUFFER_BORROWERS, *lenders.ARRAY_BORROWERS, when=in_unknown_mmap(_known_mmaps, ANY_ARGUMENT))
@OWNERS.after(dlpack.IMPORT)
def note_borrower(result: Any, /, *_: Any, **__: Any) -> None:
    _note_lender_of(storage_of(result))


def _note_lender_of(storage: UntypedStorage | None) -> bool:
    """Returns whether that is an mmap."""
    loan = lenders.loan_of(storage)
    if loan is None or not isinstance(loan.owner, mmap.mmap):
        return False
    if (key := id(loan.owner)) not in _known_mmaps:
        _known_mmaps[key] = weakref.ref(loan.owner, partial(_known_mmaps.discard, key))
        _unplaced[key] = weakref.ref(loan.owner, partial(_unplaced.pop, key))
    return True


def _holder_of(found: list[UntypedStorage]) -> Callable[[], object]:
    """Any of the storages keeps their mapping, unless it has since been given other memory."""
    references = [(storages.WeakReference(each), each.data_ptr()) for each in found]

    def hold() -> object:
        living = ((storages.strong_reference(reference), start) for reference, start in references)
        return next((each for each, start in living if each is not None and storages.start_of(each) == start), None)

    return hold


def _hold_mmap(reference: weakref.ref[mmap.mmap], extent: range) -> object:
    memory = reference()
    return memory if memory is not None and _extent_of(memory) == extent else None


def _extent_of(memory: mmap.mmap) -> range:
    start = 0 if memory.closed else raw_memory.address_of(memory)
    return range(start, start + mappings.whole_pages(len(memory))) if start else range(0)


def _place_mmaps() -> None:
    found = [memory for reference in _unplaced.copy().values() if (memory := reference()) is not None]
    rows = mappings.rows()
    starts = [row.mapping.start for row in rows]
    for memory in found:
        extent = _extent_of(memory)
        touching = rows[max(bisect(starts, extent.start) - 1, 0) : bisect(starts, extent.stop - 1)]
        parts = [(row, part) for row in touching if (part := row.mapping.between(extent.start, extent.stop))]
        if parts:
            hold = partial(_hold_mmap, weakref.ref(memory), extent)
            _owners[parts[0][0].file].append(Owner(hold, [part for _, part in parts]))
        _unplaced.pop(id(memory), None)


def _search_for_earlier(file: FileId) -> None:
    """Walk the heap, once for a file, for tensors in those of its mappings that no note explains."""
    explained = {each.start for owner in _pruned(file) for each in owner.mappings}
    rows = (row for row in mappings.rows() if int(row.inode) == file.inode and row.file == file)
    unexplained = [row.mapping for row in rows if row.mapping.start not in explained]
    starts, inside = [each.start for each in unexplained], defaultdict(list)
    for storage in _fixed_storages() if unexplained else ():
        mapping = unexplained[bisect(starts, start := storages.start_of(storage)) - 1]
        if mapping.start <= start < mapping.stop and not _note_lender_of(storage):
            inside[mapping].append(storage)
    _python_inodes[file.inode] = None
    _owners[file] += [Owner(_holder_of(found), [mapping]) for mapping, found in inside.items()]


def _fixed_storages() -> Iterator[UntypedStorage]:
    kinds = _with_subclasses(Tensor)
    for value in gc.get_referrers(*kinds):  # an instance refers to its class
        storage = storage_of(value) if type(value) in kinds else None
        if storage is not None and storage.device.type == "cpu" and not storages.is_resizable(storage):
            yield storage


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, type.__subclasses__(kind)))


def _pruned(file: FileId) -> list[Owner]:
    owners = _owners[file]
    count = len(owners)  # another thread may add one meanwhile
    owners[:count] = [owner for owner in owners[:count] if owner.mappings and owner.hold() is not None]
    if not owners:
        _owners.pop(file, None)
    return owners.copy()


def _count_note() -> None:
    """Drop the notes on mappings that are gone, so rarely that each note pays a constant share."""
    global _notes_until_pruning
    _notes_until_pruning -= 1
    if _notes_until_pruning < 0:
        living, rows = sum(len(_pruned(file)) for file in list(_owners)), mappings.rows()
        mapped = {int(row.inode) for row in rows}
        for inode in list(_python_inodes)[:-64]:  # a note comes just before its mapping
            if inode not in mapped:
                _python_inodes.pop(inode, None)
        _notes_until_pruning = _FEWEST_TO_PRUNE + living + len(rows)
