"""The ledger: when events are recorded, when they are asked about, and when memory is let go."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops import _hooks
from safetensorops._compat import storages, streams
from safetensorops._compat.streams import Backend, Event, Stream
from safetensorops._compat.tensors import storage_of
from safetensorops._ledger.cap import find_orphans
from safetensorops._ledger.records import Batch, Copy, Entry, Index, Lane
from safetensorops._ledger.regions import Region

BATCH_BYTES = 1 << 20
BATCH_COPIES = 64
OWN_EVENTS = 4
"""While fewer events than this are out, each copy gets its own: a training step has only a few copies."""

_COPY_WEIGHT = BATCH_BYTES // BATCH_COPIES
_POOLED_EVENTS = 64


class Ledger:
    """Copies leave here only when their stream is known to have passed them."""

    def __init__(self, cap: int) -> None:
        self.cap, self._large_size = cap, cap >> 4
        self.is_exact = False
        """Whether every copy gets an event of its own."""
        self.sources, self.destinations = Index(arrives=False), Index(arrives=True)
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

    def add(self, entry: Entry, nbytes: int, backend: Backend, stream: Stream) -> None:
        """Enter a copy that has just been queued on `stream`, and whose entry holds `nbytes`."""
        if self.captures and streams.is_capturing(stream):
            return  # it has gone into a graph, whose owner must keep the memory alive
        index, address, weight = entry[0], entry[1], entry[2] + _COPY_WEIGHT
        with self._lock:
            lane = self._lanes.get(stream) or self._open_lane(backend, stream)
            counts = index.counts
            if address in counts:
                counts[address] += 1
            else:
                counts[address] = 1
                index.addresses.add(address)
                weight += nbytes
                self._allowance -= nbytes
                if nbytes > self._large_size:
                    self.large.add(address)
                    self._large.add(address)
            lane.open.entries.append(entry)
            lane.room -= weight
            if lane.room > 0 and self._allowance >= 0 and not self.is_exact:
                return
            if not self.captures:
                self._seal(lane, is_tight=True)
            finished = self._poll() if weight > BATCH_BYTES or self._events_out > OWN_EVENTS else None
        del finished
        if self._allowance < 0:
            self._allowance = max(self.cap - self._enforce_cap() - nbytes, self._large_size)

    def copies_on(self, storage: UntypedStorage | None, *, only_arriving: bool = False) -> list[Copy]:
        """The copies in flight that use a storage."""
        if storage is None:
            return []
        address = storages.address(storage)
        indexes = [self.destinations] if only_arriving else [self.sources, self.destinations]
        with self._lock:
            return [copy for index in indexes for copy in self._find(index, address) if not copy.is_stale]

    def copies_meeting(self, tensor: Tensor, *, only_arriving: bool = False, wholly: bool = False) -> list[Copy]:
        """Those that cover some of a tensor's memory, or all of it."""
        copies = self.copies_on(storage_of(tensor), only_arriving=only_arriving)
        if not copies or not tensor.numel():
            return []
        region, test = Region.of(tensor), Region.contains if wholly else Region.overlaps
        return [copy for copy in copies if test(copy.region, region)]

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

    def make_room(self) -> None:
        """Enforce the cap on the large storages alone, which is quick enough to do before an allocation."""
        self._enforce_cap(only_large=True)

    def _enforce_cap(self, *, only_large: bool = False) -> int:
        """Wait for the oldest copies until what only we keep alive fits the cap. Returns its size.

        Memory that the program still has does not count, since holding it costs nothing.
        """
        self.release_finished()
        with self._lock:
            orphans = find_orphans(self._batches(), self._large if only_large else None)
        total = sum(nbytes for nbytes, _ in orphans)
        for nbytes, batches in orphans:
            if total <= self.cap or not all(map(self._wait, batches)):
                break
            total -= nbytes
        return total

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
            for address in index.counts:
                index.addresses.discard(address)
                self.large.discard(address)
            index.counts = {}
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

    def _poll(self) -> list[list[Entry]]:
        """Take out the finished copies. Their memory is freed when the caller drops them."""
        finished: list[list[Entry]] = []
        if not self._may_ask():
            return finished
        try:
            for lane in list(self._lanes.values()):
                is_idle = bool(lane.open.entries) and lane.stream.query()
                if is_idle:
                    lane.close()
                    self._events_out += 1
                while lane.sealed and (is_idle or (event := lane.sealed[0].event) is None or event.query()):
                    finished.append(self._release(lane.sealed.popleft()))
                if not (lane.sealed or lane.open.entries):
                    self._close_lane(lane)
        except RuntimeError:  # as in _wait
            pass
        return finished

    def _close_lane(self, lane: Lane) -> None:
        self._lanes.pop(lane.stream, None)
        self.busy.discard(id(lane))
        del lane.open.lane  # or the two would wait for the cycle collector

    def _release(self, batch: Batch) -> list[Entry]:
        entries, batch.entries = batch.entries, []
        for entry in entries:
            index, address = entry[0], entry[1]
            if count := index.counts.pop(address) - 1:
                index.counts[address] = count
            else:
                index.addresses.discard(address)
        if self._large:
            for address in [
                a for a in self._large if a not in self.sources.counts and a not in self.destinations.counts
            ]:
                self._large.discard(address)
                self.large.discard(address)
        self._events_out -= 1
        pool = self._pools[batch.lane.backend]
        # An event that another thread is about to wait for must not be recorded again.
        if batch.event is not None and not self._waits and len(pool) < _POOLED_EVENTS:
            pool.append(batch.event)
        return entries

    def _batches(self) -> Iterator[Batch]:
        """In each stream's order."""
        for lane in list(self._lanes.values()):
            yield from lane.sealed
            yield lane.open

    def _find(self, index: Index, address: int) -> Iterator[Copy]:
        found = (
            Copy(*entry, batch=batch, is_last=entry is batch.entries[-1])
            for batch in self._batches()
            for entry in batch.entries
            if entry[1] == address and entry[0] is index
        )
        return islice(found, index.counts.get(address, 0))
