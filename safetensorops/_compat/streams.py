"""Streams and events of any accelerator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from safetensorops._compat import private, storages
from safetensorops._compat.backends import TRAITS, Traits
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._findings.interruptions import is_interruption, tolerating

Stream = Any
Event = Any
StreamKey = tuple[int, int]

key_of: Callable[[Stream], StreamKey] = attrgetter("device_index", "stream_id")
"""One stream can have objects of several classes, which do not compare equal."""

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

# The methods of a backend's own streams are written in Python, and end in those of its events.
EVENT_RECORDS = tuple(f"{kind}.record" for kind in _EVENTS)
EVENT_WAITS = tuple(f"{kind}.wait" for kind in _EVENTS)
RECORD_EVENT, WAIT_EVENT, WAIT_STREAM = (
    f"torch.Stream.{name}" for name in ("record_event", "wait_event", "wait_stream")
)
MARKS = (*EVENT_RECORDS, RECORD_EVENT, WAIT_STREAM, "torch._C._mps_recordEvent")
"""Calls that note a point in a stream, for which the program can then wait."""

CACHE_FLUSHES = (
    *(f"torch._C._{backend}_emptyCache" for backend in ("host", "mps", *_BACKENDS)),
    "torch._C._accelerator_emptyHostCache",
    "torch._C._accelerator_isAllocatorInitialized",  # the first thing, and maybe the last, that empty_cache calls
)
SWITCHES = (
    *("torch.Stream.__enter__", "torch.Stream.__exit__"),
    *(f"torch._C._{backend}_setStream" for backend in ("accelerator", *_BACKENDS)),
)
CAPTURE_BEGINS = tuple(f"{kind}.capture_begin" for kind in _GRAPHS)
CAPTURE_ENDS = tuple(f"{kind}.capture_end" for kind in _GRAPHS)

_OF_SOME_BUILDS = ("torch._C._Cuda", "torch._C._Xpu", "torch._C._cuda_", "torch._C._xpu_", "torch._C._host_")
private.optional_targets(
    *(
        path
        for path in (*WAITS, *QUERIES, *MARKS, *EVENT_WAITS, *CACHE_FLUSHES, *SWITCHES)
        if path.startswith(_OF_SOME_BUILDS)
    )
)


untyped_storage: Callable[[Tensor], UntypedStorage] = Tensor.untyped_storage
"""A getter that C can call without running any Python."""

autograd_sequence_number: Callable[[], object] = private.optional("torch._C._autograd._get_sequence_nr", object)
"""It changes whenever this thread adds a node to a graph. Where torch does not tell, it changes always."""

_graph_task = private.optional("torch._C._current_graph_task_id", lambda: 0)
_data_address = private.optional("torch._C._data_address", lambda tensor: tensor.untyped_storage().data_ptr())


@dataclass(frozen=True, slots=True, eq=False)
class Backend:
    """How to follow the work of one device."""

    current_stream: Callable[[], Stream]
    """The quickest way to ask."""
    stream_for_events: Callable[[], Stream]
    """The same stream, as an object that the events take."""
    new_event: Callable[[], Event]
    traits: Traits
    pinned_allocator: int | None = None
    """The allocator whose memory is safe to free in flight."""

    def is_idle(self, stream: Stream) -> bool:
        """False also if there is no way to know."""
        with tolerating(RuntimeError):
            return self.traits.can_query_streams and bool(stream.query())
        return False


@cache
def backend_of(device: torch.device) -> Backend | None:
    """None for a device that has no streams and events to follow, such as the host or meta."""
    if device.type == "cpu":
        return None
    neutral = _neutral_api(device)
    # A backend's own events come first: torch.Event leaves CUDA with a context on the thread's current device.
    api = _module_api(device) or neutral or _mps_api(device)
    if api is None:
        return None
    traits = TRAITS.get(device.type, Traits())
    return Backend((neutral or api)[0], *api, traits, _pinned_allocator() if traits.delays_pinned_reuse else None)


_Api = tuple[Callable[[], Stream], Callable[[], Event]]


def _accelerator() -> str | None:
    with tolerating(RuntimeError, AttributeError):
        return getattr(torch.accelerator.current_accelerator(), "type", None)
    return None


def _neutral_api(device: torch.device) -> _Api | None:
    if device.index is None or _accelerator() != device.type:
        return None
    current = partial(
        private.optional("torch._C._accelerator_getStream", torch.accelerator.current_stream), device.index
    )
    with tolerating(RuntimeError, AttributeError):
        current()
        return current, partial(torch.Event, device)
    return None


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

    device_index = stream_id = 0


def _pinned_allocator() -> int | None:
    with no_modes_no_grad():
        pinned, pageable = (torch.empty(0, device="cpu", pin_memory=pin).untyped_storage() for pin in (True, False))
    found = storages.allocator_of(pinned)
    return found if found and found != storages.allocator_of(pageable) and storages.OBJECTS_LAST else None


def current_stream() -> Stream | None:
    """That of the current device. It is for use once the program has a stream, since it may start the device."""
    with tolerating(RuntimeError, AttributeError):
        return torch.accelerator.current_stream() if hasattr(torch, "accelerator") else torch.cuda.current_stream()
    return None


def is_in_backward() -> bool:
    """True also where the release cannot tell."""
    return bool(_graph_task() != -1)


def is_capturing(stream: Stream) -> bool:
    """False also where the release or the backend cannot tell."""
    try:
        return bool(stream.is_capturing())
    except (AttributeError, RuntimeError) as error:
        if is_interruption(error):
            raise
        return False


def is_external(key: StreamKey) -> bool:
    """Torch's own streams last for ever and have small ids. That of another library's stream is its address."""
    return bool(key[1] >> 16)


def memory_address(tensor: Tensor) -> int:
    """Where the memory of a tensor's storage begins; 0 if it has none that can be asked about."""
    with tolerating(RuntimeError):
        return int(_data_address(tensor))
    return 0


def record_stream(tensor: Tensor, stream: Stream) -> None:
    """Keep the allocator from reusing a device tensor's memory before the stream's present work has run."""
    # The backend may have no such operator, and the memory may not be from torch's allocator.
    with tolerating(RuntimeError), no_modes_no_grad():
        tensor.record_stream(stream)
