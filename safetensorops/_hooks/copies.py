"""The native core's bookkeeping for copies in flight, with stand-ins for when there is no core."""

from __future__ import annotations

from collections.abc import Callable, Sized
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensorops._hooks.core import native


class Side(NamedTuple):
    """A way in which queued work uses memory."""

    counts: Any
    """An AddressSet, which notes for each storage how many spans are on it."""
    is_on_host: bool
    is_written: bool


class CachedCopyPlan(NamedTuple):
    """How to enter any further copy between the host and a device that is like one which Python has judged.

    Alike are dense copies that agree in their stream, flags, devices, types, dtypes, contiguity and host allocator.
    """

    queue: Queue
    stream_token: Callable[[], object]
    token: object
    """What that function returns while the plan's stream is the current one."""
    host_side: Side
    device_side: Side
    is_held: bool
    keep: Callable[[Any], Any]
    """Given the host storage, it returns what the entry keeps of it; or None, if Python must see this copy."""
    weight: int
    """To which the length of the copy is added."""
    follow_up: Callable[[Any], None] | None
    """Called with the tensor on the device."""
    when_full: Callable[[], None]


class Exemption(NamedTuple):
    """The verdict that copies of one kind need no entry, on any stream."""

    unless: Callable[[Any], bool]
    """Called with the tensor on the host."""


class EventCalls(NamedTuple):
    """The functions with which the native core uses a stream's events. None of them runs any Python."""

    record: Callable[[Any, Any], None]
    query: Callable[[Any], bool]
    is_capturing: Callable[[], bool]
    current_device: Callable[[], int] | None
    """If given, events are used only while it returns `device`."""
    device: int
    stream: object
    pool: list[Any]


class Queue:
    """The entries of one stream. Each has a position, counted from the first that there ever was."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self.events: list[Any] = []
        self.event_calls: EventCalls | None = None
        self.released = 0
        """The position of the first of the entries."""
        self.room = 0
        self.held = 0
        """Bytes of host storages that have come in since this was last reset."""

    @property
    def count(self) -> int:
        return self.released + len(self.entries)

    def enter(self, entry: Any, weight: int, nbytes: int) -> bool:
        """Whether the room is used up. `nbytes` count only if no other entry has the host storage."""
        added = nbytes if entry.host is not None and entry.host.storage not in entry.host.side.counts else 0
        _tally(entry, 1)  # first, and last on release: if that is interrupted, a trigger merely fires needlessly
        self.entries.append(entry)
        self.held += added
        self.room -= weight + added
        return self.room <= 0

    def release(self, end: int) -> list[Any]:
        """Take out the entries before a position."""
        gone = self.entries[: max(end - self.released, 0)]
        self.entries[: len(gone)], self.released = (), self.released + len(gone)
        for entry in gone:
            _tally(entry, -1)
        return gone


def _tally(entry: Any, change: int) -> None:
    for side, address, _ in filter(None, (entry.host, entry.device)):
        if count := (side.counts.get(address) or 0) + change:
            side.counts[address] = count
        else:
            side.counts.discard(address)


class CopyMemo:
    """The cache of plans. It is made with the getters of torch's, and the types of record, that following one needs."""

    def __init__(
        self,
        is_observed: Callable[[], bool],
        storage_of: Callable[..., Any],
        base_of: Callable[..., Any],
        *entry_span_and_region: type,
    ):
        pass

    def serve(
        self,
        acquire: Callable[..., bool],
        release: Callable[[], None],
        queues: dict[Any, Any],
        obstacles: tuple[Sized, ...],
        most_entries: int,
        most_held: int,
        recorded_event: type,
        /,
    ) -> None:
        """Let the core handle a ledger's events, under its lock, within limits and while the obstacles are empty."""

    def track(self, handler: Callable[..., Any], *ending: Any) -> Any:
        """Follow a plan for the copy that has just been queued, or else ask the handler, which may return one."""
        answer = handler(*ending)
        return None if isinstance(answer, (CachedCopyPlan, Exemption)) else answer

    def release(self, handler: Callable[..., Any], *arguments: Any) -> Any:
        """Release all entries if a single event shows them to have finished, or else ask the handler."""
        return handler(*arguments)

    def forget(self) -> None:
        pass


if native is not None and not TYPE_CHECKING:
    Queue, CopyMemo = native.Queue, native.CopyMemo
