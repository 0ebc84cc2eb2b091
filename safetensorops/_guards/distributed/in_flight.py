"""A tensor is used while a collective or a message still has it."""

from __future__ import annotations

import time

from safetensorops._checking.access import on_access
from safetensorops._checking.guards import Order
from safetensorops._checking.rule import Rule
from safetensorops._findings import places
from safetensorops._guards.distributed import transfers
from safetensorops._guards.distributed.transfers import LEASES, TRANSFERS, Transfer
from safetensorops._memory.access import Access, Kind

_MOST_SECONDS = 5.0
_has_waited_in_vain = False
"""The peer may be waiting for this rank in turn. Then the job only raced, and must go on as it did."""

COLLECTIVE_IN_FLIGHT = Rule(
    "collective-in-flight",
    summary="A tensor is read or written before the wait() of a collective or a message that uses it.",
    explanation="With async_op=True, isend or irecv, gloo's threads work on the tensor while the program goes on. A "
    "read then sees old values, and a write races with the transfer. The guard waits for a collective, for a few "
    "seconds at most. It cannot wait for a message, which gloo lets only its owner do.",
    remedy="call wait() on the handle first",
    needs=(TRANSFERS,),
)


@on_access(COLLECTIVE_IN_FLIGHT, Kind.READ | Kind.WRITE | Kind.MOVE, LEASES.may_be_broken, order=Order.FIRST)
def check_accesses(accesses: list[Access]) -> None:
    for transfer, access in dict(LEASES.broken_by(accesses)).items():
        has_ended = transfer.future is not None and transfer.future.done()
        if not (has_ended and transfer.may_have_been_awaited):
            _tell(transfer, access)
        if transfer.future is not None and transfer.future.done():
            transfers.end(transfer)


def _tell(transfer: Transfer, access: Access) -> None:
    cause = places.format_location(*transfer.location)
    fault = f"{access} is {'read' if access.kind is Kind.READ else 'changed'} before the wait() of its {transfer.name}"
    if transfer.future is not None and COLLECTIVE_IN_FLIGHT.goes_unrepaired(fault, cause=cause):
        return
    if transfer.future is not None and _wait_for(transfer):
        COLLECTIVE_IN_FLIGHT.repaired(f"{fault}; it was waited for", cause=cause)
    else:
        COLLECTIVE_IN_FLIGHT.flag(fault, cause=cause)


def _wait_for(transfer: Transfer) -> bool:
    """By polling, which leaves the collective's error to the program's own wait and lets signals through."""
    global _has_waited_in_vain
    deadline = time.monotonic() + (0 if _has_waited_in_vain else _MOST_SECONDS)
    while not transfer.future.done() and time.monotonic() < deadline:
        time.sleep(0.0002)
    _has_waited_in_vain |= not transfer.future.done()
    return bool(transfer.future.done())
