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
