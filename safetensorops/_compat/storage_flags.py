"""Two flags of a storage that torch honours but mostly gives Python no way to set and clear.

Each is found by watching which bytes torch's own API changes, and is tried on a scratch storage
before it is used. Storages are given by address, and the caller knows them to be alive.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat.tensors import unobserved

_FLAGS = range(32, 72)  # the flags lie somewhere in these bytes of a StorageImpl, beyond its counters
_MARK_ERROR = "Cannot access data pointer of Storage"
_marked: set[int] = set()

_private: Any = torch._C
_clear_message = getattr(_private, "_clear_storage_data_ptr_access_error_msg", None)  # recent CUDA builds


def _byte(address: int) -> ctypes.c_bool:
    return ctypes.c_bool.from_address(address)


def _scratch() -> tuple[Tensor, int]:
    tensor = torch.zeros(1, dtype=torch.uint8, device="cpu")
    return tensor, tensor.untyped_storage()._cdata


def _raises(call: Callable[[], object]) -> bool:
    try:
        call()
    except RuntimeError:
        return True
    return False


@cache
def _resizable_offset() -> int | None:
    with unobserved():
        tensor, address = _scratch()
        storage, borrowed = tensor.untyped_storage(), torch.frombuffer(bytearray(3), dtype=torch.uint8)
        if not hasattr(storage, "resizable"):
            return None
        size_at = next((at for at in _FLAGS[::8] if _is_size_field(borrowed, at)), None)
        if size_at is None or ctypes.string_at(address + size_at + 8, 2) != b"\0\1":
            return None
        offset = size_at + 9  # after the size, and the flag that says whether the size is symbolic
        _byte(address + offset).value = False
        works = not storage.resizable()
        _byte(address + offset).value = True
        return offset if works else None


def _is_size_field(tensor: Tensor, offset: int) -> bool:
    storage = tensor.untyped_storage()
    return ctypes.c_int64.from_address(storage._cdata + offset).value == storage.nbytes()


def can_freeze() -> bool:
    return _resizable_offset() is not None


def set_resizable(address: int, resizable: bool) -> None:
    """The flag that `.numpy()` clears for good. While it is clear, torch raises instead of reallocating."""
    offset = _resizable_offset()
    if offset is not None:
        _byte(address + offset).value = resizable


@cache
def _mark_offsets() -> tuple[int, ...]:
    set_on_write = getattr(torch._C, "_set_throw_on_mutable_data_ptr", None)
    if set_on_write is None:
        return ()
    with unobserved():
        tensor, address = _scratch()
        before = ctypes.string_at(address, _FLAGS.stop)
        set_on_write(tensor)
        after = ctypes.string_at(address, _FLAGS.stop)
        changed = [offset for offset in _FLAGS if before[offset] != after[offset]]
        # They are "has any check" and "throw on write"; "throw on read" follows them.
        if len(changed) != 2 or changed[1] != changed[0] + 1 or before[changed[1] + 1] != 0:
            return ()
        offsets = (*changed, changed[1] + 1)
        _write(address, offsets, True)
        refuses = _raises(tensor.sum)
        _write(address, offsets, False)
        return offsets if refuses and not _raises(tensor.sum) else ()


def _write(address: int, offsets: tuple[int, ...], value: bool) -> None:
    for offset in offsets:
        _byte(address + offset).value = value


def is_marked(address: int) -> bool:
    return address in _marked


def mark(address: int, place: str | None) -> None:
    """Make every access to the storage's data raise, through any view and from any caller."""
    if _clear_message is not None:
        _marked.add(address)
        _private._set_storage_data_ptr_access_error_msg(address, f"{_MARK_ERROR} that was freed at {place}")
    elif (offsets := _mark_offsets()) and not _byte(address + offsets[0]).value:  # torch's own checks stay as they are
        _marked.add(address)
        _write(address, offsets, True)


def unmark(address: int) -> None:
    if address not in _marked:
        return
    _marked.discard(address)
    if _clear_message is not None:
        _clear_message(address)
    else:
        _write(address, _mark_offsets(), False)


def forget(address: int) -> None:
    """The storage is dying, and its address may be reused."""
    _marked.discard(address)


def is_mark_error(error: BaseException) -> bool:
    return type(error) is RuntimeError and _MARK_ERROR in str(error)
