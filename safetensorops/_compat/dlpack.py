"""Reading a DLPack capsule without consuming it."""

from __future__ import annotations

import datetime
import struct
from typing import Any, NamedTuple

import torch

from safetensorops._system import frames, raw_memory

IMPORT = "torch._C._from_dlpack"
CAPSULE = type(datetime.datetime_CAPI)

_TENSOR = struct.Struct("PiiiIPP")  # a DLTensor: data, the device's type and index, ndim, dtype, sizes, strides
_VERSIONED = struct.Struct("IIPPQ")  # what precedes it from DLPack 1.0 on; the major version comes first


class Described(NamedTuple):
    sizes: list[int]
    strides: list[int]


def describe(capsule: Any) -> Described | None:
    """None for anything but an unused capsule, of a known version, with explicit strides."""
    if type(capsule) is not CAPSULE:
        return None
    if (address := raw_memory.capsule_pointer(capsule, b"dltensor")) is None:
        address = raw_memory.capsule_pointer(capsule, b"dltensor_versioned")
        if address is None or _VERSIONED.unpack(raw_memory.read(address, _VERSIONED.size))[0] != 1:
            return None
        address += _VERSIONED.size
    *_, ndim, _, sizes, strides = _TENSOR.unpack(raw_memory.read(address, _TENSOR.size))
    if not strides:
        return None
    return Described(*(list(struct.unpack(f"{ndim}q", raw_memory.read(at, 8 * ndim))) for at in (sizes, strides)))


def producer() -> Any:
    """The object that torch.from_dlpack is importing, which only the frame of that function knows."""
    code = torch.utils.dlpack.from_dlpack.__code__
    frame = frames.of_hooked_call()
    return frame.f_locals.get(code.co_varnames[0]) if frame is not None and frame.f_code is code else None
