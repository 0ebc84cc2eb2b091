"""The ledger: which memory the work in flight uses, how it is batched, and how much may be held."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence

from torch import Tensor, UntypedStorage

from safetensorops import _hooks
from safetensorops._compat import storages, streams
from safetensorops._compat.streams import Backend
from safetensorops._compat.tensors import storage_of
from safetensorops._findings import context
from safetensorops._guards.devices.clocks import Clock
from safetensorops._guards.devices.ledger.cap import find_orphans
from safetensorops._guards.devices.ledger.index import ON_DEVICES
from safetensorops._guards.devices.ledger.progress import Progress
from safetensorops._guards.devices.ledger.records import (
    ARRIVING,
    LEAVING,
    Entry,
    RecordedEvent,
    StreamQueue,
    Use,
    region_of,
)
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
        self._serve_core()

    def abandon(self) -> None:
        super().abandon()
        self._serve_core()

    def _serve_core(self) -> None:
        obstacles, batch_bytes = (
            (self.captures, self.awaiting_release, self._awaited),
            min(BATCH_BYTES, self._large_size),
        )
        self.memo.serve(
            self._lock.acquire, self._lock.release, self.queues, obstacles, OWN_EVENTS, batch_bytes, RecordedEvent
        )

    def add(
        self, entries: Sequence[Entry], weight: int, nbytes: int, backend: Backend, *, may_be_done: bool = False
    ) -> StreamQueue | None:
        """Enter work that has just been queued on the current stream, and that holds `nbytes`.

        If it `may_be_done` already, a pending event behind it proves nothing.
        """
        stream = backend.current_stream()
        if streams.is_capturing(stream):
            return None  # it has gone into a graph
        with self._lock:
            if (queue := self.queues.get(key := streams.key_of(stream))) is None:
                queue = self.queues[key] = self._new_queue(backend)
            is_full = [queue.enter(entry, weight, nbytes) for entry in entries][-1]
        if is_full:
            self.end_batch(queue, 0 if may_be_done else len(entries))
        return queue

    def end_batch(self, queue: StreamQueue, just_queued: int = 1) -> None:
        finished: list[list[Entry]] = []  # dropped outside the lock
        with self._lock:
            held = queue.held
            if held > self._large_size:
                self._note_large(queue)
            self._allowance, queue.held = self._allowance - held, 0
            if not self.captures:
                self._record_event(queue, tight=just_queued)
            if held > BATCH_BYTES or self._is_poll_due():
                self._poll(finished)
            # Without repairs only a proven fault is of any use. Another library may destroy its stream at any time.
            is_exact = self.is_exact or not context.policies().repair or queue.timeline.is_external
            batches = len(queue.entries) >= OWN_EVENTS and not is_exact
            if batches or queue.has_open_batch:
                self.open_batches.set(True)
            if batches:
                queue.room = min(BATCH_BYTES, self._large_size)
        if finished and self.awaiting_release:
            self.after_release()
        del finished
        if self._allowance < 0:
            self._allowance = max(self._cap - self._enforce_cap() - held, self._large_size)

    def _is_poll_due(self) -> bool:
        if self.is_exact and next(self._exact_batches) % _EXACT_BATCHES_A_POLL:
            return False
        return sum([len(queue.entries) for queue in self.queues.values()]) > OWN_EVENTS

    def copies_on(self, storage: UntypedStorage | None, *, only_arriving: bool = False) -> list[Use]:
        """The copies in flight that use a host storage."""
        if storage is None:
            return []
        near = self._uses_near(storages.address(storage), Region(0, sys.maxsize), {})
        return [use for use in near if use.side.is_written or not only_arriving]

    def copies_meeting(self, tensor: Tensor, *, only_arriving: bool = False, wholly: bool = False) -> list[Use]:
        """Those that cover some of a host tensor's memory, or all of it."""
        if not (self.queues and tensor.is_cpu):
            return []
        return self.uses_meeting(tensor, only_written=only_arriving, wholly=wholly, since={})

    def uses_meeting(self, tensor: Tensor, *, only_written: bool, wholly: bool, since: Clock) -> list[Use]:
        """The same for any tensor and any work, leaving out what a clock follows."""
        if (storage := storage_of(tensor)) is None or not tensor.numel():
            return []
        address = storages.address(storage) if tensor.is_cpu else ON_DEVICES
        if tensor.is_cpu and address not in ARRIVING.counts and (only_written or address not in LEAVING.counts):
            return []
        region, test = region_of(tensor), Region.contains if wholly else Region.overlaps
        near = self._uses_near(address, region, since)
        return [use for use in near if (use.side.is_written or not only_written) and test(use.region, region)]

    def _uses_near(self, address: int, region: Region, since: Clock) -> list[Use]:
        with self._lock:
            uses = [
                use
                for queue in self._active()
                for use in queue.uses_near(address, region, since.get(queue.timeline, 0))
            ]
        return [use for use in uses if not use.is_stale]

    def make_room(self) -> None:
        """Enforce the cap on the large storages alone, which is quick enough to do before an allocation."""
        self._enforce_cap(only_large=True)

    def _note_large(self, queue: StreamQueue) -> None:
        for use in queue.host_uses(queue.count - 2 * BATCH_COPIES):
            if use.is_held and use.entry.kept.nbytes() > self._large_size:
                self.large.add(use.span.storage)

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
            orphans = find_orphans(use for queue in self._active() for use in queue.host_uses(among=among))
        total = sum(nbytes for nbytes, _ in orphans)
        for nbytes, positions in orphans:
            if total <= self._cap or not all(self._wait(queue, position) for queue, position in positions.items()):
                break
            total -= nbytes
        return total
