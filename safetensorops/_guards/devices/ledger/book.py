"""The ledger: which memory the work in flight uses, how it is batched, and how much may be held."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping, Sequence

from torch import Tensor, UntypedStorage

from safetensorops import _hooks
from safetensorops._compat import storages, streams
from safetensorops._compat.streams import Backend, Stream
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.devices.ledger.cap import find_orphans
from safetensorops._guards.devices.ledger.index import ON_DEVICES
from safetensorops._guards.devices.ledger.progress import Progress
from safetensorops._guards.devices.ledger.records import ARRIVING, LEAVING, Lane, Use, region_of
from safetensorops._hooks.copies import Entry
from safetensorops._memory.regions import Region

BATCH_BYTES = 1 << 20
BATCH_COPIES = 48
OWN_EVENTS = 4
"""So many copies get an event each before batching begins: a training step has only a few."""

COPY_WEIGHT = BATCH_BYTES // BATCH_COPIES
_EXACT_BATCHES_A_POLL = 8


class Ledger(Progress):
    def __init__(self, cap: int) -> None:
        super().__init__()
        self.is_exact = False
        """Whether every copy gets an event of its own."""
        self._exact_batches = itertools.count()
        self.large = _hooks.AddressSet()
        """Held storages that take a good part of the cap each."""
        self.set_cap(cap)

    def set_cap(self, cap: int) -> None:
        self._cap, self._large_size = cap, cap // 16
        self._allowance = cap  # bytes that may be added before the cap is looked at again

    def add(self, entries: Sequence[Entry], weight: int, nbytes: int, backend: Backend, stream: Stream) -> Lane | None:
        """Enter work that has just been queued on the current stream, and that holds `nbytes`."""
        if self.captures and streams.is_capturing(stream):
            return None  # it has gone into a graph, whose owner must keep the memory alive
        with self._lock:
            if (lane := self.lanes.get(key := streams.key_of(stream))) is None:
                lane = self.lanes[key] = Lane(backend, backend.stream_for_events())
            is_full = [lane.enter(entry, weight, nbytes) for entry in entries][-1]
        if is_full:
            self.end_batch(lane, len(entries))
        return lane

    def end_batch(self, lane: Lane, just_queued: int = 1) -> None:
        finished: list[list[Entry]] = []  # dropped outside the lock
        with self._lock:
            held = lane.held
            if held > self._large_size:
                self._note_large(lane)
            self._allowance, lane.held = self._allowance - held, 0
            if not self.captures:
                self._seal(lane, tight=just_queued)
            if held > BATCH_BYTES or self._is_poll_due():
                self._poll(finished)
            is_external = streams.is_external(streams.key_of(lane.stream))  # and so may be destroyed before we seal it
            batches = len(lane.entries) >= OWN_EVENTS and not (self.is_exact or is_external)
            if batches or not lane.is_sealed:
                self.unsealed.add(id(self))
            if batches:
                lane.room = min(BATCH_BYTES, self._large_size)
        del finished
        if self._allowance < 0:
            self._allowance = max(self._cap - self._enforce_cap() - held, self._large_size)

    def _is_poll_due(self) -> bool:
        if self.is_exact and next(self._exact_batches) % _EXACT_BATCHES_A_POLL:
            return False
        return sum([len(lane.entries) for lane in self.lanes.values()]) > OWN_EVENTS

    def copies_on(self, storage: UntypedStorage | None, *, only_arriving: bool = False) -> list[Use]:
        """The copies in flight that use a host storage."""
        if storage is None:
            return []
        near = self._uses_near(storages.address(storage), Region(0, sys.maxsize), {})
        return [use for use in near if use.side.is_written or not only_arriving]

    def copies_meeting(self, tensor: Tensor, *, only_arriving: bool = False, wholly: bool = False) -> list[Use]:
        """Those that cover some of a host tensor's memory, or all of it."""
        if not (self.lanes and tensor.is_cpu):
            return []
        return self.uses_meeting(tensor, only_written=only_arriving, wholly=wholly, since={})

    def uses_meeting(self, tensor: Tensor, *, only_written: bool, wholly: bool, since: Mapping[Lane, int]) -> list[Use]:
        """The same for any tensor and any work, leaving out what lies before a position in its lane."""
        if (storage := storage_of(tensor)) is None or not tensor.numel():
            return []
        address = storages.address(storage) if tensor.is_cpu else ON_DEVICES
        if tensor.is_cpu and address not in ARRIVING.counts and (only_written or address not in LEAVING.counts):
            return []
        region, test = region_of(tensor), Region.contains if wholly else Region.overlaps
        near = self._uses_near(address, region, since)
        return [use for use in near if (use.side.is_written or not only_written) and test(use.region, region)]

    def _uses_near(self, address: int, region: Region, since: Mapping[Lane, int]) -> list[Use]:
        with self._lock:
            uses = [use for _, lane in self._active() for use in lane.uses_near(address, region, since.get(lane, 0))]
        return [use for use in uses if not use.is_stale]

    def make_room(self) -> None:
        """Enforce the cap on the large storages alone, which is quick enough to do before an allocation."""
        self._enforce_cap(only_large=True)

    def _note_large(self, lane: Lane) -> None:
        for use in lane.host_uses(lane.count - 2 * BATCH_COPIES):
            if use.is_held and use.entry[2].nbytes() > self._large_size:
                self.large.add(use.span[1])

    def _enforce_cap(self, *, only_large: bool = False) -> int:
        """Wait for the oldest copies until what only we keep alive fits the cap. Returns its size.

        Memory that the program still has does not count, since holding it costs nothing.
        """
        self.release_finished()
        with self._lock:
            for address in self.large.copy():
                if address not in LEAVING.counts and address not in ARRIVING.counts:
                    self.large.discard(address)
            among = self.large if only_large else None
            orphans = find_orphans(use for _, lane in self._active() for use in lane.host_uses(among=among))
        total = sum(nbytes for nbytes, _ in orphans)
        for nbytes, positions in orphans:
            if total <= self._cap or not all(self._wait(lane, position) for lane, position in positions.items()):
                break
            total -= nbytes
        return total
