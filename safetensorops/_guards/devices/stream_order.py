"""Order between streams: one must not use memory before the work that another has queued on it has run."""

from __future__ import annotations

import itertools
from typing import Any

from safetensorops._checking import causes
from safetensorops._checking.guards import EVERY_OPERATOR, Order
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import streams
from safetensorops._compat.streams import Backend, backend_of
from safetensorops._compat.tensors import storage_of
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.devices import clocks
from safetensorops._guards.devices.allocations import (
    LIKE_FACTORIES,
    MAY_ALLOCATE,
    MODELLED_ON_DEVICE,
    allocation_stream,
    new_memory,
)
from safetensorops._guards.devices.clocks import Point, timeline_of
from safetensorops._guards.devices.ledger import LEDGER, arriving, in_flight
from safetensorops._guards.devices.ledger.book import BATCH_BYTES
from safetensorops._guards.devices.ledger.records import (
    COPIED_FROM,
    COPIED_TO,
    KERNEL_READS,
    KERNEL_WRITES,
    Entry,
    Use,
    span_of,
)
from safetensorops._guards.devices.operands import CONVERSIONS, COPIES, Operand, operands_of, touches_part
from safetensorops._guards.devices.order_tracking import STREAM_ORDER, STREAMS, SWITCHED, advance, join
from safetensorops._hooks.flag import Flag
from safetensorops._hooks.kernel_log import next_tick
from safetensorops._hooks.triggers import READ, WRITTEN, on_device, watched_on_device
from safetensorops._operators import transfers
from safetensorops._operators.call import Call

_WAIT = "call wait_stream on the stream that comes second, or wait_event with an event recorded after the first's work"

UNORDERED_COPY = Rule(
    "unordered-copy",
    summary="A stream uses memory that a non-blocking copy on another stream has yet to fill or read.",
    explanation="Streams run independently. A prefetcher that forgets `wait_stream`, or waits for the wrong thing, "
    "hands the model memory that the batch has not reached, and an offloader saves a tensor that has since been "
    "overwritten. The guard makes the stream wait for that copy on the device; the host does not wait.",
    remedy=_WAIT,
    needs=(STREAM_ORDER,),
)

UNORDERED_KERNEL = Rule(
    "unordered-kernel",
    summary="A stream uses memory that a kernel on another stream has yet to write or read.",
    explanation="A kernel that does not wait for the stream which computes its operand reads stale values. And "
    "memory that is freed while another stream still reads it is handed out again by its own. The guard follows "
    "every operator on a device, makes the later stream wait, and calls `record_stream` for memory that a stream "
    "other than its own uses.",
    remedy=_WAIT,
    strict=True,
    needs=(STREAM_ORDER,),
)


# unordered-copy

_COPIED = watched_on_device(COPIED_TO.counts) | watched_on_device(COPIED_FROM.counts, WRITTEN)
_polls_due = itertools.cycle([False] * 7 + [True])


@UNORDERED_COPY.before(EVERY_OPERATOR, when=SWITCHED & _COPIED, order=Order.FIRST)
def order_after_copies(call: Call, /) -> None:
    if not _current_streams_follow_all():
        _order(UNORDERED_COPY, call, operands_of(call))
    if next(_polls_due):
        LEDGER.release_finished()  # so that a correct program's tensors soon stop coming here


@UNORDERED_COPY.before(*CONVERSIONS, *COPIES, when=arriving(READ) | (SWITCHED & in_flight(WRITTEN) & on_device()))
def order_copies_through_host(call: Call, /) -> None:
    _order(UNORDERED_COPY, call, [access for access in operands_of(call) if access.tensor.is_cpu])


def _current_streams_follow_all() -> bool:
    """A quick test that no work is in flight which the current stream of its device may overtake."""
    for queue in list(LEDGER.queues.values()):
        for last in queue.entries[-1:]:
            current = timeline_of(queue.backend.current_stream())
            if current is not queue.timeline and current.follows.get(queue.timeline, 0) <= last.tick:
                return False
    return True


def _order(rule: Rule, call: Call, touched: list[Operand]) -> None:
    if LEDGER.captures:
        return
    backends, wholly = {access.backend for access in touched if access.backend}, touches_part(call)
    if call.operator in (*transfers.CONVERSIONS, *transfers.COPIES):
        join({backend_of(access.tensor.device) for access in touched})
    for backend in backends:
        clock = timeline_of(backend.current_stream()).now().sure
        uses = [
            use
            for tensor, is_written, its_backend in touched
            if its_backend is backend
            for use in LEDGER.uses_meeting(tensor, only_written=not is_written, wholly=wholly, since=clock)
            if rule is UNORDERED_KERNEL or not _is_kernel(use)
        ]
        if uses:
            _make_wait(rule, backend, uses)


def _is_kernel(use: Use) -> bool:
    return use.side is KERNEL_READS or use.side is KERNEL_WRITES


def _make_wait(rule: Rule, backend: Backend, uses: list[Use]) -> None:
    stream = backend.current_stream()
    if streams.is_capturing(stream):
        return
    # A stream that is idle while the work is still pending cannot be waiting for it, whatever we have not seen.
    timeline, is_idle = timeline_of(stream), LEDGER.may_ask() and backend.is_idle(stream)
    last, proven = LEDGER.unfinished(uses)
    if streams.is_in_backward():
        clocks.doubt_for_backward()
    fault = next((use for use in proven if is_idle or not _may_follow(timeline, use)), None)
    if rule.may_repair():
        clock = {use.queue.timeline: LEDGER.queue_wait(use, backend) for use in last}
        advance(timeline, Point(clock, clock))
    if fault is None:
        return
    message = (
        f"{timeline} was about to use {fault.region.nbytes} bytes that {'a kernel' if _is_kernel(fault) else 'a copy'} "
        f"on {fault.queue.timeline} had yet to {'write' if fault.side.is_written else 'read'}"
    )
    if rule.may_repair():
        rule.repaired(f"{message}; it was made to wait", cause=fault.place)
    else:
        rule.report(message, cause=fault.place)


def _may_follow(timeline: clocks.StreamTimeline, use: Use) -> bool:
    return clocks.are_foreign(timeline, use.queue.timeline) or use.entry.tick < use.queue.timeline.doubted


# unordered-kernel

FOLLOWED_ON_ONE_STREAM = 1000
"""After so many calls without a switch of streams, kernels are not followed until there is one."""

_calls = itertools.count()
_resting = Flag()


@UNORDERED_KERNEL.before(*streams.SWITCHES, when=_resting.when_set)
def catch_up_with_kernels(*_: Any, **__: Any) -> None:
    stream = streams.current_stream() if UNORDERED_KERNEL.may_repair() else None
    if stream is not None and LEDGER.may_ask() and not streams.is_capturing(stream):
        with tolerating(RuntimeError):
            stream.synchronize()
    _resting.set(False)


@UNORDERED_KERNEL.before(EVERY_OPERATOR, when=~_resting.when_set & MAY_ALLOCATE, order=Order.FIRST)
@UNORDERED_KERNEL.before(*LIKE_FACTORIES, when=~_resting.when_set & MODELLED_ON_DEVICE)
def follow_kernel(call: Call, /) -> Followup | None:
    if not STREAMS.switched and next(_calls) >= FOLLOWED_ON_ONE_STREAM:
        _resting.set(True)
    if LEDGER.captures:
        return None
    touched, find_new = operands_of(call), new_memory(call.tensors())
    _order(UNORDERED_KERNEL, call, touched)
    on_devices = [each for each in touched if not each.tensor.is_cpu and storage_of(each.tensor) is not None]
    if "empty" in call.operator or any(each.tensor.is_cpu and each.backend for each in touched):
        return None  # no kernel runs; or it is a copy, which either has blocked or is tracked as one
    if STREAMS.switched and UNORDERED_KERNEL.may_repair():
        _record_streams(on_devices)

    def enter(result: Any) -> None:
        made = [Operand(tensor, True, backend_of(tensor.device)) for tensor in find_new(result)]
        if made or any(each.is_written for each in on_devices):
            _enter(made if touches_part(call) else on_devices + made)

    return Followup(after=enter)


def _record_streams(operands: list[Operand]) -> None:
    """Another library's stream is left out: it may be gone when the tensor dies and the allocator uses it."""
    for tensor, _, backend in operands:
        if backend is not None:
            timeline = timeline_of(stream := backend.current_stream())
            if timeline is not allocation_stream(tensor) and not (timeline.is_external or streams.is_capturing(stream)):
                streams.record_stream(tensor, stream)


def _enter(touched: list[Operand]) -> None:
    place = causes.now()
    for backend in {access.backend for access in touched if access.backend}:
        spans = [
            span_of(KERNEL_WRITES if is_written else KERNEL_READS, tensor)
            for tensor, is_written, its_backend in touched
            if its_backend is backend and tensor.numel()
        ]
        if spans:
            tick = next_tick()
            LEDGER.add([Entry(None, span, None, None, tick, *place) for span in spans], BATCH_BYTES, 0, backend)
