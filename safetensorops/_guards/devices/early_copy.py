"""A copy must not start before the kernels that other streams have queued on its device memory have run."""

from __future__ import annotations

import sys
from functools import partial

from torch import Tensor

from safetensorops._checking.rule import Rule
from safetensorops._compat import storages, streams
from safetensorops._compat.streams import Backend
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import places
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.devices import clocks
from safetensorops._guards.devices.clocks import StreamTimeline, timeline_of
from safetensorops._guards.devices.ledger import CAPTURING, LEDGER
from safetensorops._guards.devices.ledger.records import region_of
from safetensorops._guards.devices.operands import CONVERSIONS, COPIES, operands_of
from safetensorops._guards.devices.order_tracking import LOGGING, STREAM_ORDER, SWITCHED, advance
from safetensorops._guards.devices.prefetches import PREFETCHES
from safetensorops._guards.devices.stream_order import UNORDERED_COPY, UNORDERED_KERNEL
from safetensorops._hooks import kernel_log
from safetensorops._hooks.kernel_log import LoggedAccess
from safetensorops._hooks.triggers import READ, on_device
from safetensorops._memory.regions import Region
from safetensorops._operators.call import Call

EARLY_COPY = Rule(
    "early-copy",
    summary="A copy starts before a kernel on another stream has finished with its memory.",
    explanation="A copy on a side stream does not wait for the main stream. So an offload saves a tensor that has yet "
    "to be computed, a reload overwrites a block that is still read, and a prefetcher uploads the next batch into the "
    "memory of the last. The guard makes the copy's stream wait on the device; the host does not wait.",
    remedy="call wait_stream on the copy's stream first",
    needs=(STREAM_ORDER,),
)

_WITH_STREAMS = SWITCHED & LOGGING & ~CAPTURING


@EARLY_COPY.before(
    *CONVERSIONS, when=_WITH_STREAMS & on_device("self"), native_fast_path=partial(kernel_log.unless_ordered, False)
)
@EARLY_COPY.before(*COPIES, when=_WITH_STREAMS & on_device(), native_fast_path=partial(kernel_log.unless_ordered, True))
def wait_for_kernels(call: Call, /) -> None:
    for tensor, is_written, backend in operands_of(call):
        if backend is None or tensor.is_cpu or storage_of(tensor) is None:
            continue
        if (kernel := _order_after(_overtaken(tensor, is_written, backend), backend)) is not None:
            action = "overwrite" if is_written else "read"
            _tell(
                f"a copy on {timeline_of(backend.current_stream())} was about to {action} "
                f"memory that a kernel on {kernel.timeline} had yet to {'write' if kernel.is_written else 'read'}",
                kernel,
            )


@EARLY_COPY.before(*CONVERSIONS, *COPIES, when=_WITH_STREAMS & PREFETCHES.some_dead & ~on_device(READ))
def wait_before_reuse() -> None:
    stream = streams.current_stream()
    if stream is None or not stream.stream_id or (backend := (timeline := timeline_of(stream)).backend) is None:
        return
    for batch, kernels in PREFETCHES.take_dead(timeline):
        if (kernel := _order_after(kernels, backend)) is not None:
            _tell(
                f"{timeline} was free to reuse the {len(batch.addresses)} bytes that it had uploaded at "
                f"{places.format_location(*batch.location)}, which a kernel on {kernel.timeline} had yet to use",
                kernel,
                remedy="call record_stream on the batch, with the stream that uses it",
            )


def _overtaken(tensor: Tensor, is_written: bool, backend: Backend) -> list[LoggedAccess]:
    region = region_of(tensor)
    kernels = kernel_log.unordered_kernels(
        timeline_of(backend.current_stream()),
        range(region.start, region.stop),
        storages.address(tensor.untyped_storage()),
        is_written=is_written,
        before=sys.maxsize,
        allocating=kernel_log.allocating_timeline(tensor),
    )
    return [
        kernel
        for kernel in kernels
        if (region.contains if kernel.is_selective else region.overlaps)(_region_of(kernel))
    ]


def _region_of(kernel: LoggedAccess) -> Region:
    axes = ((kernel.stride, (kernel.stop - kernel.start - kernel.length) // kernel.stride),) if kernel.stride else ()
    return Region(kernel.start, kernel.length, axes)


def _order_after(kernels: list[LoggedAccess], backend: Backend) -> LoggedAccess | None:
    """Make the current stream wait, if repairs are on. Returns one of the kernels, if it could have overtaken any."""
    stream = backend.current_stream()
    timeline, fault = timeline_of(stream), None
    if not kernels or clocks.was_entered_unseen(timeline) or streams.is_in_backward():
        return None
    if UNORDERED_COPY.has_objected() or UNORDERED_KERNEL.has_objected():
        return None
    if not LEDGER.may_ask() or streams.is_capturing(stream):
        return None
    for other, kernel in {kernel.timeline: kernel for kernel in reversed(kernels)}.items():
        if not clocks.are_foreign(timeline, other) and _is_busy(other, backend):
            fault = kernel
            if EARLY_COPY.may_repair():
                _wait(timeline, other, backend)
    return fault


def _is_busy(timeline: StreamTimeline, backend: Backend) -> bool:
    if streams.is_capturing(timeline.stream) or not backend.traits.can_query_streams:
        return False
    point = timeline.now()
    if is_idle := backend.is_idle(timeline.stream):
        clocks.settle(point)
    return not is_idle


def _wait(timeline: StreamTimeline, other: StreamTimeline, backend: Backend) -> None:
    with tolerating(RuntimeError):  # the device has failed, and will say so itself
        point, event = other.now(), backend.new_event()
        event.record(other.stream)
        event.wait(backend.stream_for_events())
        advance(timeline, point)


def _tell(fault: str, kernel: LoggedAccess, remedy: str | None = None) -> None:
    cause = places.format_location(kernel.code, kernel.instruction)
    if EARLY_COPY.may_repair():
        EARLY_COPY.repaired(f"{fault}; it was made to wait", cause=cause, remedy=remedy)
    else:
        EARLY_COPY.report(fault, cause=cause, remedy=remedy)
