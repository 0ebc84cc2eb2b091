"""Finds where this build of torch keeps a tensor's geometry, so that triggers can read it directly.

Nothing is assumed: each offset is found by searching a tensor for values that only that field can hold,
and the result is compared with torch's own getters before it is used.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat.tensors import unobserved

_WORD = 8
_CPU_AND_META = [b"\x00\xff", b"\x0e\xff"]  # the type of each device, and an index of -1
_DTYPE_NAMES = (
    "uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128 bool bfloat16 "
    "uint16 uint32 uint64 float8_e4m3fn float8_e5m2"
).split()
_SIGNED_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)


class UnknownLayoutError(Exception):
    pass


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _search(what: str, start: int, stop: int, matches: Callable[[int], bool]) -> int:
    for offset in range(start, stop, _WORD):
        if matches(offset):
            return offset
    raise UnknownLayoutError(f"{what} was not found")


def _search_value(what: str, address: int, value: int, start: int, stop: int) -> int:
    return _search(what, start, stop, lambda offset: _word(address + offset) == value)


def _borrowed() -> Tensor:
    return torch.frombuffer(bytearray(24), dtype=torch.int16)


def find_offsets() -> dict[str, Any]:
    """The arguments of the native core's `set_layout`."""
    if ctypes.sizeof(ctypes.c_void_p) != _WORD:
        raise UnknownLayoutError("this is not a 64-bit process")
    with unobserved():
        tensor = torch.empty(1013, dtype=torch.int16, device="cpu").as_strided((3, 5, 2), (41, 7, 2), 211)
        storage, borrowed = tensor.untyped_storage(), _borrowed().untyped_storage()
        impl = tensor._cdata
        offsets: dict[str, Any] = {
            "tensor_impl": _search_value("the tensor", id(tensor), impl, 0, Tensor.__basicsize__),
            "storage_impl": _search_value("the storage", id(storage), storage._cdata, 0, type(storage).__basicsize__),
            "use_count": _WORD,  # after the table of virtual functions
            "storage": _search_value("the tensor's storage", impl, storage._cdata, 0, 64),
            "ndim": _search(
                "the sizes", 0, 96, lambda at: [_word(impl + at + i * _WORD) for i in range(4)] == [3, 3, 5, 2]
            ),
            "nbytes": _search_value("the storage's size", storage._cdata, 2026, 0, 64),
            "data": _search_value("the storage's memory", storage._cdata, storage.data_ptr(), 0, 64),
        }
        offsets["storage_offset"] = _search_value("the offset", impl, 211, offsets["ndim"], 176)
        offsets["dtype"] = _search_value("numel", impl, 30, offsets["storage_offset"], 184) + _WORD
        offsets["allocator"] = _search(
            "the allocator",
            offsets["nbytes"] + 2 * _WORD,  # past a word of flags and padding
            offsets["nbytes"] + 5 * _WORD,
            lambda at: _word(storage._cdata + at) > 1 << 32 and _word(borrowed._cdata + at) == 0,
        )
        meta = torch.UntypedStorage(1, device="meta")
        offsets["device_type"] = _search(
            "the device",
            offsets["nbytes"] - _WORD,  # it ends the data pointer, which comes just before the size
            offsets["nbytes"],
            lambda at: [ctypes.string_at(each._cdata + at, 2) for each in (storage, meta)] == _CPU_AND_META,
        )
        tensor_type = next(base for base in Tensor.__mro__ if base.__module__ == "torch._C")
        return {
            "tensor_type": tensor_type,
            "storage_type": type(storage),
            "itemsizes": _itemsizes(offsets["dtype"]),
            "signed_integers": sum(1 << _dtype_index(dtype, offsets["dtype"]) for dtype in _SIGNED_INTEGERS),
            **offsets,
        }


def _dtype_index(dtype: torch.dtype, dtype_offset: int) -> int:
    tensor = torch.empty(1, dtype=dtype, device="cpu")
    return ctypes.c_uint16.from_address(tensor._cdata + dtype_offset).value


def _itemsizes(dtype_offset: int) -> bytes:
    """Element sizes, indexed by the number that torch stores for each dtype."""
    table = bytearray(256)
    for dtype in filter(None, (getattr(torch, name, None) for name in _DTYPE_NAMES)):
        index = _dtype_index(dtype, dtype_offset)
        if index >= len(table) or table[index]:
            raise UnknownLayoutError("the dtype was not found")
        table[index] = torch.empty(0, dtype=dtype, device="cpu").element_size()
    return bytes(table)


def verify(describe: Callable[[Tensor], Any]) -> None:
    """Check that the native core reads what torch's getters say."""
    with unobserved(), torch.inference_mode(False):
        base = torch.empty(2, 3, 4, 5, 6, dtype=torch.float64, device="cpu")
        # Inline dimensions come first: if those are misread, the pointer to further ones is not followed.
        for tensor, owns_memory in (
            (base[1, 2, 3, 4, 5], True),
            (base.transpose(0, 3)[1:], True),
            (_borrowed()[3::2], False),
            (base[None, :, 1:, None], True),
        ):
            storage = tensor.untyped_storage()
            geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), storage.nbytes(), storage._cdata
            if describe(tensor) != ([geometry], tensor.element_size(), 1, owns_memory):
                raise UnknownLayoutError("a tensor was misread")
        owners = describe(base)[2]
        view = base[0]
        if describe(base)[2] != owners + 1 or describe(view)[2] != 1:
            raise UnknownLayoutError("the use count was misread")
