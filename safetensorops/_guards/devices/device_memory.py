"""Keeping a copy's device memory from being handed out again by the stream that allocated it.

`record_stream` would do that too, but it delays reuse until the copy has run, even in a program that has ordered the
two streams itself. So the storage is held instead, and only until the allocating stream is seen to follow the copy.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops._compat import storages, streams
from safetensorops._compat.parts import parts_of
from safetensorops._compat.streams import StreamKey
from safetensorops._guards.devices.clocks import StreamTimeline
from safetensorops._guards.devices.ledger import LEDGER
from safetensorops._guards.devices.ledger.records import StreamQueue
from safetensorops._memory.watchlist import Watchlist
from safetensorops._system import raw_memory

_recorded: Watchlist[set[StreamKey]] = Watchlist()


def recorded_streams(storage: UntypedStorage) -> set[StreamKey]:
    """The streams for which the program has called `record_stream` on a storage. Later calls add to the same set."""
    if (found := _recorded.get(storage)) is None:
        _recorded.put(storage, found := set())
    return found


@dataclass(slots=True, eq=False)
class _Hold:
    address: int
    queue: StreamQueue
    position: int
    tick: int
    kept: Any
    """The storage, or whatever else must last until its memory is safe to reuse. None once it is."""


class DeviceHolds:
    def __init__(self) -> None:
        self.addresses = LEDGER.awaiting_release
        """For each storage, its latest hold on each queue."""
        self._lines: dict[tuple[StreamQueue, StreamTimeline], deque[_Hold]] = {}  # by copying and allocating stream
        self._lock = threading.RLock()

    def add(self, tensor: Tensor, queue: StreamQueue, allocating: StreamTimeline, kept: object) -> None:
        """Keep something until the latest entry of a queue has finished, or the allocating stream follows it."""
        storage, entries = tensor.untyped_storage(), queue.entries[-1:]
        if not entries or queue.timeline.key in (_recorded.get(storage) or ()):
            return
        hold = _Hold(storages.address(storage), queue, queue.count - 1, entries[0].tick, kept)
        with self._lock:
            self._lines.setdefault((queue, allocating), deque()).append(hold)
            latest = self.addresses.get(hold.address) or {}
            if (former := latest.get(queue)) is not None:
                former.kept = None
            self.addresses[hold.address] = {**latest, queue: hold}

    def release_safe(self) -> None:
        released = []  # dropped outside the lock
        with self._lock:
            for (queue, allocating), line in list(self._lines.items()):
                followed = allocating.follows.get(queue.timeline, 0)
                while line and ((hold := line[0]).position < queue.released or hold.tick < followed):
                    released.append(hold.kept)
                    self._end(hold)
                    if line and line[0] is hold:
                        line.popleft()
                if not line:
                    self._lines.pop((queue, allocating), None)

    def note_record_stream(self, storage: UntypedStorage, key: StreamKey) -> None:
        """From now on the allocator itself protects the memory from that stream."""
        recorded_streams(storage).add(key)
        for hold in self._holds_on(storage):
            if hold.queue.timeline.key == key:
                hold.kept = None

    def unsafe_streams(self, storage: UntypedStorage) -> list[StreamQueue]:
        """Those whose copies would be overtaken if the storage's memory were freed now."""
        LEDGER.release_finished()
        return [hold.queue for hold in self._holds_on(storage) if hold.kept is not None]

    def hand_over_to_allocator(self, storage: UntypedStorage, queues: list[StreamQueue]) -> None:
        """Protect memory that is about to leave its storage, which therefore cannot hold it."""
        for part in parts_of(storage):
            for queue in queues:
                streams.record_stream(part, queue.stream)

    def _holds_on(self, storage: UntypedStorage) -> list[_Hold]:
        return list((self.addresses.get(storages.address(storage)) or {}).values())

    def _end(self, hold: _Hold) -> None:
        hold.kept = None
        if others := {
            queue: each for queue, each in (self.addresses.get(hold.address) or {}).items() if each is not hold
        }:
            self.addresses[hold.address] = others
        else:
            self.addresses.discard(hold.address)

    def abandon(self) -> None:
        """Forget every hold but never free its memory, as a forked child must."""
        raw_memory.keep_for_ever(self._lines)
        self._lines, self._lock = {}, threading.RLock()
        for address in self.addresses.copy():
            self.addresses.discard(address)


HOLDS = DeviceHolds()
LEDGER.after_release = HOLDS.release_safe

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=HOLDS.abandon)
