"""What the ledger writes down."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterator
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from safetensorops._compat import storages, streams
from safetensorops._compat.streams import Backend, Event, Stream
from safetensorops._findings import places
from safetensorops._guards.devices.clocks import timeline_of
from safetensorops._guards.devices.ledger.index import ON_DEVICES, Index
from safetensorops._hooks import AddressSet
from safetensorops._hooks.copies import Queue, Side
from safetensorops._memory.regions import Region

LEAVING = Side(AddressSet(), is_on_host=True, is_written=False)
ARRIVING = Side(AddressSet(), is_on_host=True, is_written=True)
COPIED_FROM = Side(AddressSet(), is_on_host=False, is_written=False)
COPIED_TO = Side(AddressSet(), is_on_host=False, is_written=True)
KERNEL_READS = Side(AddressSet(), is_on_host=False, is_written=False)
KERNEL_WRITES = Side(AddressSet(), is_on_host=False, is_written=True)
REPLAYED = Side(AddressSet(), is_on_host=False, is_written=False)
"""For the entry of a graph's replay, which only keeps memory alive."""
SIDES = (LEAVING, ARRIVING, COPIED_FROM, COPIED_TO, KERNEL_READS, KERNEL_WRITES, REPLAYED)

_STALE_ROWS = 256


class Span(NamedTuple):
    """Memory that queued work uses."""

    side: Side
    storage: int
    """The address of its storage."""
    region: Region
    """On the host it starts at an offset in the storage. On a device it starts at an address, since the allocator may
    hand the memory to another storage while the work is still queued."""


class Entry(NamedTuple):
    """One queued copy, or one operand of a queued kernel."""

    host: Span | None
    device: Span | None
    kept: Any
    """The host storage, or a weak reference to it or to its tensor."""
    owner: Any
    """Whatever else must live as long as the entry."""
    tick: int
    code: CodeType | None
    instruction: int


class RecordedEvent(NamedTuple):
    """An event that follows the entries before the position `end`."""

    end: int
    event: Event | None
    """None if the backend could not record one. The entries then count as finished."""
    tight_from: int
    """No other work lies between the event and the entries from this position on."""
    tick: int


def region_of(tensor: Tensor) -> Region:
    """The bytes of a tensor, as offsets in its storage on the host and as addresses on a device."""
    start, length, axes = Region.of(tensor)
    return Region(start if tensor.is_cpu else start + streams.memory_address(tensor), length, axes)


def span_of(side: Side, tensor: Tensor) -> Span:
    return Span(side, storages.address(tensor.untyped_storage()), region_of(tensor))


class StreamQueue(Queue):
    """The unfinished work of one stream. The entries after the last event are its open batch."""

    entries: list[Entry]
    events: list[RecordedEvent]

    def __init__(self, backend: Backend, stream: Stream) -> None:
        super().__init__()
        self.backend, self.stream, self.timeline = backend, stream, timeline_of(stream)
        self._index = Index(0)

    @property
    def has_open_batch(self) -> bool:
        return bool(self.entries) and not (self.events and self.events[-1].end == self.count)

    def is_capturing(self) -> bool:
        return self.backend.on_its_device(partial(streams.is_capturing, self.stream))

    def host_uses(self, since: int = 0, among: Container[int] | None = None) -> Iterator[Use]:
        """Its uses of host memory in order, from a position on, and maybe only those of certain storages."""
        first = max(since, self.released)
        for position, entry in enumerate(self.entries[first - self.released :], first):
            if entry.host is not None and (among is None or entry.host.storage in among):
                yield Use(self, position, entry, entry.host)

    def uses_near(self, address: int, region: Region, since_tick: int) -> Iterator[Use]:
        """The uses that may meet a region of a host storage, or of ON_DEVICES, from a tick on."""
        if not self.entries or self.entries[-1].tick < since_tick:
            return
        for position in self._indexed().near(address, region):
            if position >= self.released and (entry := self.entries[position - self.released]).tick >= since_tick:
                span = entry.device if address == ON_DEVICES else entry.host
                yield from [Use(self, position, entry, span)] if span else ()

    def _indexed(self) -> Index:
        """Most programs never search, so entries are indexed only now."""
        if self.released - self._index.start > len(self.entries) + _STALE_ROWS:
            self._index = Index(self.released)
        index = self._index
        for position in range(max(index.end, self.released), self.count):
            entry = self.entries[position - self.released]
            for span in filter(None, (entry.host, entry.device)):
                index.add(span, position)
            index.end = position + 1
        return index


class Use(NamedTuple):
    """One end of a copy in flight, or an operand of a queued kernel."""

    queue: StreamQueue
    position: int
    entry: Entry
    span: Span

    @property
    def side(self) -> Side:
        return self.span.side

    @property
    def region(self) -> Region:
        return self.span.region

    @property
    def is_finished(self) -> bool:
        return self.position < self.queue.released

    @property
    def is_held(self) -> bool:
        return not isinstance(self.entry.kept, weakref.ref)

    @property
    def is_protected_by_torch(self) -> bool:
        """Whether torch itself keeps the host memory from being reused."""
        return not self.is_held and self.entry.owner is None

    @property
    def is_stale(self) -> bool:
        """Whether its host storage has died, so that another may have the address."""
        return self.side.is_on_host and not self.is_held and self.entry.kept() is None

    @property
    def is_surely_pending(self) -> bool:
        """Just after a poll: whether an event that directly follows it is pending, or one that precedes it."""
        return bool(self.queue.events) and self.position >= self.queue.events[0].tight_from

    @property
    def place(self) -> str | None:
        """The user's line that queued the work, as "file:line"."""
        return places.format_location(self.entry.code, self.entry.instruction)
