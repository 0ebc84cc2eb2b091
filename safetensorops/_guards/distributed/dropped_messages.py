"""The handle of a message dies before anybody has waited for it."""

from __future__ import annotations

from collections import deque
from typing import Any

from safetensorops._checking import causes
from safetensorops._checking.rule import Rule
from safetensorops._findings import places
from safetensorops._guards.distributed import transfers
from safetensorops._guards.distributed.transfers import TRANSFERS, Transfer
from safetensorops._operators import works

_MOST_SENDS, _MOST_BYTES = 1024, 256 << 20
_held: deque[tuple[object, int]] = deque(maxlen=_MOST_SENDS)
"""Gloo does not say when a send has left. To let go of one late is no worse than to let go at once, as torch does."""

DROPPED_MESSAGE = Rule(
    "dropped-message",
    summary="The handle of an isend or an irecv is dropped before its wait().",
    explanation="Gloo's buffer dies with the handle, so the message may never be sent or received, and the peer hangs. "
    "The guard keeps the latest dropped sends alive.",
    remedy="keep the handle and call wait() on it, or use send() and recv()",
    needs=(TRANSFERS,),
    on_switch=lambda _: _held.clear(),
)


def _after_drop(transfer: Transfer) -> None:
    cause = places.format_location(*transfer.location)
    fault = f"the handle of an i{transfer.name} was dropped before its wait()"
    if transfer.boxed is not None and DROPPED_MESSAGE.is_on():
        _held.append((transfer.boxed, transfer.nbytes))
        while len(_held) > 1 and sum(nbytes for _, nbytes in _held) > _MOST_BYTES:
            _held.popleft()
        DROPPED_MESSAGE.repaired(f"{fault}; the message is kept", cause=cause)
    elif transfer.name == "send" or causes.here() == cause:  # a listener that nobody needs any more may be dropped
        DROPPED_MESSAGE.notice(fault, cause=cause)


transfers.on_dropped.append(_after_drop)


@DROPPED_MESSAGE.before(*works.GROUP_ENDS)
def let_go(*_: Any, **__: Any) -> None:
    """A send would keep its group's connections open."""
    _held.clear()
