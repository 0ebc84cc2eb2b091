"""The ways in which a program destroys the contents of a file. Opening it, or appending to it, destroys none."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from safetensorops import _hooks
from safetensorops._checking.rule import Rule
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.memory.mapped import owners
from safetensorops._hooks import AddressSet, audit
from safetensorops._hooks.triggers import given, nonempty
from safetensorops._memory import file_writers
from safetensorops._system.mappings import FileId

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC


class Loss(NamedTuple):
    """Bytes that a file is about to lose."""

    path: str
    before: os.stat_result
    offsets: range
    is_truncation: bool

    @property
    def file(self) -> FileId:
        return FileId.of(self.before)


_open_in_place = AddressSet()
"""By inode, how many times a file that may be mapped is open for writing in place. Only then are writes looked at."""


def listeners_for(rule: Rule, protect: Callable[[Loss], None]) -> list[audit.Listener]:
    """Declare the checks that call `protect`. Returns the listeners for Python's audit events, which do so too."""

    def lose(path: Any, start: int, length: int | None = None, folder: int | None = None) -> None:
        """Without a length, the file is cut off at `start`."""
        status = owners.status_of(path, folder)
        if status is None or not 0 <= start < status.st_size or not owners.may_be_mapped(FileId.of(status)):
            return
        if isinstance(path, int) or os.access(path, os.W_OK, dir_fd=folder, effective_ids=True):
            stop = status.st_size if length is None else min(start + length, status.st_size)
            protect(Loss(_full_name(path, folder), status, range(start, stop), is_truncation=length is None))

    def before_open(path: Any, _mode: str | None, flags: int) -> None:
        if not isinstance(path, int):  # a descriptor is only wrapped
            before_os_open(path, flags)

    @rule.before("os.open", when=given("dir_fd"))  # the audit event leaves the folder out
    def before_os_open(path: Any, flags: int, *_: Any, dir_fd: int | None = None, **__: Any) -> None:
        if not isinstance(flags, int) or not flags & _WRITING or flags & os.O_EXCL:
            return
        if flags & os.O_TRUNC:
            lose(path, 0, folder=dir_fd)
            return
        status = None if flags & os.O_APPEND else owners.status_of(path, dir_fd)
        if status is not None and owners.may_be_mapped(FileId.of(status)):
            _open_in_place[status.st_ino] = (_open_in_place.get(status.st_ino) or 0) + 1

    @rule.before(*file_writers.WRITERS)
    def before_native_write(_: Any, /, filename: Any = None, *__: Any, file_name: Any = None, **___: Any) -> None:
        if isinstance(path := file_name or filename, (str, bytes)):
            lose(path, 0)

    @rule.before("io.FileIO.truncate")
    def before_truncate_method(file: Any, size: Any = None, /) -> None:
        with tolerating(OSError, ValueError):  # it is closed, or cannot seek
            if file.writable() and isinstance(size := file.tell() if size is None else size, int):
                lose(file.fileno(), size)

    @rule.before("io.FileIO.write", "os.write", "os.pwrite", when=nonempty(_open_in_place))
    def before_write(file: Any, data: Any, offset: Any = None, /) -> None:
        if (descriptor := _if_open_in_place(file)) is not None:
            with tolerating(OSError, TypeError), memoryview(data) as view:
                lose(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR) if offset is None else offset, view.nbytes)

    @rule.before("os.dup", when=nonempty(_open_in_place))
    def before_numpy_writes(file: Any, /) -> None:
        """np.save writes from C, through a second descriptor."""
        if (descriptor := _if_open_in_place(file)) is not None and (
            length := file_writers.length_of_array_being_saved()
        ):
            lose(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR), length)

    @rule.before("io.FileIO.close", "os.close", when=nonempty(_open_in_place))
    def before_close(file: Any = None, /, fd: Any = None) -> None:
        if (descriptor := _if_open_in_place(fd if file is None else file)) is not None:
            inode = os.fstat(descriptor).st_ino
            if (count := _open_in_place.get(inode) or 0) > 1:
                _open_in_place[inode] = count - 1
            else:
                _open_in_place.discard(inode)

    def audited(operation: str, check: Callable[..., None]) -> Callable[..., None]:
        return _hooks.call_as(operation, rule.as_callback, check)  # type: ignore[no-any-return]

    return [
        audit.Listener("mmap.__new__", audited("mmap.mmap", owners.note_python_mapping)),
        audit.Listener("open", audited("open", before_open), flags_at=2, flags=_WRITING),
        audit.Listener("os.truncate", audited("os.truncate", lose)),
    ]


def _if_open_in_place(file: Any) -> int | None:
    """The descriptor of a raw file, or the descriptor itself, if that is one of those and writes in place."""
    with tolerating(OSError, ValueError, AttributeError):
        descriptor = file if isinstance(file, int) else file.fileno()
        if os.fstat(descriptor).st_ino in _open_in_place and _writes_in_place(descriptor):
            return descriptor
    return None


def _writes_in_place(descriptor: int) -> bool:
    import fcntl  # Windows, where the rule is not needed, has none

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    return bool(flags & _WRITING) and not flags & os.O_APPEND


def _full_name(path: Any, folder: int | None) -> str:
    if isinstance(path, int):
        return os.path.realpath(f"/dev/fd/{path}")
    return os.path.realpath(os.path.join("" if folder is None else f"/dev/fd/{folder}", os.fsdecode(path)))
