"""What the ledger writes down."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from safetensorops._compat import storages, streams
from safetensorops._compat.streams import Backend, Event, Stream
from safetensorops._findings import places
from safetensorops._guards.devices.ledger.index import ON_DEVICES, Index
from safetensorops._hooks import AddressSet
from safetensorops._hooks.copies import Entry, Queue, Side, Span
from safetensorops._memory.regions import Region

LEAVING = Side(AddressSet(), is_on_host=True, is_written=False)
ARRIVING = Side(AddressSet(), is_on_host=True, is_written=True)
COPIED_FROM = Side(AddressSet(), is_on_host=False, is_written=False)
COPIED_TO = Side(AddressSet(), is_on_host=False, is_written=True)
KERNEL_READS = Side(AddressSet(), is_on_host=False, is_written=False)
KERNEL_WRITES = Side(AddressSet(), is_on_host=False, is_written=True)
SIDES = (LEAVING, ARRIVING, COPIED_FROM, COPIED_TO, KERNEL_READS, KERNEL_WRITES)

_STALE_ROWS = 256


def region_of(tensor: Tensor) -> Region:
    """As a span has it."""
    start, length, axes = Region.of(tensor)
    return Region(start if tensor.is_cpu else start + streams.memory_address(tensor), length, axes)


def span_of(side: Side, tensor: Tensor) -> Span:
    return side, storages.address(tensor.untyped_storage()), *region_of(tensor)


@dataclass(slots=True, eq=False)
class Mark:
    """An event that follows the entries before the position `end`."""

    end: int
    event: Event | None
    """None if the backend could not record one. The entries then count as finished."""
    tight_from: int
    """No other work lies between the event and the entries from this position on."""
    is_awaited: bool = False


class Lane(Queue):
    """The unfinished work of one stream. The entries after the last mark are its open batch."""

    def __init__(self, backend: Backend, stream: Stream) -> None:
        super().__init__()
        self.backend, self.stream = backend, stream
        self.marks: deque[Mark] = deque()
        self._index = Index(0)

    @property
    def is_sealed(self) -> bool:
        return not self.entries or (bool(self.marks) and self.marks[-1].end == self.count)

    def host_uses(self, since: int = 0, among: Container[int] | None = None) -> Iterator[Use]:
        """In order, from a position on, and maybe only on the storages with certain addresses."""
        first = max(since, self.released)
        for position, entry in enumerate(self.entries[first - self.released :], first):
            if (span := entry[0]) is not None and (among is None or span[1] in among):
                yield Use(self, position, entry, span)

    def uses_near(self, address: int, region: Region, since: int) -> Iterator[Use]:
        """Those that may meet a region of a host storage, or of ON_DEVICES, from a position on."""
        if max(since, self.released) >= self.count:
            return
        for position in self._indexed().near(address, region):
            if position >= max(since, self.released):
                entry = self.entries[position - self.released]
                if span := entry[1] if address == ON_DEVICES else entry[0]:
                    yield Use(self, position, entry, span)

    def _indexed(self) -> Index:
        """Most programs never search, so entries are indexed only now."""
        if self.released - self._index.start > len(self.entries) + _STALE_ROWS:
            self._index = Index(self.released)
        index = self._index
        for position in range(max(index.end, self.released), self.count):
            for span in filter(None, self.entries[position - self.released][:2]):
                index.add(span, position)
            index.end = position + 1
        return index


class Use(NamedTuple):
    """One end of a copy in flight, or an operand of a queued kernel."""

    lane: Lane
    position: int
    entry: Entry
    span: Span

    @property
    def side(self) -> Side:
        return self.span[0]

    @property
    def region(self) -> Region:
        return Region(*self.span[2:])

    @property
    def is_finished(self) -> bool:
        return self.position < self.lane.released

    @property
    def is_held(self) -> bool:
        """It is not where torch itself keeps the host memory from being reused."""
        return not isinstance(self.entry[2], weakref.ref)

    @property
    def is_stale(self) -> bool:
        """Its host storage has died, and another may have the address."""
        return self.side.is_on_host and not self.is_held and self.entry[2]() is None

    @property
    def is_surely_pending(self) -> bool:
        """To be asked just after a poll: an event that directly follows it is pending, or one that precedes it."""
        return bool(self.lane.marks) and self.position >= self.lane.marks[0].tight_from

    @property
    def place(self) -> str | None:
        """The user's line that queued the work, as "file:line"."""
        return places.format_location(*self.entry[4:])
