"""Following the order that a program gives its streams."""

from __future__ import annotations

import itertools
from typing import Any

from safetensorops._checking.containment import contain
from safetensorops._checking.rule import Tracker
from safetensorops._compat import autograd, startups, streams
from safetensorops._compat.streams import Backend, Event, Stream, backend_of
from safetensorops._compat.tensors import is_real
from safetensorops._guards.devices import clocks
from safetensorops._guards.devices.clocks import Point, StreamTimeline, timeline_of
from safetensorops._guards.devices.ledger import BUSY, LEDGER
from safetensorops._guards.devices.operands import COLLECTIVES, CONVERSIONS, COPIES
from safetensorops._hooks import kernel_log
from safetensorops._hooks.flag import Flag
from safetensorops._hooks.handlers import Outcome
from safetensorops._hooks.triggers import given, on_device
from safetensorops._operators import transfers
from safetensorops._operators.call import Call, tensors_in

LOGGED_ON_ONE_STREAM = 10_000
"""After so many calls without a second stream, kernels are not logged until there is one. Making a `torch.Stream`
cannot be seen, so the log cannot simply wait for that."""


class _Streams:
    """What the program has done with streams so far."""

    def __init__(self) -> None:
        self.switched = Flag()
        self.logging = Flag()
        self.has_started = self.has_second = False

    def note_startup(self) -> None:
        if not self.has_started:
            self.has_started = True
            self._log(calls=-1 if self.has_second else LOGGED_ON_ONE_STREAM)

    def note_second(self) -> None:
        if not self.has_second:
            self._log(calls=-1)
            self.has_second = True

    def note_switch(self) -> None:
        if not self.switched:
            LEDGER.memo.forget()
            self.switched.set(True)

    def _log(self, calls: int) -> None:
        if not self.logging:
            _doubt_all()
        kernel_log.limit_logged_calls(calls, contain(STREAM_ORDER.name, self._rest, even_if_off=True))
        self.logging.set(True)

    def _rest(self) -> None:
        self.logging.set(False)


def _doubt_all() -> None:
    """Whatever has been queued may have been ordered while we did not look."""
    clocks.doubt(clocks.all_timelines())


def _start_afresh(is_on: bool) -> None:
    _doubt_all()
    if is_on and startups.has_any_with_streams_started():
        STREAMS.note_startup()


STREAM_ORDER = Tracker("stream-order", on_switch=_start_afresh)
STREAMS = _Streams()
SWITCHED = STREAMS.switched.when_set
LOGGING = STREAMS.logging.when_set
_FOLLOWED = BUSY | LOGGING


def may_meet_other_streams(stream: Stream) -> bool:
    """False while there has only ever been the default stream."""
    return bool(stream.stream_id or STREAMS.switched)


@STREAM_ORDER.before(*startups.STARTUPS)
def note_startup(*_: Any, **__: Any) -> None:
    STREAMS.note_startup()


@STREAM_ORDER.after(*streams.NEW_STREAMS, when=~given("stream_id"))
def note_new_stream(*_: Any, stream_id: object = None, **__: Any) -> None:
    if stream_id is None:
        STREAMS.note_second()


@STREAM_ORDER.after(*streams.SWITCHES)
def note_switch(*_: Any, **__: Any) -> None:
    STREAMS.note_switch()
    if (timeline := _timeline_or_current(None)) is not None:
        if timeline.key[1]:
            STREAMS.note_second()
        clocks.note_switch(timeline)


# The order that the program makes. A call that is noted before it fails costs a repair, never a false finding.


def _timeline_or_current(stream: Stream | None) -> StreamTimeline | None:
    stream = streams.current_stream() if stream is None else stream
    return timeline_of(stream) if hasattr(stream, "stream_id") else None


def advance(timeline: StreamTimeline, point: Point) -> None:
    timeline.advance(point)
    if LEDGER.awaiting_release:
        LEDGER.after_release()


@STREAM_ORDER.before(*streams.EVENT_RECORDS, when=_FOLLOWED)
def note_record(event: Event, /, stream: Stream | None = None) -> None:
    if (timeline := _timeline_or_current(stream)) is not None:
        clocks.record(event, timeline)


@STREAM_ORDER.after(streams.RECORD_EVENT, when=_FOLLOWED)
def note_record_event(recorded: Event, stream: Stream, /, *_: Any, **__: Any) -> None:
    note_record(recorded, stream)


@STREAM_ORDER.before(*streams.EVENT_WAITS, when=_FOLLOWED)
def note_wait(event: Event, /, stream: Stream | None = None) -> None:
    point, timeline = clocks.point_of(event), _timeline_or_current(stream)
    if point is None or any(each.is_external for each in point.sure):
        clocks.settle_all()  # other code has recorded it, or may have put waits before it
    if point is not None and timeline is not None:
        advance(timeline, point)


@STREAM_ORDER.before(streams.WAIT_EVENT, when=_FOLLOWED)
def note_wait_event(stream: Stream, event: Event, /) -> None:
    note_wait(event, stream)


@STREAM_ORDER.before(streams.WAIT_STREAM, when=_FOLLOWED)
def note_wait_stream(stream: Stream, other: Stream, /) -> None:
    if (timeline := _timeline_or_current(other)) is not None:
        advance(timeline_of(stream), timeline.now())


@STREAM_ORDER.after(
    *CONVERSIONS,
    when=SWITCHED & BUSY & on_device("self"),
    outcome=Outcome.NOT_SELF,
    native_fast_path=kernel_log.if_between_devices,
)
@STREAM_ORDER.after(
    *COPIES, when=SWITCHED & BUSY & on_device("self") & on_device("src"), native_fast_path=kernel_log.if_between_devices
)
def note_copy_between_devices(call: Call, result: Any, /) -> None:
    tensors = tensors_in([call["self"], call.arguments.get("src"), result])
    join({backend_of(tensor.device) for tensor in tensors if is_real(tensor)})


def join(backends: set[Backend | None]) -> None:
    """Torch orders a copy between devices with the current streams of both."""
    timelines = [timeline_of(backend.current_stream()) for backend in backends if backend is not None]
    for timeline, other in itertools.permutations(timelines, 2):
        advance(timeline, other.now())


# The order that the host makes by waiting


@STREAM_ORDER.after(*streams.DEVICE_WAITS, *streams.CACHE_FLUSHES, when=LOGGING)
def note_device_wait(*_: Any, **__: Any) -> None:
    clocks.settle_all()


@STREAM_ORDER.after(*streams.STREAM_SYNCHRONIZES, *streams.STREAM_QUERIES, when=LOGGING)
def note_stream_finished(answer: bool | None, stream: Stream, /) -> None:
    if answer is not False:
        _settle(timeline_of(stream).now())


@STREAM_ORDER.after(*streams.EVENT_SYNCHRONIZES, *streams.EVENT_QUERIES, when=LOGGING)
def note_event_finished(answer: bool | None, event: Event, /) -> None:
    if answer is not False:
        _settle(clocks.point_of(event))


def _settle(point: Point | None) -> None:
    if point is None or any(each.is_external for each in point.sure):
        clocks.settle_all()
    else:
        clocks.settle(point)


# The order that torch may make in C++


@STREAM_ORDER.before(*COLLECTIVES, transfers.BARRIER, when=LOGGING)
def note_collective(*_: Any, **__: Any) -> None:
    """Its own stream follows this one, and whoever waits for it, or for a later collective, follows that."""
    clocks.doubt(filter(None, [_timeline_or_current(None)]))


@STREAM_ORDER.before(autograd.RUN_BACKWARD, when=SWITCHED)
@STREAM_ORDER.after(autograd.RUN_BACKWARD, when=SWITCHED)
def note_backward(*_: Any, **__: Any) -> None:
    clocks.doubt_for_backward()
