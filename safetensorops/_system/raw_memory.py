"""Memory by its address, and the C library. Nothing here can tell whether an address is valid."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs
_RTLD_DI_TLS_MODID, _RTLD_DI_TLS_DATA = 9, 10
_PT_TLS = 7


def view(address: int, length: int) -> memoryview:
    """The bytes at an address, without a copy."""
    return memoryview((ctypes.c_char * length).from_address(address)).cast("B")


@cache
def _function(name: str, result: Any, *arguments: Any) -> Any:
    """One of the process's global C functions, or None. It runs with the GIL held."""
    # A library object of our own, so that the prototypes are not shared with other packages.
    function = getattr(ctypes.PyDLL(None, use_errno=True), name, None)
    if function is not None:
        function.restype, function.argtypes = result, arguments
    return function


def integer_function(name: str) -> Callable[..., int] | None:
    """A global C function that takes and returns ints, if the process has it."""
    return _function(name, ctypes.c_int)  # type: ignore[no-any-return]


def map_over(address: int, length: int, protection: int, descriptor: int, offset: int) -> None:
    """Replace some pages by a private mapping of a file, in one step as other threads see it."""
    pointer, number = ctypes.c_void_p, ctypes.c_int
    map_file = _function("mmap", pointer, pointer, ctypes.c_size_t, number, number, number, ctypes.c_int64)
    if map_file(address, length, protection, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, offset) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class ThreadLocals(NamedTuple):
    """The thread-local variables of a shared library."""

    handle: int
    initial: bytes
    """What they hold in a new thread."""

    def of_this_thread(self) -> memoryview:
        ask = _function("dlinfo", ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
        index, block = (ctypes.c_size_t * 2)(), ctypes.c_size_t()
        ask(self.handle, _RTLD_DI_TLS_MODID, index)
        _function("__tls_get_addr", None, ctypes.c_void_p)(index)  # the loader learns of a block on first use
        ask(self.handle, _RTLD_DI_TLS_DATA, ctypes.byref(block))
        return view(block.value, len(self.initial) if block.value else 0)


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("path", ctypes.c_char_p), ("base", ctypes.c_size_t), ("symbol", ctypes.c_void_p * 2))


def thread_locals_beside(function: str) -> ThreadLocals | None:
    """Those of the library that defines a global function. None unless it has some, and is 64-bit ELF under glibc."""
    locate, found = _function("dladdr", ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p), _SymbolInfo()
    if not all(map(integer_function, ("dlinfo", "__tls_get_addr", "gnu_get_libc_version"))):
        return None
    if not locate(integer_function(function), ctypes.byref(found)) or bytes(view(found.base, 5)) != b"\x7fELF\x02":
        return None
    table, entry_size, count = struct.unpack("=32xQ14xHH", view(found.base, 58))
    for entry in range(found.base + table, found.base + table + entry_size * count, entry_size):
        kind, image, image_size, size = struct.unpack("=I12xQ8xQQ", view(entry, 48))
        if kind == _PT_TLS:
            library = ctypes.CDLL(os.fsdecode(found.path), os.RTLD_NOLOAD)
            return ThreadLocals(library._handle, bytes(view(found.base + image, image_size)).ljust(size, b"\0"))
    return None


def read(address: int, length: int) -> bytes:
    return ctypes.string_at(address, length)


def word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def object_at(address: int) -> object:
    """The Python object that the pointer at this address refers to."""
    return ctypes.py_object.from_address(address).value


def set_flag(address: int, value: bool) -> None:
    ctypes.c_bool.from_address(address).value = value


_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))


def address_of(buffer: object) -> int:
    """Raises TypeError or BufferError unless it is a contiguous buffer."""
    description = (ctypes.c_size_t * 16)()  # room for a Py_buffer, which starts with the address
    try:
        _get_buffer(buffer, description, 0)
        return int(description[0])
    finally:
        _release_buffer(description)


def kept_by_ctypes(value: object) -> list[object]:
    """The objects whose memory a ctypes array has borrowed."""
    kept = value._objects if isinstance(value, ctypes.Array) else None
    return list(kept.values()) if isinstance(kept, dict) else []


def keep_for_ever(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def capsule_pointer(capsule: object, name: bytes) -> int | None:
    """None unless the capsule has this name."""
    signature = ctypes.py_object, ctypes.c_char_p
    if not ctypes.PYFUNCTYPE(ctypes.c_int, *signature)(("PyCapsule_IsValid", ctypes.pythonapi))(capsule, name):
        return None
    return int(
        ctypes.PYFUNCTYPE(ctypes.c_void_p, *signature)(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    )


def write(address: int, data: bytes) -> None:
    ctypes.memmove(address, data, len(data))
