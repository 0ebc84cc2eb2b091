"""Leases: these bytes are lent to somebody until further notice, and others may not write them, or not touch them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from torch import Tensor, UntypedStorage
from typing_extensions import NamedTuple

from safetensorops._compat import storages
from safetensorops._compat.tensors import storage_of
from safetensorops._hooks.triggers import READ, WRITTEN, Trigger
from safetensorops._memory.access import Access, Kind
from safetensorops._memory.regions import Region
from safetensorops._memory.spans import Span, Spans
from safetensorops._operators.selectors import Argument

Holder = TypeVar("Holder")

CHANGES = Kind.WRITE | Kind.MOVE


class _Terms(NamedTuple, Generic[Holder]):
    holder: Holder
    storage: UntypedStorage
    region: Region
    """Within the storage, whose memory may have moved since."""


Lease = Span[_Terms[Holder]]


class Leases(Generic[Holder]):
    """The two kinds are kept apart, so that a permitted read stays out of Python. A lease holds its storage."""

    def __init__(self) -> None:
        self._unchangeable: Spans[_Terms[Holder]] = Spans()
        self._untouchable: Spans[_Terms[Holder]] = Spans()

    def lend(self, tensors: Iterable[Tensor], holder: Holder, *, may_be_read: bool) -> list[Lease[Holder]]:
        spans, made = self._unchangeable if may_be_read else self._untouchable, []
        for tensor in tensors:
            if (storage := storage_of(tensor)) is not None and (region := Region.of(tensor)).length and tensor.numel():
                addresses = region.shifted(storages.start_of(storage))
                made.append(spans.add(addresses.start, addresses.stop, _Terms(holder, storage, region)))
        return made

    def end(self, leases: list[Lease[Holder]]) -> None:
        for spans in (self._unchangeable, self._untouchable):
            spans.discard(leases)

    def may_be_broken(self, *arguments: Argument) -> Trigger:
        """The trigger for `on_access`."""
        changed = [each for each in arguments if each is not READ]
        is_operand = WRITTEN in arguments  # otherwise the call may move all of the storage
        unchangeable = self._unchangeable.touched(*changed, whole_storage=not is_operand)
        return unchangeable | self._untouchable.touched(*arguments, whole_storage=not is_operand)

    def holders_of(self, tensor: Tensor) -> Iterator[Holder]:
        storage = storage_of(tensor)
        touching = [] if storage is None else [Access(Kind.WRITE, storage, tensor)]
        return (holder for holder, _ in self.broken_by(touching))

    def broken_by(self, accesses: list[Access]) -> Iterator[tuple[Holder, Access]]:
        """What an index or a mask may have spared is not counted, unless all that it could pick is lent."""
        for access in accesses:
            theirs = access.addresses
            for spans in (self._untouchable, self._unchangeable)[: 1 + (access.kind in CHANGES)]:
                for holder, storage, region in (lease.note for lease in spans.meeting(theirs.start, theirs.stop)):
                    lent = region.shifted(storages.start_of(storage))
                    is_met = lent.contains(theirs) if access.is_selective else lent.overlaps(theirs)
                    if is_met and storage.device == access.storage.device:
                        yield holder, access
