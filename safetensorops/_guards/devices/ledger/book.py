"""The ledger: which storages the copies in flight use, how they are batched, and how much may be held."""

from __future__ import annotations

import sys

from torch import Tensor, UntypedStorage

from safetensorops import _hooks
from safetensorops._checking.regions import Region
from safetensorops._compat import storages, streams
from safetensorops._compat.streams import Backend, Stream
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.devices.ledger.cap import find_orphans
from safetensorops._guards.devices.ledger.progress import Progress
from safetensorops._guards.devices.ledger.records import Copy, Entry, Index

BATCH_BYTES = 1 << 20
BATCH_COPIES = 48
OWN_EVENTS = 4
"""So many copies get an event each before batching begins: a training step has only a few."""

_COPY_WEIGHT = BATCH_BYTES // BATCH_COPIES


class Ledger(Progress):
    def __init__(self, cap: int) -> None:
        super().__init__()
        self.is_exact = False
        """Whether every copy gets an event of its own."""
        self.sources, self.destinations = Index(arrives=False), Index(arrives=True)
        self.large = _hooks.AddressSet()
        """Held storages that take a good part of the cap each."""
        self._large: set[int] = set()  # the same, since an AddressSet cannot be listed
        self.set_cap(cap)

    def set_cap(self, cap: int) -> None:
        self._cap, self._large_size = cap, cap // 16
        self._allowance = cap  # bytes that may be added before the cap is looked at again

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
            finished = self._poll() if weight > BATCH_BYTES or self._sealed_copies > OWN_EVENTS else None
            if self._sealed_copies >= OWN_EVENTS and not streams.may_be_destroyed(stream):
                lane.room = BATCH_BYTES
        del finished
        if self._allowance < 0:
            self._allowance = max(self._cap - self._enforce_cap() - nbytes, self._large_size)

    def copies_on(self, storage: UntypedStorage | None, *, only_arriving: bool = False) -> list[Copy]:
        """The copies in flight that use a storage."""
        return self._copies_near(storage, 0, sys.maxsize, only_arriving)

    def copies_meeting(self, tensor: Tensor, *, only_arriving: bool = False, wholly: bool = False) -> list[Copy]:
        """Those that cover some of a tensor's memory, or all of it."""
        if not self._lanes or (storage := storage_of(tensor)) is None or not tensor.numel():
            return []
        region, test = Region.of(tensor), Region.contains if wholly else Region.overlaps
        near = self._copies_near(storage, region.start, region.stop, only_arriving)
        return [copy for copy in near if test(copy.region, region)]

    def _copies_near(self, storage: UntypedStorage | None, start: int, stop: int, only_arriving: bool) -> list[Copy]:
        if storage is None:
            return []
        with self._lock:
            copies = [
                copy
                for index in ([self.destinations] if only_arriving else [self.sources, self.destinations])
                for copy in index.find(storages.address(storage), start, stop, self._batches())
            ]
        return [copy for copy in copies if not copy.is_stale]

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
            if total <= self._cap or not all(map(self._wait, batches)):
                break
            total -= nbytes
        return total

    def abandon(self) -> None:
        super().abandon()
        for index in (self.sources, self.destinations):
            while index.counts:
                index.addresses.discard(index.counts.popitem()[0])
        self._forget_large()

    def _forget(self, entries: list[Entry]) -> None:
        for entry in entries:
            index, address = entry[0], entry[1]
            if count := index.counts.pop(address) - 1:
                index.counts[address] = count
            else:
                index.addresses.discard(address)
        if self._large:
            self._forget_large()

    def _forget_large(self) -> None:
        for address in list(self._large):
            if address not in self.sources.counts and address not in self.destinations.counts:
                self._large.discard(address)
                self.large.discard(address)
