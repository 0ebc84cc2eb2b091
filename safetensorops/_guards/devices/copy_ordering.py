"""Non-blocking copies: the host must not read data that has yet to arrive, nor change data that has yet to leave."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from safetensorops._checking.guards import EVERY_OPERATOR
from safetensorops._checking.rule import Followup, Rule
from safetensorops._compat import storages
from safetensorops._compat.backends import is_pinned
from safetensorops._compat.switches import no_modes_no_grad
from safetensorops._compat.tensors import storage_of
from safetensorops._guards.devices.accesses import CONVERSIONS, COPIES, accesses, touches_part
from safetensorops._guards.devices.ledger import LEDGER, arriving, in_flight
from safetensorops._guards.devices.ledger.records import Use
from safetensorops._hooks.triggers import READ, WRITTEN, has_no_allocator, is_true, on_device, watched
from safetensorops._memory import entry_points
from safetensorops._memory.watchlist import Watchlist
from safetensorops._operators import transfers
from safetensorops._operators.call import Call, tensors_in

_SYNCHRONISE = "synchronise the stream, or an event recorded after the copy, first"

EARLY_READ = Rule(
    "early-read",
    summary="The host reads the destination of a non-blocking copy before the data has arrived.",
    explanation="A non-blocking copy to the host returns at once, and until the device has run it the tensor holds "
    "whatever was in its memory. Torch does not wait when the host uses it. The guard waits for that copy alone.",
    remedy=f"{_SYNCHRONISE}; or drop non_blocking",
)

OVERWRITTEN_IN_FLIGHT = Rule(
    "overwritten-in-flight",
    summary="The host writes to memory that a non-blocking copy has yet to read or fill.",
    explanation="A queued copy reads its source when the device gets to it, so a staging buffer that is refilled "
    "too soon sends the next batch twice. The guard waits for the copy if the bytes written are among its own.",
    remedy=f"{_SYNCHRONISE}; or use a fresh buffer for each copy",
)


def _give_each_copy_an_event(is_on: bool) -> None:
    LEDGER.is_exact = is_on


EXPORTED_IN_FLIGHT = Rule(
    "exported-in-flight",
    summary="The host end of a non-blocking copy is open to NumPy or DLPack, whose accesses cannot be seen.",
    explanation="Exporting such memory is correct if the program synchronises before it uses the array, which no "
    "hook can check. The guard waits for the copy at the export, and sends a snapshot of a source that was exported "
    "earlier. While it is on, each copy has an event of its own, so that every early access is proven and reported.",
    remedy=_SYNCHRONISE,
    strict=True,
    on_switch=_give_each_copy_an_event,
)


def _wait(rule: Rule, copies: list[Use], fault: str) -> None:
    if copies and (pending := LEDGER.wait_for(copies)) is not None:
        rule.repaired(f"{fault.format(bytes=pending.region.nbytes)}; the copy was waited for", cause=pending.place)


def _copies_met_by_host(call: Call, *, writing: bool) -> list[Use]:
    touched = [each.tensor for each in accesses(call) if each.backend is None and each.is_written == writing]
    wholly = touches_part(call)
    return [
        copy for tensor in touched for copy in LEDGER.copies_meeting(tensor, only_arriving=not writing, wholly=wholly)
    ]


# early-read

_NOT_ARRIVED = "the {bytes} bytes of a copy to the host had not arrived"


@EARLY_READ.before(EVERY_OPERATOR, when=arriving(READ) | (arriving(WRITTEN) & ~on_device()))
def wait_before_read(call: Call, /) -> None:
    _wait(EARLY_READ, _copies_met_by_host(call, writing=False), _NOT_ARRIVED)


@EARLY_READ.before(*transfers.STORAGE_READS, when=arriving())
def wait_before_storage_read(*args: Any, **_: Any) -> None:
    for storage in map(storages.untyped, args):
        _wait(EARLY_READ, LEDGER.copies_on(storage, only_arriving=True), _NOT_ARRIVED)


@EARLY_READ.before(transfers.STORAGE_COPY, when=arriving("src") & ~on_device())
def wait_before_storage_copy_reads(destination: UntypedStorage, /, src: Any, *_: Any, **__: Any) -> None:
    if destination.device.type == "cpu":
        wait_before_storage_read(src)


# overwritten-in-flight

_STILL_IN_USE = "a copy of {bytes} bytes was still to use the memory"


@OVERWRITTEN_IN_FLIGHT.before(EVERY_OPERATOR, when=in_flight(WRITTEN) & ~(is_true("non_blocking") & on_device()))
def wait_before_write(call: Call, /) -> None:
    _wait(OVERWRITTEN_IN_FLIGHT, _copies_met_by_host(call, writing=True), _STILL_IN_USE)


@OVERWRITTEN_IN_FLIGHT.before(*COPIES[1:], when=in_flight(WRITTEN) & is_true("non_blocking") & on_device())
def wait_before_some_copies_write(call: Call, /) -> None:
    """A list of copies may have some within the host among those that cross."""
    wait_before_write(call)


@OVERWRITTEN_IN_FLIGHT.before(
    *transfers.STORAGE_WRITES, transfers.STORAGE_COPY, when=in_flight("storage") & ~on_device()
)
def wait_before_storage_write(storage: UntypedStorage, /, *args: Any, **kwargs: Any) -> None:
    others = filter(None, map(storages.untyped, (*args, *kwargs.values())))
    if all(other.device.type == "cpu" for other in others):
        _wait(OVERWRITTEN_IN_FLIGHT, LEDGER.copies_on(storage), _STILL_IN_USE)


# exported-in-flight

_exported: Watchlist[bool] = Watchlist()


@EXPORTED_IN_FLIGHT.before(entry_points.NUMPY, *entry_points.DLPACK_EXPORTS)
def wait_before_export(*args: Any, **kwargs: Any) -> None:
    for tensor in tensors_in([*args, *kwargs.values()]):
        if (storage := storage_of(tensor)) is not None and tensor.is_cpu:
            _exported.put(storage, True)
            copies = LEDGER.copies_meeting(tensor)
            _wait(EXPORTED_IN_FLIGHT, copies, "memory was exported while a copy of {bytes} bytes was still to use it")


@EXPORTED_IN_FLIGHT.before(
    *CONVERSIONS, *COPIES, when=is_true("non_blocking") & (has_no_allocator(READ) | watched(_exported.addresses, READ))
)
def send_snapshots(call: Call, /, non_blocking: Any) -> Followup | None:
    sent = [each.tensor for each in accesses(call) if each.backend and not each.is_written and _is_exposed(each.tensor)]
    if not (non_blocking and sent):
        return None
    name = "src" if call.operator in transfers.COPIES else "self"
    snapshots = {id(source): _snapshot(source) for source in sent}
    sources = [snapshots.get(id(source), source) for source in tensors_in([call[name]])]
    return Followup(*call.replacing(**{name: sources[0] if isinstance(call[name], Tensor) else sources}))


def _is_exposed(source: Tensor) -> bool:
    """Whether code that no hook sees can write to this source, and a snapshot can stand in for it."""
    storage = storage_of(source)
    if type(source) is not Tensor or storage is None or not source.is_cpu or source.requires_grad or LEDGER.captures:
        return False
    if LEDGER.copies_meeting(source, only_arriving=True):
        return False  # its data is still on its way, ahead of this copy in the stream
    return bool(_exported.get(storage)) or storages.allocator_of(storage) == 0


def _snapshot(source: Tensor) -> Tensor:
    with no_modes_no_grad():
        return torch.empty_like(source, pin_memory=is_pinned(source)).copy_(source)
