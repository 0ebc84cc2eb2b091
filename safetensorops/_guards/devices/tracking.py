"""From the two ends of a non-blocking copy to an entry in the ledger."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from safetensorops._checking import causes
from safetensorops._compat import storages
from safetensorops._compat.backends import is_pinned
from safetensorops._compat.parts import parts_of
from safetensorops._compat.streams import Backend, backend_of, ordinary_allocator
from safetensorops._compat.tensors import PLAIN_TYPES, base_of, is_real
from safetensorops._findings import context
from safetensorops._guards.devices.allocations import allocation_stream
from safetensorops._guards.devices.deaths import Deaths
from safetensorops._guards.devices.device_memory import HOLDS
from safetensorops._guards.devices.ledger import LEDGER
from safetensorops._guards.devices.ledger.book import COPY_WEIGHT
from safetensorops._guards.devices.ledger.records import (
    ARRIVING,
    COPIED_FROM,
    COPIED_TO,
    LEAVING,
    Entry,
    StreamQueue,
    span_of,
)
from safetensorops._guards.devices.order_tracking import may_meet_other_streams
from safetensorops._guards.devices.owners import mortal_owner
from safetensorops._guards.devices.prefetches import PREFETCHES
from safetensorops._hooks import kernel_log
from safetensorops._hooks.copies import CachedCopyPlan, Exemption, Side
from safetensorops._hooks.flag import Flag

Verdict = CachedCopyPlan | Exemption | None


class Unheld(NamedTuple):
    """One end of a copy that would have been held, had repairs been on."""

    nbytes: int
    is_on_host: bool
    location: causes.CodeLocation


FREED_TOO_SOON = Deaths[Unheld]()
WATCHING = Flag()
"""Set once a fault may be inferred from an entry's being in the ledger, which must then hear of every host wait."""
QUEUES_FOREIGN_MEMORY = Flag()
"""Set once a device may read host memory late that is not from torch's pinned allocator."""


def track(source: Any, destination: Any, *, is_fresh: bool = False) -> Verdict:
    """Protect both ends of a copy that has just been queued. A fresh destination was allocated for it."""
    sources, destinations = parts_of(source), parts_of(destination)
    if len(sources) != len(destinations):  # some backends have sparse tensors but do not show their parts
        _track_unpaired(sources, destinations or [destination], arrives=False, is_fresh=False)
        _track_unpaired(destinations, sources or [source], arrives=True, is_fresh=is_fresh)
        return None
    verdicts = [_track_pair(*pair, is_fresh) for pair in zip(sources, destinations, strict=True)]
    is_plain = type(source) in PLAIN_TYPES and type(destination) in PLAIN_TYPES and len(verdicts) == 1
    return verdicts[0] if is_plain and not LEDGER.captures else None


def _track_pair(source: Tensor, destination: Tensor, is_fresh: bool) -> Verdict:
    arrives = destination.is_cpu
    host, far = (destination, source) if arrives else (source, destination)
    if (backend := backend_of(far.device)) is None or not far.numel():
        return None
    traits = backend.traits
    if not host.is_cpu:
        _track_device_end(source, COPIED_FROM, is_fresh=False)
        _track_device_end(destination, COPIED_TO, is_fresh)
        return None
    if arrives and traits.fills_at_once(far, host):
        kernel_log.note_host_wait()
        return None
    if arrives and traits.blocks_pageable_downloads and not _may_be_in_flight(backend, host):
        return Exemption(unless=partial(_may_be_in_flight, backend))
    if not arrives and traits.reads_at_once(host, far, non_blocking=True):
        _track_device_end(far, COPIED_TO, is_fresh)
        is_alone = not may_meet_other_streams(backend.current_stream())
        return Exemption(unless=is_pinned) if is_alone and traits.stages_pageable_uploads else None
    return _track_host_end(host, far, backend, arrives=arrives, is_fresh=is_fresh and not arrives)


def _may_be_in_flight(backend: Backend, destination: Tensor) -> bool:
    """Whether a download may have returned early, on a backend where one into pageable memory usually blocks."""
    if is_pinned(destination):
        return True
    kernel_log.note_host_wait()
    return LEDGER.may_ask() and not backend.is_idle(backend.current_stream())


def _track_unpaired(parts: list[Tensor], far_parts: list[Any], *, arrives: bool, is_fresh: bool) -> None:
    far = next((part for part in far_parts if is_real(part) and not part.is_cpu), None)
    for part in filter(Tensor.numel, parts):
        if not part.is_cpu:
            _track_device_end(part, COPIED_TO if arrives else COPIED_FROM, is_fresh)
        elif far is not None and (backend := backend_of(far.device)) is not None:
            _track_host_end(part, None, backend, arrives=arrives, is_fresh=is_fresh)


def _track_device_end(tensor: Tensor, side: Side, is_fresh: bool) -> None:
    """There is no host memory to hold, so only another stream could do harm."""
    if (backend := backend_of(tensor.device)) is None or not may_meet_other_streams(backend.current_stream()):
        return
    entry = Entry(None, span_of(side, tensor), None, None, kernel_log.next_tick(), *causes.now())
    if (queue := LEDGER.add([entry], _weight(tensor), 0, backend)) is not None:
        _protect_device_end(queue, side, is_fresh, tensor)


def _protect_device_end(queue: StreamQueue, side: Side, is_fresh: bool, tensor: Tensor) -> None:
    if LEDGER.captures and queue.is_capturing():
        return
    allocating = queue.timeline if is_fresh else allocation_stream(tensor)
    if allocating is queue.timeline:
        if side is COPIED_TO and allocating.key[1]:
            PREFETCHES.add(tensor, allocating)
        return
    storage = tensor.untyped_storage()
    HOLDS.add(tensor, queue, allocating, storage if _may_hold() else _watch(storage, is_on_host=False))
    LEDGER.release_finished()


def _weight(tensor: Tensor) -> int:
    return COPY_WEIGHT + tensor.numel() * tensor.element_size()


def _track_host_end(host: Tensor, far: Tensor | None, backend: Backend, *, arrives: bool, is_fresh: bool) -> Verdict:
    storage, traits = host.untyped_storage(), backend.traits
    host_side, far_side = (ARRIVING, COPIED_FROM) if arrives else (LEAVING, COPIED_TO)
    is_unprotected = backend.pinned_allocator is None or storages.allocator_of(storage) != backend.pinned_allocator
    is_held = is_unprotected and _may_hold()
    mortal = storage if storages.OBJECTS_LAST else host  # torch 2.0 leaves a weak reference to a storage dangling
    kept, owner = (storage, _owner_with_finalizer(host)) if is_held else (weakref.ref(mortal), None)
    # An unknown backend may well protect its pinned memory, so that freeing it proves no fault.
    if is_unprotected and not is_held and storages.allocator_of(storage) in (0, ordinary_allocator()):
        owner = _watch(storage, is_on_host=True)
    if is_unprotected and not arrives:
        QUEUES_FOREIGN_MEMORY.set(True)

    spans = span_of(host_side, host), None if far is None else span_of(far_side, far)
    entry = Entry(*spans, kept, owner, kernel_log.next_tick(), *causes.now())
    may_be_done = arrives and traits.blocks_pageable_downloads and not is_pinned(host)
    queue = LEDGER.add([entry], _weight(host), storage.nbytes() if is_held else 0, backend, may_be_done=may_be_done)
    if queue is None:
        return None
    # What the default stream has just allocated is neither another stream's memory nor a prefetched batch.
    is_at_risk = may_meet_other_streams(queue.stream) and not (is_fresh and not queue.stream.stream_id)
    follow_up = partial(_protect_device_end, queue, far_side, is_fresh) if is_at_risk else None
    if follow_up is not None and far is not None:
        follow_up(far)

    # A plan cannot ask whether memory is registered as pinned.
    is_by_pinning = traits.blocks_pageable_downloads if arrives else traits.stages_pageable_uploads
    if is_unprotected and (is_by_pinning or not is_held):
        return None
    keep = _if_it_may_be_held if is_held else weakref.ref
    token, when_full = backend.stream_token, partial(LEDGER.end_batch, queue)
    return CachedCopyPlan(queue, token, token(), host_side, far_side, is_held, keep, COPY_WEIGHT, follow_up, when_full)


def _may_hold() -> bool:
    return context.policies().repair


def _if_it_may_be_held(storage: UntypedStorage) -> UntypedStorage | None:
    return storage if _may_hold() else None


def _watch(storage: UntypedStorage, *, is_on_host: bool) -> object | None:
    if (mortal := mortal_owner(storage)) is None:
        return None
    WATCHING.set(True)
    return FREED_TOO_SOON.watch(mortal, Unheld(storage.nbytes(), is_on_host, causes.now()))


def _owner_with_finalizer(host: Tensor) -> object | None:
    """Its death might unregister the memory. Any other tensor could come to hold a graph or device memory."""
    owner = base if (base := base_of(host)) is not None else host
    return owner if weakref.getweakrefcount(owner) and not owner.requires_grad else None
