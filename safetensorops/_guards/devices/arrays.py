"""The host end of a non-blocking copy is open to NumPy or DLPack, whose reads and writes no hook sees."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from torch import Tensor, UntypedStorage

from safetensorops._checking import causes
from safetensorops._checking.access import on_access
from safetensorops._checking.guards import Order
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import startups
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.devices.blocking import NON_BLOCKING
from safetensorops._guards.devices.copy_ordering import EARLY_READ, OVERWRITTEN_IN_FLIGHT, copies_met_by
from safetensorops._guards.devices.ledger import LEDGER, arriving, in_flight
from safetensorops._guards.devices.ledger.records import Use
from safetensorops._guards.devices.operands import COPIES
from safetensorops._guards.devices.waits import SYNCHRONISE, wait_for_copies
from safetensorops._hooks.core import log_base
from safetensorops._hooks.flag import Flag
from safetensorops._hooks.triggers import WRITTEN, on_device, watched
from safetensorops._memory import entry_points
from safetensorops._memory.access import Access, Kind
from safetensorops._memory.watchlist import Watchlist
from safetensorops._operators.call import tensors_in
from safetensorops._system.next_use import NextUse, next_use


def _follow_switch(is_on: bool) -> None:
    LEDGER.is_exact = is_on
    if is_on and startups.has_any_started():
        note_startup()


EXPORTED_IN_FLIGHT = Rule(
    "exported-in-flight",
    summary="The host end of a non-blocking copy is open to NumPy or DLPack, whose accesses cannot be seen.",
    explanation="The default rules act where an array is likely to be used too soon. This one assumes the worst: it "
    "waits at every export of memory in flight, sends a snapshot of an exported source of any size, and waits for a "
    "download into memory that has a live array. While it is on, each copy has an event of its own, so that every "
    "early access is proven and reported.",
    remedy=SYNCHRONISE,
    strict=True,
    on_switch=_follow_switch,
)

EXPORTED: Watchlist[list[weakref.ref[Any]]] = Watchlist()
"""Host storages that have been exported. In the strict tier each has its arrays."""
FILLED_UNSEEN: Watchlist[bool] = Watchlist()
"""Host storages that a device may fill unknown to the ledger: by a graph, a custom operator or a bare pointer."""


# The default tier


def _copies_met_by_array(access: Access, use: NextUse, *, only_arriving: bool) -> list[Use]:
    """A subscript may pick the half of a double buffer that is free, so then the copy must cover what it can pick."""
    if use.follows_wait or EXPORTED_IN_FLIGHT.is_on():
        return []
    copies = copies_met_by(access, only_arriving=only_arriving)
    if not use.is_part:
        return copies
    whole = access.region
    return [
        copy for copy in copies if copy.region.contains(whole) or (use.is_prefix and copy.region.start == whole.start)
    ]


def _next_use() -> NextUse:
    code, offset = causes.now()
    return NextUse() if code is None else next_use(code, offset)


@on_access(EARLY_READ, Kind.EXPORT, arriving, operators=False)
def wait_before_array_is_read(accesses: list[Access]) -> None:
    for access in accesses:
        copies = _copies_met_by_array(access, use := _next_use(), only_arriving=True)
        if not use.is_put_aside:
            fault = "memory was exported before the {bytes} bytes of a copy to it had arrived"
            wait_for_copies(EARLY_READ, copies, fault)
        elif copies and EARLY_READ.may_repair():
            LEDGER.wait_for(copies)  # no finding, since the program may well synchronise before it looks


@on_access(OVERWRITTEN_IN_FLIGHT, Kind.EXPORT, in_flight, operators=False)
def wait_before_array_is_written(accesses: list[Access]) -> None:
    for access in accesses if (use := _next_use()).is_written else ():
        copies = [copy for copy in _copies_met_by_array(access, use, only_arriving=False) if not copy.side.is_written]
        wait_for_copies(
            OVERWRITTEN_IN_FLIGHT,
            copies,
            "an array was about to be written while a copy had yet to read {bytes} of its bytes",
        )


# exported-in-flight

_HAS_DEVICES = Flag()
_early_aliases: list[weakref.ref[Tensor]] = []
"""The tensors beneath the arrays that were made before any device started. Each lives as long as its array."""

EXPORTED_IN_FLIGHT.notes(entry_points.NUMPY, by=partial(log_base, _early_aliases), when=~_HAS_DEVICES.when_set)


@EXPORTED_IN_FLIGHT.before(*entry_points.DLPACK_EXPORTS, when=~_HAS_DEVICES.when_set)
def note_early_capsule(tensor: Tensor, /, *_: Any, **__: Any) -> None:
    if (storage := storage_of(tensor)) is not None and tensor.is_cpu:
        _note_export(storage, None)


@EXPORTED_IN_FLIGHT.before(*startups.STARTUPS)
def note_startup(*_: Any, **__: Any) -> None:
    _HAS_DEVICES.set(True)
    while _early_aliases:
        if (storage := storage_of(alias := _early_aliases.pop()())) is not None:
            _note_export(storage, alias)


def _note_export(storage: UntypedStorage, array: Any) -> None:
    live = [each for each in EXPORTED.get(storage) or () if each() is not None]
    EXPORTED.put(storage, live if array is None else [*live[:1], weakref.ref(array)])


@on_access(EXPORTED_IN_FLIGHT, Kind.EXPORT, lambda *_: _HAS_DEVICES.when_set, operators=False)
def wait_before_export(accesses: list[Access]) -> Followup:
    on_host = [access for access in accesses if access.storage.device.type == "cpu"]
    for access in on_host:
        fault = "memory was exported while a copy of {bytes} bytes was still to use it"
        wait_for_copies(EXPORTED_IN_FLIGHT, copies_met_by(access), fault)

    def note_array(array: Any) -> None:
        for access in on_host:
            _note_export(access.storage, array if hasattr(array, "__array_interface__") else None)

    return Followup(after=note_array)


# It is first, and so finishes last, when the copy is in the ledger.
@EXPORTED_IN_FLIGHT.before(
    *COPIES, when=NON_BLOCKING & watched(EXPORTED.addresses, WRITTEN) & on_device("src"), order=Order.FIRST
)
def wait_for_download_under_array(self: Any) -> Followup:
    def wait(_: object) -> None:
        for tensor in filter(_has_live_array, tensors_in([self])):
            copies = LEDGER.copies_meeting(tensor, only_arriving=True)
            if EXPORTED_IN_FLIGHT.may_repair():
                LEDGER.wait_for(copies)  # no finding, since the program may well synchronise before it looks
            else:
                wait_for_copies(
                    EXPORTED_IN_FLIGHT, copies, "an array shows the {bytes} bytes that a copy has yet to fill"
                )

    return Followup(after=wait)


def _has_live_array(tensor: Tensor) -> bool:
    storage = storage_of(tensor)
    return storage is not None and any(array() is not None for array in EXPORTED.get(storage) or ())
