"""The native core's bookkeeping for copies in flight, with stand-ins for when there is no core."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensorops._hooks.core import native


class Side(NamedTuple):
    """A way in which queued work uses memory."""

    counts: Any
    """An AddressSet, which notes for each storage how many spans are on it."""
    is_on_host: bool
    is_written: bool


Span = tuple[Side, int, int, int, tuple[tuple[int, int], ...]]
"""Memory that is used: how, the address of its storage, and then its start, length and axes, as in a Region.

On the host it starts at an offset in the storage. On a device it starts at an address, since the allocator may hand
the memory to another storage while the work is still queued.
"""

Entry = tuple[Span | None, Span | None, Any, Any, CodeType | None, int]
"""Queued work: its spans on the host and on the device, the host storage or a weak reference to it, a tensor to keep
alive, and the user's code and instruction. Every copy makes one, and a tuple costs a fifth of what an object would.
"""


class Recipe(NamedTuple):
    """How to enter any further copy between the host and a device that is like one which Python has judged.

    Alike are dense copies that agree in their stream, flags, devices, types, dtypes, contiguity and host allocator.
    """

    queue: Queue
    current_stream: Callable[[], object]
    stream: object
    host_side: Side
    device_side: Side
    is_held: bool
    weight: int
    """To which the length of the copy is added."""
    share: Callable[[Any], None] | None
    """Called with the tensor on the device."""
    when_full: Callable[[], None]


class Exemption(NamedTuple):
    """Or that such a copy, on any stream, needs no entry."""

    unless: Callable[[Any], bool]
    """Called with the tensor on the host."""


class Queue:
    """The entries of one stream. Each has a position, counted from the first that there ever was."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.released = 0
        """The position of the first of the entries."""
        self.room = 0
        self.held = 0
        """Bytes of host storages that have come in since this was last reset."""

    @property
    def count(self) -> int:
        return self.released + len(self.entries)

    def enter(self, entry: Entry, weight: int, nbytes: int) -> bool:
        """Whether the room is used up. `nbytes` count only if no other entry has the host storage."""
        added = nbytes if entry[0] is not None and entry[0][1] not in entry[0][0].counts else 0
        _tally(entry, 1)  # first, and last on release: if that is interrupted, a trigger merely fires needlessly
        self.entries.append(entry)
        self.held += added
        self.room -= weight + added
        return self.room <= 0

    def release(self, end: int) -> list[Entry]:
        """Take out the entries before a position."""
        gone = self.entries[: max(end - self.released, 0)]
        self.entries[: len(gone)], self.released = (), self.released + len(gone)
        for entry in gone:
            _tally(entry, -1)
        return gone


def _tally(entry: Entry, change: int) -> None:
    for side, address, *_ in filter(None, entry[:2]):
        if count := (side.counts.get(address) or 0) + change:
            side.counts[address] = count
        else:
            side.counts.discard(address)


class CopyMemo:
    """Remembers recipes. It is made with the getters of torch's that it needs in order to follow one."""

    def __init__(self, is_observed: Callable[[], bool], storage_of: Callable[..., Any], base_of: Callable[..., Any]):
        pass

    def track(self, handler: Callable[..., Any], *ending: Any) -> Any:
        """Follow a recipe for the copy that has just been queued, or else ask the handler, which may return one."""
        answer = handler(*ending)
        return None if isinstance(answer, (Recipe, Exemption)) else answer

    def forget(self) -> None:
        pass


if native is not None and not TYPE_CHECKING:
    Queue, CopyMemo = native.Queue, native.CopyMemo
