"""Reading a DLPack capsule without consuming it."""

from __future__ import annotations

import ctypes
import sys
from types import FrameType
from typing import Any, NamedTuple

import torch

IMPORT = "torch._C._from_dlpack"


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own: the attributes of ctypes.pythonapi are shared with every other library.
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Described(NamedTuple):
    sizes: list[int]
    strides: list[int]


def describe(capsule: Any) -> Described | None:
    """None for anything but an unused capsule, of a known version, with explicit strides."""
    if type(capsule).__name__ != "PyCapsule":
        return None
    if _is_valid(capsule, b"dltensor"):
        tensor = _Tensor.from_address(_pointer(capsule, b"dltensor"))
    elif _is_valid(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
        if managed.major != 1:
            return None
        tensor = managed.tensor
    else:
        return None
    return Described(tensor.shape[: tensor.ndim], tensor.strides[: tensor.ndim]) if tensor.strides else None


def producer() -> Any:
    """The object that torch.from_dlpack is importing, which only the frame of that function knows."""
    code = torch.utils.dlpack.from_dlpack.__code__
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("safetensorops."):
        frame = frame.f_back
    return frame.f_locals.get(code.co_varnames[0]) if frame is not None and frame.f_code is code else None
