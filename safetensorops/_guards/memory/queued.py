"""A tensor is changed after a queue has moved it into shared memory, which nobody asked for."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import UntypedStorage

from safetensorops._checking import causes
from safetensorops._checking.access import on_access
from safetensorops._checking.rule import Rule
from safetensorops._compat import storages
from safetensorops._hooks.triggers import watched
from safetensorops._memory import entry_points
from safetensorops._memory.access import Access, Kind
from safetensorops._memory.watchlist import Watchlist
from safetensorops._system import frames

CHANGED_AFTER_QUEUED = Rule(
    "changed-after-queued",
    summary="A tensor is written after a multiprocessing queue or pipe has moved it into shared memory.",
    explanation="Putting a tensor on a queue sends no copy. Both processes share its memory from then on, so one that "
    "saves checkpoints sees later steps. Some programs rely on that without saying so, so this is a strict rule.",
    remedy="queue a clone(); or, if the sharing is meant, call share_memory_() on the tensor",
    strict=True,
)

_queued: Watchlist[str | None] = Watchlist()


@CHANGED_AFTER_QUEUED.before(*entry_points.SHARING)
def note_sharing(storage: UntypedStorage, /, *_: Any) -> None:
    if frames.innermost_of("torch.multiprocessing.reductions") is None:
        _queued.discard(storage)  # the program has asked for it
    elif not storages.is_shared_host_memory(storage) and _is_being_sent():
        _queued.put(storage, causes.here())


def _is_being_sent() -> bool:
    """The arguments of a new process are shared too, but that is how programs mean to share them."""
    return any(frames.innermost_of(f"multiprocessing.{module}") for module in ("queues", "connection"))


@on_access(CHANGED_AFTER_QUEUED, Kind.WRITE, partial(watched, _queued.addresses))
def check_writes(writes: list[Access]) -> None:
    for write in writes:
        if write.storage in _queued:
            message = f"{write} is written, and the process that it was sent to sees that"
            CHANGED_AFTER_QUEUED.report(message, cause=_queued.get(write.storage))
            return
