"""The Python objects whose memory a tensor can borrow."""

from __future__ import annotations

import ctypes
import mmap
import sys
import weakref
from typing import Any

from safetensorops import _hooks
from safetensorops._compat import dlpack

BUFFER_BORROWERS = ("torch.frombuffer", "torch.asarray")
ARRAY_BORROWERS = ("torch.from_numpy", "torch.as_tensor")
BORROWERS = (*BUFFER_BORROWERS, *ARRAY_BORROWERS, dlpack.IMPORT)


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def lender(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The object that the present call, one of BORROWERS, takes its memory from."""
    if _hooks.current_operation() == dlpack.IMPORT:
        return dlpack.producer()
    return args[0] if args else next((kwargs[name] for name in ("buffer", "obj", "data") if name in kwargs), None)


def owner_of(lender: Any) -> Any:
    """The object at the end of a chain of NumPy views and memoryviews."""
    while True:
        try:
            beneath = lender.obj if isinstance(lender, memoryview) else lender.base if is_array(lender) else None
        except ValueError:  # a released memoryview
            return lender
        if beneath is None:
            return lender
        lender = beneath


def pin(owner: Any) -> object:
    """Something that keeps the owner from freeing or moving its memory for as long as it is held."""
    if is_array(owner):
        return weakref.ref(owner)  # NumPy will not resize an array that is weakly referenced
    try:
        return memoryview(owner)
    except (TypeError, ValueError):
        return None


def is_read_only(lender: Any) -> bool:
    if is_array(lender):
        return not lender.flags.writeable
    try:
        with memoryview(lender) as view:
            return view.readonly
    except (TypeError, ValueError):
        return False


def present_extent(owner: Any) -> range | None:
    """The addresses that a buffer occupies now. None if they cannot be told, and then they cannot change."""
    if isinstance(owner, mmap.mmap) and owner.closed:
        return range(0)
    try:
        with memoryview(owner) as view:
            if view.nbytes == 0:
                return range(0)
            start = ctypes.addressof(ctypes.c_char.from_buffer(view))
            return range(start, start + view.nbytes)
    except (TypeError, ValueError):
        return None
