"""The ledger: when events are recorded, when they are asked about, and when memory is let go."""

from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from safetensorops import _hooks
from safetensorops._compat import storages, streams
from safetensorops._compat.streams import Backend, Event, Stream
from safetensorops._ledger.records import Batch, Copy, Index, Lane

BATCH_BYTES = 1 << 20
BATCH_COPIES = 32
OWN_EVENTS = 4
"""While fewer events than this are out, each copy gets its own: a training step has only a few copies."""

_COPY_WEIGHT = BATCH_BYTES // BATCH_COPIES
_POOLED_EVENTS = 64


class Ledger:
    """Copies leave here only when their stream is known to have passed them."""

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.is_exact = False
        """Whether every copy gets an event of its own."""
        self.sources, self.destinations = Index(), Index()
        self.busy = _hooks.AddressSet()
        """Has members while any copy is in flight, for triggers to see."""
        self.large = _hooks.AddressSet()
        """Held storages that take a good part of the cap each."""
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()  # re-entrant for finalizers and signal handlers
        self._wait_ended = threading.Condition(self._lock)
        self._lanes: dict[Stream, Lane] = {}
        self._pools: defaultdict[Backend, list[Event]] = defaultdict(list)
        self.captures: dict[int, weakref.ref[Any]] = {}
        self._large: set[int] = set()  # the members of `large`, which cannot be listed
        self._events_out = self._waits = 0
        self._allowance = self.cap  # bytes that may be added before the cap is looked at again

    def is_busy(self) -> bool:
        return bool(self._lanes or self.captures)

    def add(self, copy: Copy, nbytes: int, backend: Backend, stream: Stream) -> None:
        """Enter a copy that has just been queued on `stream`, and whose entry holds `nbytes`."""
        if self.captures and streams.is_capturing(stream):
            return  # it has gone into a graph, whose owner must keep the memory alive
        index, address = copy.index, copy.address
        with self._lock:
            lane = self._lanes.get(stream) or self._open_lane(backend, stream)
            copy.batch = batch = lane.open
            weight = copy.length + _COPY_WEIGHT
            if address in index.copies:
                index.copies[address][copy] = None
            else:
                index.copies[address] = {copy: None}
                index.addresses.add(address)
                weight += nbytes
                self._allowance -= nbytes
                if nbytes > self.cap >> 4:
                    self.large.add(address)
                    self._large.add(address)
            batch.copies.append(copy)
            lane.room -= weight
            if lane.room > 0 and self._allowance >= 0 and not self.is_exact:
                return
            if not self.captures:
                self._seal(lane, is_tight=True)
            finished = self._poll() if weight > BATCH_BYTES or self._events_out > OWN_EVENTS else None
        del finished
        if self._allowance < 0:
            self._allowance = max(self.cap - self._enforce_cap() - nbytes, self.cap >> 4)

    def seal(self) -> None:
        """Put an event behind every copy, so that any later point in a stream vouches for it."""
        with self._lock:
            for lane in list(self._lanes.values()):
                if lane.open.copies and not self.captures:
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
                if (batch := copy.batch).copies:
                    proven = copy if _is_surely_pending(copy) else proven
                    if batch.number >= last_batches.get(batch.lane, batch).number:
                        last_batches[batch.lane] = batch
        waited = [self._wait(batch) for batch in last_batches.values()]
        return proven if all(waited) else None

    def drain(self) -> None:
        _hooks.call_as("drain", self._drain)

    def _drain(self) -> None:
        with self._lock:
            newest = [lane.open if lane.open.copies else lane.sealed[-1] for lane in self._lanes.values()]
        for batch in newest:
            self._wait(batch)

    def _enforce_cap(self, among: Iterable[int] = ()) -> int:
        """Wait for the oldest copies until what only we keep alive fits the cap. Returns its size.

        Memory that the program still has does not count, since holding it costs nothing.
        """
        self.release_finished()
        with self._lock:
            orphans = self._orphans(among or [*self.sources.copies, *self.destinations.copies])
        total = sum(nbytes for nbytes, _ in orphans)
        for nbytes, batches in sorted(orphans, key=lambda orphan: _age(orphan[1][0])):
            if total <= self.cap or not all(map(self._wait, batches)):
                break
            total -= nbytes
        return total

    def make_room(self) -> None:
        """Enforce the cap on the large storages alone, which is quick however many copies are in flight."""
        self._enforce_cap(list(self._large))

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
        for index in (self.sources, self.destinations):
            for address in index.copies:
                index.addresses.discard(address)
                self.large.discard(address)
            index.copies = {}
        for lane in self._lanes.values():
            self.busy.discard(id(lane))
        self._start_afresh()

    def _wait(self, batch: Batch) -> bool:
        """Wait without the lock, so that other threads can go on copying. False if waiting is not allowed."""
        with self._lock:
            if not batch.copies:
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

    def _open_lane(self, backend: Backend, stream: Stream) -> Lane:
        lane = self._lanes[stream] = Lane(backend, stream)
        self.busy.add(id(lane))
        return lane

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
        self._events_out += 1
        try:
            event = pool.pop() if pool else lane.backend.new_event()
            event.record(stream)
        except RuntimeError:  # the backend has no events after all: the batch will count as finished
            return
        batch.event, batch.is_tight = event, is_tight
        has_room = self._events_out >= OWN_EVENTS and not streams.may_be_destroyed(stream)
        lane.room = BATCH_BYTES if has_room else 0

    def _poll(self) -> list[list[Copy]]:
        """Take out the finished copies. Their memory is freed when the caller drops them."""
        finished: list[list[Copy]] = []
        if not self._may_ask():
            return finished
        try:
            for lane in list(self._lanes.values()):
                is_idle = bool(lane.open.copies) and lane.stream.query()
                if is_idle:
                    lane.close()
                    self._events_out += 1
                while lane.sealed and (is_idle or (event := lane.sealed[0].event) is None or event.query()):
                    finished.append(self._release(lane.sealed.popleft()))
                if not (lane.sealed or lane.open.copies):
                    self._close_lane(lane)
        except RuntimeError:  # as in _wait
            pass
        return finished

    def _close_lane(self, lane: Lane) -> None:
        self._lanes.pop(lane.stream, None)
        self.busy.discard(id(lane))
        del lane.open.lane  # or the two would wait for the cycle collector

    def _release(self, batch: Batch) -> list[Copy]:
        copies, batch.copies = batch.copies, []
        for copy in copies:
            index, address = copy.index, copy.address
            on_storage = index.copies[address]
            del on_storage[copy]
            if not on_storage:
                del index.copies[address]
                index.addresses.discard(address)
                if address in self._large:
                    self._large.discard(address)
                    self.large.discard(address)
        self._events_out -= 1
        pool = self._pools[batch.lane.backend]
        # An event that another thread is about to wait for must not be recorded again.
        if batch.event is not None and not self._waits and len(pool) < _POOLED_EVENTS:
            pool.append(batch.event)
        return copies

    def _orphans(self, addresses: Iterable[int]) -> list[tuple[int, list[Batch]]]:
        """Per storage that only the ledger keeps alive, its size and the batches that hold it."""
        found = []
        for address in set(addresses):
            copies = [
                copy for index in (self.sources, self.destinations) for copy in index.at(address) if copy.held_bytes
            ]
            if copies and _is_orphan(copies):
                found.append((copies[0].held_bytes, list(dict.fromkeys(copy.batch for copy in copies))))
        return found


def _age(batch: Batch) -> int:
    return batch.number - (batch.lane.sealed[0].number if batch.lane.sealed else batch.number)


def _is_surely_pending(copy: Copy) -> bool:
    """Just after a poll: an event that directly follows the copy is pending, or one that precedes it."""
    batch = copy.batch
    return (batch.is_tight and batch.copies[-1] is copy) or _age(batch) > 0


def _is_orphan(copies: list[Copy]) -> bool:
    """Whether nothing but these copies keeps their storage alive. True where the release cannot tell."""
    owner = next((copy.owner for copy in copies if copy.owner is not None), None)
    storage: Any = copies[0].storage
    users = storages.use_count(storage)
    if users is None or not storages.OBJECTS_LAST:
        return True
    # Two references are made here: a variable, and the argument of getrefcount.
    if owner is None:
        return users == 1 and sys.getrefcount(storage) <= len(copies) + 2
    return users == 2 and sys.getrefcount(owner) <= len(copies) + 2
