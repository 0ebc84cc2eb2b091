"""Non-blocking copies: the host must not read data that has yet to arrive, nor change data that has yet to leave."""

from __future__ import annotations

from safetensorops._checking.access import on_access
from safetensorops._checking.guards import EVERY_OPERATOR
from safetensorops._checking.rule import Rule
from safetensorops._guards.devices.ledger import LEDGER, arriving, in_flight
from safetensorops._guards.devices.ledger.records import Use
from safetensorops._guards.devices.operands import COPIES, operands_of, touches_part
from safetensorops._guards.devices.waits import SYNCHRONISE, wait_for_copies
from safetensorops._hooks.triggers import READ, WRITTEN, is_true, on_device
from safetensorops._memory.access import Access, Kind
from safetensorops._operators.call import Call

EARLY_READ = Rule(
    "early-read",
    summary="The host reads the destination of a non-blocking copy before the data has arrived.",
    explanation="A non-blocking copy to the host returns at once, and until the device has run it the tensor holds "
    "whatever was in its memory. Torch does not wait when the host uses it. The guard waits for that copy alone, "
    "also before the memory is handed to NumPy.",
    remedy=f"{SYNCHRONISE}; or drop non_blocking",
)

OVERWRITTEN_IN_FLIGHT = Rule(
    "overwritten-in-flight",
    summary="The host writes to memory that a non-blocking copy has yet to read or fill.",
    explanation="A queued copy reads its source when the device gets to it, so a staging buffer that is refilled "
    "too soon sends the next batch twice. The guard waits for the copy if the bytes written are among its own. A small "
    "buffer that NumPy can write is sent as a snapshot.",
    remedy=f"{SYNCHRONISE}; or use a fresh buffer for each copy",
)


def _copies_met_by_host(call: Call, *, writing: bool) -> list[Use]:
    touched = [each.tensor for each in operands_of(call) if each.backend is None and each.is_written == writing]
    wholly = touches_part(call)
    return [
        copy for tensor in touched for copy in LEDGER.copies_meeting(tensor, only_arriving=not writing, wholly=wholly)
    ]


def copies_met_by(access: Access, *, only_arriving: bool = False, wholly: bool = False) -> list[Use]:
    if access.tensor is None:
        return LEDGER.copies_on(access.storage, only_arriving=only_arriving)
    return LEDGER.copies_meeting(access.tensor, only_arriving=only_arriving, wholly=wholly)


# early-read

NOT_ARRIVED = "the {bytes} bytes of a copy to the host had not arrived"


@EARLY_READ.before(EVERY_OPERATOR, when=arriving(READ) | (arriving(WRITTEN) & ~on_device()))
def wait_before_read(call: Call, /) -> None:
    wait_for_copies(EARLY_READ, _copies_met_by_host(call, writing=False), NOT_ARRIVED)


# A copy between a storage and a device takes its turn in the stream.
@on_access(EARLY_READ, Kind.READ, lambda *arguments: arriving(*arguments) & ~on_device(*arguments), operators=False)
def wait_before_storage_read(accesses: list[Access]) -> None:
    for access in accesses:
        wait_for_copies(EARLY_READ, copies_met_by(access, only_arriving=True), NOT_ARRIVED)


# overwritten-in-flight

STILL_IN_USE = "a copy of {bytes} bytes was still to use the memory"


@OVERWRITTEN_IN_FLIGHT.before(EVERY_OPERATOR, when=in_flight(WRITTEN) & ~(is_true("non_blocking") & on_device()))
def wait_before_write(call: Call, /) -> None:
    wait_for_copies(OVERWRITTEN_IN_FLIGHT, _copies_met_by_host(call, writing=True), STILL_IN_USE)


@OVERWRITTEN_IN_FLIGHT.before(*COPIES[1:], when=in_flight(WRITTEN) & is_true("non_blocking") & on_device())
def wait_before_some_copies_write(call: Call, /) -> None:
    """A list of copies may have some within the host among those that cross."""
    wait_before_write(call)


@on_access(
    OVERWRITTEN_IN_FLIGHT,
    Kind.WRITE,
    lambda *arguments: in_flight(*arguments) & ~on_device(*arguments),
    operators=False,
)
def wait_before_storage_write(accesses: list[Access]) -> None:
    for access in accesses:
        wait_for_copies(OVERWRITTEN_IN_FLIGHT, copies_met_by(access), STILL_IN_USE)
