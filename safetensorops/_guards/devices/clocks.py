"""Vector clocks: how much of the work in flight each stream is known to follow.

Torch also orders streams in C++, where no hook sees it. What may have been passed on in that way is called doubtful.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Mapping

from safetensorops._compat import streams
from safetensorops._compat.streams import Event, StreamKey
from safetensorops._guards.devices.ledger import LEDGER
from safetensorops._guards.devices.ledger.records import Lane, Use

Clock = Mapping[Lane, int]
"""For each lane, the position before which all its entries come first."""

_FEW = 64


class Clocks:
    def __init__(self) -> None:
        # By stream, and by the id of an event. A clock is replaced whole, and an old one is never untrue.
        self._clocks: dict[Hashable, Clock] = {}
        self._most = _FEW
        self._doubtful: Clock = {}
        self._with_graphs: set[StreamKey] = set()
        self._visit = _Visit()

    def of(self, stream: StreamKey) -> Clock:
        """What the next work on this stream will follow."""
        clock, lane = self._clocks.get(stream, {}), LEDGER.lanes.get(stream)
        return clock if lane is None else {**clock, lane: lane.count}

    def current_streams_follow_all(self) -> bool:
        """A quick test that no work is in flight which the current stream of its device may overtake."""
        busy = [lane for lane in list(LEDGER.lanes.values()) if lane.entries]
        return all(self.of(streams.key_of(lane.backend.current_stream())).get(lane) == lane.count for lane in busy)

    def record(self, event: Event, stream: StreamKey) -> None:
        self._put(id(event), self.of(stream))

    def wait_event(self, stream: StreamKey, event: Event) -> None:
        self.advance(stream, self._clocks.get(id(event), {}))

    def advance(self, stream: StreamKey, clock: Clock) -> None:
        self._put(stream, _latest(self._clocks.get(stream, {}), clock))

    def _put(self, key: Hashable, clock: Clock) -> None:
        self._clocks[key] = clock
        if len(self._clocks) > self._most:
            for other, old in list(self._clocks.items()):
                if not _latest(old):
                    self._clocks.pop(other, None)
            self._most = 2 * len(self._clocks) + _FEW

    def doubt(self, passers: Iterable[StreamKey]) -> None:
        """Any stream may come to follow these, as they are now, without our seeing it."""
        self._doubtful = _latest(self._doubtful, *map(self.of, passers))

    def doubt_for_backward(self) -> None:
        """Autograd runs each node on the stream of its forward, and orders those with each other and the caller's."""
        stream = streams.current_stream()
        defaults = [key for key in (*LEDGER.lanes, *self._clocks) if isinstance(key, tuple) and not key[1]]
        self.doubt([*self._with_graphs, *defaults, *([] if stream is None else [streams.key_of(stream)])])

    def is_doubtful(self, use: Use, stream: StreamKey) -> bool:
        other = streams.key_of(use.lane.stream)
        # CUDA orders its default stream with most that other libraries make; and torch orders devices as it copies.
        is_foreign = streams.is_external(stream) or streams.is_external(other) or stream[0] != other[0]
        return is_foreign or use.position < self._doubtful.get(use.lane, 0)

    def note_switch(self, stream: StreamKey) -> None:
        visit, number = self._visit, streams.autograd_sequence_number()
        if visit.stream is not None and number != visit.sequence_number:
            self._with_graphs.add(visit.stream)
        visit.stream, visit.sequence_number = stream, number


class _Visit(threading.local):
    """A thread's present stay on a stream."""

    stream: StreamKey | None = None
    sequence_number: object = None


def _latest(*clocks: Clock) -> Clock:
    """Work that has finished is left out."""
    latest: dict[Lane, int] = {}
    for clock in clocks:
        for lane, position in clock.items():
            if position > latest.get(lane, lane.released):
                latest[lane] = position
    return latest


CLOCKS = Clocks()
