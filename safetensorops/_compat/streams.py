"""Streams and events of any accelerator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from types import BuiltinFunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from safetensorops._compat import private, storages
from safetensorops._compat.backends import TRAITS, Traits
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._findings.interruptions import is_interruption, tolerating

Stream = Any
Event = Any
StreamKey = tuple[int, int]
Result = TypeVar("Result")

key_of: Callable[[Stream], StreamKey] = attrgetter("device_index", "stream_id")
"""One stream can have objects of several classes, which do not compare equal."""

_IS_HEAP_TYPE = 1 << 9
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
STREAM_SYNCHRONIZES, STREAM_QUERIES = (
    tuple(f"{kind}.{name}" for kind in _STREAMS) for name in ("synchronize", "query")
)
EVENT_SYNCHRONIZES, EVENT_QUERIES = (tuple(f"{kind}.{name}" for kind in _EVENTS) for name in ("synchronize", "query"))
WAITS = (*DEVICE_WAITS, *STREAM_SYNCHRONIZES, *EVENT_SYNCHRONIZES, "torch._C._mps_synchronizeEvent")
QUERIES = (*STREAM_QUERIES, *EVENT_QUERIES, "torch._C._mps_queryEvent")

# The methods of a backend's own streams are written in Python, and end in those of its events.
EVENT_RECORDS = tuple(f"{kind}.record" for kind in _EVENTS)
EVENT_WAITS = tuple(f"{kind}.wait" for kind in _EVENTS)
RECORD_EVENT, WAIT_EVENT, WAIT_STREAM = (
    f"torch.Stream.{name}" for name in ("record_event", "wait_event", "wait_stream")
)
RECORDS = (*EVENT_RECORDS, RECORD_EVENT, WAIT_STREAM, "torch._C._mps_recordEvent")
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
NEW_STREAMS = tuple(
    path
    for path in ("torch._C._CudaStreamBase.__new__", "torch._C._XpuStreamBase.__new__")
    if isinstance(private.find(path), BuiltinFunctionType)  # a build without the backend has a dummy in Python
)
"""With a `stream_id`, they only make an object for a stream that exists."""
HOST_REGISTER = private.optional_targets("torch._C._cudart.cudaHostRegister")

# A backend's own graphs are Python classes over these, which are also used by themselves.
_NATIVE_GRAPHS = ("torch._C._CUDAGraph", "torch._C._XPUGraph")


def _of_native_graphs(*methods: str) -> tuple[str, ...]:
    return private.optional_targets(*(f"{kind}.{method}" for kind in _NATIVE_GRAPHS for method in methods))


CAPTURE_BEGINS = (*(f"{kind}.capture_begin" for kind in _GRAPHS), *_of_native_graphs("capture_begin"))
CAPTURE_ENDS = (*(f"{kind}.capture_end" for kind in _GRAPHS), *_of_native_graphs("capture_end", "capture_end_pre"))
REPLAYS = (*_of_native_graphs("replay"), "torch.accelerator.Graph.replay")
RESETS = (*_of_native_graphs("reset"), "torch.accelerator.Graph.reset")
GRAPH_RUNNERS = ("torch._inductor.cudagraph_trees", "torch._inductor.compile_fx")
"""The modules that capture graphs, and check their inputs' addresses before each replay."""

_OF_SOME_BUILDS = ("torch._C._Cuda", "torch._C._Xpu", "torch._C._cuda_", "torch._C._xpu_", "torch._C._host_")
private.optional_targets(
    *(
        path
        for path in (*WAITS, *QUERIES, *RECORDS, *EVENT_WAITS, *CACHE_FLUSHES, *SWITCHES)
        if path.startswith(_OF_SOME_BUILDS)
    )
)


untyped_storage: Callable[[Tensor], UntypedStorage] = Tensor.untyped_storage
"""A getter that C can call without running any Python."""

autograd_sequence_number: Callable[[], object] = private.optional("torch._C._autograd._get_sequence_nr", object)
"""It changes whenever this thread adds a node to a graph. Where torch does not tell, it changes always."""

_graph_task = private.optional("torch._C._current_graph_task_id", lambda: 0)
_is_cuda_capturing = private.optional("torch._C._cuda_isCurrentStreamCapturing", bool)
_data_address = private.optional("torch._C._data_address", lambda tensor: tensor.untyped_storage().data_ptr())

_raw_cuda_stream = private.optional("torch._C._cuda_getCurrentRawStream")
current_cuda_device: Callable[[], int] = private.optional("torch._C._cuda_getDevice", int)
_exchange_cuda_device = private.optional("torch._C._cuda_exchangeDevice", int)
_restore_cuda_device = private.optional("torch._C._cuda_maybeExchangeDevice", _exchange_cuda_device)  # makes no context


@dataclass(frozen=True, slots=True, eq=False)
class Backend:
    """How to follow the work of one device."""

    current_stream: Callable[[], Stream]
    stream_for_events: Callable[[], Stream]
    """The same stream, as an object that the events take."""
    new_event: Callable[[], Event]
    traits: Traits
    pinned_allocator: int | None = None
    """The allocator whose memory is safe to free in flight."""
    raw_stream: Callable[[], object] | None = None
    cuda_index: int = 0
    """Above 0, events are used with this device current: they would make a context on whichever the thread has."""

    @property
    def stream_token(self) -> Callable[[], object]:
        """The quickest function whose answer tells the current stream from the others."""
        return self.raw_stream or self.current_stream

    def on_its_device(self, call: Callable[[], Result]) -> Result:
        if not self.cuda_index:
            return call()
        former = current_cuda_device()
        try:
            _exchange_cuda_device(self.cuda_index)
            return call()
        finally:
            _restore_cuda_device(former)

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
    allocator = _pinned_allocator() if traits.delays_pinned_reuse else None
    index = device.index if device.type == "cuda" else None
    raw_stream = None if index is None or _raw_cuda_stream is None else partial(_raw_cuda_stream, index)
    return Backend((neutral or api)[0], *api, traits, allocator, raw_stream, index or 0)


def native_event_methods(event: Event) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The `record` and `query` of an event's class, if it is one of torch's and so they can be had in C."""
    kind = type(event)
    base = next((each for each in kind.__mro__ if not each.__flags__ & _IS_HEAP_TYPE and "query" in vars(each)), None)
    return (base.record, base.query) if base is not None and kind.__module__.partition(".")[0] == "torch" else None  # type: ignore[attr-defined]


def capture_test(stream: Stream) -> Callable[[], bool] | None:
    """A function in C that tells whether a stream is being captured. Older releases ask only about the current one."""
    if hasattr(stream, "is_capturing"):
        return stream.is_capturing  # type: ignore[no-any-return]
    return _is_cuda_capturing if _is_of_cuda(stream) else None


def _is_of_cuda(stream: Stream) -> bool:
    return getattr(getattr(stream, "device", None), "type", None) == "cuda"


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


def _host_allocator(*, is_pinned: bool) -> int | None:
    with no_modes_no_grad():
        return storages.allocator_of(torch.empty(0, device="cpu", pin_memory=is_pinned).untyped_storage())


def ordinary_allocator() -> int | None:
    """The address of the allocator of pageable host memory, if it can be told."""
    return _host_allocator(is_pinned=False)


def _pinned_allocator() -> int | None:
    found = _host_allocator(is_pinned=True)
    return found if found and found != ordinary_allocator() and storages.OBJECTS_LAST else None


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
        if hasattr(stream, "is_capturing"):
            return bool(stream.is_capturing())
        return _is_of_cuda(stream) and key_of(stream) == key_of(torch.cuda.current_stream()) and _is_cuda_capturing()
    except RuntimeError as error:
        if is_interruption(error):
            raise
        return False


def graph_pools(device: torch.device) -> list[range] | None:
    """The addresses that graphs' private pools own. None if the allocator does not tell. This takes milliseconds."""
    with tolerating(RuntimeError, AttributeError, KeyError):
        return [
            range(segment["address"], segment["address"] + segment["total_size"])
            for segment in getattr(torch, device.type).memory_snapshot()
            if any(segment["segment_pool_id"])
        ]
    return None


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
