"""Order between streams: one must not use memory before the work that another has queued on it has run."""

from __future__ import annotations

import itertools
from typing import Any

from safetensorops._checking import causes
from safetensorops._checking.guards import EVERY_OPERATOR, Order
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import autograd, streams
from safetensorops._compat.streams import Backend, Event, Stream, backend_of, key_of
from safetensorops._compat.tensors import is_real, storage_of
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.devices.accesses import COLLECTIVES, CONVERSIONS, COPIES, Access, accesses, touches_part
from safetensorops._guards.devices.clocks import CLOCKS
from safetensorops._guards.devices.homes import HOMES, LIKE_FACTORIES, MAY_ALLOCATE, MODELLED_ON_DEVICE, new_memory
from safetensorops._guards.devices.ledger import BUSY, LEDGER, UNTIL_IDLE, arriving, in_flight
from safetensorops._guards.devices.ledger.book import BATCH_BYTES
from safetensorops._guards.devices.ledger.records import (
    COPIED_FROM,
    COPIED_TO,
    KERNEL_READS,
    KERNEL_WRITES,
    Use,
    span_of,
)
from safetensorops._hooks.flag import Flag
from safetensorops._hooks.handlers import Outcome
from safetensorops._hooks.triggers import READ, WRITTEN, nonempty, on_device, watched_on_device
from safetensorops._operators import transfers
from safetensorops._operators.call import Call, tensors_in

_WAIT = "call wait_stream on the stream that comes second, or wait_event with an event recorded after the first's work"


def _doubt_all(_: bool = True) -> None:
    """Whatever is in flight may have been ordered while we did not look."""
    CLOCKS.doubt(list(LEDGER.lanes))


UNORDERED_COPY = Rule(
    "unordered-copy",
    summary="A stream uses memory that a non-blocking copy on another stream has yet to fill or read.",
    explanation="Streams run independently. A prefetcher that forgets `wait_stream`, or waits for the wrong thing, "
    "hands the model memory that the batch has not reached, and an offloader saves a tensor that has since been "
    "overwritten. The guard makes the stream wait for that copy on the device; the host does not wait.",
    remedy=_WAIT,
    on_switch=_doubt_all,
)

UNORDERED_KERNEL = Rule(
    "unordered-kernel",
    summary="A stream uses memory that a kernel on another stream has yet to write or read.",
    explanation="A download that does not wait for the stream which computes its source saves stale values. And "
    "memory that is freed while another stream still reads it is handed out again by its own. The guard follows "
    "every operator on a device, makes the later stream wait, and calls `record_stream` for memory that a stream "
    "other than its own uses.",
    remedy=_WAIT,
    strict=True,
)

_SWITCHED = nonempty(HOMES.switched)


# The order that the program makes. A call that is noted before it fails costs a repair, never a false finding.


def _key_or_current(stream: Stream | None) -> streams.StreamKey | None:
    stream = streams.current_stream() if stream is None else stream
    return key_of(stream) if hasattr(stream, "stream_id") else None


@UNORDERED_COPY.before(*streams.EVENT_RECORDS, when=BUSY, **UNTIL_IDLE)
def note_record(event: Event, /, stream: Stream | None = None) -> None:
    if (key := _key_or_current(stream)) is not None:
        CLOCKS.record(event, key)


@UNORDERED_COPY.after(streams.RECORD_EVENT, when=BUSY, **UNTIL_IDLE)
def note_record_event(recorded: Event, stream: Stream, /, *_: Any, **__: Any) -> None:
    note_record(recorded, stream)


@UNORDERED_COPY.before(*streams.EVENT_WAITS, when=BUSY, **UNTIL_IDLE)
def note_wait(event: Event, /, stream: Stream | None = None) -> None:
    if (key := _key_or_current(stream)) is not None:
        CLOCKS.wait_event(key, event)


@UNORDERED_COPY.before(streams.WAIT_EVENT, when=BUSY, **UNTIL_IDLE)
def note_wait_event(stream: Stream, event: Event, /) -> None:
    note_wait(event, stream)


@UNORDERED_COPY.before(streams.WAIT_STREAM, when=BUSY, **UNTIL_IDLE)
def note_wait_stream(stream: Stream, other: Stream, /) -> None:
    if (key := _key_or_current(other)) is not None:
        CLOCKS.advance(key_of(stream), CLOCKS.of(key))


@UNORDERED_COPY.after(*CONVERSIONS, when=_SWITCHED & BUSY & on_device("self"), outcome=Outcome.NOT_SELF, **UNTIL_IDLE)
@UNORDERED_COPY.after(*COPIES, when=_SWITCHED & BUSY & on_device("self") & on_device("src"), **UNTIL_IDLE)
def note_copy_between_devices(call: Call, result: Any, /) -> None:
    tensors = tensors_in([call["self"], call.arguments.get("src"), result])
    _join({backend_of(tensor.device) for tensor in tensors if is_real(tensor)})


def _join(backends: set[Backend | None]) -> None:
    """Torch orders a copy between devices with the current streams of both."""
    keys = [key_of(backend.current_stream()) for backend in backends if backend is not None]
    for key, other in itertools.permutations(keys, 2):
        CLOCKS.advance(key, CLOCKS.of(other))


# The order that torch may make in C++


@UNORDERED_COPY.before(*streams.SWITCHES, when=~_SWITCHED & BUSY, **UNTIL_IDLE)
def note_first_switch(*_: Any, **__: Any) -> None:
    _doubt_all()


@UNORDERED_COPY.after(*streams.SWITCHES, **UNTIL_IDLE)
def note_switch(*_: Any, **__: Any) -> None:
    if (key := _key_or_current(None)) is not None:
        CLOCKS.note_switch(key)


@UNORDERED_COPY.before(*COLLECTIVES, transfers.BARRIER, when=_SWITCHED & BUSY, **UNTIL_IDLE)
def note_collective(*_: Any, **__: Any) -> None:
    """Its own stream follows this one, and whoever waits for it, or for a later collective, follows that."""
    CLOCKS.doubt(filter(None, [_key_or_current(None)]))


@UNORDERED_COPY.before(autograd.RUN_BACKWARD, when=_SWITCHED & BUSY, **UNTIL_IDLE)
@UNORDERED_COPY.after(autograd.RUN_BACKWARD, when=_SWITCHED, **UNTIL_IDLE)
def note_backward(*_: Any, **__: Any) -> None:
    CLOCKS.doubt_for_backward()


# unordered-copy

_COPIED = watched_on_device(COPIED_TO.counts) | watched_on_device(COPIED_FROM.counts, WRITTEN)
_polls_due = itertools.cycle([False] * 7 + [True])


@UNORDERED_COPY.before(EVERY_OPERATOR, when=_SWITCHED & _COPIED, order=Order.FIRST)
def order_after_copies(call: Call, /) -> None:
    if not CLOCKS.current_streams_follow_all():
        _order(UNORDERED_COPY, call, accesses(call))
    if next(_polls_due):
        LEDGER.release_finished()  # so that a correct program's tensors soon stop coming here


@UNORDERED_COPY.before(*CONVERSIONS, *COPIES, when=arriving(READ) | (_SWITCHED & in_flight(WRITTEN) & on_device()))
def order_copies_through_host(call: Call, /) -> None:
    _order(UNORDERED_COPY, call, [access for access in accesses(call) if access.tensor.is_cpu])


def _order(rule: Rule, call: Call, touched: list[Access]) -> None:
    if LEDGER.captures:
        return
    backends, wholly = {access.backend for access in touched if access.backend}, touches_part(call)
    if call.operator in (*transfers.CONVERSIONS, *transfers.COPIES):
        _join({backend_of(access.tensor.device) for access in touched})
    for backend in backends:
        clock = CLOCKS.of(key_of(backend.current_stream()))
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
    key, is_idle = key_of(stream), LEDGER.may_ask() and backend.is_idle(stream)
    last, proven = LEDGER.unfinished(uses)
    if streams.is_in_backward():
        CLOCKS.doubt_for_backward()
    fault = next((use for use in proven if is_idle or not CLOCKS.is_doubtful(use, key)), None)
    CLOCKS.advance(key, {use.lane: LEDGER.queue_wait(use, backend) for use in last})
    if fault is not None:
        rule.repaired(
            f"{_name(stream)} was about to use {fault.region.nbytes} bytes that "
            f"{'a kernel' if _is_kernel(fault) else 'a copy'} on {_name(fault.lane.stream)} had yet to "
            f"{'write' if fault.side.is_written else 'read'}; it was made to wait",
            cause=fault.place,
        )


def _name(stream: Stream) -> str:
    return f"{f'stream {stream.stream_id}' if stream.stream_id else 'the default stream'} of {stream.device}"


# unordered-kernel

FOLLOWED_ON_ONE_STREAM = 1000
"""After so many calls without a switch of streams, kernels are not followed until there is one."""

_calls = itertools.count()
_resting = Flag()


@UNORDERED_KERNEL.before(*streams.SWITCHES, when=_resting.when_set)
def catch_up_with_kernels(*_: Any, **__: Any) -> None:
    if (stream := streams.current_stream()) is not None and LEDGER.may_ask() and not streams.is_capturing(stream):
        with tolerating(RuntimeError):
            stream.synchronize()
    _resting.set(False)


@UNORDERED_KERNEL.before(EVERY_OPERATOR, when=~_resting.when_set & MAY_ALLOCATE, order=Order.FIRST)
@UNORDERED_KERNEL.before(*LIKE_FACTORIES, when=~_resting.when_set & MODELLED_ON_DEVICE)
def follow_kernel(call: Call, /) -> Followup | None:
    if not HOMES.switched and next(_calls) >= FOLLOWED_ON_ONE_STREAM:
        _resting.set(True)
    if LEDGER.captures:
        return None
    touched, find_new = accesses(call), new_memory(call.tensors())
    _order(UNORDERED_KERNEL, call, touched)
    on_devices = [each for each in touched if not each.tensor.is_cpu and storage_of(each.tensor) is not None]
    for tensor, _, backend in on_devices:
        if backend is not None and HOMES.may_matter(stream := backend.current_stream()):
            HOMES.share(stream, tensor)
    if "empty" in call.operator or any(each.tensor.is_cpu and each.backend for each in touched):
        return None  # no kernel runs; or it is a copy, which either has blocked or is tracked as one

    def enter(result: Any) -> None:
        made = [Access(tensor, True, backend_of(tensor.device)) for tensor in find_new(result)]
        if made or any(each.is_written for each in on_devices):
            _enter(made if touches_part(call) else on_devices + made)

    return Followup(after=enter)


def _enter(touched: list[Access]) -> None:
    place = causes.now()
    for backend in {access.backend for access in touched if access.backend}:
        spans = [
            span_of(KERNEL_WRITES if is_written else KERNEL_READS, tensor)
            for tensor, is_written, its_backend in touched
            if its_backend is backend and tensor.numel()
        ]
        if spans and not streams.is_capturing(stream := backend.current_stream()):
            LEDGER.add([(None, span, None, None, *place) for span in spans], BATCH_BYTES, 0, backend, stream)
