"""Following streams through events: when those may be recorded, asked about and waited for.

A signal handler may raise between any two steps here. So each step leaves a state that the next poll can go on from,
and nothing is counted that can be worked out.
"""

from __future__ import annotations

import threading
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any

from safetensorops import _hooks
from safetensorops._compat import streams
from safetensorops._compat.streams import Backend, Event, StreamKey
from safetensorops._compat.tensors import base_of, is_function_mode_on
from safetensorops._findings.interruptions import tolerating
from safetensorops._guards.devices.ledger.records import Lane, Mark, Use
from safetensorops._hooks.copies import CopyMemo, Entry
from safetensorops._system import raw_memory

_POOLED_EVENTS = 64
_KEPT_LANES = 64  # as many as torch has streams on a device


class Progress:
    """Entries, which leave only when their stream is known to have passed them."""

    def __init__(self) -> None:
        self.unsealed = _hooks.AddressSet()
        """Has a member, for triggers to see, while some entry may be without an event."""
        self.memo = CopyMemo(is_function_mode_on, streams.untyped_storage, base_of)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.captures: dict[int, weakref.ref[Any]] = {}
        self.lanes: dict[StreamKey, Lane] = {}
        self._lock = threading.RLock()  # re-entrant for finalizers and signal handlers
        self._waiters: dict[int, threading.RLock] = {}  # by thread, and held during its waits
        self._pools: defaultdict[Backend, list[Event]] = defaultdict(list)

    def is_busy(self) -> bool:
        return bool(self.captures) or any(lane.entries for lane in list(self.lanes.values()))

    def may_ask(self) -> bool:
        """Whether events may be queried or waited for, which is illegal while any stream is captured."""
        if self.captures:
            return False
        for key, lane in list(self.lanes.items()):
            if lane.entries and not streams.is_external(key) and streams.is_capturing(lane.stream):
                return False
        return True

    def seal(self) -> None:
        """Put an event behind every entry, so that any later point in a stream vouches for it."""
        with self._lock:
            if not self.captures:
                for lane in list(self.lanes.values()):
                    lane.room = 0
                    self._seal(lane)
                self.unsealed.discard(id(self))

    def release_finished(self) -> bool:
        """False if the devices could not be asked, as during a graph capture."""
        finished: list[list[Entry]] = []  # dropped outside the lock: freeing can take long, and can run finalizers
        with self._lock:
            return self._poll(finished)

    def unfinished(self, uses: Iterable[Use]) -> tuple[list[Use], list[Use]]:
        """The last of these uses on each stream, unless finished; and those of them all that are proven not to be."""
        with self._lock:
            if not self.release_finished():
                return [], []
            uses = sorted((use for use in uses if not use.is_finished), key=attrgetter("position"))
            return list({use.lane: use for use in uses}.values()), [use for use in uses if use.is_surely_pending]

    def wait_for(self, uses: Iterable[Use]) -> Use | None:
        """Make the host wait. Returns a use that is proven not to have finished before, if there is any."""
        last, proven = self.unfinished(uses)
        waited = [self._wait(use.lane, use.position) for use in last]
        return proven[-1] if proven and all(waited) else None

    def queue_wait(self, use: Use, backend: Backend) -> int:
        """Make a device's current stream wait. Returns the position in the use's lane that it will have passed."""
        with self._lock, tolerating(RuntimeError):
            if (mark := self._mark_after(use.lane, use.position)) is not None and mark.event is not None:
                mark.event.wait(backend.stream_for_events())
                return mark.end
        return 0

    def drain(self) -> None:
        _hooks.call_as("drain", self._drain)

    def _drain(self) -> None:
        for lane in list(self.lanes.values()):
            self._wait(lane, lane.count - 1)

    def begin_capture(self, graph: object) -> bool:
        """False if this graph is already being captured."""
        key = id(graph)
        with self._lock:
            if key in self.captures:
                return False
            self.captures[key] = weakref.ref(graph, partial(self.captures.pop, key))
            self.memo.forget()
        for waiter in list(self._waiters.values()):
            with waiter:
                pass
        return True

    def end_capture(self, graph: object) -> None:
        self.captures.pop(id(graph), None)

    def abandon(self) -> None:
        """Forget every entry but never free its memory or its event, as a forked child or a dying process must."""
        self.memo.forget()
        if self.lanes:
            raw_memory.keep_for_ever(
                (self.lanes, self._pools, [lane.release(lane.count) for lane in self.lanes.values()])
            )
        self.unsealed.discard(id(self))
        self._start_afresh()

    def _wait(self, lane: Lane, position: int) -> bool:
        """Wait without the lock, so that other threads can go on copying. False if waiting is not allowed."""
        # The error is that of a capture that we could not see, or of a device that has failed and will say so itself.
        with self._waiters.setdefault(threading.get_ident(), threading.RLock()), tolerating(RuntimeError):
            with self._lock:
                if position < lane.released:
                    return True
                if (mark := self._mark_after(lane, position)) is None:
                    return False
                mark.is_awaited = True
            if mark.event is not None:
                mark.event.synchronize()
            self.release_finished()
            return True
        return False

    # The rest runs under the lock.

    def _active(self) -> list[tuple[StreamKey, Lane]]:
        return [(key, lane) for key, lane in list(self.lanes.items()) if lane.entries or lane.marks]

    def _mark_after(self, lane: Lane, position: int) -> Mark | None:
        if position < lane.released or not self.may_ask():
            return None
        if not lane.marks or lane.marks[-1].end <= position:
            self._seal(lane)
        index = bisect_right(lane.marks, position, key=attrgetter("end"))
        return lane.marks[index] if index < len(lane.marks) else None

    def _seal(self, lane: Lane, *, tight: int = 0) -> None:
        """`tight` says how many entries have only just been queued."""
        if lane.is_sealed or streams.is_capturing(lane.stream):
            return
        end, pool, recorded = lane.count, self._pools[lane.backend], None
        with tolerating(RuntimeError):  # the backend has no events after all
            event = pool.pop() if pool else lane.backend.new_event()
            event.record(lane.stream)
            recorded = event
        lane.marks.append(Mark(end, recorded, end - tight))

    def _poll(self, finished: list[list[Entry]]) -> bool:
        if not self.may_ask():
            return False
        with tolerating(RuntimeError):  # as in _wait
            for _, lane in self._active():
                self._poll_lane(lane, finished)
            if len(self.lanes) > _KEPT_LANES:
                self.memo.forget()
                self.lanes = dict(self._active())
            return True
        return False

    def _poll_lane(self, lane: Lane, finished: list[list[Entry]]) -> None:
        count, marks, pool = lane.count, lane.marks, self._pools[lane.backend]
        if not lane.is_sealed and lane.backend.is_idle(lane.stream):
            finished.append(lane.release(count))
        while marks and ((mark := marks[0]).end <= lane.released or mark.event is None or mark.event.query()):
            finished.append(lane.release(mark.end))
            if not marks or marks[0] is not mark:
                continue  # a signal handler or a finalizer has polled meanwhile
            marks.popleft()
            # An event that another thread is about to wait for must not be recorded again.
            if mark.event is not None and not mark.is_awaited and len(pool) < _POOLED_EVENTS:
                pool.append(mark.event)
        if not lane.entries:
            lane.room = 0
