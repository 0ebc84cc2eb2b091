"""Two flags of a storage that torch honours but mostly gives Python no way to set and clear.

Each is found by watching which bytes torch's own API changes, and is tried on a scratch storage before it is used.
"""

from __future__ import annotations

import weakref
from functools import cache, partial

import torch
from torch import Tensor, UntypedStorage

from safetensorops._compat import layout, private
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._findings.interruptions import tolerating
from safetensorops._system import raw_memory

_FLAGS = range(32, 72)  # the flags lie somewhere in these bytes of a StorageImpl, beyond its counters
_MARK_ERROR = "Cannot access data pointer of Storage"
_marked: dict[int, weakref.ref[UntypedStorage]] = {}

_set_on_write = private.optional("torch._C._set_throw_on_mutable_data_ptr")
_set_message = private.needed("torch._C._set_storage_data_ptr_access_error_msg")
_clear_message = private.optional("torch._C._clear_storage_data_ptr_access_error_msg")  # recent CUDA builds


def _scratch() -> tuple[Tensor, UntypedStorage]:
    tensor = torch.zeros(1, dtype=torch.uint8, device="cpu")
    return tensor, tensor.untyped_storage()


def _can_sum(tensor: Tensor) -> bool:
    with tolerating(RuntimeError):
        return tensor.sum() is not None
    return False


@cache
def can_freeze() -> bool:
    with no_modes_no_grad():
        _, storage = _scratch()
        if layout.why_no_offsets() or not hasattr(storage, "resizable"):
            return False
        flag = storage._cdata + layout.offsets()["resizable"]
        if raw_memory.read(flag - 1, 2) != b"\0\1":
            return False
        raw_memory.set_flag(flag, False)
        return not storage.resizable()


def set_resizable(storage: UntypedStorage, resizable: bool) -> None:
    """The flag that `.numpy()` clears for good. While it is clear, torch raises instead of reallocating."""
    if can_freeze():
        raw_memory.set_flag(storage._cdata + layout.offsets()["resizable"], resizable)


@cache
def _mark_offsets() -> tuple[int, ...]:
    if _set_on_write is None:
        return ()
    with no_modes_no_grad():
        tensor, storage = _scratch()
        before = raw_memory.read(storage._cdata, _FLAGS.stop)
        _set_on_write(tensor)
        after = raw_memory.read(storage._cdata, _FLAGS.stop)
        changed = [offset for offset in _FLAGS if before[offset] != after[offset]]
        # They are "has any check" and "throw on write"; "throw on read" follows them.
        if len(changed) != 2 or changed[1] != changed[0] + 1 or before[changed[1] + 1] != 0:
            return ()
        offsets = (*changed, changed[1] + 1)
        _write(storage, offsets, True)
        refuses = not _can_sum(tensor)
        _write(storage, offsets, False)
        return offsets if refuses and _can_sum(tensor) else ()


def _write(storage: UntypedStorage, offsets: tuple[int, ...], value: bool) -> None:
    for offset in offsets:
        raw_memory.set_flag(storage._cdata + offset, value)


def is_marked(storage: UntypedStorage) -> bool:
    return storage._cdata in _marked


def marked() -> list[UntypedStorage]:
    return [storage for reference in list(_marked.values()) if (storage := reference()) is not None]


def mark(storage: UntypedStorage, place: str | None) -> None:
    """Make every access to the storage's data raise, through any view and from any caller."""
    address, offsets = storage._cdata, () if _clear_message else _mark_offsets()
    if _clear_message or (offsets and raw_memory.read(address + offsets[0], 1) == b"\0"):  # torch's own checks stay
        _marked[address] = weakref.ref(storage, partial(_marked.pop, address))
        if _clear_message:
            _set_message(address, f"{_MARK_ERROR} that was freed at {place}")
        _write(storage, offsets, True)


def unmark(storage: UntypedStorage) -> None:
    if is_marked(storage):
        if _clear_message:
            _clear_message(storage._cdata)
        else:
            _write(storage, _mark_offsets(), False)
        _marked.pop(storage._cdata, None)


def is_mark_error(error: BaseException) -> bool:
    return type(error) is RuntimeError and _MARK_ERROR in str(error)
