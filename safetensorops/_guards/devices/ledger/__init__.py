"""The process's record of asynchronous copies in flight, which holds their host memory."""

from __future__ import annotations

import atexit
import os
import sys

from safetensorops._checking.scanning import UNREADABLE
from safetensorops._guards.devices.ledger.book import Ledger
from safetensorops._guards.devices.ledger.cap import read_cap
from safetensorops._hooks.positional import Trigger, watched

LEDGER = Ledger(read_cap())
UNREADABLE.append(lambda tensor: LEDGER.copies_meeting(tensor, only_arriving=True))


def arriving(position: int = -1, keyword: str | None = None) -> Trigger:
    """The storage of an argument is the destination of a copy in flight."""
    return watched(LEDGER.destinations.addresses, position, keyword)


def in_flight(position: int = -1, keyword: str | None = None) -> Trigger:
    """It is at either end of one."""
    return watched(LEDGER.sources.addresses, position, keyword) | arriving(position, keyword)


@atexit.register
def _settle() -> None:
    # A program that has died of an error may have a device that never finishes, and must still exit.
    if not hasattr(sys, "last_value"):
        LEDGER.drain()
    LEDGER.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LEDGER.abandon)
