"""What the ledger writes down."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from types import CodeType
from typing import Any

from torch import Tensor

from safetensorops._checking.regions import Axes, Region
from safetensorops._compat.streams import Backend, Event, Stream
from safetensorops._findings import places
from safetensorops._hooks import AddressSet

Entry = tuple["Index", int, int, int, Axes, Any, Tensor | None, CodeType | None, int]
"""The positional fields of a Copy. Every copy makes one of these, which costs a fifth of what an object would."""


@dataclass(slots=True, eq=False)
class Copy:
    """The host end of one copy in flight."""

    index: Index
    address: int
    length: int
    start: int
    axes: Axes
    storage: Any
    """The storage, or a weak reference to it where torch itself keeps the memory from being reused."""
    owner: Tensor | None
    """A tensor whose death might unregister the memory."""
    code: CodeType | None
    instruction: int
    _: KW_ONLY
    batch: Batch
    is_last: bool = False

    @property
    def arrives(self) -> bool:
        return self.index.arrives

    @property
    def region(self) -> Region:
        return Region(self.start, self.length, self.axes)

    @property
    def is_held(self) -> bool:
        return not isinstance(self.storage, weakref.ref)

    @property
    def is_stale(self) -> bool:
        """Its storage has died, and another may have the address."""
        return not self.is_held and self.storage() is None

    @property
    def is_surely_pending(self) -> bool:
        """To be asked just after a poll: an event that directly follows it is pending, or one that precedes it."""
        sealed = self.batch.lane.sealed
        return (self.batch.is_tight and self.is_last) or (bool(sealed) and sealed[0] is not self.batch)

    @property
    def place(self) -> str | None:
        """The user's line that started the copy, as "file:line"."""
        return places.spell(self.code, self.instruction)


class Index:
    """The host storages of the copies in one direction, and how many copies use each."""

    __slots__ = ("addresses", "arrives", "counts")

    def __init__(self, *, arrives: bool) -> None:
        self.arrives = arrives
        self.counts: dict[int, int] = {}
        self.addresses = AddressSet()  # the same keys, for triggers to see

    def find(self, address: int, start: int, stop: int, batches: Iterable[Batch]) -> Iterator[Copy]:
        """The copies on one storage, less those that plainly lie outside a range of its bytes."""
        left = self.counts.get(address, 0)
        for batch in batches:
            if not left:
                return
            for entry in batch.entries:
                if entry[1] == address and entry[0] is self:
                    left -= 1
                    length, offset, axes = entry[2:5]
                    if offset < stop and (axes or start <= offset + length):
                        yield Copy(*entry, batch=batch, is_last=entry is batch.entries[-1])


class Batch:
    """Consecutive copies on one stream, which one event covers once the batch is sealed."""

    __slots__ = ("entries", "event", "is_tight", "lane", "number")

    def __init__(self, lane: Lane, number: int) -> None:
        self.lane, self.number = lane, number
        self.entries: list[Entry] = []  # emptied on release
        self.event: Event = None
        self.is_tight = False  # whether the event directly follows the last copy


class Lane:
    """The unfinished batches of one stream."""

    __slots__ = ("backend", "open", "room", "sealed", "stream")

    def __init__(self, backend: Backend, stream: Stream) -> None:
        self.backend, self.stream = backend, stream
        self.sealed: deque[Batch] = deque()
        self.open = Batch(self, 0)
        self.room = 0  # bytes that the open batch may still take

    def close(self) -> Batch:
        batch, self.open = self.open, Batch(self, self.open.number + 1)
        self.sealed.append(batch)
        self.room = 0
        return batch
