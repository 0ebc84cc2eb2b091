"""Streams and events of any accelerator, and what its backend protects by itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat import storages
from safetensorops._compat.tensors import unobserved

Stream = Any
Event = Any

_C: Any = torch._C
_count_modes = _C._len_torch_dispatch_stack
_BACKENDS = ("cuda", "xpu", "mtia")
_STREAMS = ("torch.Stream", "torch._C._CudaStreamBase", "torch._C._XpuStreamBase")
_EVENTS = ("torch.Event", "torch._C._CudaEventBase", "torch._C._XpuEventBase")
_GRAPHS = ("torch.accelerator.Graph", "torch.cuda.CUDAGraph", "torch.xpu.XPUGraph", "torch.mtia.MTIAGraph")

DEVICE_WAITS = tuple(
    f"torch._C.{name}"
    for name in """
    _accelerator_synchronizeDevice _cuda_synchronize _xpu_synchronize _mps_deviceSynchronize _mtia_deviceSynchronize
    """.split()
)
WAITS = (*DEVICE_WAITS, *(f"{kind}.synchronize" for kind in (*_STREAMS, *_EVENTS)), "torch._C._mps_synchronizeEvent")
QUERIES = (*(f"{kind}.query" for kind in (*_STREAMS, *_EVENTS)), "torch._C._mps_queryEvent")
MARKS = (
    *(f"{kind}.record" for kind in _EVENTS),
    *("torch.Stream.record_event", "torch.Stream.wait_stream", "torch._C._mps_recordEvent"),
)
"""Calls that note a point in a stream, for which the program can then wait."""
CACHE_FLUSHES = (
    *(f"torch._C._{backend}_emptyCache" for backend in ("host", "mps", *_BACKENDS)),
    "torch._C._accelerator_emptyHostCache",
    "torch._C._accelerator_isAllocatorInitialized",  # the first thing, and maybe the last, that empty_cache calls
)
SWITCHES = ("torch.Stream.__enter__", *(f"torch._C._{backend}_setStream" for backend in ("accelerator", *_BACKENDS)))
CAPTURE_BEGINS = tuple(f"{kind}.capture_begin" for kind in _GRAPHS)
CAPTURE_ENDS = tuple(f"{kind}.capture_end" for kind in _GRAPHS)

STAGES_PAGEABLE = {"cuda"}
"""Backends whose driver is done with pageable memory when the call returns.

They convert or gather a source into such memory, too, before they send it.
"""
DELAYS_PINNED_REUSE = {"cuda", "xpu"}
"""Backends whose copies tell torch's pinned allocator not to reuse a block before they have run."""


@dataclass(frozen=True, slots=True, eq=False)
class Backend:
    """How to follow the work of one device."""

    current_stream: Callable[[], Stream]
    new_event: Callable[[], Event]
    stages_pageable: bool = False
    pinned_allocator: int | None = None
    """The allocator whose memory is safe to free in flight."""


@cache
def backend_of(device: torch.device) -> Backend | None:
    """None for a device that has no streams and events to follow, such as the host or meta."""
    if device.type == "cpu":
        return None
    for find in (_neutral_api, _mps_api, _module_api):
        if (api := find(device)) is not None:
            allocator = _pinned_allocator() if device.type in DELAYS_PINNED_REUSE else None
            return Backend(*api, device.type in STAGES_PAGEABLE, allocator)
    return None


_Api = tuple[Callable[[], Stream], Callable[[], Event]]


def _neutral_api(device: torch.device) -> _Api | None:
    if not hasattr(_C, "_accelerator_getStream") or device.index is None:
        return None
    try:
        if getattr(_C._accelerator_getAccelerator(), "type", None) != device.type:
            return None
        _C._accelerator_getStream(device.index)
    except RuntimeError:
        return None
    return partial(_C._accelerator_getStream, device.index), partial(torch.Event, device)


def _module_api(device: torch.device) -> _Api | None:
    module: Any = getattr(torch, device.type, None)
    if not (hasattr(module, "current_stream") and hasattr(module, "Event")):
        return None
    return partial(module.current_stream, device), module.Event


def _mps_api(device: torch.device) -> _Api | None:
    if device.type != "mps" or not hasattr(torch.mps, "Event"):
        return None

    class Event(torch.mps.Event):
        def record(self, _: Stream = None) -> None:
            super().record()

    stream = _OnlyStream()
    return lambda: stream, Event


class _OnlyStream:
    """Stands for the one stream of MPS on releases that give it no object."""

    stream_id = 0

    def query(self) -> bool:
        return False  # there is no way to know


def _pinned_allocator() -> int | None:
    with unobserved():
        pinned, pageable = (torch.empty(0, device="cpu", pin_memory=pin).untyped_storage() for pin in (True, False))
    found = storages.allocator_of(pinned)
    return found if found and found != storages.allocator_of(pageable) and storages.OBJECTS_LAST else None


def is_pinned(tensor: Tensor) -> bool:
    if not _count_modes():
        return tensor.is_pinned()
    with unobserved():
        return tensor.is_pinned()


def is_capturing(stream: Stream) -> bool:
    """False also where the release or the backend cannot tell."""
    try:
        return bool(stream.is_capturing())
    except (AttributeError, RuntimeError):
        return False


def may_be_destroyed(stream: Stream) -> bool:
    """Torch's own streams last for ever and have small ids. That of another library's stream is its address."""
    return bool(stream.stream_id >> 16)


def record_stream(tensor: Tensor, stream: Stream) -> None:
    """Keep the allocator from reusing a device tensor's memory before the stream's present work has run."""
    try:
        if _count_modes():
            with unobserved():
                tensor.record_stream(stream)
        else:
            tensor.record_stream(stream)
    except RuntimeError:  # the backend has no such operator, or the memory is not from torch's allocator
        return
