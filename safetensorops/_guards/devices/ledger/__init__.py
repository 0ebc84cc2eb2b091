"""The process's record of asynchronous work in flight, which holds the host memory of copies."""

from __future__ import annotations

import atexit
import operator
import os
from functools import reduce
from typing import Any

from safetensorops._checking.scanning import UNREADABLE
from safetensorops._findings import settings
from safetensorops._guards.devices.ledger.book import Ledger
from safetensorops._guards.devices.ledger.records import ARRIVING, LEAVING, SIDES
from safetensorops._hooks.triggers import Trigger, nonempty, watched
from safetensorops._operators.selectors import Argument

LEDGER = Ledger(settings.max_held_bytes())
UNREADABLE.append(lambda tensor: LEDGER.copies_meeting(tensor, only_arriving=True))

BUSY = reduce(operator.or_, (nonempty(side.counts) for side in SIDES))
"""Some work is in flight."""

CAPTURING = nonempty(LEDGER.captures)

UNTIL_IDLE: dict[str, Any] = {"lingers_while": LEDGER.is_busy}
"""For guards that outlast their rule while work is in flight: its memory is held, and a missed wait looks a fault."""


def arriving(*arguments: Argument) -> Trigger:
    """The host storage of an argument is the destination of a copy in flight."""
    return watched(ARRIVING.counts, *arguments)


def in_flight(*arguments: Argument) -> Trigger:
    """It is at either end of one."""
    return watched(LEAVING.counts, *arguments) | arriving(*arguments)


# Nothing is waited for at exit: the stream of a rank that has failed may never end. The memory stays valid instead.
atexit.register(LEDGER.abandon)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LEDGER.abandon)
