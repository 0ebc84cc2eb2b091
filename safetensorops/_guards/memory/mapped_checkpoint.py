"""A file is overwritten while tensors are mapped from it. The mappings move; the file is never touched."""

from __future__ import annotations

import gc
import os
import stat
import sys
import threading
from bisect import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops import _hooks
from safetensorops._checking import causes
from safetensorops._checking.access import on_access
from safetensorops._checking.rule import Rule
from safetensorops._compat import storages
from safetensorops._compat.tensors import storage_of
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.memory import remapping
from safetensorops._hooks import audit
from safetensorops._hooks.triggers import given, watched
from safetensorops._memory import file_writers, mappings
from safetensorops._memory.access import TOUCH, Access
from safetensorops._memory.mappings import Mapping
from safetensorops._memory.watchlist import Watchlist

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC


def _listen(is_on: bool) -> None:
    mappings.forget()
    audit.listen(_LISTENERS if is_on else ())


MAPPED_CHECKPOINT = Rule(
    "mapped-checkpoint",
    summary="A file is overwritten while tensors are mapped from it.",
    explanation="Saving over a checkpoint that was loaded with mmap=True truncates it under the loaded tensors. "
    "They take on the new contents, or crash the process when they are read. The guard first moves them to a "
    "temporary copy at the same addresses, and leaves the file to the program.",
    remedy="save under another name and os.replace() it, or load without mapping",
    unneeded=lambda: "Windows does not let a mapped file be truncated" if sys.platform == "win32" else None,
    on_switch=_listen,
)


@dataclass
class _Truncation:
    path: str
    before: os.stat_result
    cause: str | None
    is_told: bool = False

    def took_place(self) -> bool:
        now = _status(self.path)
        return now is None or (now.st_size, now.st_mtime_ns) != (self.before.st_size, self.before.st_mtime_ns)


# Old tensors that merely linger are no fault of the program, so the finding waits until one is used.
_rescued: Watchlist[_Truncation] = Watchlist()
_moving = threading.RLock()  # no thread may truncate a file while another is still copying it


def _renew_lock() -> None:
    global _moving
    _moving = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@MAPPED_CHECKPOINT.after(*file_writers.MAPPERS)
def note_torch_mapping(result: Any, /, filename: Any, shared: bool | None = False, *_: Any, **__: Any) -> None:
    storage = storages.untyped(result) if storage_of(result) is None else storage_of(result)
    if not shared and (file := _status(filename)) is not None:
        mappings.note(file, storage)


def note_python_mapping(descriptor: int, *_: Any) -> None:
    if descriptor >= 0 and (file := _status(descriptor)) is not None:
        mappings.note(file)


def before_open(path: Any, _mode: str | None, flags: int) -> None:
    if not isinstance(path, int):  # a descriptor is only wrapped
        before_os_open(path, flags)


@MAPPED_CHECKPOINT.before("os.open", when=given("dir_fd"))  # the audit event leaves the folder out
def before_os_open(path: Any, flags: int, *_: Any, dir_fd: int | None = None, **__: Any) -> None:
    if isinstance(flags, int) and flags & _WRITING and not flags & os.O_EXCL:
        _protect(path, 0 if flags & os.O_TRUNC else None, dir_fd)


def before_truncate(path: Any, length: int) -> None:
    if length >= 0:
        _protect(path, length)


@MAPPED_CHECKPOINT.before(*file_writers.WRITERS)
def before_native_write(_: Any, /, filename: Any = None, *__: Any, file_name: Any = None, **___: Any) -> None:
    if isinstance(path := file_name or filename, (str, bytes)):
        mappings.forget()  # a save can afford to ask the system, which also knows other libraries' mappings
        _protect(path, 0)


def _audited(operation: str, check: Callable[..., None]) -> Callable[..., None]:
    return _hooks.call_as(operation, MAPPED_CHECKPOINT.as_callback, check)  # type: ignore[no-any-return]


_LISTENERS = (
    audit.Listener("mmap.__new__", _audited("mmap.mmap", note_python_mapping)),
    audit.Listener("open", _audited("open", before_open), flags_at=2, flags=_WRITING),
    audit.Listener("os.truncate", _audited("os.truncate", before_truncate)),
)


def _protect(path: Any, new_size: int | None, folder: int | None = None) -> None:
    """A file is about to be cut to `new_size` bytes or, if that is None, to be written in place."""
    file = _status(path, folder)
    if file is None or (new_size or 0) >= file.st_size or not mappings.may_be_mapped(file):
        return
    if not isinstance(path, int) and not os.access(path, os.W_OK, dir_fd=folder, effective_ids=True):
        return
    with _moving:
        found = [mapping for mapping in mappings.of(file) if _would_suffer(mapping, new_size)]
        victims = list(_storages_beyond(new_size, found)) if found and new_size is not None else []
        # A tensor may be out of the collector's sight, so a private mapping moves in any case.
        used = {mapping.start for mapping, _ in victims}
        found = [mapping for mapping in found if not mapping.is_shared or mapping.start in used]
        name = _full_name(path, folder)
        obstacle = remapping.move(found, file.st_size, beside=os.path.dirname(name))
    if obstacle is None:
        truncation = _Truncation(name, file, causes.here())
        for _, storage in victims:
            _rescued.put(storage, truncation)
    elif victims:
        MAPPED_CHECKPOINT.report(f"tensors are mapped from {name!r}, and {obstacle}")


def _would_suffer(mapping: Mapping, new_size: int | None) -> bool:
    """A shared mapping is meant to show what is written, and a writable one to reach the file."""
    if new_size is None:
        return not mapping.is_shared
    return mapping.offset_of(mapping.stop) > new_size and not (mapping.is_shared and mapping.is_writable)


def _storages_beyond(offset: int, found: list[Mapping]) -> Iterator[tuple[Mapping, UntypedStorage]]:
    """Those of living tensors that lie in these mappings, and reach past an offset in the file."""
    kinds = _with_subclasses(Tensor)
    found = sorted(found, key=lambda mapping: mapping.start)
    for value in gc.get_referrers(*kinds):  # an instance refers to its class
        storage = storage_of(value) if type(value) in kinds else None
        if storage is None or storage.device.type != "cpu" or storages.is_resizable(storage):
            continue
        with tolerating(RuntimeError):  # it has been marked as freed
            start, length = storage.data_ptr(), storage.nbytes()
            mapping = found[bisect(found, start, key=lambda mapping: mapping.start) - 1]
            if mapping.start <= start < mapping.stop and mapping.offset_of(start + length) > offset:
                yield mapping, storage


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, type.__subclasses__(kind)))


def _status(path: Any, folder: int | None = None) -> os.stat_result | None:
    """None for anything but an existing regular file. The call itself has its say on a bad path."""
    with tolerating(OSError, TypeError, ValueError, OverflowError):
        file = os.stat(path, dir_fd=folder)
        return file if stat.S_ISREG(file.st_mode) else None
    return None


def _full_name(path: Any, folder: int | None) -> str:
    if isinstance(path, int):
        return os.path.realpath(f"/dev/fd/{path}")
    return os.path.realpath(os.path.join("" if folder is None else f"/dev/fd/{folder}", os.fsdecode(path)))


@on_access(MAPPED_CHECKPOINT, TOUCH, partial(watched, _rescued.addresses))
def before_use(accesses: list[Access]) -> None:
    for access in accesses:
        _tell_of(access.storage)


def _tell_of(storage: UntypedStorage | None) -> None:
    if storage is None or (truncation := _rescued.get(storage)) is None:
        return
    _rescued.discard(storage)
    if not truncation.is_told and truncation.took_place():
        truncation.is_told = True
        message = f"{truncation.path!r} was overwritten under tensors that are still in use; they keep their values"
        MAPPED_CHECKPOINT.repaired(message, cause=truncation.cause)
