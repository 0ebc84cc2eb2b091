"""Uploads whose source NumPy can refill at any moment. A small one is sent as a snapshot, and any other is watched."""

from __future__ import annotations

import mmap
import weakref
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from safetensorops._checking.access import on_access
from safetensorops._checking.guards import EVERY_OPERATOR, Order
from safetensorops._checking.rule import Followup
from safetensorops._checking.scanning import can_scan
from safetensorops._compat import startups, storages, streams
from safetensorops._compat.backends import is_pinned
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.devices.arrays import EXPORTED, EXPORTED_IN_FLIGHT, FILLED_UNSEEN
from safetensorops._guards.devices.blocking import NON_BLOCKING, before_host_waits
from safetensorops._guards.devices.copy_lifetime import FREED_IN_FLIGHT
from safetensorops._guards.devices.copy_ordering import OVERWRITTEN_IN_FLIGHT
from safetensorops._guards.devices.ledger import CAPTURING, LEDGER
from safetensorops._guards.devices.ledger.records import StreamQueue, Use
from safetensorops._guards.devices.operands import CONVERSIONS, COPIES, operands_of
from safetensorops._guards.devices.owners import mortal_owner
from safetensorops._guards.devices.tracking import QUEUES_FOREIGN_MEMORY, WATCHING
from safetensorops._guards.memory.lenders import loan_of, present_extent
from safetensorops._hooks import AddressSet
from safetensorops._hooks.kernel_log import other_allocator
from safetensorops._hooks.triggers import READ, WRITTEN, Trigger, nonempty, not_resizable, on_device, watched
from safetensorops._memory.access import Access, Kind
from safetensorops._operators import transfers
from safetensorops._operators.call import Call, tensors_in
from safetensorops._operators.selectors import Argument
from safetensorops._system import raw_memory

LARGEST_SNAPSHOT = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 64, 64

_ordinary = AddressSet()
"""The allocator of pageable memory, once a device has started."""


# Which sources are exposed


@OVERWRITTEN_IN_FLIGHT.before(*startups.STARTUPS)
def note_startup(*_: Any, **__: Any) -> None:
    if allocator := streams.ordinary_allocator():
        _ordinary.add(allocator)
    if startups.may_queue_pageable_uploads():
        QUEUES_FOREIGN_MEMORY.set(True)


def _note_earlier_startup(is_on: bool) -> None:
    if is_on and startups.has_any_started():
        note_startup()


OVERWRITTEN_IN_FLIGHT.on_switch = _note_earlier_startup


@OVERWRITTEN_IN_FLIGHT.before(*streams.HOST_REGISTER, startups.EXTENSION_STARTUP)
def note_registration(*_: Any, **__: Any) -> None:
    note_startup()
    QUEUES_FOREIGN_MEMORY.set(True)


# Ordinary memory needs no note: exporting it to NumPy makes it fixed in size.
@on_access(
    OVERWRITTEN_IN_FLIGHT,
    Kind.EXPORT,
    lambda *names: other_allocator(_ordinary, *names) & ~watched(EXPORTED.addresses, *names),
    operators=False,
)
def note_export(accesses: list[Access]) -> None:
    for access in accesses:
        if access.storage.device.type == "cpu" and access.storage not in EXPORTED:
            EXPORTED.put(access.storage, [])
            QUEUES_FOREIGN_MEMORY.set(True)  # a slice of the array may come back as a tensor


def _is_pinned_and_unmarked(*arguments: Argument) -> Trigger:
    return other_allocator(_ordinary, *arguments) & ~watched(FILLED_UNSEEN.addresses, *arguments)


@on_access(OVERWRITTEN_IN_FLIGHT, Kind.POINTER, _is_pinned_and_unmarked, operators=False)
def note_pointer(accesses: list[Access]) -> None:
    """A kernel, such as one of Triton's, can write pinned memory directly. A snapshot would be taken too soon."""
    for access in accesses:
        FILLED_UNSEEN.put(access.storage, True)


@OVERWRITTEN_IN_FLIGHT.before(
    EVERY_OPERATOR,
    when=other_allocator(_ordinary, READ, WRITTEN),
    overload_filter=lambda schema: not schema.operator.startswith(("aten::", "c10d::", "prim::")),
)
def note_custom_operator(call: Call, /) -> None:
    for tensor in call.tensors():
        if (storage := storage_of(tensor)) is not None and tensor.is_cpu:
            FILLED_UNSEEN.put(storage, True)


def _is_exposed(source: Tensor, *, assumes_worst: bool) -> bool:
    """Whether code that no hook sees can write to this source, while nothing that is queued will."""
    storage = storage_of(source)
    if type(source) is not Tensor or storage is None or not source.is_cpu or source.requires_grad:
        return False
    if not FREED_IN_FLIGHT.is_on():
        return False  # then no download is tracked
    if storage in FILLED_UNSEEN or LEDGER.copies_meeting(source, only_arriving=True):
        return False  # its data may still be on its way, ahead of this copy in the stream
    if not can_scan(source):
        return False
    if (allocator := storages.allocator_of(storage)) == 0:
        return _is_lent_by_an_array(storage, assumes_worst=assumes_worst)
    return storage in EXPORTED or (
        allocator is not None and allocator in _ordinary and not storages.is_resizable(storage)
    )


def _is_lent_by_an_array(storage: UntypedStorage, *, assumes_worst: bool) -> bool:
    """A file is seldom refilled, and another process may fill shared memory under an event that this stream awaits."""
    if (loan := loan_of(storage)) is None:
        return assumes_worst
    extent = present_extent(loan.owner)
    is_there = extent is None or (storage.data_ptr() in extent and storage.data_ptr() + storage.nbytes() <= extent.stop)
    return is_there and (assumes_worst or not isinstance(loan.owner, mmap.mmap))


_FOREIGN = not_resizable(READ) & ~on_device(READ) & ~other_allocator(_ordinary, READ)
_SENDS_EXPOSED = (
    NON_BLOCKING & ~CAPTURING & (watched(EXPORTED.addresses, READ) | (QUEUES_FOREIGN_MEMORY.when_set & _FOREIGN))
)


@OVERWRITTEN_IN_FLIGHT.before(*CONVERSIONS, *COPIES, when=_SENDS_EXPOSED, order=Order.LAST)
def protect_sources(call: Call, /, non_blocking: Any) -> Followup | None:
    is_strict = EXPORTED_IN_FLIGHT.is_on()
    sent = [
        tensor
        for tensor, is_written, backend in (operands_of(call) if non_blocking else ())
        if backend
        and not is_written
        and _is_exposed(tensor, assumes_worst=is_strict)
        and not streams.is_capturing(backend.current_stream())
    ]
    if not sent:
        return None
    may_repair = OVERWRITTEN_IN_FLIGHT.may_repair()
    snapshots = {
        id(each): _snapshot(each)
        for each in sent
        if may_repair and (is_strict or each.numel() * each.element_size() <= LARGEST_SNAPSHOT)
    }
    return Followup(*_replacing(call, snapshots)) if snapshots else None


# It is first, and so finishes last, when the copy is in the ledger. A snapshot's source has no entry there.
@OVERWRITTEN_IN_FLIGHT.before(*CONVERSIONS, *COPIES, when=_SENDS_EXPOSED, order=Order.FIRST)
def watch_sources(call: Call, /) -> Followup:
    report_refills()
    sources = call.tensors(READ)
    return Followup(after=lambda _: _watch(sources))


def _snapshot(source: Tensor) -> Tensor:
    with no_modes_no_grad():
        return torch.empty_like(source, pin_memory=is_pinned(source)).copy_(source)


def _replacing(call: Call, snapshots: dict[int, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    name = "src" if call.operator in transfers.COPIES else "self"
    sources = [snapshots.get(id(source), source) for source in tensors_in([call[name]])]
    return call.replacing(**{name: sources[0] if isinstance(call[name], Tensor) else sources})


# Sources that were not replaced


class _Sent(NamedTuple):
    """Some bytes of an upload's source, as they were when it was queued."""

    queue: StreamQueue
    position: int
    owner: weakref.ref[Any]
    """The storage, or the array from which it has borrowed."""
    addresses: range
    sample: bytes

    def copy_in_ledger(self) -> list[Use]:
        return [copy for copy in islice(self.queue.host_uses(self.position), 1) if copy.position == self.position]

    def is_refilled(self) -> bool:
        if isinstance(owner := self.owner(), UntypedStorage):
            if LEDGER.copies_on(owner, only_arriving=True):
                return False
            extent: range | None = range(owner.data_ptr(), owner.data_ptr() + owner.nbytes())
        else:
            extent = None if owner is None else present_extent(owner)
        is_there = extent is not None and self.addresses.start in extent and self.addresses[-1] in extent
        return is_there and _sample(self.addresses) != self.sample


_sent = AddressSet()
"""The latest such upload from each address."""


def _sample(addresses: range) -> bytes:
    starts = addresses[:: max(len(addresses) // _SAMPLES, _SAMPLE_BYTES)]
    return b"".join(raw_memory.read(start, min(_SAMPLE_BYTES, addresses.stop - start)) for start in starts)


def _watch(sources: list[Tensor]) -> None:
    for source in sources:
        copies = LEDGER.copies_meeting(source) if _is_exposed(source, assumes_worst=False) else []
        if not copies or (owner := mortal_owner(storage := source.untyped_storage())) is None:
            continue
        copy = max(copies, key=lambda each: each.entry.tick)
        addresses = range(start := storage.data_ptr() + copy.region.start, start + copy.region.length)
        _sent[start] = _Sent(copy.queue, copy.position, weakref.ref(owner), addresses, _sample(addresses))
        if not OVERWRITTEN_IN_FLIGHT.may_repair():
            WATCHING.set(True)


def report_refills() -> None:
    may_repair = OVERWRITTEN_IN_FLIGHT.may_repair()
    for address, sent in _sent.copy().items():
        if (copies := sent.copy_in_ledger()) and not sent.is_refilled():
            continue
        _sent.discard(address)
        # With repairs off the ledger hears of every wait, so that the copy's being there shows that there was none.
        for copy in LEDGER.unfinished(copies)[1] if may_repair and copies else copies:
            tell = OVERWRITTEN_IN_FLIGHT.notice if may_repair else OVERWRITTEN_IN_FLIGHT.report
            fault = f"{len(sent.addresses)} bytes were changed through an array while a copy had yet to read them"
            tell(fault, cause=copy.place)


before_host_waits(OVERWRITTEN_IN_FLIGHT.before, nonempty(_sent), report_refills)
