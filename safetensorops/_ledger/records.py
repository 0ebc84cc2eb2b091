"""What the ledger writes down. Every tracked copy passes through here, so these classes are kept bare."""

from __future__ import annotations

import weakref
from collections import deque
from types import CodeType

from torch import Tensor, UntypedStorage

from safetensorops._compat import storages
from safetensorops._compat.streams import Backend, Event, Stream
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks import AddressSet
from safetensorops._ledger.regions import Axes, Region


class Copy:
    """The host end of one copy. Its maker sets the fields: a constructor would cost more than they do."""

    __slots__ = ("address", "axes", "batch", "code", "index", "instruction", "length", "owner", "start", "storage")

    index: Index
    address: int
    storage: UntypedStorage | weakref.ref[UntypedStorage]
    """Weak where torch itself keeps the memory from being reused."""
    owner: Tensor | None
    """A tensor whose death might unregister the memory."""
    start: int
    length: int
    axes: Axes
    code: CodeType | None
    instruction: int
    batch: Batch

    @property
    def region(self) -> Region:
        return Region(self.start, self.length, self.axes)

    @property
    def held_bytes(self) -> int:
        return 0 if isinstance(self.storage, weakref.ref) else self.storage.nbytes()

    @property
    def is_stale(self) -> bool:
        """Its storage has died, and another may have the address."""
        return isinstance(self.storage, weakref.ref) and self.storage() is None

    @property
    def place(self) -> str | None:
        """The user's line that started the copy, as "file:line"."""
        if self.code is None:
            return None
        line = next((line for start, end, line in self.code.co_lines() if start <= self.instruction < end), None)
        return f"{self.code.co_filename}:{line or self.code.co_firstlineno}"


class Index:
    """The copies in one direction, by the address of their host storage."""

    __slots__ = ("addresses", "copies")

    def __init__(self) -> None:
        self.addresses = AddressSet()
        self.copies: dict[int, dict[Copy, None]] = {}

    def at(self, address: int) -> list[Copy]:
        return [copy for copy in list(self.copies.get(address, ())) if not copy.is_stale]

    def on(self, storage: UntypedStorage | None) -> list[Copy]:
        return [] if storage is None else self.at(storages.address(storage))

    def meeting(self, tensor: Tensor, *, wholly: bool = False) -> list[Copy]:
        """The copies that cover some of a tensor's memory, or all of it."""
        copies = self.on(storage_of(tensor))
        if not copies or not tensor.numel():
            return []
        region, test = Region.of(tensor), Region.contains if wholly else Region.overlaps
        return [copy for copy in copies if test(copy.region, region)]


class Batch:
    """Consecutive copies on one stream, which one event covers once the batch is sealed."""

    __slots__ = ("copies", "event", "is_tight", "lane", "number")

    def __init__(self, lane: Lane, number: int) -> None:
        self.lane, self.number = lane, number
        self.copies: list[Copy] = []  # emptied on release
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
        return batch
