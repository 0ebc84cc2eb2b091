"""Following streams through events: when those may be recorded, asked about and waited for."""

from __future__ import annotations

import ctypes
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from safetensorops import _hooks
from safetensorops._compat import streams
from safetensorops._compat.streams import Backend, Event, Stream
from safetensorops._guards.devices.ledger.records import Batch, Copy, Entry, Lane

_POOLED_EVENTS = 64


class Progress(ABC):
    """Batches of copies, which leave only when their stream is known to have passed them."""

    def __init__(self) -> None:
        self.busy = _hooks.AddressSet()
        """Has members while any copy is in flight, for triggers to see."""
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.captures: dict[int, weakref.ref[Any]] = {}
        self._lock = threading.RLock()  # re-entrant for finalizers and signal handlers
        self._wait_ended = threading.Condition(self._lock)
        self._lanes: dict[Stream, Lane] = {}
        self._pools: defaultdict[Backend, list[Event]] = defaultdict(list)
        self._sealed_copies = self._waits = 0

    @abstractmethod
    def _forget(self, entries: list[Entry]) -> None:
        """Told, under the lock, of the entries that leave."""

    def is_busy(self) -> bool:
        return bool(self._lanes or self.captures)

    def seal(self) -> None:
        """Put an event behind every copy, so that any later point in a stream vouches for it."""
        with self._lock:
            for lane in list(self._lanes.values()):
                if lane.open.entries and not self.captures:
                    self._seal(lane)

    def release_finished(self) -> None:
        with self._lock:
            finished = self._poll()
        del finished  # outside the lock: freeing memory can take long, and can run finalizers

    def wait_for(self, copies: Iterable[Copy]) -> Copy | None:
        """Wait for these copies. Returns one that is proven not to have finished before, if there is any.

        During a graph capture nothing can be waited for.
        """
        self.release_finished()
        proven = None
        with self._lock:
            last_batches: dict[Lane, Batch] = {}
            for copy in copies:
                if (batch := copy.batch).entries:
                    proven = copy if copy.is_surely_pending else proven
                    if batch.number >= last_batches.get(batch.lane, batch).number:
                        last_batches[batch.lane] = batch
        waited = [self._wait(batch) for batch in last_batches.values()]
        return proven if all(waited) else None

    def drain(self) -> None:
        _hooks.call_as("drain", self._drain)

    def _drain(self) -> None:
        with self._lock:
            newest = [lane.open if lane.open.entries else lane.sealed[-1] for lane in self._lanes.values()]
        for batch in newest:
            self._wait(batch)

    def begin_capture(self, graph: object) -> bool:
        """False if this graph is already being captured."""
        key = id(graph)
        with self._lock:
            if key in self.captures:
                return False
            self.captures[key] = weakref.ref(graph, lambda _: self.captures.pop(key, None))
            self._wait_ended.wait_for(lambda: not self._waits)
        return True

    def end_capture(self, graph: object) -> None:
        self.captures.pop(id(graph), None)

    def abandon(self) -> None:
        """Forget every copy but never free its memory or its event, as a forked child or a dying process must."""
        if self._lanes or self._pools:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._lanes, self._pools)))
        for lane in self._lanes.values():
            self.busy.discard(id(lane))
        self._start_afresh()

    def _wait(self, batch: Batch) -> bool:
        """Wait without the lock, so that other threads can go on copying. False if waiting is not allowed."""
        with self._lock:
            if not batch.entries:
                return True
            if not self._may_ask():
                return False
            if batch is batch.lane.open:
                self._seal(batch.lane)
            event = batch.event
            self._waits += 1
        try:
            if event is not None:
                event.synchronize()
        except RuntimeError:  # a capture that we could not see, or a device that has failed and will say so itself
            return False
        finally:
            with self._lock:
                self._waits -= 1
                self._wait_ended.notify_all()
        self.release_finished()
        return True

    # The rest runs under the lock.

    def _batches(self) -> Iterator[Batch]:
        """In each stream's order."""
        for lane in list(self._lanes.values()):
            yield from lane.sealed
            yield lane.open

    def _open_lane(self, backend: Backend, stream: Stream) -> Lane:
        lane = self._lanes[stream] = Lane(backend, stream)
        self.busy.add(id(lane))
        return lane

    def _close_lane(self, lane: Lane) -> None:
        self._lanes.pop(lane.stream, None)
        self.busy.discard(id(lane))
        del lane.open.lane  # or the two would wait for the cycle collector

    def _may_ask(self) -> bool:
        """Whether events may be queried or waited for, which is illegal while any stream is captured."""
        if self.captures:
            return False
        for stream in self._lanes:
            if not streams.may_be_destroyed(stream) and streams.is_capturing(stream):
                return False
        return True

    def _seal(self, lane: Lane, *, is_tight: bool = False) -> None:
        stream, pool = lane.stream, self._pools[lane.backend]
        if streams.is_capturing(stream):
            return
        batch = lane.close()
        self._sealed_copies += len(batch.entries)
        try:
            event = pool.pop() if pool else lane.backend.new_event()
            event.record(stream)
        except RuntimeError:  # the backend has no events after all: the batch will count as finished
            return
        batch.event, batch.is_tight = event, is_tight

    def _poll(self) -> list[list[Entry]]:
        """Take out the finished copies. Their memory is freed when the caller drops them."""
        finished: list[list[Entry]] = []
        if not self._may_ask():
            return finished
        try:
            for lane in list(self._lanes.values()):
                is_idle = bool(lane.open.entries) and lane.stream.query()
                if is_idle:
                    self._sealed_copies += len(lane.close().entries)
                while lane.sealed and (is_idle or (event := lane.sealed[0].event) is None or event.query()):
                    finished.append(self._release(lane.sealed.popleft()))
                if not (lane.sealed or lane.open.entries):
                    self._close_lane(lane)
        except RuntimeError:  # as in _wait
            pass
        return finished

    def _release(self, batch: Batch) -> list[Entry]:
        entries, batch.entries = batch.entries, []
        self._forget(entries)
        self._sealed_copies -= len(entries)
        pool = self._pools[batch.lane.backend]
        # An event that another thread is about to wait for must not be recorded again.
        if batch.event is not None and not self._waits and len(pool) < _POOLED_EVENTS:
            pool.append(batch.event)
        return entries
