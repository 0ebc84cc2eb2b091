"""Vector clocks: how much of the other streams' work each stream follows.

Torch also orders streams in C++, where no hook sees it. So a stream has two clocks: what it surely follows, and what
it may follow. A finding needs work that lies beyond both.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from safetensorops._compat import streams
from safetensorops._compat.streams import Backend, Event, Stream, StreamKey
from safetensorops._hooks.kernel_log import Timeline, next_tick


class StreamTimeline(Timeline):
    """All that is known of one stream's order."""

    def __init__(self, key: StreamKey) -> None:
        super().__init__()
        self.key, self.is_external = key, streams.is_external(key)
        self.follows: Clock = {}
        """It is replaced whole, and an old one is never untrue."""
        self.doubted = 0
        """Any stream may follow its work before this tick."""
        self.has_autograd_nodes = not key[1]
        self.backend: Backend | None = None
        self.stream: Stream | None = None
        """Both are known once a kernel on it has been logged."""

    def __str__(self) -> str:
        device, stream = self.key
        return f"{f'stream {stream}' if stream else 'the default stream'} of device {device}"

    def now(self) -> Point:
        """The point after all the work that has been queued on it."""
        tick = next_tick()
        return Point({**self.follows, self: tick}, {**self.may_follow, self: tick})

    def advance(self, point: Point) -> None:
        """Note that it waits for a point."""
        self.follows = {**self.follows, **_later(point.sure, self.follows)}
        self.may_advance(point)

    def may_advance(self, point: Point) -> None:
        self.may_follow.update(_later(point.possible, self.may_follow))
        if self.is_external:  # its owner can pass the order on
            settle(point)


Clock = Mapping[StreamTimeline, int]
"""For each timeline, the tick before which all its work comes first."""


class Point(NamedTuple):
    """A place in a stream, as an event marks one."""

    sure: Clock
    possible: Clock


class _Visit(threading.local):
    """A thread's present stay on a stream."""

    timeline: StreamTimeline | None = None
    sequence_number: object = None


_timelines: dict[StreamKey, StreamTimeline] = {}
_events: dict[int, Point] = {}  # by the ids of events, which new ones soon take over
_visit = _Visit()


def _later(clock: Clock, than: Clock) -> Clock:
    return {timeline: tick for timeline, tick in clock.items() if tick > than.get(timeline, 0)}


def timeline_by_key(key: StreamKey) -> StreamTimeline:
    return _timelines.get(key) or _timelines.setdefault(key, StreamTimeline(key))


def timeline_of(stream: Stream) -> StreamTimeline:
    return timeline_by_key(streams.key_of(stream))


def all_timelines() -> list[StreamTimeline]:
    return list(_timelines.values())


def record(event: Event, timeline: StreamTimeline) -> None:
    _events[id(event)] = timeline.now()


def point_of(event: Event) -> Point | None:
    return _events.get(id(event))


def settle(point: Point) -> None:
    """Note that no kernel before a point needs waiting for, as when the host has waited for it."""
    for timeline, tick in point.possible.items():
        timeline.settled = max(timeline.settled, tick)


def settle_all() -> None:
    tick = next_tick()
    for timeline in all_timelines():
        timeline.settled = tick


def doubt(passers: Iterable[StreamTimeline]) -> None:
    """Note that any stream may come to follow these, as they are now, without our seeing it."""
    for point in [passer.now() for passer in passers]:
        _doubt_copies(point)
        settle(point)


def _doubt_copies(point: Point) -> None:
    for timeline, tick in point.sure.items():
        timeline.doubted = max(timeline.doubted, tick)


def doubt_for_backward() -> None:
    """Autograd runs each node on the stream of its forward, and orders those with each other and the caller's."""
    involved = {timeline for timeline in all_timelines() if timeline.has_autograd_nodes}
    if (stream := streams.current_stream()) is not None:
        involved.add(timeline_of(stream))
    for point in [timeline.now() for timeline in involved]:
        _doubt_copies(point)
        for timeline in involved:
            timeline.may_advance(point)


def are_foreign(one: StreamTimeline, other: StreamTimeline) -> bool:
    """CUDA orders its default stream with most that other libraries make; and torch orders devices as it copies."""
    return one.is_external or other.is_external or one.key[0] != other.key[0]


def note_switch(timeline: StreamTimeline) -> None:
    number = streams.autograd_sequence_number()
    if _visit.timeline is not None and number != _visit.sequence_number:
        _visit.timeline.has_autograd_nodes = True
    _visit.timeline, _visit.sequence_number = timeline, number


def was_entered_unseen(timeline: StreamTimeline) -> bool:
    """Whether C++ has put this thread on a side stream, as it does for a future's callback, after ordering it."""
    return bool(timeline.key[1]) and _visit.timeline is not timeline
